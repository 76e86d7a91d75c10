/* The moments of a Gaussian's positive part, in one pass. */
#include "kernel.h"

VECTORISED void rectify_block(float *restrict new_mean, float *restrict new_variance,
                              float *restrict slope, const float *mean, const float *variance,
                              int length) {
    for (int i = 0; i < length; i++) {
        float std = sqrtf(variance[i] + 1e-18f), a = fabsf(mean[i]) / std;
        a = a > 5 ? 5 : a; /* This avoids slow denormals. NaN passes through. */
        /* The tail beyond a, within 7.5e-8 (Abramowitz and Stegun 26.2.17), and its mean excess. */
        float density = 0.39894228f * exponential(-0.5f * a * a), t = 1 / (1 + 0.2316419f * a);
        float series = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
        float tail = density * t * (0.31938153f + t * (-0.356563782f + t * series));
        float excess = density - a * tail, chance = mean[i] > 0 ? 1 - tail : tail;
        float kept = chance - excess * (a + excess);
        slope[i] = chance;
        new_mean[i] = (mean[i] > 0 ? mean[i] : 0) + std * excess;
        new_variance[i] = kept * variance[i];
    }
}

void bayesnn_rectify(float *new_mean, float *new_variance, float *slope, const float *mean,
                     const float *variance, int64_t size, int threads) {
    FOR_EACH_BLOCK
        rectify_block(new_mean + start, new_variance + start, slope + start, mean + start,
                      variance + start, block_length(start, size));
}
