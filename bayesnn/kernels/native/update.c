/* The optimisers' steps. Each adds the Gaussian KL's gradient and sums the KL, in the same pass. */
#include "kernel.h"

/* A weight that no data reaches decays to denormal numbers, each of which costs a hundred cycles. */
#ifdef __x86_64__
#include <xmmintrin.h>
INLINE unsigned flush_denormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
INLINE void restore_denormals(unsigned before) { _mm_setcsr(before); }
#else
INLINE unsigned flush_denormals(void) { return 0; }
INLINE void restore_denormals(unsigned before) { (void)before; }
#endif

static const float ZEROS[BLOCK];

/* This block of an array, where a null array stands for zeros. */
INLINE const float *or_zeros(const float *array, int64_t start) {
    return array ? array + start : ZEROS;
}

/* Each prior mean is `mean` plus its entry in the optional array `centre`. */
typedef struct {
    const float *centre;
    float mean, precision, log_std;
} Prior;

INLINE Prior prior_of(const float *centre, float mean, float std) {
    return (Prior){centre, mean, 1 / std / std, logf(std)};
}

/* ---- Adam ---- */

typedef struct {
    float *value, *first, *second;
    const float *grad;
    float kl_weight, step_size, first_rate, beta2, second_rate, root_scale, eps;
} Adam;

INLINE float adam_change(Adam adam, float *first, float *second, float grad) {
    *first += adam.first_rate * (grad - *first);
    *second = adam.beta2 * *second + adam.second_rate * grad * grad;
    return adam.step_size * *first / (sqrtf(*second) * adam.root_scale + adam.eps);
}

VECTORISED double adam_block(Adam adam, Prior prior, int is_mean, int64_t start, int length) {
    float terms[BLOCK], *value = adam.value + start;
    float *first = adam.first + start, *second = adam.second + start;
    const float *grad = or_zeros(adam.grad, start), *centre = or_zeros(prior.centre, start);
    unsigned mode = flush_denormals();
    if (is_mean) {
        INDEPENDENT for (int i = 0; i < length; i++) {
            float shift = value[i] - centre[i] - prior.mean, slope = shift * prior.precision;
            terms[i] = shift * slope;
            value[i] -= adam_change(adam, first + i, second + i, grad[i] + adam.kl_weight * slope);
        }
    } else {
        INDEPENDENT for (int i = 0; i < length; i++) {
            float log_ratio = 2 * (value[i] - prior.log_std), slope = exponential(log_ratio) - 1;
            terms[i] = slope - log_ratio;
            value[i] -= adam_change(adam, first + i, second + i, grad[i] + adam.kl_weight * slope);
        }
    }
    restore_denormals(mode);
    return 0.5 * block_sum(terms, length);
}

/* Updates a mean or a log std, and returns its share of the KL from before the update. */
double bayesnn_adam(float *value, float *first, float *second, const float *grad,
                    const float *centre, int is_mean, double prior_mean, double prior_std,
                    double kl_weight, double step, double lr, double beta1, double beta2,
                    double eps, int64_t size, int threads) {
    Prior prior = prior_of(centre, prior_mean, prior_std);
    Adam adam = {value, first, second, grad, kl_weight, lr / (1 - pow(beta1, step)),
                 1 - beta1, beta2, 1 - beta2, 1 / sqrt(1 - pow(beta2, step)), eps};
    RETURN_SUM(adam_block(adam, prior, is_mean, start, block_length(start, size)));
}

/* ---- The natural gradient. `reference.natural_step` explains it. ---- */

typedef struct {
    float *mean, *log_std, *average;
    const float *mean_grad, *log_std_grad;
    float kl_weight, scale, lr, rho, average_rate, clip;
} Natural;

VECTORISED double natural_block(Natural step, Prior prior, int64_t start, int length) {
    float terms[BLOCK], *mean = step.mean + start, *log_std = step.log_std + start;
    float *average = step.average + start, reach = step.scale / prior.precision;
    const float *mean_grad = or_zeros(step.mean_grad, start);
    const float *log_std_grad = or_zeros(step.log_std_grad, start);
    const float *centre = or_zeros(prior.centre, start);
    unsigned mode = flush_denormals();
    INDEPENDENT for (int i = 0; i < length; i++) {
        float shift = mean[i] - centre[i] - prior.mean, slope = shift * prior.precision;
        float log_ratio = 2 * (log_std[i] - prior.log_std), ratio = exponential(log_ratio);
        terms[i] = shift * slope + (ratio - 1 - log_ratio);
        float u = step.rho * step.scale * (log_std_grad[i] + step.kl_weight * (ratio - 1));
        float growth = 1 + u + 0.5f * u * u;
        log_std[i] -= 0.5f * logarithm(growth) + 0 * growth; /* `logarithm` would hide a NaN. */
        average[i] += step.average_rate * (mean_grad[i] - average[i]);
        float move = (average[i] + step.kl_weight * slope) * reach * ratio / growth;
        move = move > step.clip ? step.clip : move;
        mean[i] -= step.lr * (move < -step.clip ? -step.clip : move);
    }
    restore_denormals(mode);
    return 0.5 * block_sum(terms, length);
}

/* Updates a posterior, and returns its KL from before the update. */
double bayesnn_natural(float *mean, float *log_std, float *average, const float *mean_grad,
                       const float *log_std_grad, const float *centre, double prior_mean,
                       double prior_std, double kl_weight, double scale, double lr, double rho,
                       double momentum, double clip, int64_t size, int threads) {
    Prior prior = prior_of(centre, prior_mean, prior_std);
    Natural step = {mean, log_std, average, mean_grad, log_std_grad,
                    kl_weight, scale, lr, rho, 1 - momentum, clip};
    RETURN_SUM(natural_block(step, prior, start, block_length(start, size)));
}
