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

/* The structs that end in Job are filled in by `../updates.py`. Every field takes 8 bytes. */

typedef struct {
    int64_t size;
    float *mean, *log_std;
    const float *mean_grad, *log_std_grad; /* A null one counts as zeros. */
    const float *centre;                   /* Likewise. It is added to `prior_mean`. */
    float *weight;                         /* Null, or the draw whose gradient `mean_grad` is. */
    double prior_mean, prior_std;
    int64_t next_key; /* Unless it is negative, the next draw overwrites `weight`. */
} PosteriorJob;

/* One block of a posterior. */
typedef struct {
    float *mean, *log_std;
    const float *mean_grad, *log_std_grad, *centre, *weight;
    float prior_mean, prior_precision, prior_log_std;
    int has_draw;
} Block;

INLINE const float *or_zeros(const float *array, int64_t start) {
    static const float zeros[BLOCK + AHEAD];
    return array ? array + start : zeros;
}

INLINE Block block_of(const PosteriorJob *job, int64_t start) {
    float std = job->prior_std;
    return (Block){job->mean + start, job->log_std + start, or_zeros(job->mean_grad, start),
                   or_zeros(job->log_std_grad, start), or_zeros(job->centre, start),
                   (job->weight ? job->weight : job->mean) + start,
                   job->prior_mean, 1 / std / std, logf(std), job->weight != NULL};
}

/* A draw's offset from the mean is its derivative by the log std. */
INLINE float log_std_grad_at(Block q, int i) {
    float offset = q.weight[i] - q.mean[i], through_draw = q.mean_grad[i] * offset;
    return q.log_std_grad[i] + (q.has_draw ? through_draw : 0);
}

/* Draws a block that was just updated, and so is still in the cache. */
INLINE void draw_next(const PosteriorJob *job, int64_t start, int length) {
    if (job->next_key >= 0)
        draw_after_update(job->weight, job->mean, job->log_std, job->mean_grad, job->next_key,
                          start, length);
}

/* The KL's slopes at one weight, and twice its value. */
typedef struct {
    float by_mean, by_log_std, variance_ratio, twice;
} KL;

INLINE KL kl_at(Block q, int i) {
    float shift = q.mean[i] - q.centre[i] - q.prior_mean, slope = shift * q.prior_precision;
    float log_ratio = 2 * (q.log_std[i] - q.prior_log_std), ratio = exponential(log_ratio);
    return (KL){slope, ratio - 1, ratio, shift * slope + (ratio - 1 - log_ratio)};
}

/* ---- Adam ---- */

typedef struct {
    float *step, *first, *second;
    double kl_weight, lr, beta1, beta2, eps;
} AdamTensorJob;

typedef struct {
    PosteriorJob posterior;
    AdamTensorJob mean, log_std;
} AdamJob;

typedef struct {
    float *first, *second;
    float kl_weight, step_size, first_rate, beta2, second_rate, root_scale, eps;
} Adam;

static Adam count_step(AdamTensorJob job) {
    double step = ++*job.step;
    return (Adam){job.first, job.second, job.kl_weight, job.lr / (1 - pow(job.beta1, step)),
                  1 - job.beta1, job.beta2, 1 - job.beta2, 1 / sqrt(1 - pow(job.beta2, step)),
                  job.eps};
}

INLINE float adam_change(Adam adam, int i, float data_grad, float kl_slope) {
    float grad = data_grad + adam.kl_weight * kl_slope;
    float first = adam.first[i] += adam.first_rate * (grad - adam.first[i]);
    float second = adam.second[i] = adam.beta2 * adam.second[i] + adam.second_rate * grad * grad;
    return adam.step_size * first / (sqrtf(second) * adam.root_scale + adam.eps);
}

VECTORISED double adam_block(const PosteriorJob *job, Adam of_mean, Adam of_log_std,
                             int64_t start) {
    Block q = block_of(job, start);
    of_mean.first += start, of_mean.second += start;
    of_log_std.first += start, of_log_std.second += start;
    int length = block_length(start, job->size);
    float sums[LANES] = {0};
    unsigned mode = flush_denormals();
    EACH_VALUE(length, (q.mean, q.log_std, q.mean_grad, job->weight ? q.weight : q.log_std_grad,
                        of_mean.first, of_mean.second, of_log_std.first, of_log_std.second), {
        KL kl = kl_at(q, i);
        sums[lane] += kl.twice;
        float log_std_grad = log_std_grad_at(q, i);
        q.mean[i] -= adam_change(of_mean, i, q.mean_grad[i], kl.by_mean);
        q.log_std[i] -= adam_change(of_log_std, i, log_std_grad, kl.by_log_std);
    })
    restore_denormals(mode);
    draw_next(job, start, length);
    return 0.5 * lane_sum(sums);
}

static double adam(const AdamJob *job, int threads) {
    Adam of_mean = count_step(job->mean), of_log_std = count_step(job->log_std);
    int64_t size = job->posterior.size;
    RETURN_SUM(adam_block(&job->posterior, of_mean, of_log_std, start));
}

/* Updates the posteriors, and returns their KL from before the update. */
double bayesnn_adam(const AdamJob *jobs, int64_t count, int threads) {
    double kl = 0;
    for (int64_t i = 0; i < count; i++) kl += adam(jobs + i, threads);
    return kl;
}

/* ---- The natural gradient, which `reference.natural_step` explains ---- */

typedef struct {
    PosteriorJob posterior;
    float *mean_step, *log_std_step, *average;
    double kl_weight, scale, lr, rho, momentum, clip, warmup_rate, warmup_below;
} NaturalJob;

INLINE float clamp(float x, float low, float high) { /* NaN passes through. */
    x = x > high ? high : x;
    return x < low ? low : x;
}

VECTORISED double natural_block(const NaturalJob *job, int64_t start) {
    Block q = block_of(&job->posterior, start);
    int length = block_length(start, job->posterior.size);
    float sums[LANES] = {0}, *average = job->average + start, average_rate = 1 - job->momentum;
    float kl_weight = job->kl_weight, lr = job->lr, clip = job->clip;
    float scale = job->scale, reach = job->scale / q.prior_precision;
    float rho = job->rho, warmup_rate = job->warmup_rate, warmup_below = job->warmup_below;
    unsigned mode = flush_denormals();
    EACH_VALUE(length, (q.mean, q.log_std, q.mean_grad, q.log_std_grad, q.weight, average), {
        KL kl = kl_at(q, i);
        sums[lane] += kl.twice;
        float error = scale * (log_std_grad_at(q, i) + kl_weight * kl.by_log_std);
        float extra_rate = warmup_rate * clamp(warmup_below - q.log_std[i], 0, 1);
        float u = rho * error + extra_rate * clamp(error, -1, 1);
        float growth = 1 + u + 0.5f * u * u;
        q.log_std[i] -= 0.5f * logarithm(growth) + 0 * growth; /* `logarithm` would hide a NaN. */
        average[i] += average_rate * (q.mean_grad[i] - average[i]);
        float move = (average[i] + kl_weight * kl.by_mean) * (reach * kl.variance_ratio / growth);
        q.mean[i] -= lr * clamp(move, -clip, clip);
    })
    restore_denormals(mode);
    draw_next(&job->posterior, start, length);
    return 0.5 * lane_sum(sums);
}

static double natural(const NaturalJob *job, int threads) {
    int64_t size = job->posterior.size;
    ++*job->mean_step, ++*job->log_std_step;
    RETURN_SUM(natural_block(job, start));
}

/* Updates the posteriors, and returns their KL from before the update. */
double bayesnn_natural(const NaturalJob *jobs, int64_t count, int threads) {
    double kl = 0;
    for (int64_t i = 0; i < count; i++) kl += natural(jobs + i, threads);
    return kl;
}
