/* The kernels that work row by row or element by element: RMSNorm, the rotary embedding, SwiGLU, the losses and
   the fixed-point gradient sum. Uses matmul.c's definitions. */
#include <math.h>

#define SIMD _Pragma("omp simd")
/* A parallel, vectorised loop over `count` elements. Its blocks have a fixed size, so the same elements fall to the
   scalar end of the loop on any number of threads. */
#define EACH(i, count) \
    PARALLEL for (long block = 0; block < count; block += 4096) \
        SIMD for (long i = block; i < least(block + 4096, count); i++)

/* Returns e^x, within two units in the last place, in a form that compilers vectorise. NaN stays NaN. */
INLINE float exponential(float x) {
    x = x < -64.f ? -64.f : x > 64.f ? 64.f : x; /* beyond 64, later products would be denormal, and slow */
    /* e^x = 2^n e^r, where n = round(x / ln 2). Adding 1.5 * 2^23 does the rounding, and leaves n in the low bits. */
    union { float value; unsigned bits; } power = {x * 1.44269504f + 12582912.f};
    float n = power.value - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float high = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    power.bits = (power.bits + 127) << 23;
    return (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * high)))) * power.value;
}

/* Returns the sum of a vector's lanes. */
INLINE float across(vector sums) {
    float total = 0;
    UNROLLED for (int l = 0; l < LANES; l++) total += sums[l];
    return total;
}

INLINE float dot(long count, const float *a, const float *b) {
    vector sums = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const vector *)(a + i) * *(const vector *)(b + i);
    float total = across(sums);
    for (; i < count; i++) total += a[i] * b[i];
    return total;
}

INLINE float largest(long count, const float *values) {
    float top = values[0];
    _Pragma("omp simd reduction(max:top)") for (long i = 0; i < count; i++) top = values[i] > top ? values[i] : top;
    return top;
}

INLINE float sum(long count, const float *values) {
    vector sums = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const vector *)(values + i);
    float total = across(sums);
    for (; i < count; i++) total += values[i];
    return total;
}

/* Replaces the values with softmax(scale * values). Returns the log of the softmax's denominator. */
INLINE float softmax(long count, float *restrict values, float scale) {
    float top = largest(count, values);
    for (long i = 0; i < count; i++) values[i] = exponential((values[i] - top) * scale);
    float total = sum(count, values);
    float weight = 1 / total;
    for (long i = 0; i < count; i++) values[i] *= weight;
    return top * scale + logf(total);
}

/* Computes RMSNorm of x[rows][width]. Saves 1 over each row's root mean square in `inverses`, for the backward pass. */
void norm(long rows, long width, const float *x, const float *weight, double eps, float *restrict out,
          float *restrict inverses) {
    PARALLEL for (long t = 0; t < rows; t++) {
        long at = t * width;
        float inverse = inverses[t] = 1 / sqrtf(dot(width, x + at, x + at) / width + (float)eps);
        SIMD for (long i = 0; i < width; i++) out[at + i] = x[at + i] * inverse * weight[i];
    }
}

/* RMSNorm's backward pass. Writes grad_x, and adds to grad_weight unless that is null. */
void norm_backward(long rows, long width, const float *x, const float *weight, const float *inverses, const float *grad,
                   float *restrict grad_x, float *restrict grad_weight) {
    PARALLEL for (long t = 0; t < rows; t++) {
        long at = t * width;
        float inverse = inverses[t];
        SIMD for (long i = 0; i < width; i++) grad_x[at + i] = grad[at + i] * weight[i];
        float pull = dot(width, grad_x + at, x + at) / width * inverse * inverse;
        SIMD for (long i = at; i < at + width; i++) grad_x[i] = (grad_x[i] - x[i] * pull) * inverse;
    }
    for (long t = 0; grad_weight && t < rows; t++)
        for (long i = 0; i < width; i++) grad_weight[i] += grad[t * width + i] * x[t * width + i] * inverses[t];
}

/* Applies the rotary embedding to x[rows][heads][width], given cos and sin[rows][width].
   With `backward`, applies the transposed rotation, which turns the output's gradient into the input's. */
void rotate(long rows, long heads, long width, const float *x, const float *cos, const float *sin, long backward,
            float *restrict out) {
    long half = width / 2;
    float sign = backward ? 1 : -1;
    PARALLEL for (long t = 0; t < rows; t++) {
        const float *own = cos + t * width, *first = sin + t * width + (backward ? half : 0);
        const float *second = sin + t * width + (backward ? 0 : half);
        for (long at = t * heads * width; at < (t + 1) * heads * width; at += width) {
            SIMD for (long i = 0; i < half; i++) out[at + i] = x[at + i] * own[i] + sign * x[at + half + i] * first[i];
            SIMD for (long i = 0; i < half; i++)
                out[at + half + i] = x[at + half + i] * own[half + i] - sign * x[at + i] * second[i];
        }
    }
}

/* Computes out = silu(gate) * up. */
void gate(long count, const float *gate, const float *up, float *restrict out) {
    EACH(i, count) out[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

/* Computes the gradients of `gate` and `up` from `grad`, the gradient of silu(gate) * up. */
void gate_backward(long count, const float *gate, const float *up, const float *grad, float *restrict grad_gate,
                   float *restrict grad_up) {
    EACH(i, count) {
        float sigmoid = 1 / (1 + exponential(-gate[i])), passed = grad[i] * sigmoid;
        grad_up[i] = passed * gate[i];
        grad_gate[i] = passed * up[i] * (1 + gate[i] * (1 - sigmoid));
    }
}

/* Returns the index of the first value that equals `top`. */
INLINE long first_equal(long count, const float *values, float top) {
    long first = 0;
    for (int found = 0; !found && first + 64 < count; first += found ? 0 : 64)
        for (long i = first; i < first + 64; i++) found |= values[i] == top;
    while (first < count - 1 && values[first] != top) first++;
    return first;
}

/* Writes each row's loss and likeliest token, and overwrites its logits with `scale` times their gradient. */
void cross_entropy(long rows, long width, float *logits, const long *targets, double scale, float *losses,
                   long *likeliest) {
    PARALLEL for (long t = 0; t < rows; t++) {
        float *row = logits + t * width, top = largest(width, row), margin = row[targets[t]] - top, factor = scale;
        likeliest[t] = first_equal(width, row, top);
        SIMD for (long i = 0; i < width; i++) row[i] = exponential(row[i] - top);
        double total = 0; /* in an fp32 sum, the largest term would swallow the small ones */
        for (long i = 0; i < width; i += 256) total += sum(least(256, width - i), row + i);
        float weight = factor / total, target = (row[targets[t]] / total - 1) * scale;
        SIMD for (long i = 0; i < width; i++) row[i] *= weight;
        row[targets[t]] = target;
        losses[t] = log(total) - margin;
    }
}

/* Returns the log of the sum of e^(scale * (value - top)). */
INLINE float log_total(long count, const float *values, float top, float scale) {
    double total = 0;
    for (long start = 0; start < count; start += 256) {
        float terms[256];
        long some = least(256, count - start);
        SIMD for (long i = 0; i < some; i++) terms[i] = exponential((values[start + i] - top) * scale);
        total += sum(some, terms);
    }
    return log(total);
}

/* Writes distillation's five figures into results[5][rows], and overwrites the student's logits with `scale` times
   their gradient. torch_ops.py defines them. */
void distillation(long rows, long width, long teacher_width, float *logits, const float *teacher, const long *targets,
                  double temperature, double alpha, double scale, float *results) {
    long shared = least(width, teacher_width);
    float cool = 1 / temperature, of_hard = (1 - alpha) * scale, of_soft = alpha * temperature * scale;
    PARALLEL for (long t = 0; t < rows; t++) {
        float *row = logits + t * width;
        const float *theirs = teacher + t * teacher_width;
        float soft_top = largest(shared, row), their_soft_top = largest(shared, theirs);
        float top = width > shared ? largest(width, row) : soft_top;
        float their_top = teacher_width > shared ? largest(teacher_width, theirs) : their_soft_top;
        float hard = log_total(width, row, top, 1), soft = log_total(shared, row, soft_top, cool);
        float their_soft = log_total(shared, theirs, their_soft_top, cool);
        results[t] = hard - (row[targets[t]] - top);
        results[2 * rows + t] = log_total(teacher_width, theirs, their_top, 1) - (theirs[targets[t]] - their_top);
        results[3 * rows + t] = first_equal(width, row, top) == targets[t];
        results[4 * rows + t] = first_equal(shared, row, soft_top) == first_equal(shared, theirs, their_soft_top);
        double divergence = 0;
        for (long start = 0; start < shared; start += 256) {
            float terms[256];
            long some = least(256, shared - start);
            SIMD for (long i = start; i < start + some; i++) {
                float logprob = (row[i] - soft_top) * cool - soft;
                float their_logprob = (theirs[i] - their_soft_top) * cool - their_soft;
                float their_prob = exponential(their_logprob);
                terms[i - start] = their_logprob < -64.f ? 0 : their_prob * (their_logprob - logprob);
                row[i] = of_hard * exponential(row[i] - top - hard) + of_soft * (exponential(logprob) - their_prob);
            }
            divergence += sum(some, terms);
        }
        for (long i = shared; i < width; i++) row[i] = of_hard * exponential(row[i] - top - hard);
        row[targets[t]] -= of_hard;
        results[rows + t] = divergence;
    }
}

/* Adds round(values * scale) to `total`. A value out of range corrupts the sum; the caller detects and discards it. */
void add_fixed_point(long count, const float *values, double scale, unsigned long *restrict total) {
    EACH(i, count) total[i] += (long)rintf(values[i] * (float)scale);
}

/* Writes total * unit in fp32 over the first half of total's own memory. */
void from_fixed_point(long count, long *total, double unit) {
    float values[1024];
    for (long start = 0; start < count; start += 1024) {
        long some = least(1024, count - start);
        for (long i = 0; i < some; i++) values[i] = (float)total[start + i] * (float)unit;
        memcpy((char *)total + 4 * start, values, 4 * some);
    }
}

/* Writes the sum of round((value * scale)^2) for each slice of `size` values. Each term must be below 2^51. */
void sums_of_squares(long count, long size, const float *values, double scale, long *sums) {
    PARALLEL for (long start = 0; start < count; start += size) {
        long total = 0;
        for (long i = start; i < least(start + size, count); i++) {
            float scaled = values[i] * (float)scale, square = scaled * scaled;
            union { double value; long bits; } whole = {square + 0x1p52}; /* adding 2^52 rounds to an integer */
            total += whole.bits & ((1L << 52) - 1);
        }
        sums[start / size] = total;
    }
}
