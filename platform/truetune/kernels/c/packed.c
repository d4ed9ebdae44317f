/* Products with a weight that is packed into panels once, and not at every call. Uses matmul.c's definitions.

   A packed b[depth][columns] is a row of blocks along the depth. Each block holds every panel of its `deep` rows, so a
   product reads the packed weight from front to back. The blocks and the order of every sum are those of `matmul`, so
   in fp32 the two give the same bytes.

   A cell of a panel has 32 bits. In the format FLOATS it is one fp32 number. In HALVES and PAIRS it is two bf16 numbers,
   from two neighbouring rows, with the earlier row's in the low half. HALVES holds a weight that loses nothing in bf16,
   in half the memory, and computes in fp32. Under PAIRS the other operand is in bf16 too, and only the sums are fp32. */
enum { FLOATS, HALVES, PAIRS };
#define FEW_ROWS 48 /* up to so many rows, reading the weight takes most of the time */
#define ROWS_TO_WIDEN 16

typedef unsigned cells __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned cell __attribute__((may_alias));

#if defined __AVX512BF16__ && !defined ADD_PAIRS
#define ADD_PAIRS(sums, a, b) (vector) _mm512_dpbf16_ps((__m512)(sums), (__m512bh)(a), (__m512bh)(b))
#endif

/* Rounds `count` up to a multiple of PANEL. */
INLINE long padded(long count) { return (count + PANEL - 1) / PANEL * PANEL; }

/* Returns how many cells `depth` numbers take along the depth. */
INLINE long in_cells(long depth, long format) { return format == FLOATS ? depth : (depth + 1) / 2; }

/* Returns the bits of the bf16 number that is nearest to the fp32 number with these bits. NaN stays NaN. */
INLINE unsigned to_bf16(unsigned bits) {
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Returns the earlier (0) or the later (1) number of each cell, in fp32. */
INLINE vector widen(cells both, int half) { return half ? (vector)(both & 0xffff0000) : (vector)(both << 16); }

/* Returns whether bf16 holds each of the values exactly. */
long fits_bf16(long count, const float *values) {
    for (long start = 0; start < count; start += 4096) {
        unsigned low = 0;
        for (long i = start; i < least(start + 4096, count); i++) low |= ((const cell *)values)[i] & 0xffff;
        if (low) return 0;
    }
    return 1;
}

/* Packs the strided b[depth][columns] into `packed`, which has in_cells(depth) * padded(columns) cells. */
void pack(long depth, long columns, const float *b, long b_row, long b_column, long format, int *packed) {
    long deepest = block_depth(depth);
    PARALLEL for (long j = 0; j < columns; j += BLOCK_COLUMNS) {
        float panels[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
        for (long p = 0; p < depth; p += deepest) {
            long deep = least(deepest, depth - p), wide = least(BLOCK_COLUMNS, columns - j);
            cell *to = (cell *)packed + in_cells(p, format) * padded(columns) + j * in_cells(deep, format);
            lay_out(deep, wide, b + p * b_row + j * b_column, b_row, b_column, format == FLOATS ? (float *)to : panels);
            for (long l = 0; format != FLOATS && l < wide; l += PANEL)
                for (long k = 0; k < deep; k += 2, to += PANEL) {
                    const cell *from = (const cell *)panels + l * deep + k * PANEL;
                    for (int i = 0; i < PANEL; i++) to[i] = to_bf16(from[i]);
                    for (int i = 0; i < PANEL && k + 1 < deep; i++) to[i] |= to_bf16(from[PANEL + i]) << 16;
                }
        }
    }
}

/* Rounds the strided x[rows][depth] to bf16, for a product with PAIRS. `rounded` has in_cells(depth) cells to a row. */
void round_rows(long rows, long depth, const float *x, long x_row, long x_column, int *rounded) {
    long apart = depth + depth % 2;
    PARALLEL for (long first = 0; first < rows; first += PANEL) {
        long count = least(PANEL, rows - first);
        unsigned short __attribute__((may_alias)) *to = (void *)(rounded + first * apart / 2);
        const cell *from = (const cell *)x + first * x_row;
        if (x_column == 1)
            for (long i = 0; i < count; i++)
                for (long p = 0; p < depth; p++) to[i * apart + p] = to_bf16(from[i * x_row + p]);
        else /* x is transposed, so its neighbours are in different rows */
            for (long p = 0; p < depth; p++)
                for (long i = 0; i < count; i++) to[i * apart + p] = to_bf16(from[i * x_row + p * x_column]);
        for (long i = 0; i < count && depth % 2; i++) to[i * apart + depth] = 0;
    }
}

/* As matmul.c's `tile`, for panels of HALVES or PAIRS. `steps` counts cells along the depth, and `a_row` cells of a. */
INLINE void paired_tile(int format, int rows, int count, long steps, const cell *a, long a_row, const cell *panel,
                        float *c, long c_row, int add, ahead *fetch) {
    const char *next = fetch->next;
    long pace = fetch->pace;
    fetch->next += steps * pace;
    vector sums[TILE_ROWS][TILE_PANELS * VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < count; j++) __builtin_prefetch(c + i * c_row + j * PANEL, 1);
        UNROLLED for (int j = 0; j < count * VECTORS; j++) sums[i][j] = (vector){0};
    }
#define PANEL_AT(p, j) ((const cells *)(panel + ((j) / VECTORS * steps + (p)) * PANEL))[(j) % VECTORS]
    _Pragma("GCC unroll 2") for (long p = 0; p < steps; p++) {
        __builtin_prefetch(next + p * pace, 0, 2);
#ifdef ADD_PAIRS
        if (format == PAIRS) {
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int j = 0; j < count * VECTORS; j++)
                    sums[i][j] = ADD_PAIRS(sums[i][j], (cells){0} + a[i * a_row + p], PANEL_AT(p, j));
            continue;
        }
#endif
        UNROLLED for (int half = 0; half < 2; half++) {
            vector b[TILE_PANELS * VECTORS];
            UNROLLED for (int j = 0; j < count * VECTORS; j++) b[j] = widen(PANEL_AT(p, j), half);
            UNROLLED for (int i = 0; i < rows; i++) {
                vector each = format == PAIRS ? widen((cells){0} + a[i * a_row + p], half)
                                              : ((const float *)a)[i * a_row + 2 * p + half] - (vector){0};
                UNROLLED for (int j = 0; j < count * VECTORS; j++) sums[i][j] += each * b[j];
            }
            __asm__ volatile("" ::: "memory"); /* or the compiler would load ahead, and run out of registers */
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < count * VECTORS; j++) {
            if (add) sums[i][j] += ((vector *)(c + i * c_row))[j];
            ((vector *)(c + i * c_row))[j] = sums[i][j];
        }
}

/* Defines the functions for one format's tiles, as a table by [0: one panel, 1: a full tile's][height]. */
typedef void paired(long, const cell *, long, const cell *, float *, long, int, ahead *);
#define PAIRED(format, name, rows, count)                                                                       \
    static __attribute__((noinline)) void format##_##name(long steps, const cell *a, long a_row, const cell *panel, \
                                                          float *c, long c_row, int add, ahead *fetch) {        \
        paired_tile(format, rows, count, steps, a, a_row, panel, c, c_row, add, fetch);                         \
    }
#define PAIRED_TILES(f)                                                                                          \
    PAIRED(f, 1, 1, 1) PAIRED(f, 2, 2, 1) PAIRED(f, 4, 4, 1) PAIRED(f, full, TILE_ROWS, 1)                       \
    PAIRED(f, wide_1, 1, TILE_PANELS) PAIRED(f, wide_2, 2, TILE_PANELS) PAIRED(f, wide_4, 4, TILE_PANELS)        \
    PAIRED(f, wide_full, TILE_ROWS, TILE_PANELS)                                                                 \
    static paired *const f##_tiles[2][TILE_ROWS + 1] = {                                                         \
        {[1] = f##_1, [2] = f##_2, [4] = f##_4, [TILE_ROWS] = f##_full},                                         \
        {[1] = f##_wide_1, [2] = f##_wide_2, [4] = f##_wide_4, [TILE_ROWS] = f##_wide_full}};
PAIRED_TILES(HALVES)
PAIRED_TILES(PAIRS)

/* As matmul.c's `multiply_fetching`, for panels of HALVES or PAIRS. */
static void multiply_paired(long format, long rows, long columns, long steps, const cell *a, long a_row,
                            const cell *panels, float *c, long c_row, int add, ahead *fetch) {
    paired *const (*tiles)[TILE_ROWS + 1] = format == PAIRS ? PAIRS_tiles : HALVES_tiles;
    while (rows) {
        int height = rows >= TILE_ROWS && !(TILE_ROWS == 6 && rows == 8) ? TILE_ROWS : rows >= 4 ? 4 : least(rows, 2);
        long j = 0;
        for (; j + TILE_PANELS * PANEL <= columns; j += TILE_PANELS * PANEL)
            tiles[1][height](steps, a, a_row, panels + j * steps, c + j, c_row, add, fetch);
        for (; j + PANEL <= columns; j += PANEL)
            tiles[0][height](steps, a, a_row, panels + j * steps, c + j, c_row, add, fetch);
        if (j < columns) {
            float edge[TILE_ROWS * PANEL];
            tiles[0][height](steps, a, a_row, panels + j * steps, edge, PANEL, 0, fetch);
            copy_edge(height, columns - j, edge, c + j, c_row, add);
        }
        rows -= height;
        a += height * a_row;
        c += height * c_row;
    }
}

/* Computes c[rows][columns] = a b + low up, or with `add` adds that to c.

   b[depth][columns] is `packed` in the `format`. a has `a_row` cells to a row: fp32 numbers or, under PAIRS, what
   `round_rows` writes. The second product is LoRA's, with low[rows][rank] and the strided up[rank][columns]. It is
   added to each strip of c while that is still in the L1 cache. Without LoRA, `rank` is 0; it is at most BLOCK_DEPTH. */
void packed_matmul(long rows, long columns, long depth, const void *a, long a_row, const int *packed, long format,
                   long rank, const float *low, const float *up, long up_row, long up_column, float *c, long add) {
    long deepest = block_depth(depth), share = (columns + threads * 48 - 1) / (threads * 48) * 48;
    /* With many rows, widening a block once is cheaper than widening it in each tile. */
    int widens = format == HALVES && rows > ROWS_TO_WIDEN;
    long widest = rows <= FEW_ROWS ? 48 : format == PAIRS && rank <= BLOCK_DEPTH / 2 ? 2 * BLOCK_COLUMNS : BLOCK_COLUMNS;
    long strip = 4 * TILE_ROWS, rounds = (rows + TILE_ROWS - 1) / TILE_ROWS * (widens ? 2 : 1);
    long pace = rows ? (4 * TILE_PANELS * PANEL + rounds - 1) / rounds : 0;
    PARALLEL for (long thread = 0; thread < threads; thread++) {
        float widened[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
        float ups[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
        long last = least(columns, (thread + 1) * share);
        for (long p = 0; p < depth; p += deepest)
            for (long j = thread * share; j < last; j += widest) {
                long deep = least(deepest, depth - p), wide = least(widest, last - j), steps = in_cells(deep, format);
                const cell *block = (const cell *)packed + in_cells(p, format) * padded(columns) + j * steps;
                ahead fetch = {(const char *)(block + padded(wide) * steps), pace};
                for (long k = 0; widens && k < padded(wide) * steps; k += PANEL)
                    UNROLLED for (int l = 0; l < 2 * VECTORS; l++)
                        ((vector *)(widened + 2 * k))[l] = widen(((const cells *)(block + k))[l % VECTORS], l / VECTORS);
                int has_lora = rank && p + deep == depth;
                if (has_lora) lay_out(rank, wide, up + j * up_column, up_row, up_column, ups);
                for (long i = 0, count; i < rows; i += count) {
                    count = rows - i < 2 * strip ? rows - i : strip;
                    const cell *x = (const cell *)a + i * a_row + (format == PAIRS ? p / 2 : p);
                    float *to = c + i * columns + j;
                    if (format == FLOATS || widens)
                        multiply_fetching(count, wide, deep, (const float *)x, a_row, 1,
                                          widens ? widened : (const float *)block, deep, to, columns, add || p, &fetch);
                    else
                        multiply_paired(format, count, wide, steps, x, a_row, block, to, columns, add || p, &fetch);
                    if (has_lora) multiply(count, wide, rank, low + i * rank, rank, 1, ups, rank, to, columns, 1);
                }
            }
    }
}
