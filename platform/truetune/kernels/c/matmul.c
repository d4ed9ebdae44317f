/* Matrix products in fp32. compiler.py joins the files of this folder into one source, and this one comes first.

   A strided operand x has x[i][j] at x + i * x_row + j * x_column. To compute c = a b, a block of b is first copied
   into "panels": contiguous strips of PANEL columns. A "tile" of c, a few rows by a few panels, is then summed in
   registers. `depth` is the dimension that is summed over.

   In all these files, each output value is computed by one thread, so the number of threads changes no byte. */
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

/* LANES is the number of floats in a vector register. A full tile has TILE_ROWS rows and TILE_PANELS panels. */
#if defined __AVX512F__ || defined AS_AVX512 /* with the second, a test runs those tiles on any processor */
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
#define PANEL 16 /* columns in a panel */
#define VECTORS (PANEL / LANES)
#define BLOCK_DEPTH 576 /* a block of panels stays in the L2 cache */
#define BLOCK_COLUMNS 96
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef _OPENMP
#define PARALLEL _Pragma("omp parallel for num_threads(threads) schedule(static)")
#else
#define PARALLEL
#endif

static int threads = 1;
void use_threads(long count) { threads = count; }
long thread_count() { return threads; }

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE long least(long a, long b) { return a < b ? a : b; }

/* Returns the depth of the equal blocks that a sum is cut into. It is even, so that no pair of bf16 numbers is split. */
INLINE long block_depth(long depth) {
    long blocks = (depth + BLOCK_DEPTH - 1) / BLOCK_DEPTH;
    return blocks ? (depth + 2 * blocks - 1) / (2 * blocks) * 2 : 2;
}

/* Transposes an 8 x 8 block: to[i][j] = from[j][i]. The row strides are `apart` in `from` and PANEL in `to`. */
INLINE void transpose(const float *from, long apart, float *restrict to) {
#ifdef __AVX__
    UNROLLED for (int half = 0; half < 8; half += 4) {
        __m256 rows[4];
        UNROLLED for (int j = 0; j < 4; j++)
            rows[j] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + j * apart + half)),
                                           _mm_loadu_ps(from + (j + 4) * apart + half), 1);
        __m256 low = _mm256_unpacklo_ps(rows[0], rows[1]), high = _mm256_unpackhi_ps(rows[0], rows[1]);
        __m256 next_low = _mm256_unpacklo_ps(rows[2], rows[3]), next_high = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(to + half * PANEL, _mm256_shuffle_ps(low, next_low, 0x44));
        _mm256_storeu_ps(to + (half + 1) * PANEL, _mm256_shuffle_ps(low, next_low, 0xEE));
        _mm256_storeu_ps(to + (half + 2) * PANEL, _mm256_shuffle_ps(high, next_high, 0x44));
        _mm256_storeu_ps(to + (half + 3) * PANEL, _mm256_shuffle_ps(high, next_high, 0xEE));
    }
#else
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++) to[i * PANEL + j] = from[j * apart + i];
#endif
}

/* Copies b[depth][columns] into panels[columns / PANEL][depth][PANEL], with zeros after the last column. */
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
            for (long l = j, p; l < j + PANEL; l += 8) {
                const float *from = b + l * b_column;
                float *to = panels + j * depth + l - j;
                for (p = 0; b_row == 1 && p + 8 <= depth; p += 8) transpose(from + p, b_column, to + p * PANEL);
                for (; p < depth; p++)
                    for (int k = 0; k < 8; k++) to[p * PANEL + k] = from[p * b_row + k * b_column];
            }
    for (long p = 0; p < depth && whole < columns; p++)
        for (long j = whole; j < whole + PANEL; j++)
            panels[whole * depth + p * PANEL + j - whole] = j < columns ? b[p * b_row + j * b_column] : 0;
}

/* The state of prefetching. `next` points into the next block of b, and a tile advances it by `pace` bytes at each
   step along the depth, so that block reaches the cache while this one is multiplied. */
typedef struct { const char *next; long pace; } ahead;

/* Computes one tile in registers: `rows` rows of a times `count` panels, which are `apart` floats from each other.
   Writes the result to c or, with `add`, adds it to c. */
INLINE void tile(int rows, int count, long depth, const float *a, long a_row, long a_column, const float *panel,
                 long apart, float *c, long c_row, int add, ahead *fetch) {
    const char *next = fetch->next;
    long pace = fetch->pace;
    fetch->next += depth * pace;
    vector sums[TILE_ROWS][TILE_PANELS * VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < count; j++) __builtin_prefetch(c + i * c_row + j * PANEL, 1);
        UNROLLED for (int j = 0; j < count * VECTORS; j++) sums[i][j] = (vector){0};
    }
    _Pragma("GCC unroll 4") for (long p = 0; p < depth; p++) {
        __builtin_prefetch(next + p * pace, 0, 2);
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < count * VECTORS; j++)
                sums[i][j] += a[i * a_row + p * a_column] *
                              ((const vector *)(panel + j / VECTORS * apart + p * PANEL))[j % VECTORS];
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < count * VECTORS; j++) {
            if (add) sums[i][j] += ((vector *)(c + i * c_row))[j];
            ((vector *)(c + i * c_row))[j] = sums[i][j];
        }
}

/* Defines a function for one shape of tile. Inlined into a single function, the shapes would run out of registers.
   The "along" versions need a's rows to be contiguous, and the "down" versions its columns. */
#define TILE(name, rows, count, row, column)                                                                  \
    static __attribute__((noinline)) void name(long depth, const float *a, long a_row, long a_column,         \
                                               const float *panel, long apart, float *c, long c_row, int add, \
                                               ahead *fetch) {                                                \
        tile(rows, count, depth, a, row, column, panel, apart, c, c_row, add, fetch);                         \
    }
TILE(wide_along, TILE_ROWS, TILE_PANELS, a_row, 1)
TILE(wide_down, TILE_ROWS, TILE_PANELS, 1, a_column)
#if TILE_PANELS > 2
TILE(pair_along, TILE_ROWS, 2, a_row, 1)
TILE(pair_down, TILE_ROWS, 2, 1, a_column)
#endif
TILE(along, TILE_ROWS, 1, a_row, 1)
TILE(down, TILE_ROWS, 1, 1, a_column)
TILE(four, 4, 1, a_row, a_column)
TILE(three, 3, 1, a_row, a_column)
TILE(one, 1, 1, a_row, a_column)

/* Writes the first columns of edge[rows][PANEL], the tile of a last panel that isn't full, to c; or adds them to c. */
INLINE void copy_edge(long rows, long columns, const float *edge, float *c, long c_row, int add) {
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < columns; j++) c[i * c_row + j] = edge[i * PANEL + j] + (add ? c[i * c_row + j] : 0);
}

/* Multiplies a[rows][depth] by the first `depth` rows of the panels, tile by tile. Each panel has `panel_depth` rows.
   Writes the result to c or, with `add`, adds it to c. */
static void multiply_fetching(long rows, long columns, long depth, const float *a, long a_row, long a_column,
                              const float *panels, long panel_depth, float *c, long c_row, int add, ahead *fetch) {
    while (rows) {
        /* 7 or 8 rows are faster as two tiles of 3 or 4 rows than as a full tile and single rows. */
        int leaves_few = TILE_ROWS == 6 && (rows == 7 || rows == 8);
        int full = rows >= TILE_ROWS && !leaves_few && (a_row == 1 || a_column == 1);
        int height = full ? TILE_ROWS : rows >= 3 ? least(rows, 4) : 1;
        __typeof__(one) *wide = a_column == 1 ? wide_along : wide_down;
        __typeof__(one) *some = !full ? (height == 4 ? four : height == 3 ? three : one) : a_column == 1 ? along : down;
        long j = 0;
        /* A tile of one panel waits for its loads, so four panels, as a head of 64 has, go as two pairs. */
        long in_pairs = TILE_PANELS > 2 && columns / PANEL % 3 == 1 ? 4 * PANEL : 0;
        for (; full && j + TILE_PANELS * PANEL <= columns - in_pairs; j += TILE_PANELS * PANEL)
            wide(depth, a, a_row, a_column, panels + j * panel_depth, PANEL * panel_depth, c + j, c_row, add, fetch);
#if TILE_PANELS > 2
        for (; full && j + 2 * PANEL <= columns; j += 2 * PANEL)
            (a_column == 1 ? pair_along : pair_down)(depth, a, a_row, a_column, panels + j * panel_depth,
                                                     PANEL * panel_depth, c + j, c_row, add, fetch);
#endif
        for (; j + PANEL <= columns; j += PANEL)
            some(depth, a, a_row, a_column, panels + j * panel_depth, 0, c + j, c_row, add, fetch);
        if (j < columns) {
            float edge[TILE_ROWS * PANEL];
            some(depth, a, a_row, a_column, panels + j * panel_depth, 0, edge, PANEL, 0, fetch);
            copy_edge(height, columns - j, edge, c + j, c_row, add);
        }
        rows -= height;
        a += height * a_row;
        c += height * c_row;
    }
}

/* multiply_fetching with nothing to prefetch: it is given an arbitrary valid address and a pace of 0. */
#define multiply(...) multiply_fetching(__VA_ARGS__, &(ahead){(const char *)&threads, 0})

/* Computes c[rows][columns] = a[rows][depth] b[depth][columns] on the calling thread. With `add`, adds it to c. */
static void product(long rows, long columns, long depth, const float *a, long a_row, long a_column, const float *b,
                    long b_row, long b_column, float *c, long c_row, long add) {
    float panels[BLOCK_DEPTH * BLOCK_COLUMNS] __attribute__((aligned(64)));
    long deepest = block_depth(depth);
    /* In a transposed a, each step along the depth touches a new cache line, which the next tile needs again.
       A shallow block keeps those lines in the cache. */
    if (a_column != 1) deepest = least(deepest, 64);
    long widest = BLOCK_DEPTH * BLOCK_COLUMNS / deepest / PANEL * PANEL;
    /* With few rows, a narrow block lets the panels be used while they are still in the L1 cache. */
    if (rows <= 64 && b_row == 1) widest = TILE_PANELS * PANEL;
    /* Only a transposed b, such as a layer's weight, is prefetched: each of its blocks of columns is contiguous. */
    long rounds = (rows + TILE_ROWS - 1) / TILE_ROWS;
    long pace = b_row == 1 && rows ? (4 * TILE_PANELS * PANEL + rounds - 1) / rounds : 0;
    for (long j = 0; j < columns; j += widest) {
        int has_next = j + widest < columns;
        ahead fetch = {(const char *)(has_next ? b + (j + widest) * b_column : b), has_next ? pace : 0};
        for (long p = 0; p < depth; p += deepest) {
            long deep = least(deepest, depth - p), wide = least(widest, columns - j);
            lay_out(deep, wide, b + p * b_row + j * b_column, b_row, b_column, panels);
            multiply_fetching(rows, wide, deep, a + p * a_column, a_row, a_column, panels, deep, c + j, c_row,
                              add || p, &fetch);
        }
    }
}

/* As `product`, for a transposed a and many columns, as in a weight's gradient. A strip of a is copied into a panel
   too, since each step along its depth would otherwise touch a new page. */
static void transposed_product(long rows, long columns, long depth, const float *a, long a_column, const float *b,
                               long b_row, long b_column, float *c, long c_row, long add) {
    enum { DEEPEST = 256, WIDEST = 576, STRIP = 3 * PANEL };
    float panels[DEEPEST * WIDEST] __attribute__((aligned(64))), strip[DEEPEST * STRIP] __attribute__((aligned(64)));
    long blocks = (depth + DEEPEST - 1) / DEEPEST, deepest = (depth + blocks - 1) / blocks;
    for (long j = 0; j < columns; j += WIDEST)
        for (long p = 0; p < depth; p += deepest) {
            long deep = least(deepest, depth - p), wide = least(WIDEST, columns - j);
            lay_out(deep, wide, b + p * b_row + j * b_column, b_row, b_column, panels);
            for (long i = 0; i < rows; i += STRIP) {
                long count = least(STRIP, rows - i);
                lay_out(deep, count, a + p * a_column + i, a_column, 1, strip);
                for (long k = 0; k < count; k += PANEL)
                    multiply(least(PANEL, count - k), wide, deep, strip + k * deep, 1, PANEL, panels, deep,
                             c + (i + k) * c_row + j, c_row, add || p);
            }
        }
}

/* Computes c = a b on all threads, into a contiguous c. With `add`, adds the product to c.
   The threads divide c's columns among them, or its rows if it has few columns. */
void matmul(long rows, long columns, long depth, const float *a, long a_row, long a_column, const float *b, long b_row,
            long b_column, float *c, long add) {
    int by_columns = columns >= 4 * PANEL * threads;
    long whole = by_columns ? columns : rows;
    long share = (whole + threads * 48 - 1) / (threads * 48) * 48; /* 48 is a multiple of a full tile's sides */
    PARALLEL for (long thread = 0; thread < threads; thread++) {
        long first = thread * share, count = least(share, whole - first), i = by_columns ? 0 : first, j = first - i;
        if (count > 0 && a_row == 1 && a_column != 1 && columns >= 8 * PANEL)
            transposed_product(by_columns ? rows : count, by_columns ? count : columns, depth, a + i, a_column,
                               b + j * b_column, b_row, b_column, c + i * columns + j, columns, add);
        else if (count > 0)
            product(by_columns ? rows : count, by_columns ? count : columns, depth, a + i * a_row, a_row, a_column,
                    b + j * b_column, b_row, b_column, c + i * columns + j, columns, add);
    }
}
