/* LoRA's products with a layer's input, with the dropout mask applied as each few rows are read. Uses the definitions
   of the files before it.

   x[rows][depth] is the input, a[rank][depth] LoRA's first matrix, and keep[rows][depth] is 1 where dropout keeps an
   element. Without dropout, `keep` is null. */

#define STRIP 48 /* rows of x at a time */

/* Returns `count` rows of `wide` elements of x with the mask applied, and sets `stride` to their distance. */
INLINE const float *kept(long count, long wide, const float *x, const unsigned char *keep, long depth,
                         float *restrict copy, long *stride) {
    *stride = keep ? wide : depth;
    for (long i = 0; keep && i < count; i++)
        SIMD for (long p = 0; p < wide; p++) copy[i * wide + p] = x[i * depth + p] * keep[i * depth + p];
    return keep ? copy : x;
}

/* Computes low[rows][rank] = scale * (x * keep) a.T. `panels` is scratch of depth * padded(rank) floats. */
void lora_down(long rows, long depth, long rank, const float *x, const unsigned char *keep, const float *a,
               double scale, float *low, float *panels) {
    lay_out(depth, rank, a, 1, depth, panels);
    long deepest = block_depth(depth);
    PARALLEL for (long t = 0; t < rows; t += 2 * TILE_ROWS) {
        float copy[2 * TILE_ROWS * BLOCK_DEPTH] __attribute__((aligned(64)));
        long count = least(2 * TILE_ROWS, rows - t), stride;
        for (long p = 0; p < depth; p += deepest) {
            long deep = least(deepest, depth - p), at = t * depth + p;
            const float *some = kept(count, deep, x + at, keep ? keep + at : 0, depth, copy, &stride);
            multiply(count, rank, deep, some, stride, 1, panels + p * PANEL, depth, low + t * rank, rank, p > 0);
        }
        for (long i = t * rank; i < (t + count) * rank; i++) low[i] *= (float)scale;
    }
}

/* From grad_low[rows][rank], adds the gradient of a, transposed, to grad_a[depth][rank]. Unless grad_x is null, also
   adds the gradient of x to it, which needs a `keep`. `panels` is scratch of (rows + depth + PANEL) * padded(rank). */
void lora_backward(long rows, long depth, long rank, const float *x, const unsigned char *keep, const float *a,
                   const float *grad_low, float *grad_a, float *grad_x, float *panels) {
    float *of_a = panels + rows * padded(rank);
    lay_out(rows, rank, grad_low, rank, 1, panels);
    if (grad_x) lay_out(rank, depth, a, depth, 1, of_a);
    long share = (depth + threads * 48 - 1) / (threads * 48) * 48;
    PARALLEL for (long thread = 0; thread < threads; thread++) {
        float copy[STRIP * BLOCK_COLUMNS] __attribute__((aligned(64)));
        long last = least(depth, (thread + 1) * share), stride;
        for (long t = 0; t < rows; t += STRIP)
            for (long p = thread * share; p < last; p += BLOCK_COLUMNS) {
                long count = least(STRIP, rows - t), wide = least(BLOCK_COLUMNS, last - p), at = t * depth + p;
                const float *some = kept(count, wide, x + at, keep ? keep + at : 0, depth, copy, &stride);
                multiply(wide, rank, count, some, 1, stride, panels + t * PANEL, rows, grad_a + p * rank, rank, 1);
                if (!grad_x) continue;
                multiply(count, wide, rank, grad_low + t * rank, rank, 1, of_a + p * rank, rank, copy, wide, 0);
                for (long i = 0; i < count; i++)
                    SIMD for (long l = 0; l < wide; l++)
                        grad_x[at + i * depth + l] += copy[i * wide + l] * keep[at + i * depth + l];
            }
    }
}
