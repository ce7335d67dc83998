// Dense float32 matrix multiplications for 32 registers of 16 lanes: a tile of 6 rows by 64 columns stays in 24 of them.
#pragma GCC optimize("O3")
#include <stdint.h>

enum { LANES = 16, TILE_ROWS = 6, VECTORS = 4, PANEL = LANES * VECTORS, DEPTH = 144, BLOCK_ROWS = 384 };

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));

// out [rows, columns] = scale * left [rows, depth] * right [depth, columns]. An operand may be stored transposed.
typedef struct {
    float *out;
    const float *left, *right;
    int64_t rows, columns, depth, left_transposed, right_transposed, adds;
    double scale;
} Matmul;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Four rounds of interleaving vector n with vector n + 8 transpose 16 vectors.
INLINE void transpose(vec *v) {
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
        for (int n = 0; n < 8; n++) {
            mixed[2 * n] = PICK(v[n], v[n + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            mixed[2 * n + 1] = PICK(v[n], v[n + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        for (int n = 0; n < LANES; n++) v[n] = mixed[n];
    }
}

// Copy a part of the right operand into a panel that the first cache holds, padded with zeros to whole vectors.
static void pack(const Matmul *p, int64_t first, int64_t depth, int64_t column, int64_t width, float panel[][PANEL]) {
    const int64_t along = p->right_transposed ? 1 : p->columns, across = p->right_transposed ? p->depth : 1;
    const float *right = p->right + first * along + column * across;
    for (int64_t c = 0; c < width; c += LANES) {
        int64_t k = 0;
        if (c + LANES <= width && !p->right_transposed)
            for (; k < depth; k++) *(vec *)&panel[k][c] = *(const vec *)(right + k * along + c);
        for (; c + LANES <= width && k + LANES <= depth; k += LANES) {
            vec block[LANES];
            for (int n = 0; n < LANES; n++) block[n] = *(const vec *)(right + (c + n) * across + k);
            transpose(block);
            for (int n = 0; n < LANES; n++) *(vec *)&panel[k + n][c] = block[n];
        }
        for (; k < depth; k++)
            for (int64_t n = c; n < c + LANES; n++) panel[k][n] = n < width ? right[k * along + n * across] : 0;
    }
}

INLINE void tile(const Matmul *p, const int vectors, int64_t row, int64_t height, int64_t first, int64_t depth,
                 int64_t column, int64_t width, float panel[][PANEL]) {
    const int64_t down = p->left_transposed ? 1 : p->depth, along = p->left_transposed ? p->rows : 1;
    const float *left[TILE_ROWS], scale = p->scale;
    vec sum[TILE_ROWS][VECTORS];
    for (int r = 0; r < TILE_ROWS; r++) {
        left[r] = p->left + (row + least(r, height - 1)) * down + first * along;
        for (int v = 0; v < vectors; v++) sum[r][v] = (vec){0};
    }
    for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 6
        for (int r = 0; r < TILE_ROWS; r++)
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sum[r][v] += left[r][k * along] * *(vec *)&panel[k][v * LANES];

    const int adds = p->adds || first;
    float *const out = p->out + row * p->columns + column, ragged[TILE_ROWS][PANEL];
    const int64_t stride = p->columns;
    const int whole = height == TILE_ROWS && width == vectors * LANES;
#pragma GCC unroll 6
    for (int r = 0; r < TILE_ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            vec *place = (vec *)(whole ? out + r * stride : ragged[r]) + v;
            *place = whole && adds ? *place + scale * sum[r][v] : scale * sum[r][v];
        }
    for (int r = 0; !whole && r < height; r++)
        for (int c = 0; c < width; c++) out[r * stride + c] = adds ? out[r * stride + c] + ragged[r][c] : ragged[r][c];
}

// Multiplications of one shape are shared out alike, so those that add to one output need no barrier between them.
static void multiply_share(const Matmul *p, int share, int shares) {
    const int64_t panels = (p->columns + PANEL - 1) / PANEL, tiles = (p->rows + TILE_ROWS - 1) / TILE_ROWS;
    int across = p->rows < BLOCK_ROWS * shares ? shares : 1;  // few rows are not worth packing a panel twice
    while (across > 1 && (shares % across || p->columns % (PANEL * across))) across--;
    const int down = shares / across;
    const int64_t top = tiles * (share / across) / down * TILE_ROWS;
    const int64_t bottom = least(tiles * (share / across + 1) / down * TILE_ROWS, p->rows);
    const int64_t left_edge = panels * (share % across) / across * PANEL;
    const int64_t right_edge = least(panels * (share % across + 1) / across * PANEL, p->columns);
    float panel[DEPTH][PANEL] __attribute__((aligned(64)));

    for (int64_t block = top; block < bottom; block += BLOCK_ROWS)
        for (int64_t first = 0; first < p->depth || !first; first += DEPTH)
            for (int64_t column = left_edge; column < right_edge; column += PANEL) {
                const int64_t depth = least(DEPTH, p->depth - first), width = least(PANEL, right_edge - column);
                pack(p, first, depth, column, width, panel);
                for (int64_t row = block; row < least(block + BLOCK_ROWS, bottom); row += TILE_ROWS) {
                    const int64_t height = least(TILE_ROWS, bottom - row);
                    switch ((width + LANES - 1) / LANES) {
                        case 1: tile(p, 1, row, height, first, depth, column, width, panel); break;
                        case 2: tile(p, 2, row, height, first, depth, column, width, panel); break;
                        case 3: tile(p, 3, row, height, first, depth, column, width, panel); break;
                        default: tile(p, 4, row, height, first, depth, column, width, panel);
                    }
                }
            }
}

void run(const Matmul *matmuls, int count, int shares) {
#pragma omp parallel for schedule(static) num_threads(shares) if (shares > 1)
    for (int share = 0; share < shares; share++)
        for (int n = 0; n < count; n++) multiply_share(matmuls + n, share, shares);
}
