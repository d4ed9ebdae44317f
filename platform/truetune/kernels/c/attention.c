/* Causal attention: forward, backward, and for the sampler. Uses the definitions of the files before it.

   `attend` and `attend_backward` handle one example, whose `length` tokens lie at `indices` among a micro-batch's T.
   The first `shared` tokens also belong to an earlier example, which computed their outputs. The rest are contiguous.
   `groups` is the number of key heads, each of which serves heads / groups query heads.
   Queries and outputs are [T][heads][width], and keys and values [T][groups][width].
   `totals`, [T][heads], holds the log of each softmax's denominator. */

/* A block of queries meets a block of keys at a time, so that the scores stay in the cache at any length. */
#define MOST_QUERIES 96
#define KEYS 192

/* Returns the size of a block of queries. Large blocks read the keys less often, and small ones waste less of the
   scores that the causal mask hides. */
INLINE long queries_at_once(long length) { return length < 768 ? 24 : MOST_QUERIES; }

/* Returns how many floats of scratch `attend` and `attend_backward` need for each group of heads. */
long attention_scratch(long length, long width) {
    return 6 * padded(length) * padded(width) + 2 * MOST_QUERIES * KEYS + 4 * MOST_QUERIES * padded(width);
}

/* Returns a group's part of the scratch. With one thread, all groups reuse the first part, which stays in the cache. */
INLINE float *own_scratch(float *scratch, long group, long length, long width) {
    return scratch + (threads > 1 ? group * attention_scratch(length, width) : 0);
}

/* Copies the rows of `from` at `indices` into the contiguous to[length][width]. */
static void collect(long length, const long *indices, const float *from, long stride, long width, float *to) {
    for (long t = 0; t < length; t++) memcpy(to + t * width, from + indices[t] * stride, 4 * width);
}

/* The reverse of `collect`: adds the contiguous from[length][width] to the rows of `to` at `indices`. */
static void add_back(long length, const long *indices, const float *from, long width, float *restrict to, long stride) {
    for (long t = 0; t < length; t++)
        for (long i = 0; i < width; i++) to[indices[t] * stride + i] += from[t * width + i];
}

/* The forward pass. Writes the rows of `out` and `totals` for the example's own tokens. */
void attend(long length, long shared, const long *indices, long heads, long groups, long width, double scale,
            const float *query, const float *key, const float *value, float *out, float *totals, float *scratch) {
    long span = padded(length), size = span * padded(width), stride = heads * width;
    PARALLEL for (long g = 0; g < groups; g++) {
        float *rows = own_scratch(scratch, g, length, width), *keys = rows + size, *values = keys + size;
        float *scores = values + size;
        collect(length, indices, key + g * width, groups * width, width, rows);
        lay_out(width, length, rows, 1, width, keys);
        collect(length, indices, value + g * width, groups * width, width, rows);
        lay_out(length, width, rows, width, 1, values);
        float *own = scores + MOST_QUERIES * KEYS, *sums = own + MOST_QUERIES * width, factor = scale;
        for (long h = g * (heads / groups); h < (g + 1) * (heads / groups); h++)
            for (long t = shared; t < length; t += queries_at_once(length)) {
                long count = least(queries_at_once(length), length - t), at = indices[t] * stride + h * width;
                /* Each query's largest score so far, and its softmax's denominator relative to that score. */
                float tops[MOST_QUERIES], masses[MOST_QUERIES];
                for (long i = 0; i < count; i++) memcpy(own + i * width, query + at + i * stride, 4 * width);
                for (long k = 0; k < t + count; k += KEYS) {
                    long seen = least(KEYS, t + count - k), first = k > t ? k - t : 0; /* earlier queries see none */
                    multiply(count - first, padded(seen), width, own + first * width, width, 1, keys + k * width, width,
                             scores + first * KEYS, KEYS, 0);
                    for (long i = first; i < count; i++) {
                        float *restrict row = scores + i * KEYS;
                        long visible = least(seen, t + i + 1 - k);
                        for (long j = visible; j < padded(visible); j++) row[j] = row[0];
                        float top = largest(padded(visible), row);
                        if (k && tops[i] >= top) top = tops[i];
                        else if (k) {
                            float shrink = exponential((tops[i] - top) * factor);
                            masses[i] *= shrink;
                            for (long l = 0; l < width; l++) sums[i * width + l] *= shrink;
                        }
                        SIMD for (long j = 0; j < padded(visible); j++) row[j] = exponential((row[j] - top) * factor);
                        for (long j = visible; j < padded(seen); j++) row[j] = 0;
                        masses[i] = (k ? masses[i] : 0) + sum(padded(visible), row);
                        tops[i] = top;
                    }
                    multiply(count - first, width, seen, scores + first * KEYS, KEYS, 1, values + k * PANEL, length,
                             sums + first * width, width, k > 0);
                }
                for (long i = 0; i < count; i++) {
                    float weight = 1 / masses[i];
                    for (long l = 0; l < width; l++) out[at + i * stride + l] = sums[i * width + l] * weight;
                    totals[(indices[t] + i) * heads + h] = tops[i] * factor + logf(masses[i]);
                }
            }
    }
}

/* The backward pass. Writes the example's own rows of grad_query, and adds to grad_key and grad_value. */
void attend_backward(long length, long shared, const long *indices, long heads, long groups, long width, double scale,
                     const float *query, const float *key, const float *value, const float *out, const float *totals,
                     const float *grad, float *grad_query, float *grad_key, float *grad_value, float *scratch) {
    long span = padded(length), size = span * padded(width), stride = heads * width;
    PARALLEL for (long g = 0; g < groups; g++) {
        float *rows = own_scratch(scratch, g, length, width), *keys = rows + size, *key_rows = keys + size;
        float *values = key_rows + size, *key_sums = values + size, *value_sums = key_sums + size, factor = scale;
        float *weights = value_sums + size, *slopes = weights + MOST_QUERIES * KEYS;
        long block = MOST_QUERIES * padded(width);
        float *queries = slopes + MOST_QUERIES * KEYS, *grads = queries + block;
        float *query_panels = grads + block, *grad_panels = query_panels + block;
        collect(length, indices, key + g * width, groups * width, width, rows);
        lay_out(width, length, rows, 1, width, keys);
        lay_out(length, width, rows, width, 1, key_rows);
        collect(length, indices, value + g * width, groups * width, width, rows);
        lay_out(width, length, rows, 1, width, values);
        memset(key_sums, 0, 2 * 4 * size);
        for (long h = g * (heads / groups); h < (g + 1) * (heads / groups); h++)
            for (long t = shared; t < length; t += queries_at_once(length)) {
                long count = least(queries_at_once(length), length - t), at = indices[t] * stride + h * width;
                float means[MOST_QUERIES];
                for (long i = 0; i < count; i++) {
                    memcpy(queries + i * width, query + at + i * stride, 4 * width);
                    memcpy(grads + i * width, grad + at + i * stride, 4 * width);
                    means[i] = dot(width, grads + i * width, out + at + i * stride);
                }
                lay_out(count, width, queries, width, 1, query_panels);
                lay_out(count, width, grads, width, 1, grad_panels);
                for (long k = 0; k < t + count; k += KEYS) {
                    long seen = least(KEYS, t + count - k), first = k > t ? k - t : 0, some = count - first;
                    multiply(some, padded(seen), width, queries + first * width, width, 1, keys + k * width, width,
                             weights, KEYS, 0);
                    multiply(some, padded(seen), width, grads + first * width, width, 1, values + k * width, width,
                             slopes, KEYS, 0);
                    for (long i = first; i < count; i++) {
                        float *restrict weight = weights + (i - first) * KEYS;
                        float *restrict slope = slopes + (i - first) * KEYS;
                        float total = totals[(indices[t] + i) * heads + h], mean = means[i];
                        long visible = least(seen, t + i + 1 - k);
                        SIMD for (long j = 0; j < padded(visible); j++) {
                            weight[j] = exponential(weight[j] * factor - total);
                            slope[j] = weight[j] * (slope[j] - mean) * factor;
                        }
                        for (long j = visible; j < seen; j++) weight[j] = slope[j] = 0;
                    }
                    multiply(some, width, seen, slopes, KEYS, 1, key_rows + k * PANEL, length,
                             grad_query + at + first * stride, stride, k > 0);
                    multiply(seen, width, some, slopes, 1, KEYS, query_panels + first * PANEL, count,
                             key_sums + k * width, width, 1);
                    multiply(seen, width, some, weights, 1, KEYS, grad_panels + first * PANEL, count,
                             value_sums + k * width, width, 1);
                }
            }
        add_back(length, indices, key_sums, width, grad_key + g * width, groups * width);
        add_back(length, indices, value_sums, width, grad_value + g * width, groups * width);
    }
}

/* Computes attention for the newest token of each row, over a key-value cache (see key_values.py).

   The new tokens are at `positions`. The cache holds `shared` tokens for all rows, and has `places` for each row's own.
   `each` is the number of query heads for each key head, and `span` the length of the longest row.
   Queries and outputs are [groups][rows][each][width]. `scores` is scratch of (rows + 1) * each * span floats. */
void decode(long rows, long groups, long each, long width, long shared, long places, long span, double scale,
            const long *positions, const float *query, const float *shared_keys, const float *shared_values,
            const float *keys, const float *values, float *restrict out, float *restrict scores) {
    long all = rows * each;
    /* The scores of the shared tokens, [all][shared], which one matmul computes for all rows. */
    float *restrict first = scores + each * span;
    for (long g = 0; g < groups; g++, query += all * width, out += all * width) {
        if (shared) matmul(all, shared, width, query, width, 1, shared_keys + g * shared * width, 1, width, first, 0);
        memset(out, 0, 4 * all * width);
        for (long b = 0; b < rows; b++) {
            long own = positions[b] + 1 - shared, held = (b * groups + g) * places * width, at = b * each;
            for (long t = 0; t < own; t++) {
                for (long i = 0; i < width; i += PANEL) __builtin_prefetch(values + held + t * width + i, 0, 2);
                for (long h = 0; h < each; h++)
                    scores[h * span + shared + t] = dot(width, query + (at + h) * width, keys + held + t * width);
            }
            for (long h = 0; h < each; h++) {
                memcpy(scores + h * span, first + (at + h) * shared, 4 * shared);
                softmax(shared + own, scores + h * span, scale);
                memcpy(first + (at + h) * shared, scores + h * span, 4 * shared);
            }
            product(each, width, own, scores + shared, span, 1, values + held, width, 1, out + at * width, width, 1);
        }
        if (shared) matmul(all, width, shared, first, shared, 1, shared_values + g * shared * width, width, 1, out, 1);
    }
}
