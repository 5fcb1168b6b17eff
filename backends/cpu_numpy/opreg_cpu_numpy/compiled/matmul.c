/* Matrix products, on NumPy's own BLAS. */

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

#define PRODUCT(T, wide) \
    typedef void Gemm_##T(int, int, int, BlasInt, BlasInt, BlasInt, T, const T *, BlasInt, \
                          const T *, BlasInt, T, T *, BlasInt); \
    typedef void Gemv_##T(int, int, BlasInt, BlasInt, T, const T *, BlasInt, const T *, BlasInt, \
                          T, T *, BlasInt); \
    /* c = a b + beta c, where a is m by k and b is k by n, each once `flip` has transposed it. */ \
    static void product_##T(i64 m, i64 n, i64 k, const T *a, int flip_a, i64 lda, \
                            const T *b, int flip_b, i64 ldb, T beta, T *c, i64 ldc) { \
        if (m == 1 && k > 1) \
            ((Gemv_##T *)host.gemv[wide])(ROW_MAJOR, flip_b ? AS_IS : TRANSPOSED, flip_b ? n : k, \
                flip_b ? k : n, 1, b, ldb, a, flip_a ? lda : 1, beta, c, 1); \
        else \
            ((Gemm_##T *)host.gemm[wide])(ROW_MAJOR, AS_IS + flip_a, AS_IS + flip_b, m, n, k, 1, \
                a, lda, b, ldb, beta, c, ldc); \
    } \
    /* Arguments: m, n, k, each operand's flip and leading size, the number of batch axes, and for \
       each of those, last first, its size and both strides. */ \
    void matmul_##T(Parallel *parallel, char **p, const i64 *n) { \
        const i64 *axes = n + 8; \
        i64 count = 1; \
        for (i64 axis = 0; axis < n[7]; axis++) count *= axes[3 * axis]; \
        for (i64 item = 0; item < count; item++) { \
            const T *a = (T *)p[0], *b = (T *)p[1]; \
            for (i64 axis = 0, rest = item; axis < n[7]; rest /= axes[3 * axis++]) { \
                a += rest % axes[3 * axis] * axes[3 * axis + 1]; \
                b += rest % axes[3 * axis] * axes[3 * axis + 2]; \
            } \
            T *c = (T *)p[2] + item * n[0] * n[1]; \
            if (n[0] == 1) memset(c, 0, n[1] * sizeof(T)); /* Some gemv scale a NaN by zero. */ \
            product_##T(n[0], n[1], n[2], a, n[3], n[4], b, n[5], n[6], 0, c, n[1]); \
        } \
    }

PRODUCT(f32, 0)
PRODUCT(f64, 1)
