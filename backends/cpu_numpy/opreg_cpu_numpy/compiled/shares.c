/* Dealing out a loop. Each thread starts on a share of its own, which the last loop left in its
   cache, and then helps with the others'. */

enum { MAX_THREADS = 64 };

typedef struct {
    i64 threads;
    struct { i64 taken; } __attribute__((aligned(64))) of[MAX_THREADS];
} Shares;

typedef struct { i64 begin, end; } Piece;

INLINE void open_shares(Shares *shares, i64 threads) {
    shares->threads = threads;
    for (i64 i = 0; i < threads; i++) shares->of[i].taken = 0;
}

/* Take up to `step` of `count` items, or none if all are taken. `*passed` starts at 0, and counts
   the shares that this thread has found empty. */
INLINE Piece next_piece(Shares *shares, i64 own, i64 *passed, i64 count, i64 step) {
    for (; *passed < shares->threads; ++*passed) {
        const i64 share = (own + *passed) % shares->threads, end = count * (share + 1) / shares->threads;
        const i64 at = count * share / shares->threads + __atomic_fetch_add(&shares->of[share].taken, step, __ATOMIC_RELAXED);
        if (at < end) return (Piece){at, least(at + step, end)};
    }
    return (Piece){0, 0};
}
