/* Combining elements, with the results that NumPy gives. */
#include "pump.h"

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

/* `out` is `a`, `b` or apart from both, and none need be aligned. */
#define EACH(name, result)                                             \
    {                                                                  \
        typedef name element __attribute__((aligned(1)));              \
        for (size_t i = 0; i < count; i++) {                           \
            element x = ((const element *)a)[i];                       \
            element y = ((const element *)b)[i];                       \
            ((element *)out)[i] = result;                              \
        }                                                              \
        return;                                                        \
    }

#define INTEGERS(bits)                                                             \
    switch (op) {                                                                  \
    case PRODUCT: EACH(uint##bits##_t, 1u * x * y)                                 \
    case AND: EACH(uint##bits##_t, x & y)                                          \
    case OR: EACH(uint##bits##_t, x | y)                                           \
    case XOR: EACH(uint##bits##_t, x ^ y)                                          \
    case MIN:                                                                      \
        if (is_signed)                                                             \
            EACH(int##bits##_t, x < y ? x : y)                                     \
        EACH(uint##bits##_t, x < y ? x : y)                                        \
    case MAX:                                                                      \
        if (is_signed)                                                             \
            EACH(int##bits##_t, x > y ? x : y)                                     \
        EACH(uint##bits##_t, x > y ? x : y)                                        \
    default: EACH(uint##bits##_t, x + y)                                           \
    }

/* A NaN on either side wins. */
#define REALS(name)                                      \
    switch (op) {                                        \
    case PRODUCT: EACH(name, x * y)                      \
    case MIN: EACH(name, (x < y) | (x != x) ? x : y)     \
    case MAX: EACH(name, (x > y) | (x != x) ? x : y)     \
    default: EACH(name, x + y)                           \
    }

#define COMPLEX_PRODUCT(name)                                                                \
    {                                                                                        \
        typedef struct __attribute__((packed)) { name re, im; } pair;                        \
        EACH(pair, ((pair){x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re}))           \
    }

#define DIVIDED(name)                                       \
    {                                                       \
        typedef name element __attribute__((aligned(1)));   \
        for (size_t i = 0; i < count; i++)                  \
            ((element *)total)[i] /= (name)ranks;           \
        return;                                             \
    }

typedef uint16_t half __attribute__((aligned(1)));

/* Floats of 16 bits are worked on as float32, so many at a time. */
enum { BATCH = 1024 };

INLINE float as_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t as_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float from_float16(uint16_t bits)
{
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t rest = (uint32_t)(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00)
        return as_float(sign | 0x7f800000 | rest);
    if ((bits & 0x7c00) == 0)
        return as_float(sign | as_bits((bits & 0x3ff) * 0x1p-24f));
    return as_float(sign | (rest + 0x38000000));
}

/* To nearest, and ties to even. */
static uint16_t to_float16(float value)
{
    uint32_t sign = as_bits(value) >> 16 & 0x8000;
    uint32_t rest = as_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000)
        return sign | 0x7e00 | (rest >> 13 & 0x3ff);
    if (rest >= 0x47800000)
        return sign | 0x7c00;
    if (rest < 0x38800000) /* subnormal: adding a half rounds at the right bit */
        return sign | (as_bits(as_float(rest) + 0.5f) - 0x3f000000);
    return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}

#ifdef __x86_64__
#define WIDE __attribute__((target("avx2,f16c")))

/* Every processor with AVX2 has F16C. */
static bool has_wide(void)
{
    return __builtin_cpu_supports("avx2");
}

/* These two return how many elements they did. */
WIDE static size_t widen_by_processor(const half *source, float *target, size_t count)
{
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm256_storeu_ps(target + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(source + i))));
    return count & ~(size_t)7;
}

WIDE static size_t narrow_by_processor(const float *source, half *target, size_t count)
{
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(target + i), _mm256_cvtps_ph(_mm256_loadu_ps(source + i), 0));
    return count & ~(size_t)7;
}
#else
#define WIDE
#define has_wide() false
#define widen_by_processor(source, target, count) 0
#define narrow_by_processor(source, target, count) 0
#endif

INLINE void widen(int64_t kind, const half *source, float *target, size_t count)
{
    if (kind == 'V') {
        for (size_t i = 0; i < count; i++)
            target[i] = as_float((uint32_t)source[i] << 16);
        return;
    }
    for (size_t i = has_wide() ? widen_by_processor(source, target, count) : 0; i < count; i++)
        target[i] = from_float16(source[i]);
}

INLINE void narrow(int64_t kind, const float *source, half *target, size_t count)
{
    if (kind == 'V') {
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = as_bits(source[i]);
            uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            target[i] = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded;
        }
        return;
    }
    for (size_t i = has_wide() ? narrow_by_processor(source, target, count) : 0; i < count; i++)
        target[i] = to_float16(source[i]);
}

INLINE void combine_floats(enum op op, const void *a, const void *b, void *out, size_t count)
{
    REALS(float)
}

INLINE void combine_halves(int64_t kind, enum op op, const half *a, const half *b, half *out,
                           size_t count)
{
    float x[BATCH], y[BATCH];
    for (size_t at = 0; at < count; at += BATCH) {
        size_t batch = count - at < BATCH ? count - at : BATCH;
        widen(kind, a + at, x, batch);
        widen(kind, b + at, y, batch);
        combine_floats(op, x, y, x, batch);
        narrow(kind, x, out + at, batch);
    }
}

INLINE void combine_any(struct type type, enum op op, const void *a, const void *b, void *out,
                        size_t count)
{
    if (type.kind == 'c' && op == PRODUCT) {
        if (type.size == 8)
            COMPLEX_PRODUCT(float)
        if (type.size == 16)
            COMPLEX_PRODUCT(double)
        COMPLEX_PRODUCT(long double)
    }
    if (type.kind == 'c') {
        type = (struct type){'f', type.size / 2};
        count *= 2;
    }
    if (type.kind == 'f' || type.kind == 'V') {
        switch (type.size) {
        case 2: combine_halves(type.kind, op, a, b, out, count); return;
        case 4: combine_floats(op, a, b, out, count); return;
        case 8: REALS(double)
        default: REALS(long double)
        }
    }
    if (type.kind == 'b' && op == SUM)
        op = OR;
    bool is_signed = type.kind == 'i';
    switch (type.size) {
    case 1: INTEGERS(8)
    case 2: INTEGERS(16)
    case 4: INTEGERS(32)
    default: INTEGERS(64)
    }
}

WIDE static void combine_wide(struct type type, enum op op, const void *a, const void *b, void *out,
                              size_t count)
{
    combine_any(type, op, a, b, out, count);
}

void combine(struct type type, enum op op, const void *a, const void *b, void *out, size_t count)
{
    if (has_wide())
        combine_wide(type, op, a, b, out, count);
    else
        combine_any(type, op, a, b, out, count);
}

void divide(struct type type, void *total, size_t count, int ranks)
{
    if (type.kind == 'c') { /* in a complex division, an infinity spoils both parts */
        type.size /= 2;
        count *= 2;
    }
    switch (type.size) {
    case 2: break;
    case 4: DIVIDED(float)
    case 8: DIVIDED(double)
    default: DIVIDED(long double)
    }
    float wide[BATCH];
    for (size_t at = 0; at < count; at += BATCH) {
        size_t batch = count - at < BATCH ? count - at : BATCH;
        widen(type.kind, (half *)total + at, wide, batch);
        for (size_t i = 0; i < batch; i++)
            wide[i] /= ranks;
        narrow(type.kind, wide, (half *)total + at, batch);
    }
}
