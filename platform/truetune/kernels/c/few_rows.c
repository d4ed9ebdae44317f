/* A linear layer, with or without LoRA, for the few rows that the sampler feeds at a time. Uses matmul.c's definitions.

   With few rows, the time goes into reading the weights from memory. So the weights are read once, in place, while
   the next ones are prefetched. The rows are copied instead, transposed, so that a vector holds one input feature
   of LANES rows. */
#define PASS 2 /* vectors of rows at a time */

/* Adds w[height][depth] x[depth][count] to `sums`. x has `across` vectors for each input feature. */
INLINE void stream(int height, int count, long depth, const float *w, const vector *x, long across,
                   vector sums[TILE_ROWS][PASS]) {
    _Pragma("GCC unroll 2") for (long p = 0; p < depth; p++) {
        __builtin_prefetch(w + (depth + p) * height, 0, 2);
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < count; j++) sums[i][j] += w[i * depth + p] * x[p * across + j];
    }
}

/* One product of the layer: weights w[][depth] and their transposed inputs x. */
typedef struct { const float *w; long depth; const vector *x; } term;

/* Writes the base's product plus LoRA's to to[height][count]: for `height` outputs from `first` on,
   and `count` vectors of rows from `at` on. */
INLINE void block(int height, int count, long first, term base, term lora, long at, long across, vector (*to)[PASS]) {
    vector sums[TILE_ROWS][PASS] = {0};
    stream(height, count, base.depth, base.w + first * base.depth, base.x + at, across, sums);
    stream(height, count, lora.depth, lora.w + first * lora.depth, lora.x + at, across, sums);
    UNROLLED for (int i = 0; i < height; i++)
        UNROLLED for (int j = 0; j < count; j++) to[i][j] = sums[i][j];
}

/* Defines a function for one shape of block, so that each shape has all the registers to itself. */
#define BLOCK(name, height, count)                                                                      \
    static __attribute__((noinline)) void name(long first, term base, term lora, long at, long across, \
                                               vector(*to)[PASS]) {                                     \
        block(height, count, first, base, lora, at, across, to);                                        \
    }
BLOCK(tall_two, TILE_ROWS, 2)
BLOCK(tall_one, TILE_ROWS, 1)
BLOCK(flat_one, 1, 1)

/* Computes the strided out[rows][columns] = scale * (the base's product + LoRA's) + bias. `bias` may be null. */
static void outputs(long rows, long columns, term base, term lora, const float *bias, float scale, float *out,
                    long out_row, long out_column) {
    long across = (rows + LANES - 1) / LANES, whole = columns / TILE_ROWS;
    PARALLEL for (long part = 0; part < whole + columns % TILE_ROWS; part++) {
        long height = part < whole ? TILE_ROWS : 1;
        long first = part < whole ? part * TILE_ROWS : part + whole * (TILE_ROWS - 1);
        for (long at = 0, count; at < across; at += count) {
            vector sums[TILE_ROWS][PASS];
            count = height == 1 ? 1 : least(PASS, across - at);
            (height == 1 ? flat_one : count == 1 ? tall_one : tall_two)(first, base, lora, at, across, sums);
            for (long i = at * LANES; i < least(rows, (at + count) * LANES); i++)
                for (long n = 0; n < height; n++)
                    out[i * out_row + (first + n) * out_column] =
                        scale * ((const float *)sums[n])[i - at * LANES] + (bias ? bias[first + n] : 0);
        }
    }
}

/* Computes out[rows][columns] = x[rows][depth] w.T + bias + scale * x a.T b.T.
   LoRA's matrices are a[rank][depth] and b[columns][rank]; without LoRA, `rank` is 0.
   `scratch` must hold (depth + rank) * R floats, where R is `rows` rounded up to a multiple of 16. */
void few_rows(long rows, long columns, long depth, long rank, const float *x, const float *w, const float *bias,
              const float *a, const float *b, double scale, float *out, float *scratch) {
    long padded = (rows + LANES - 1) / LANES * LANES;
    float *low = scratch + depth * padded; /* for scale * x a.T, transposed */
    memset(scratch, 0, 4 * (depth + rank) * padded);
    for (long i = 0; i < rows; i++)
        for (long p = 0; p < depth; p++) scratch[p * padded + i] = x[i * depth + p];
    const vector *across = (const vector *)scratch;
    outputs(rows, rank, (term){a, depth, across}, (term){a, 0, across}, 0, scale, low, 1, padded);
    outputs(rows, columns, (term){w, depth, across}, (term){b, rank, (const vector *)low}, bias, 1, out, columns, 1);
}
