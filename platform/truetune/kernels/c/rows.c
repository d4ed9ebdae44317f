/* What a layer does to each row between its matmuls, in one sweep each. Follows matmul.c. */
#include <math.h>

/* e to the x, within two units in the last place, in a form that compilers vectorise. NaN stays NaN. */
INLINE float exponential(float x) {
    x = x < -64.f ? -64.f : x > 64.f ? 64.f : x; /* past that, products would be denormal, which is slow */
    union { float value; unsigned bits; } power = {x * 1.44269504f + 12582912.f}; /* the sum rounds to a whole number */
    float n = power.value - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float high = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    power.bits = (power.bits + 127) << 23;
    return (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * high)))) * power.value;
}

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

/* Each value becomes its softmax at this scale. Returns the log of the softmax's denominator. */
INLINE float softmax(long count, float *restrict values, float scale) {
    float top = values[0];
    _Pragma("omp simd reduction(max:top)") for (long i = 0; i < count; i++) top = values[i] > top ? values[i] : top;
    for (long i = 0; i < count; i++) values[i] = exponential((values[i] - top) * scale);
    vector sums = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const vector *)(values + i);
    float total = across(sums);
    for (; i < count; i++) total += values[i];
    float weight = 1 / total;
    for (i = 0; i < count; i++) values[i] *= weight;
    return top * scale + logf(total);
}

/* RMSNorm. `inverses` keeps each row's factor for the backward pass. */
void norm(long rows, long width, const float *x, const float *weight, double eps, float *restrict out,
          float *restrict inverses) {
    for (long t = 0; t < rows; t++, x += width, out += width) {
        float inverse = inverses[t] = 1 / sqrtf(dot(width, x, x) / width + (float)eps);
        for (long i = 0; i < width; i++) out[i] = x[i] * inverse * weight[i];
    }
}

/* `grad_weight` is null, or zeros to add to. */
void norm_backward(long rows, long width, const float *x, const float *weight, const float *inverses, const float *grad,
                   float *restrict grad_x, float *restrict grad_weight) {
    for (long t = 0; t < rows; t++, x += width, grad += width, grad_x += width) {
        float inverse = inverses[t];
        for (long i = 0; i < width; i++) grad_x[i] = grad[i] * weight[i];
        float pull = dot(width, grad_x, x) / width * inverse * inverse;
        for (long i = 0; i < width; i++) grad_x[i] = (grad_x[i] - x[i] * pull) * inverse;
        if (grad_weight)
            for (long i = 0; i < width; i++) grad_weight[i] += grad[i] * x[i] * inverse;
    }
}

/* The rotary embedding of x[rows][heads][width] by cos and sin[rows][width], or its transpose. */
void rotate(long rows, long heads, long width, const float *x, const float *cos, const float *sin, long backward,
            float *restrict out) {
    long half = width / 2;
    float sign = backward ? 1 : -1;
    for (long t = 0; t < rows; t++, cos += width, sin += width) {
        const float *first = backward ? sin + half : sin, *second = backward ? sin : sin + half;
        for (long h = 0; h < heads; h++, x += width, out += width) {
            for (long i = 0; i < half; i++) out[i] = x[i] * cos[i] + sign * x[half + i] * first[i];
            for (long i = 0; i < half; i++) out[half + i] = x[half + i] * cos[half + i] - sign * x[i] * second[i];
        }
    }
}

/* silu(gate) * up */
void gate(long count, const float *gate, const float *up, float *restrict out) {
    for (long i = 0; i < count; i++) out[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

void gate_backward(long count, const float *gate, const float *up, const float *grad, float *restrict grad_gate,
                   float *restrict grad_up) {
    for (long i = 0; i < count; i++) {
        float sigmoid = 1 / (1 + exponential(-gate[i])), passed = grad[i] * sigmoid;
        grad_up[i] = passed * gate[i];
        grad_gate[i] = passed * up[i] * (1 + gate[i] * (1 - sigmoid));
    }
}

/* total += round(values * scale). A value out of range adds nonsense, and the caller then discards the sum. */
void add_fixed_point(long count, const float *values, double scale, unsigned long *restrict total) {
    for (long i = 0; i < count; i++) total[i] += (long)rintf(values[i] * (float)scale);
}
