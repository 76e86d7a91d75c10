/* The KL terms and their gradients, in one pass each. */
#include "kernel.h"

INLINE double block_sum(float terms[BLOCK], int length) {
    float lanes[LANES] = {0};
    memset(terms + length, 0, (BLOCK - length) * sizeof(float));
    for (int i = 0; i < BLOCK; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += terms[i + lane];
    return lane_sum(lanes);
}

VECTORISED double gaussian_kl_block(const float *mean, const float *log_std, int length,
                                    float prior_mean, float prior_std) {
    float terms[BLOCK], scale = 1 / prior_std, prior_log_std = logf(prior_std);
    for (int i = 0; i < length; i++) {
        float z = (mean[i] - prior_mean) * scale, log_ratio = 2 * (log_std[i] - prior_log_std);
        terms[i] = z * z + (exponential(log_ratio) - 1 - log_ratio);
    }
    return 0.5 * block_sum(terms, length);
}

VECTORISED void gaussian_kl_grad_block(float *restrict mean_grad, float *restrict log_std_grad,
                                       const float *mean, const float *log_std, int length,
                                       float prior_mean, float prior_std, float grad) {
    float slope = grad / prior_std / prior_std, prior_log_std = logf(prior_std);
    for (int i = 0; i < length; i++) {
        mean_grad[i] = (mean[i] - prior_mean) * slope;
        log_std_grad[i] = (exponential(2 * (log_std[i] - prior_log_std)) - 1) * grad;
    }
}

VECTORISED double mixture_energy_block(float *restrict slope, const float *weight, int length,
                                       float pi, float std1, float std2) {
    const float log_sqrt_2pi = 0.91893853f;
    float terms[BLOCK], precision1 = 1 / std1 / std1, precision2 = 1 / std2 / std2;
    float peak1 = logf(pi / std1) - log_sqrt_2pi, peak2 = logf((1 - pi) / std2) - log_sqrt_2pi;
    for (int i = 0; i < length; i++) {
        float half_square = 0.5f * weight[i] * weight[i];
        float log1 = peak1 - precision1 * half_square, log2 = peak2 - precision2 * half_square;
        float odds = exponential(-fabsf(log1 - log2)); /* of the less likely component */
        float precision = log1 > log2 ? precision1 + odds * precision2
                                      : precision2 + odds * precision1;
        terms[i] = -(log1 > log2 ? log1 : log2) - logarithm(1 + odds);
        slope[i] = weight[i] * precision / (1 + odds);
    }
    return block_sum(terms, length);
}

double bayesnn_gaussian_kl(const float *mean, const float *log_std, float prior_mean,
                           float prior_std, int64_t size, int threads) {
    RETURN_SUM(gaussian_kl_block(mean + start, log_std + start, block_length(start, size),
                                 prior_mean, prior_std));
}

void bayesnn_gaussian_kl_grad(float *mean_grad, float *log_std_grad, const float *mean,
                              const float *log_std, float prior_mean, float prior_std, float grad,
                              int64_t size, int threads) {
    prefer_huge_pages(mean_grad, size), prefer_huge_pages(log_std_grad, size);
    FOR_EACH_BLOCK gaussian_kl_grad_block(mean_grad + start, log_std_grad + start, mean + start,
                                          log_std + start, block_length(start, size), prior_mean,
                                          prior_std, grad);
}

double bayesnn_mixture_energy(float *slope, const float *weight, float pi, float std1, float std2,
                              int64_t size, int threads) {
    RETURN_SUM(mixture_energy_block(slope + start, weight + start, block_length(start, size), pi,
                                    std1, std2));
}
