/* The threads that share long loops and products with their caller. */
#include <pthread.h>
#include <sched.h>
#include <time.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

enum { COST_PER_THREAD = 150000, SPIN_NANOSECONDS = 10000000 };

/* runtime.py fills this in. BLAS is asked each time, because threadpoolctl changes its answer. */
struct { i64 most; int (*of_blas)(void); } limits;

i64 thread_limit(void) {
    return least(least(limits.most, MAX_THREADS), limits.of_blas ? limits.of_blas() : MAX_THREADS);
}

typedef struct {
    Part *part;
    const Work *work;
    i64 count, step;
    Shares shares;
} Loop;

static void take_pieces(Loop *loop, i64 own) {
    i64 passed = 0;
    for (Piece piece; (piece = next_piece(&loop->shares, own, &passed, loop->count, loop->step)).end;)
        loop->part(loop->work, piece.begin, piece.end);
}

/* A caller offers its loop to some helpers, and takes back any offer that is still open when the
   loop is done. So on a busy machine it never waits for a helper that has not had a core. */
enum { IDLE, OFFERED, WORKING, DISMISSED };
typedef struct {
    int state;
    Loop *loop;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} __attribute__((aligned(128))) Helper;

static Helper helpers[MAX_THREADS - 1];
static i64 hired;
static pthread_mutex_t employer = PTHREAD_MUTEX_INITIALIZER; /* Held by the caller they work for. */

static int claim(Helper *helper, int state) {
    int expected = OFFERED;
    return __atomic_compare_exchange_n(&helper->state, &expected, state, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static void tell(Helper *helper, int state) {
    STORE(helper->state, state);
    pthread_mutex_lock(&helper->lock);
    pthread_mutex_unlock(&helper->lock);
    pthread_cond_signal(&helper->wake);
}

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (i64)1000000000 + time.tv_nsec;
}

/* Waking takes longer than many loops do, so a helper stays up for a while after each. */
static void *help(void *argument) {
    Helper *helper = argument;
    for (i64 since = now(), state; (state = LOAD(helper->state)) != DISMISSED;) {
        if (state == OFFERED && claim(helper, WORKING)) {
            take_pieces(helper->loop, helper - helpers + 1);
            STORE(helper->state, IDLE);
        } else if (now() - since < SPIN_NANOSECONDS) {
            sched_yield();
            continue;
        } else {
            pthread_mutex_lock(&helper->lock);
            if (LOAD(helper->state) == IDLE) pthread_cond_wait(&helper->wake, &helper->lock);
            pthread_mutex_unlock(&helper->lock);
        }
        since = now();
    }
    return 0;
}

/* Return how many helpers there are to use, which is fewer if the system refuses a thread. */
static i64 hire(i64 wanted) {
    for (; hired < wanted; hired++) {
        Helper *helper = &helpers[hired];
        *helper = (Helper){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
        if (pthread_create(&helper->thread, 0, help, helper)) return hired;
    }
    return wanted;
}

static void parallel(Part *part, const Work *work, i64 count, i64 cost) {
    i64 threads = least(count, cost / COST_PER_THREAD);
    if (threads > 1) threads = least(threads, thread_limit());
    if (threads <= 1 || pthread_mutex_trylock(&employer)) return part(work, 0, count);
    Loop loop;
    loop.part = part, loop.work = work, loop.count = count;
    loop.step = (count + 8 * threads - 1) / (8 * threads);
    open_shares(&loop.shares, threads);
    Helper *const end = helpers + hire(threads - 1);
    for (Helper *helper = helpers; helper < end; helper++) helper->loop = &loop, tell(helper, OFFERED);
    take_pieces(&loop, 0);
    for (Helper *helper = helpers; helper < end; helper++)
        if (!claim(helper, IDLE))
            while (LOAD(helper->state) != IDLE) sched_yield();
    pthread_mutex_unlock(&employer);
}

/* A fork waits for the runs that are under way, since OpenBLAS stops its own threads then even if
   they have work. It also ends the helpers, so that both processes start again from none. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static i64 running;

static void begin_run(void) {
    pthread_mutex_lock(&gate);
    __atomic_add_fetch(&running, 1, __ATOMIC_ACQ_REL);
    pthread_mutex_unlock(&gate);
}

static void end_run(void) { __atomic_sub_fetch(&running, 1, __ATOMIC_ACQ_REL); }

static void before_fork(void) {
    pthread_mutex_lock(&gate);
    while (LOAD(running)) nanosleep(&(struct timespec){0, 100000}, 0);
    for (i64 i = 0; i < hired; i++) tell(&helpers[i], DISMISSED);
    while (hired) pthread_join(helpers[--hired].thread, 0);
}

static void after_fork(void) { pthread_mutex_unlock(&gate); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}
