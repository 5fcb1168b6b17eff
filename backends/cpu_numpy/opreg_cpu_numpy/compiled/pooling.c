/* Pooling and its gradients, a plane at a time. Every call has three spatial axes. */
#include <string.h>

typedef struct { i64 size, count, kernel, stride, padding, dilation; } Axis;
typedef struct { Axis d, h, w; i64 planes, counts_padding; } Pooling;
typedef struct { i64 low, high, counted; } Span;
enum { MAX, MAX_GRAD, MEAN, MEAN_GRAD };

INLINE Span span(Axis a, i64 window, i64 counts_padding) {
    const i64 start = window * a.stride - a.padding;
    const i64 low = start < 0 ? 0 : start, high = least(start + a.kernel, a.size);
    return (Span){low, high, counts_padding ? least(a.kernel, a.size + a.padding - start) : high - low};
}

/* The first maximum wins, and so does the first NaN. */
INLINE int beats(T value, T best) { return !(value <= best) & (best == best); }

#define EACH_PLACE \
    for (i64 z = d.low; z < d.high; z++) \
        for (i64 y = h.low; y < h.high; y++) \
            for (i64 row = (z * s.h.size + y) * s.w.size, at = row + w.low; at < row + w.high; at++)

/* `pooled` is the output or its gradient; `x` is the input and `spread` is its gradient. */
INLINE void pool_plane(const int mode, const Pooling s, T *pooled, const T *x, T *spread) {
    for (i64 i = 0; i < s.d.count; i++)
        for (i64 j = 0; j < s.h.count; j++)
            for (i64 k = 0; k < s.w.count; k++, pooled++) {
                const Span d = span(s.d, i, s.counts_padding), h = span(s.h, j, s.counts_padding);
                const Span w = span(s.w, k, s.counts_padding);
                const T area = d.counted * h.counted * w.counted;
                if (mode == MEAN) {
                    f64 total = 0;
                    EACH_PLACE total += x[at];
                    *pooled = total / area;
                } else if (mode == MEAN_GRAD) {
                    const T share = *pooled / area;
                    EACH_PLACE spread[at] += share;
                } else {
                    i64 winner = (d.low * s.h.size + h.low) * s.w.size + w.low;
                    T best = x[winner];
                    i32 has_nan = 0;
                    EACH_PLACE {
                        winner += (at - winner) & -(i64)(x[at] > best);
                        best = x[at] > best ? x[at] : best;
                        has_nan |= x[at] != x[at];
                    }
                    if (has_nan) EACH_PLACE if (beats(x[at], x[winner])) winner = at;
                    if (mode == MAX) *pooled = x[winner];
                    else spread[winner] += *pooled;
                }
            }
}

/* 2 by 2 windows that tile the plane are the usual case, and are done four at a time. */
typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(1)));
typedef __typeof__((Four){0} < (Four){0}) Mask;
#define BEATS(value, best) (~((value) <= (best)) & ((best) == (best)))
#define EITHER(mask, yes, no) (Four)(((Mask)(yes) & (mask)) | ((Mask)(no) & ~(mask)))
#define ONLY(mask, value) (Four)((Mask)(value) & (mask))

INLINE void weave(T *row, Four even, Four odd) {
    ((Four *)row)[0] = (Four){even[0], odd[0], even[1], odd[1]};
    ((Four *)row)[1] = (Four){even[2], odd[2], even[3], odd[3]};
}

INLINE void halve_four(const int mode, i64 width, T *pooled, const T *x, T *spread) {
    const Four *top = (const Four *)x, *low = (const Four *)(x + width);
#define EVERY_OTHER(v, i) (Four){v[0][i], v[0][i + 2], v[1][i], v[1][i + 2]}
    const Four a = EVERY_OTHER(top, 0), b = EVERY_OTHER(top, 1);
    const Four c = EVERY_OTHER(low, 0), d = EVERY_OTHER(low, 1);
    const Mask right_above = BEATS(b, a), right_below = BEATS(d, c);
    const Four above = EITHER(right_above, b, a), below = EITHER(right_below, d, c);
    const Mask lower = BEATS(below, above);
    if (mode == MAX) *(Four *)pooled = EITHER(lower, below, above);
    else {
        const Four head = *(Four *)pooled;
        weave(spread, ONLY(~lower & ~right_above, head), ONLY(~lower & right_above, head));
        weave(spread + width, ONLY(lower & ~right_below, head), ONLY(lower & right_below, head));
    }
}

INLINE int halves(Axis a) { return a.kernel == 2 && a.stride == 2 && !a.padding && a.size == 2 * a.count; }

INLINE void pool(const int mode, const Work *work, i64 begin, i64 end) {
    const Pooling s = *(const Pooling *)work->n;
    const i64 volume = s.d.size * s.h.size * s.w.size, windows = s.d.count * s.h.count * s.w.count;
    const int is_grad = mode == MAX_GRAD || mode == MEAN_GRAD;
    T **p = (T **)work->p, *pooled = p[!is_grad], *x = p[is_grad], *spread = p[mode == MAX_GRAD ? 2 : 1];
    if (mode <= MAX_GRAD && s.d.size * s.d.kernel == 1 && halves(s.h) && halves(s.w) && s.w.count >= 4) {
        for (i64 row = begin * s.h.count; row < end * s.h.count; row++)
            for (i64 next = 0; next < s.w.count; next += 4) {
                const i64 k = least(next, s.w.count - 4), at = 2 * (row * s.w.size + k);
                halve_four(mode, s.w.size, pooled + row * s.w.count + k, x + at, spread + at);
            }
        return;
    }
    for (i64 plane = begin; plane < end; plane++) {
        if (is_grad) memset(spread + plane * volume, 0, volume * sizeof(T));
        pool_plane(mode, s, pooled + plane * windows, x + plane * volume, spread + plane * volume);
    }
}

#define ROUTINE(name, mode) \
    static void name##_part(const Work *work, i64 begin, i64 end) { pool(mode, work, begin, end); } \
    void name(Parallel *parallel, char **p, const i64 *arguments) { \
        const Pooling *s = (const Pooling *)arguments; \
        const i64 cost = 10 * s->planes * s->d.size * s->h.size * s->w.size; \
        parallel(name##_part, &(Work){p, arguments, 0}, s->planes, cost); \
    }

ROUTINE(max_pool, MAX)
ROUTINE(max_pool_grad, MAX_GRAD)
ROUTINE(avg_pool, MEAN)
ROUTINE(avg_pool_grad, MEAN_GRAD)
