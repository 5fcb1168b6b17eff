/* Products of stacks of matrices. routines.py lays the arguments out. */

typedef struct {
    i64 gemm, gemv; /* NumPy's own BLAS functions. */
    i64 m, n, k, a_down, a_across, b_down, b_across, count, rank;
    struct { i64 size, a_stride, b_stride; } axes[]; /* The leading axes, last first. */
} Product;

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112, SMALL_PRODUCT = 1 << 21, BAND = 96 };
typedef void Gemm(int, int, int, BlasInt, BlasInt, BlasInt, T, const T *, BlasInt, const T *,
                  BlasInt, T, T *, BlasInt);
typedef void Gemv(int, int, BlasInt, BlasInt, T, const T *, BlasInt, const T *, BlasInt, T, T *,
                  BlasInt);

static void operands(const Product *s, char **p, i64 item, Matrix *a, Matrix *b, Matrix *c) {
    *a = (Matrix){(T *)p[0], s->a_down, s->a_across};
    *b = (Matrix){(T *)p[1], s->b_down, s->b_across};
    *c = (Matrix){(T *)p[2] + item * s->m * s->n, s->n, 1};
    for (i64 axis = 0; axis < s->rank; item /= s->axes[axis++].size) {
        a->at += item % s->axes[axis].size * s->axes[axis].a_stride;
        b->at += item % s->axes[axis].size * s->axes[axis].b_stride;
    }
}

/* Whether to compute the transposed product, because that moves fewer elements one at a time. */
static int swaps(const Product *s) {
    i64 as_given = s->b_across == 1 ? 0 : s->k * s->n;
    return (s->a_down == 1 ? 0 : s->k * s->m) + s->m * s->n < as_given;
}

static i64 bands_of(const Product *s) {
    return s->count > 1 ? 1 : ((swaps(s) || s->n > s->m ? s->n : s->m) + BAND - 1) / BAND;
}

static void small_products(const Work *work, i64 begin, i64 end) {
    const Product *s = (const Product *)work->n;
    const i64 bands = bands_of(s);
    while (begin < end) {
        const i64 band = begin % bands, taken = least(end - begin, bands - band);
        i64 m = s->m, n = s->n;
        Matrix a, b, c;
        operands(s, work->p, begin / bands, &a, &b, &c);
        if (bands > 1 && (swaps(s) || n > m))
            b = from(b, 0, band * BAND), c = from(c, 0, band * BAND), n = least(taken * BAND, n - band * BAND);
        else if (bands > 1)
            a = from(a, band * BAND, 0), c = from(c, band * BAND, 0), m = least(taken * BAND, m - band * BAND);
        if (swaps(s)) multiply(n, m, s->k, flipped(b), flipped(a), flipped(c), 0);
        else multiply(m, n, s->k, a, b, c, 0);
        begin += taken;
    }
}

void matmul(Parallel *parallel, char **p, const i64 *arguments) {
    const Product *s = (const Product *)arguments;
    const i64 m = s->m, n = s->n, k = s->k;
    if (m > 1 && n > 1 && m * n * k <= SMALL_PRODUCT)
        return parallel(small_products, &(Work){p, arguments, 0}, s->count * bands_of(s), s->count * m * n * k / 2);
    for (i64 item = 0; item < s->count; item++) {
        Matrix a, b, c;
        operands(s, p, item, &a, &b, &c);
        const int flip_a = a.across != 1 || a.down < k, flip_b = b.across != 1 || b.down < n;
        const i64 lda = flip_a ? a.across : a.down, ldb = flip_b ? b.across : b.down;
        if (m == 1) {
            memset(c.at, 0, n * sizeof(T)); /* Some versions of gemv multiply what is there by zero. */
            ((Gemv *)s->gemv)(ROW_MAJOR, flip_b ? AS_IS : TRANSPOSED, flip_b ? n : k, flip_b ? k : n,
                              1, b.at, ldb, a.at, a.across, 0, c.at, 1);
        } else
            ((Gemm *)s->gemm)(ROW_MAJOR, AS_IS + flip_a, AS_IS + flip_b, m, n, k,
                              1, a.at, lda, b.at, ldb, 0, c.at, n);
    }
}
