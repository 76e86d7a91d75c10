/* What the kernel's loops share. They are plain C that the compiler vectorises.
 *
 * Work is cut into fixed blocks, and a block's result depends on its index alone, so every thread
 * count gives the same bits.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

enum { BLOCK = 1024, LANES = 16, WAYS = 4, MIN_THREADED = 32 * BLOCK, AHEAD = 256 };

/* The loader picks among the clones, by the CPU that it finds. */
#if !defined(__x86_64__) || !defined(__GLIBC__)
#define VECTORISED static
#elif __GNUC__ >= 12 /* These levels add FMA. */
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"))) static
#else
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default"))) static
#endif
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep") /* The loop's arrays do not overlap. */
#endif
#define EACH_WAY _Pragma("GCC unroll 4") for (int w = 0; w < WAYS; w++)
#define FOR_EACH_BLOCK                                                                 \
    _Pragma("omp parallel for num_threads(threads) if (size >= MIN_THREADED)")         \
    for (int64_t start = 0; start < size; start += BLOCK)

/* Runs the body for each `i` below `length` and its `lane`, and fetches the bracketed `arrays`
 * ahead of it. The CPU's own prefetcher stops at every page, and falls behind on so many. */
#define UNBRACKETED(...) __VA_ARGS__
#define EACH_VALUE(length, arrays, ...)                                                \
    const float *const fetched[] = {UNBRACKETED arrays};                               \
    int done = 0;                                                                      \
    for (; done + LANES <= length; done += LANES) {                                    \
        _Pragma("GCC unroll 8") for (size_t a = 0; a < sizeof fetched / sizeof *fetched; a++) \
            __builtin_prefetch(fetched[a] + done + AHEAD);                             \
        INDEPENDENT _Pragma("GCC unroll 1")                                            \
        for (int lane = 0, i = done; lane < LANES; lane++, i++) __VA_ARGS__            \
    }                                                                                  \
    INDEPENDENT for (int lane = 0, i = done; i < length; lane++, i++) __VA_ARGS__

INLINE int block_length(int64_t start, int64_t size) {
    return size - start < BLOCK ? (int)(size - start) : BLOCK;
}

enum { PARTS = 64 };

/* Returns the sum of `block_value` over the blocks, added in an order that `size` alone decides. */
#define RETURN_SUM(block_value)                                                        \
    double sums[PARTS] = {0}, total = 0;                                               \
    int64_t span = (size / BLOCK / PARTS + 1) * BLOCK;                                 \
    int parts = (int)((size + span - 1) / span);                                       \
    _Pragma("omp parallel for num_threads(threads) if (size >= MIN_THREADED)")         \
    for (int part = 0; part < parts; part++)                                           \
        for (int64_t start = part * span; start < (part + 1) * span && start < size; start += BLOCK) \
            sums[part] += block_value;                                                 \
    for (int part = 0; part < parts; part++) total += sums[part];                      \
    return total

INLINE double lane_sum(const float lanes[LANES]) {
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

/* From 32 MiB, glibc maps each array afresh, and faulting it in costs more than filling it. */
INLINE void prefer_huge_pages(float *array, int64_t size) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 1 << 21, first = ((uintptr_t)array + page - 1) & -page;
    if (array && size >= 1 << 23)
        madvise((void *)first, ((uintptr_t)(array + size) & -page) - first, MADV_HUGEPAGE);
#endif
}

/* One block of a draw, for an update. Meanwhile it fetches the next block of the four arrays. */
void draw_after_update(float *weight, const float *mean, const float *log_std, const float *grad,
                       uint64_t key, int64_t start, int length);

/* ---- Elementary functions. libm's are calls, which stop a loop from being vectorised. ---- */

INLINE float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE uint32_t to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

/* exp(x) = 2^n exp(r) with |r| <= ln(2)/2, where a minimax polynomial is within 1.1e-7. */
INLINE float exponential(float x) {
    const float round_to_exponent = 0x1.8p23f + 127; /* adding it leaves n + 127 in the low bits */
    x = x < -88 ? -88 : x; /* At these ends, 2^n is 0 and infinity. NaN passes through. */
    x = x > 89 ? 89 : x;
    float shifted = x * 1.44269504f + round_to_exponent, n = shifted - round_to_exponent;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 0.499992316f + r * (0.166671146f + r * (0.0418901463f + r * 0.0083125208f));
    return (1 + r * (1 + r * tail)) * from_bits(to_bits(shifted) << 23);
}

/* log(x) = n ln(2) + 2 atanh((m - 1) / (m + 1)) with m within sqrt(2) of 1, for normal x > 0. */
INLINE float logarithm(float x) {
    int32_t n = (int32_t)(to_bits(x) - 0x3f3504f3u) >> 23;
    float m = from_bits(to_bits(x) - ((uint32_t)n << 23));
    float s = (m - 1) / (m + 1), s2 = s * s;
    return n * 0.69314718f + s * (2 + s2 * (2 / 3.f + s2 * (2 / 5.f + s2 * (2 / 7.f))));
}
