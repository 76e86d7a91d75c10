/* Noise, fused with the draw: Threefry-2x32 with 20 rounds (Salmon et al. 2011), then Box-Muller. */
#include "kernel.h"

enum { HALF = BLOCK / 2, STRIDE = HALF / WAYS, CACHE_LINE = 16, ARRAYS = 4 };

/* Each round waits for the one before, so several counters take turns to keep the CPU busy. */
#define MIX(r) EACH_WAY a[w] += b[w], b[w] = (b[w] << r | b[w] >> (32 - r)) ^ a[w];
#define ODD_ROUNDS MIX(13) MIX(15) MIX(26) MIX(6)
#define EVEN_ROUNDS MIX(17) MIX(29) MIX(16) MIX(24)
#define ADD_KEYS(first, second) EACH_WAY a[w] += first, b[w] += second;

INLINE void threefry(uint32_t a[WAYS], uint32_t b[WAYS], uint64_t key) {
    uint32_t k0 = (uint32_t)key, k1 = (uint32_t)(key >> 32), k2 = k0 ^ k1 ^ 0x1bd11bdau;
    ADD_KEYS(k0, k1)
    ODD_ROUNDS ADD_KEYS(k1, k2 + 1)
    EVEN_ROUNDS ADD_KEYS(k2, k0 + 2)
    ODD_ROUNDS ADD_KEYS(k0, k1 + 3)
    EVEN_ROUNDS ADD_KEYS(k1, k2 + 4)
    ODD_ROUNDS ADD_KEYS(k2, k0 + 5)
}

/* Arithmetic and memory each take about as long, so every loop below fetches a few more lines of
 * a block's arrays, in step with its share of the time. */
typedef struct {
    const float *arrays[ARRAYS];
    int done;
} Fetcher;

INLINE void fetch(Fetcher *fetcher, int lines) {
    for (int line = 0; line < lines; line++, fetcher->done += CACHE_LINE)
        _Pragma("GCC unroll 4") for (int array = 0; array < ARRAYS; array++)
            __builtin_prefetch(fetcher->arrays[array] + fetcher->done);
}

/* Runs the body for each `i` below `length`, and fetches `lines` before every `span` of them. */
#define WHILE_FETCHING(lines, span, length)                                            \
    for (int first = 0; first < length && (fetch(fetcher, lines), 1); first += span)   \
        INDEPENDENT for (int i = first; i < first + span; i++)

INLINE void normal_block(float noise[restrict BLOCK], uint64_t key, uint32_t block,
                         Fetcher *fetcher) {
    uint32_t radial[HALF], angular[HALF];
    for (int first = 0; first < STRIDE; first += LANES) {
        fetch(fetcher, 3);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
            int i = first + lane;
            uint32_t a[WAYS], b[WAYS];
            EACH_WAY a[w] = i + w * STRIDE, b[w] = block;
            threefry(a, b, key);
            EACH_WAY radial[i + w * STRIDE] = a[w], angular[i + w * STRIDE] = b[w];
        }
    }
    WHILE_FETCHING(1, 64, HALF) noise[i] = logarithm(((int32_t)(radial[i] >> 1) + 0.5f) * 0x1p-31f);
    WHILE_FETCHING(1, 32, HALF) {
        float radius = sqrtf(-2 * noise[i]);
        /* An angle within pi/2 of zero keeps the series short; a spare bit mirrors it. */
        float t = (int32_t)(angular[i] | 1) * (1.57079633f * 0x1p-31f), t2 = t * t, t4 = t2 * t2;
        float sine = (1 - t2 * (1 / 6.f)) + t4 * ((1 / 120.f - t2 * (1 / 5040.f))
                     + t4 * (1 / 362880.f - t2 * (1 / 39916800.f)));
        float cosine = (1 - t2 * 0.5f) + t4 * ((1 / 24.f - t2 * (1 / 720.f))
                       + t4 * (1 / 40320.f - t2 * (1 / 3628800.f)));
        noise[i] = radius * t * sine;
        noise[HALF + i] = from_bits(to_bits(radius * cosine) ^ angular[i] << 31);
    }
}

/* `offset` and the fetcher's arrays point at a block. The others are whole arrays. */
VECTORISED void draw_block(float *restrict offset, float *restrict weight, const float *mean,
                           const float *log_std, const float *given, uint64_t key, int64_t start,
                           int length, Fetcher to_fetch) {
    float fresh[BLOCK];
    Fetcher *fetcher = &to_fetch;
    if (!given) normal_block(fresh, key, (uint32_t)(start / BLOCK), fetcher);
    const float *noise = given ? given + start : fresh;
    if (!log_std) {
        memcpy(offset, noise, length * sizeof(float));
        return;
    }
    int whole = mean ? length - length % 64 : 0;
    WHILE_FETCHING(1, 64, whole) {
        offset[i] = noise[i] * exponential(log_std[start + i]);
        weight[start + i] = mean[start + i] + offset[i];
    }
    for (int i = whole; i < length; i++) offset[i] = noise[i] * exponential(log_std[start + i]);
    for (int i = whole; mean && i < length; i++) weight[start + i] = mean[start + i] + offset[i];
}

/* offset = std * noise and weight = mean + offset. All but `offset` may be null: then the noise
 * comes from `key`, the std is 1, and there is no weight. */
void bayesnn_draw(float *offset, float *weight, const float *mean, const float *log_std,
                  const float *noise, uint64_t key, int64_t size, int threads) {
    prefer_huge_pages(offset, size), prefer_huge_pages(weight, size);
    FOR_EACH_BLOCK {
        Fetcher fetcher = {{log_std, mean, weight, offset}, 0};
        for (int array = 0; array < ARRAYS; array++)
            fetcher.arrays[array] = (fetcher.arrays[array] ? fetcher.arrays[array] : offset) + start;
        draw_block(offset + start, weight, mean, log_std, noise, key, start,
                   block_length(start, size), fetcher);
    }
}

/* It shares `draw_block` with `bayesnn_draw`, so that both give the same bits. */
void draw_after_update(float *weight, const float *mean, const float *log_std, const float *grad,
                       uint64_t key, int64_t start, int length) {
    float offset[BLOCK];
    int64_t next = start + length;
    Fetcher fetcher = {{log_std + next, mean + next, weight + next, grad + next}, 0};
    draw_block(offset, weight, mean, log_std, NULL, key, start, length, fetcher);
}

/* The bare generator, for known-answer tests. */
void bayesnn_threefry(uint32_t words[2], uint64_t key) {
    uint32_t a[WAYS] = {words[0]}, b[WAYS] = {words[1]};
    threefry(a, b, key);
    words[0] = a[0], words[1] = b[0];
}
