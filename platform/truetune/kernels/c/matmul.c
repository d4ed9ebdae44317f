/* Matrix products in fp32 on one thread. A strided operand x has x[i][j] at x + i * x_row + j * x_column. */
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#define TILE_ROWS 8
#define TILE_PANELS 3
#elif defined __AVX__
#define LANES 8
#define TILE_ROWS 6
#define TILE_PANELS 1
#else
#define LANES 4
#define TILE_ROWS 4
#define TILE_PANELS 1
#endif
#define PANEL 16 /* columns */
#define VECTORS (PANEL / LANES)
#define BLOCK_DEPTH 576 /* a block of panels stays in the L2 cache */
#define BLOCK_COLUMNS 96
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE long least(long a, long b) { return a < b ? a : b; }

/* b[depth][columns] into panels[columns / PANEL][depth][PANEL], with zeros after the last column. */
static void lay_out(long depth, long columns, const float *b, long b_row, long b_column, float *restrict panels) {
    long whole = columns / PANEL * PANEL;
    if (b_column == 1)
        for (long p = 0; p < depth; p++)
            for (long j = 0; j < whole; j += PANEL) {
                __builtin_prefetch(b + (p + 12) * b_row + j);
                memcpy(panels + j * depth + p * PANEL, b + p * b_row + j, 4 * PANEL);
            }
    else
        for (long j = 0; j < whole; j += PANEL)
            for (long p = 0; p < depth; p++) {
                __builtin_prefetch(b + (p & -PANEL) * b_row + (j + PANEL + p % PANEL) * b_column);
                UNROLLED for (int l = 0; l < PANEL; l++)
                    panels[j * depth + p * PANEL + l] = b[p * b_row + (j + l) * b_column];
            }
    for (long p = 0; p < depth && whole < columns; p++)
        for (long j = whole; j < whole + PANEL; j++)
            panels[whole * depth + p * PANEL + j - whole] = j < columns ? b[p * b_row + j * b_column] : 0;
}

/* c = some rows of a times `count` panels that lie `apart`, summed in registers; or, with `add`, c += that. */
INLINE void tile(int rows, int count, long depth, const float *a, long a_row, long a_column, const float *panel,
                 long apart, float *c, long c_row, int add) {
    vector sums[TILE_ROWS][TILE_PANELS * VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < count; j++) __builtin_prefetch(c + i * c_row + j * PANEL, 1);
        UNROLLED for (int j = 0; j < count * VECTORS; j++) sums[i][j] = (vector){0};
    }
    _Pragma("GCC unroll 4") for (long p = 0; p < depth; p++)
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < count * VECTORS; j++)
                sums[i][j] += a[i * a_row + p * a_column] * ((const vector *)(panel + j / VECTORS * apart + p * PANEL))[j % VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < count * VECTORS; j++) {
            if (add) sums[i][j] += ((vector *)(c + i * c_row))[j];
            ((vector *)(c + i * c_row))[j] = sums[i][j];
        }
}

/* Each shape is a function of its own. Side by side in one, they would run out of registers. */
#define TILE(name, rows, count, row, column)                                                                  \
    static __attribute__((noinline)) void name(long depth, const float *a, long a_row, long a_column,         \
                                               const float *panel, long apart, float *c, long c_row, int add) { \
        tile(rows, count, depth, a, row, column, panel, apart, c, c_row, add);                                \
    }
TILE(wide_along, TILE_ROWS, TILE_PANELS, a_row, 1)
TILE(wide_down, TILE_ROWS, TILE_PANELS, 1, a_column)
TILE(along, TILE_ROWS, 1, a_row, 1)
TILE(down, TILE_ROWS, 1, 1, a_column)
TILE(three, 3, 1, a_row, a_column)
TILE(one, 1, 1, a_row, a_column)

/* c = a[rows][depth] times the first `depth` rows of the panels; or, with `add`, c += that. */
static void multiply(long rows, long columns, long depth, const float *a, long a_row, long a_column,
                     const float *panels, long panel_depth, float *c, long c_row, int add) {
    while (rows) {
        int full = rows >= TILE_ROWS && (a_row == 1 || a_column == 1), height = full ? TILE_ROWS : rows >= 3 ? 3 : 1;
        __typeof__(one) *wide = a_column == 1 ? wide_along : wide_down;
        __typeof__(one) *some = !full ? (height == 3 ? three : one) : a_column == 1 ? along : down;
        long j = 0;
        for (; full && j + TILE_PANELS * PANEL <= columns; j += TILE_PANELS * PANEL)
            wide(depth, a, a_row, a_column, panels + j * panel_depth, PANEL * panel_depth, c + j, c_row, add);
        for (; j + PANEL <= columns; j += PANEL) some(depth, a, a_row, a_column, panels + j * panel_depth, 0, c + j, c_row, add);
        if (j < columns) {
            float edge[TILE_ROWS * PANEL];
            some(depth, a, a_row, a_column, panels + j * panel_depth, 0, edge, PANEL, 0);
            for (int i = 0; i < height; i++)
                for (long l = j; l < columns; l++) c[i * c_row + l] = edge[i * PANEL + l - j] + (add ? c[i * c_row + l] : 0);
        }
        rows -= height, a += height * a_row, c += height * c_row;
    }
}

/* c[rows][columns] = a[rows][depth] b[depth][columns]; or, with `add`, c += that. */
void matmul(long rows, long columns, long depth, const float *a, long a_row, long a_column, const float *b, long b_row,
            long b_column, float *c, long add) {
    float panels[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
    long blocks = (depth + BLOCK_DEPTH - 1) / BLOCK_DEPTH, deepest = (depth + blocks - 1) / blocks;
    /* The walk down a transposed a touches a cache line for each row, and the next tile needs them again. */
    if (a_column != 1) deepest = least(deepest, 64);
    long widest = BLOCK_DEPTH * BLOCK_COLUMNS / deepest / PANEL * PANEL;
    for (long p = 0; p < depth; p += deepest)
        for (long j = 0; j < columns; j += widest) {
            long deep = least(deepest, depth - p), wide = least(widest, columns - j);
            lay_out(deep, wide, b + p * b_row + j * b_column, b_row, b_column, panels);
            multiply(rows, wide, deep, a + p * a_column, a_row, a_column, panels, deep, c + j, columns, add || p);
        }
}
