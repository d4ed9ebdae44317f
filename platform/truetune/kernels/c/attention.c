/* Causal attention: forward, backward, and for the sampler. Uses the definitions of matmul.c and rows.c.

   `attend` and `attend_backward` handle one example, whose `length` tokens lie at `indices` among a micro-batch's T.
   The first `shared` tokens also belong to an earlier example, which computed their outputs. The rest are contiguous.
   `groups` is the number of key heads, each of which serves heads / groups query heads.
   Queries and outputs are [T][heads][width], and keys and values [T][groups][width].
   `totals`, [T][heads], holds the log of each softmax's denominator. */

#define QUERIES 24 /* how many queries are handled at a time */

/* Rounds `count` up to a multiple of PANEL. */
INLINE long padded(long count) { return (count + PANEL - 1) / PANEL * PANEL; }

/* Returns how many floats of scratch `attend` and `attend_backward` need for each group of heads. */
long attention_scratch(long length, long width) {
    return 6 * padded(length) * padded(width) + 2 * QUERIES * padded(length) + QUERIES * padded(width);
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
        for (long h = g * (heads / groups); h < (g + 1) * (heads / groups); h++)
            for (long t = shared; t < length; t += QUERIES) {
                long count = least(QUERIES, length - t), seen = t + count, at = indices[t] * stride + h * width;
                multiply(count, padded(seen), width, query + at, stride, 1, keys, width, scores, span, 0);
                for (long i = 0; i < count; i++) {
                    totals[(indices[t] + i) * heads + h] = softmax(t + i + 1, scores + i * span, scale);
                    memset(scores + i * span + t + i + 1, 0, 4 * (count - i - 1));
                }
                multiply(count, width, seen, scores, span, 1, values, length, out + at, stride, 0);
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
        float *weights = value_sums + size, *slopes = weights + QUERIES * span, *block = slopes + QUERIES * span;
        collect(length, indices, key + g * width, groups * width, width, rows);
        lay_out(width, length, rows, 1, width, keys);
        lay_out(length, width, rows, width, 1, key_rows);
        collect(length, indices, value + g * width, groups * width, width, rows);
        lay_out(width, length, rows, 1, width, values);
        memset(key_sums, 0, 2 * 4 * size);
        for (long h = g * (heads / groups); h < (g + 1) * (heads / groups); h++)
            for (long t = shared; t < length; t += QUERIES) {
                long count = least(QUERIES, length - t), seen = t + count, at = indices[t] * stride + h * width;
                multiply(count, padded(seen), width, query + at, stride, 1, keys, width, weights, span, 0);
                multiply(count, padded(seen), width, grad + at, stride, 1, values, width, slopes, span, 0);
                for (long i = 0; i < count; i++) {
                    float *restrict weight = weights + i * span, *restrict slope = slopes + i * span;
                    float total = totals[(indices[t] + i) * heads + h];
                    float mean = dot(width, grad + at + i * stride, out + at + i * stride);
                    for (long j = 0; j < padded(t + i + 1); j++) {
                        weight[j] = exponential(weight[j] * factor - total);
                        slope[j] = weight[j] * (slope[j] - mean) * factor;
                    }
                    memset(weight + t + i + 1, 0, 4 * (count - i - 1));
                    memset(slope + t + i + 1, 0, 4 * (count - i - 1));
                }
                multiply(count, width, seen, slopes, span, 1, key_rows, length, grad_query + at, stride, 0);
                lay_out(count, width, query + at, stride, 1, block);
                multiply(seen, width, count, slopes, 1, span, block, count, key_sums, width, 1);
                lay_out(count, width, grad + at, stride, 1, block);
                multiply(seen, width, count, weights, 1, span, block, count, value_sums, width, 1);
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
