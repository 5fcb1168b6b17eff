/* Large products, from packed blocks.

   Half precision has no BLAS. With AVX-512 this also does float32 and float64, since NumPy's BLAS
   may not know the processor and then uses half of each register. */

enum { DEEP = 1024 / sizeof(T), HIGH = 22 * TALL, WIDE = 256 };

typedef struct { const S *at; i64 down, across; } Operand; /* `across` goes along the sum. */
typedef struct { T a[HIGH * DEEP], b[PANEL * DEEP], c[HIGH * WIDE]; } Room;
_Static_assert(sizeof(Room) <= 840 << 10, "routines.py gives each worker this much");

/* Pack one line of `terms` that lie side by side. */
INLINE void pack_line(T *to, const S *from, i64 terms) {
#pragma omp simd
    for (i64 p = 0; p < terms / TERMS; p++) to[p] = PACKED(from[p * TERMS], from[p * TERMS + 1]);
    if (terms % TERMS) to[terms / TERMS] = PACKED(from[terms - 1], 0);
}

/* Pack lines that lie side by side, `width` at a time, as to[line / width][term][line % width]. */
INLINE void pack_lines(T *to, Operand x, i64 lines, i64 terms, const int width) {
    for (i64 p = 0; p * TERMS < terms; p++) {
        const S *first = x.at + p * TERMS * x.across, *second = first + x.across;
        const int is_whole = (p + 1) * TERMS <= terms;
        i64 i = 0;
        for (; i + width <= lines && is_whole; i += width)
#pragma omp simd
            for (int q = 0; q < width; q++) to[i * DEEP + p * width + q] = PACKED(first[i + q], second[i + q]);
        for (; i < lines; i += width)
            for (int q = 0; q < width; q++)
                to[i * DEEP + p * width + q] = i + q < lines ? PACKED(first[i + q], is_whole ? second[i + q] : 0) : 0;
    }
}

/* Pack a panel whose terms lie side by side. */
static void pack_turned(T *to, Operand x, i64 lines, i64 terms) {
    T decks[2][DECK] __attribute__((aligned(64)));
    for (i64 first = 0; first < terms; first += STEP * TERMS, to += DECK) {
        const i64 count = least(STEP * TERMS, terms - first);
        if (lines < PANEL || count < STEP * TERMS) memset(decks[0], 0, sizeof decks[0]);
        for (i64 i = 0; i < lines; i++)
            if (count == STEP * TERMS) pack_line(decks[0] + i * STEP, x.at + i * x.down + first, STEP * TERMS);
            else pack_line(decks[0] + i * STEP, x.at + i * x.down + first, count);
        riffle(to, decks);
    }
}

INLINE void block_tile(const int rows, const int is_by_lines, i64 depth, const T *a, const T *b,
                       T *c, i64 ldc, int add) {
    Vector sums[TALL][2] = {0};
    for (i64 p = 0; p < depth; p++, b += PANEL)
#pragma GCC unroll 12
        for (int i = 0; i < rows; i++) {
            const Vector term = a[is_by_lines ? p * TALL + i : i * DEEP + p] - (Vector){0};
            sums[i][0] = added(sums[i][0], term, ((Vector *)b)[0]);
            sums[i][1] = added(sums[i][1], term, ((Vector *)b)[1]);
        }
#pragma GCC unroll 12
    for (int i = 0; i < rows; i++) {
        Vector *place = (Vector *)(c + i * ldc);
        place[0] = add ? place[0] + sums[i][0] : sums[i][0];
        place[1] = add ? place[1] + sums[i][1] : sums[i][1];
    }
}

/* c = a b, for at most HIGH rows and WIDE columns. `b` has a line for each column. */
static void multiply_block(Room *room, i64 m, i64 n, i64 k, Operand a, Operand b, S *c, i64 ldc) {
    const int is_by_lines = a.across != 1;
    for (i64 first = 0; first < k; first += DEEP * TERMS) {
        const i64 terms = least(DEEP * TERMS, k - first), depth = (terms + TERMS - 1) / TERMS;
        const Operand left = {a.at + first * a.across, a.down, a.across};
        if (is_by_lines) pack_lines(room->a, left, m, terms, TALL);
        else {
            for (i64 i = 0; i < m; i++) pack_line(room->a + i * DEEP, left.at + i * a.down, terms);
            memset(room->a + m * DEEP, 0, (TALL - 1 - (m - 1) % TALL) * DEEP * sizeof(T));
        }
        for (i64 j = 0; j < n; j += PANEL) {
            const Operand right = {b.at + j * b.down + first * b.across, b.down, b.across};
            if (b.across == 1) pack_turned(room->b, right, least(PANEL, n - j), terms);
            else pack_lines(room->b, right, least(PANEL, n - j), terms, PANEL);
            for (i64 i = 0; i < m; i += TALL) {
#define BLOCK_TILE(rows, by_lines) \
    block_tile(rows, by_lines, depth, room->a + i * DEEP, room->b, room->c + j * HIGH + i * PANEL, PANEL, first > 0)
                if (m - i > TALL / 3) is_by_lines ? BLOCK_TILE(TALL, 1) : BLOCK_TILE(TALL, 0);
                else is_by_lines ? BLOCK_TILE(TALL / 3, 1) : BLOCK_TILE(TALL / 3, 0);
            }
        }
    }
    for (i64 i = 0; i < m; i++)
        for (i64 j = 0; j < n; j += PANEL) {
            const T *sums = room->c + j * HIGH + i * PANEL;
            if (j + PANEL <= n)
#pragma omp simd
                for (int q = 0; q < PANEL; q++) c[i * ldc + j + q] = NARROW(sums[q]);
            else for (int q = 0; j + q < n; q++) c[i * ldc + j + q] = NARROW(sums[q]);
        }
}

/* The pieces of a side: as few as hold it, and as even as whole tiles allow. */
INLINE i64 piece_of(i64 size, i64 most, i64 tile) {
    const i64 count = (size + most - 1) / most;
    return ((size + count - 1) / count + tile - 1) / tile * tile;
}

/* Each worker has a Room in the last buffer, and takes blocks until none is left. */
static void take_blocks(const Work *work, i64 worker, i64 end) {
    const Product *s = (const Product *)work->n;
    const i64 high = piece_of(s->m, HIGH, TALL), down = (s->m + high - 1) / high;
    const i64 is_alone = s->count * down == 1;
    const i64 wide = piece_of(s->n, is_alone ? least(WIDE, (s->n + 1) / 2) : WIDE, PANEL);
    const i64 across = (s->n + wide - 1) / wide;
    i64 passed = 0;
    for (Piece piece; (piece = next_piece(work->extra, worker, &passed, s->count * down * across, 1)).end;) {
        const i64 block = piece.begin, top = block / across % down * high, side = block % across * wide;
        i64 item = block / across / down;
        Operand a = {(S *)work->p[0] + top * s->a_down, s->a_down, s->a_across};
        Operand b = {(S *)work->p[1] + side * s->b_across, s->b_across, s->b_down};
        S *c = (S *)work->p[2] + (item * s->m + top) * s->n + side;
        for (i64 axis = 0; axis < s->rank; item /= s->axes[axis++].size) {
            a.at += item % s->axes[axis].size * s->axes[axis].a_stride;
            b.at += item % s->axes[axis].size * s->axes[axis].b_stride;
        }
        multiply_block((Room *)work->p[3] + worker, least(high, s->m - top), least(wide, s->n - side), s->k, a, b, c, s->n);
    }
}

void matmul_in_blocks(Parallel *parallel, char **p, const i64 *arguments) {
    const Product *s = (const Product *)(arguments + 1);
    Shares shares;
    open_shares(&shares, arguments[0]);
    parallel(take_blocks, &(Work){p, (const i64 *)s, &shares}, arguments[0], s->count * s->m * s->n * s->k / 2);
}
