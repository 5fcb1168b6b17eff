/* Does a run of tasks in one call from Python, without the interpreter lock.

   It needs no Python or NumPy header: runtime.py fills in `host` with the functions it uses. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

typedef void Object;
typedef void Task(Parallel *parallel, char **buffers, const i64 *arguments);

struct {
    Object *(*tuple_item)(Object *, intptr_t);
    Object *(*tuple_new)(intptr_t);
    int (*tuple_set)(Object *, intptr_t, Object *);
    char *(*bytes_of)(Object *);
    Object *(*call)(Object *, Object *);
    Object *(*call_one)(Object *, Object *);
    void (*hold)(Object *), (*drop)(Object *);
    void *(*unlock)(void);
    void (*lock)(void *);
    Object *(*no_memory)(void);
    Object *empty, *contiguous;
    i64 data_offset, flags_offset;
    /* Loops run on the threads of NumPy's BLAS if it lends them, so that two pools never compete. */
    int (*blas_run)(int threads, void *function, void *argument, int stride);
    int (*blas_threads)(void);
    i64 threads;
} host;

/* Threads */

enum { MAX_THREADS = 64, COST_PER_POOLED_THREAD = 150000, COST_PER_NEW_THREAD = 2000000 };

typedef struct { Part *part; const Work *work; i64 count, step, next, caller_done; pthread_t caller; } Shared;

/* On a busy machine a helper may not get a core for milliseconds, and the caller must wait for it
   even if nothing is left to do. After such a wait, loops stay on one thread for a while. */
enum { LONG_WAIT_NANOSECONDS = 400000, REST_PER_WAIT = 20 };
static i64 alone_until;

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (i64)1000000000 + time.tv_nsec;
}

static void *take_pieces(void *argument) {
    Shared *s = argument;
    for (i64 at; (at = __atomic_fetch_add(&s->next, s->step, __ATOMIC_RELAXED)) < s->count;)
        s->part(s->work, at, least(at + s->step, s->count));
    if (pthread_equal(pthread_self(), s->caller)) s->caller_done = now();
    return 0;
}

static void on_new_threads(i64 threads, Shared *shared) {
    pthread_t started[MAX_THREADS];
    int n = 0;
    while (n < threads - 1 && !pthread_create(&started[n], 0, take_pieces, shared)) n++;
    take_pieces(shared);
    while (n--) pthread_join(started[n], 0);
}

static void parallel(Part *part, const Work *work, i64 count, i64 cost) {
    i64 threads = least(count, cost / (host.blas_run ? COST_PER_POOLED_THREAD : COST_PER_NEW_THREAD));
    if (threads > 1)
        threads = least(least(threads, MAX_THREADS), host.blas_run ? host.blas_threads() : host.threads);
    const i64 start = threads > 1 ? now() : 0;
    if (threads <= 1 || start < __atomic_load_n(&alone_until, __ATOMIC_RELAXED)) return part(work, 0, count);
    Shared shared = {part, work, count, (count + 8 * threads - 1) / (8 * threads), 0, start, pthread_self()};
    if (host.blas_run) host.blas_run(threads, take_pieces, &shared, 0);
    else on_new_threads(threads, &shared);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    const i64 end = now(), waited = end - shared.caller_done;
    if (waited > LONG_WAIT_NANOSECONDS && waited > shared.caller_done - start)
        __atomic_store_n(&alone_until, end + REST_PER_WAIT * waited, __ATOMIC_RELAXED);
}

/* Scratch memory. The last block is kept for the next call, on whichever thread, because fresh
   pages cost more than most kernels. A block starts with its size. */

enum { ALIGNMENT = 64, MAX_KEPT_BYTES = 256 << 20 };
static i64 *spare;

static i64 *take_scratch(i64 bytes) {
    i64 *block = __atomic_exchange_n(&spare, 0, __ATOMIC_ACQ_REL);
    if (block && *block >= bytes) return block;
    free(block);
    if (posix_memalign((void **)&block, ALIGNMENT, bytes + ALIGNMENT)) return 0;
    *block = bytes;
    return block;
}

static void give_back(i64 *block) {
    free(*block > MAX_KEPT_BYTES ? block : __atomic_exchange_n(&spare, block, __ATOMIC_ACQ_REL));
}

/* Runs. `self` is (program, then the arguments of numpy.empty for each output). A program is a
   Header, an input's number or -1 for each output, and then for each task: its function, its
   numbers of buffers and of arguments, (buffer, byte offset) pairs, and the arguments.
   Buffer number `inputs + outputs` is the scratch block. */

typedef struct { i64 inputs, outputs, tasks, widest, scratch_bytes, is_long; } Header;

#define FIELD(type, array, offset) (*(type *)((char *)(array) + host.offset))
enum { CONTIGUOUS_AND_ALIGNED = 0x101 };

static void do_tasks(const Header *header, const i64 *code, char **data) {
    char *buffers[header->widest + 1];
    for (i64 task = 0; task < header->tasks; task++) {
        const i64 count = code[1], *places = code + 3, *arguments = places + 2 * count;
        for (i64 i = 0; i < count; i++) buffers[i] = data[places[2 * i]] + places[2 * i + 1];
        ((Task *)code[0])(parallel, buffers, arguments);
        code = arguments + code[2];
    }
}

static Object *run(Object *self, Object *const *inputs, intptr_t count) {
    const Header *header = (const Header *)host.bytes_of(host.tuple_item(self, 0));
    const i64 *reuse = (const i64 *)(header + 1);
    char **data = malloc((count + header->outputs + 1) * sizeof(char *));
    Object *outputs = host.tuple_new(header->outputs), *copies = 0, *result = 0;
    i64 *scratch = header->scratch_bytes ? take_scratch(header->scratch_bytes) : 0;
    if (!data || !outputs || (header->scratch_bytes && !scratch)) {
        host.no_memory();
        goto done;
    }
    for (intptr_t i = 0; i < count; i++) {
        Object *array = inputs[i];
        if (~FIELD(int, array, flags_offset) & CONTIGUOUS_AND_ALIGNED) {
            if (!copies && !(copies = host.tuple_new(count))) goto done;
            if (!(array = host.call_one(host.contiguous, array))) goto done;
            host.tuple_set(copies, i, array);
        }
        data[i] = FIELD(char *, array, data_offset);
    }
    for (i64 i = 0; i < header->outputs; i++) {
        Object *array;
        if (reuse[i] >= 0) host.hold(array = inputs[reuse[i]]);
        else if (!(array = host.call(host.empty, host.tuple_item(self, i + 1)))) goto done;
        host.tuple_set(outputs, i, array);
        data[count + i] = FIELD(char *, array, data_offset);
    }
    data[count + header->outputs] = (char *)scratch + ALIGNMENT;
    void *thread = header->is_long ? host.unlock() : 0;
    do_tasks(header, reuse + header->outputs, data);
    if (thread) host.lock(thread);
    host.hold(result = outputs);
done:
    if (scratch) give_back(scratch);
    free(data);
    host.drop(copies);
    host.drop(outputs);
    return result;
}

enum { FASTCALL = 0x80 };
struct { const char *name; void *function; int flags; const char *doc; } run_method = {"run", run, FASTCALL, 0};
