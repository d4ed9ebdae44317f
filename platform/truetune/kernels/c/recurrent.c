/* The layers of linear attention, as in Qwen3.5: the gated delta rule, and the short convolution before it. Uses the
   definitions of the files before it.

   In the delta rule, each head of each row has a state[keys][values], which starts at zero. For each token:
       state *= e^gate;  change = beta * (value - state.T key);  state += key change.T;  out = state.T query
   Queries and keys are [rows][length][heads][keys], values and outputs [rows][length][heads][values], and gates and
   betas [rows][length][heads]. */

#define COLUMNS 64 /* of a state at a time, which then stay in the L1 cache */
#define SEGMENT 8 /* the backward pass makes the states of so many tokens again at a time */

/* Returns how many floats of scratch each thread needs. */
long delta_rule_scratch(long length, long keys) { return (length / SEGMENT + SEGMENT + 3) * keys * COLUMNS; }

/* As `dot`, with a quicker sum of the lanes, since there is one for each row of a state. A null b is all ones. */
INLINE float short_dot(long count, const float *a, const float *b) {
    typedef float quarter __attribute__((vector_size(16)));
    union { vector whole; quarter parts[LANES / 4]; } sums = {{0}};
    long i = 0;
    for (; i + LANES <= count; i += LANES)
        sums.whole += *(const vector *)(a + i) * (b ? *(const vector *)(b + i) : (vector){0} + 1);
    quarter four = sums.parts[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) four += sums.parts[part];
    float total = (four[0] + four[2]) + (four[1] + four[3]);
    for (; i < count; i++) total += a[i] * (b ? b[i] : 1);
    return total;
}

/* Computes sums[values] = state.T weights. Four vectors of columns at a time stay in registers. */
INLINE void weigh_rows(long keys, long values, const float *state, const float *weights, float *restrict sums) {
    long j = 0;
    for (; j + 4 * LANES <= values; j += 4 * LANES) {
        vector some[4] = {{0}};
        for (long i = 0; i < keys; i++)
            UNROLLED for (int l = 0; l < 4; l++) some[l] += weights[i] * ((const vector *)(state + i * values + j))[l];
        memcpy(sums + j, some, sizeof some);
    }
    for (; j < values; j++) {
        sums[j] = 0;
        for (long i = 0; i < keys; i++) sums[j] += weights[i] * state[i * values + j];
    }
}

/* Writes the state after a token to `after`, which may be `before`. `error` gets the value less the state's guess. */
INLINE void take_token(long keys, long values, const float *before, const float *key, const float *value, float gate,
                       float beta, float *restrict error, float *after) {
    float decay = exponential(gate);
    weigh_rows(keys, values, before, key, error);
    for (long j = 0; j < values; j++) error[j] = value[j] - decay * error[j];
    for (long i = 0; i < keys; i++) {
        float weight = key[i] * beta;
        SIMD for (long j = 0; j < values; j++)
            after[i * values + j] = decay * before[i * values + j] + weight * error[j];
    }
}

/* The forward pass. */
void delta_rule(long rows, long length, long heads, long keys, long values, const float *query, const float *key,
                const float *value, const float *gate, const float *beta, float *out, float *scratch) {
    PARALLEL for (long thread = 0; thread < threads; thread++)
        for (long each = thread; each < rows * heads; each += threads)
            for (long j = 0; j < values; j += COLUMNS) {
                float *state = scratch + thread * delta_rule_scratch(length, keys), error[COLUMNS];
                long wide = least(COLUMNS, values - j), at = each / heads * length * heads + each % heads;
                memset(state, 0, 4 * keys * wide);
                for (long t = 0; t < length; t++, at += heads) {
                    const float *own_key = key + at * keys, *own = value + at * values + j;
                    if (wide == COLUMNS) /* a constant width unrolls its loops */
                        take_token(keys, COLUMNS, state, own_key, own, gate[at], beta[at], error, state);
                    else take_token(keys, wide, state, own_key, own, gate[at], beta[at], error, state);
                    weigh_rows(keys, wide, state, query + at * keys, out + at * values + j);
                }
            }
}

/* The backward pass of one head's `wide` columns of the state, which are independent of its other columns. `first` is
   the index of its first token, and `value`, `grad` and `grad_value` start at its first column. It adds to the other
   gradients. It keeps the state at the start of each segment, and then goes through the segments in reverse. */
INLINE void columns_backward(long length, long first, long heads, long keys, long values, long wide, const float *query,
                             const float *key, const float *value, const float *gate, const float *beta,
                             const float *grad, float *grad_query, float *grad_key, float *grad_value, float *grad_gate,
                             float *grad_beta, float *scratch) {
    long size = keys * wide, last = (length - 1) / SEGMENT * SEGMENT;
    float *restrict slope = scratch; /* the state's gradient */
    float *states = scratch + size, *starts = states + (SEGMENT + 1) * size;
    float errors[SEGMENT * COLUMNS], own[COLUMNS], of_value[COLUMNS], products[COLUMNS];
    memset(slope, 0, 4 * size);
    memset(starts, 0, 4 * size);
    for (long t = 0, at = first; t < last; t++, at += heads) {
        float *next = starts + (t / SEGMENT + 1) * size;
        take_token(keys, wide, t % SEGMENT ? next : next - size, key + at * keys, value + at * values, gate[at],
                   beta[at], errors, next);
    }
    for (long start = last; start >= 0; start -= SEGMENT) {
        long count = least(SEGMENT, length - start);
        memcpy(states, starts + start / SEGMENT * size, 4 * size);
        for (long t = 0, at = first + start * heads; t < count; t++, at += heads)
            take_token(keys, wide, states + t * size, key + at * keys, value + at * values, gate[at], beta[at],
                       errors + t * wide, states + (t + 1) * size);
        for (long t = count - 1; t >= 0; t--) {
            long at = first + (start + t) * heads;
            const float *before = states + t * size, *error = errors + t * wide;
            float decay = exponential(gate[at]), strength = beta[at];
            memcpy(own, grad + at * values, 4 * wide);
            for (long i = 0; i < keys; i++) {
                float weight = query[at * keys + i];
                SIMD for (long j = 0; j < wide; j++) slope[i * wide + j] += weight * own[j];
            }
            weigh_rows(keys, wide, slope, key + at * keys, of_value);
            grad_beta[at] += short_dot(wide, of_value, error);
            for (long j = 0; j < wide; j++) of_value[j] *= strength, products[j] = 0;
            memcpy(grad_value + at * values, of_value, 4 * wide);
            for (long i = 0; i < keys; i++) {
                float weight = key[at * keys + i], terms[COLUMNS];
                SIMD for (long j = 0; j < wide; j++) {
                    float decayed = decay * before[i * wide + j], passed = slope[i * wide + j] - weight * of_value[j];
                    terms[j] = strength * slope[i * wide + j] * error[j] - decayed * of_value[j];
                    products[j] += passed * decayed;
                    slope[i * wide + j] = decay * passed;
                }
                grad_key[at * keys + i] += short_dot(wide, terms, 0);
                grad_query[at * keys + i] += short_dot(wide, before + size + i * wide, own);
            }
            grad_gate[at] += sum(wide, products);
        }
    }
}

/* The backward pass. It writes grad_value, and adds to the other gradients. */
void delta_rule_backward(long rows, long length, long heads, long keys, long values, const float *query,
                         const float *key, const float *value, const float *gate, const float *beta, const float *grad,
                         float *grad_query, float *grad_key, float *grad_value, float *grad_gate, float *grad_beta,
                         float *scratch) {
#define COLUMNS_BACKWARD(wide)                                                                                       \
    columns_backward(length, each / heads * length * heads + each % heads, heads, keys, values, wide, query, key,    \
                     value + j, gate, beta, grad + j, grad_query, grad_key, grad_value + j, grad_gate, grad_beta,    \
                     scratch + thread * delta_rule_scratch(length, keys))
    PARALLEL for (long thread = 0; thread < threads; thread++)
        for (long each = thread; each < rows * heads; each += threads)
            for (long j = 0; j < values; j += COLUMNS)
                if (j + COLUMNS <= values) COLUMNS_BACKWARD(COLUMNS);
                else COLUMNS_BACKWARD(values - j);
}

/* Computes sums[channels], the causal convolution at the token t of x[length][channels], by weight[taps][channels]. */
INLINE void convolve(long t, long channels, long taps, const float *x, const float *weight, float *restrict sums) {
    memset(sums, 0, 4 * channels);
    for (long back = 0; back < least(taps, t + 1); back++)
        SIMD for (long i = 0; i < channels; i++)
            sums[i] += weight[(taps - 1 - back) * channels + i] * x[(t - back) * channels + i];
}

/* Computes SiLU of each channel's causal convolution over x[rows][length][channels]. */
void convolution(long rows, long length, long channels, long taps, const float *x, const float *weight, float *out) {
    PARALLEL for (long token = 0; token < rows * length; token++) {
        float *own = out + token * channels;
        convolve(token % length, channels, taps, x + token / length * length * channels, weight, own);
        SIMD for (long i = 0; i < channels; i++) own[i] /= 1 + exponential(-own[i]);
    }
}

/* The backward pass. Adds to grad_x, and to grad_weight unless that is null. `sums` is scratch of `channels` floats. */
void convolution_backward(long rows, long length, long channels, long taps, const float *x, const float *weight,
                          const float *grad, float *restrict grad_x, float *restrict grad_weight,
                          float *restrict sums) {
    for (long token = 0; token < rows * length; token++) {
        convolve(token % length, channels, taps, x + token / length * length * channels, weight, sums);
        SIMD for (long i = 0; i < channels; i++) {
            float sigmoid = 1 / (1 + exponential(-sums[i]));
            sums[i] = grad[token * channels + i] * sigmoid * (1 + sums[i] * (1 - sigmoid));
        }
        for (long back = 0; back < least(taps, token % length + 1); back++) {
            long at = (token - back) * channels, tap = (taps - 1 - back) * channels;
            SIMD for (long i = 0; i < channels; i++) grad_x[at + i] += sums[i] * weight[tap + i];
            if (grad_weight) SIMD for (long i = 0; i < channels; i++) grad_weight[tap + i] += sums[i] * x[at + i];
        }
    }
}
