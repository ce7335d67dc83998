// The loop around a generated row function. The generator defines, before this file:
//   real, SINGLE, CHANNELS, WIDTH (channels in a vector), EVEN_LANES, ODD_LANES, INPUTS, OUTPUTS, INDICES,
//   and for each operand (inputs, then outputs) ROW_LENGTH and REACHED_BY.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define OPERANDS (INPUTS + OUTPUTS)

// Bits of REACHED_BY. Index tensor n has the bit BY_INDEX << n.
enum { BY_OWN_ROW = 1, BY_ALL_ROWS = 2, BY_INDEX = 4 };
enum { DONE, OUT_OF_RANGE, OUT_OF_MEMORY };

typedef real vec __attribute__((vector_size(WIDTH * sizeof(real)), aligned(sizeof(real))));
#define AT(pointer) (*(vec *)(pointer))
#define SPLAT(x) ((real)(x) - (vec){0})

#define LANEWISE(name, expression) \
    INLINE vec name(vec v) { \
        for (int lane = 0; lane < WIDTH; lane++) { \
            double x = v[lane]; \
            v[lane] = expression; \
        } \
        return v; \
    }
LANEWISE(vec_sin, sin(x))
LANEWISE(vec_cos, cos(x))
LANEWISE(vec_asinh, asinh(x))
LANEWISE(vec_log, log(x))
LANEWISE(vec_floor, floor(x))
INLINE vec vec_reciprocal(vec x) { return 1 / x; }
INLINE vec vec_rsqrt(vec x) {
    for (int lane = 0; lane < WIDTH; lane++) x[lane] = SINGLE ? sqrtf(x[lane]) : sqrt(x[lane]);
    return 1 / x;
}

typedef __typeof__(__builtin_choose_expr(SINGLE, (int32_t)0, (int64_t)0)) mask __attribute__((vector_size(sizeof(vec))));
INLINE vec choose(mask where, vec yes, vec no) { return (vec)((where & (mask)yes) | (~where & (mask)no)); }
INLINE vec vec_relu(vec x) { return choose(x < SPLAT(0), SPLAT(0), x); }
INLINE vec vec_step(vec x) { return choose(x > SPLAT(0), SPLAT(1), SPLAT(0)); }

// exp x = 2^n exp r with |r| <= ln(2) / 2, where 7 Taylor terms reach float32's precision, and 13 float64's.
#if SINGLE
INLINE vec vec_exp(vec x) {
    x = choose(x < SPLAT(-80), SPLAT(-80), choose(x > SPLAT(80), SPLAT(80), x));
    vec rounded = x * 1.44269504f + 0x1.8p23f;  // leaves n in the lowest bits
    vec n = rounded - 0x1.8p23f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact in products
    vec tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)))) * (vec)((((mask)rounded + 127) & 255) << 23);
}
#else
INLINE vec vec_exp(vec x) {
    x = choose(x < SPLAT(-700), SPLAT(-700), choose(x > SPLAT(700), SPLAT(700), x));
    vec rounded = x * 1.4426950408889634 + 0x1.8p52;
    vec n = rounded - 0x1.8p52;
    vec r = x - n * 0x1.62e42fee00000p-1 - n * 0x1.a39ef35793c76p-33, series = SPLAT(1);
    _Pragma("GCC unroll 13") for (int k = 13; k > 0; k--) series = 1 + series * (r * (1.0 / k));
    return series * (vec)((((mask)rounded + 1023) & 2047) << 52);
}
#endif
INLINE vec vec_sigmoid(vec x) { return 1 / (1 + vec_exp(-x)); }

#if SINGLE
// Abramowitz and Stegun, 7.1.26. It is off by 1.5e-7 at most.
INLINE vec vec_erf(vec x) {
    vec sign = choose(x < SPLAT(0), SPLAT(-1), SPLAT(1));
    vec t = 1 / (1 + 0.3275911f * sign * x);
    vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    return sign * (1 - t * series * vec_exp(-x * x));
}
#else
LANEWISE(vec_erf, erf(x))
#endif

// The sums of neighbouring lanes: those of a in its first half, then those of b.
// So log2(WIDTH) rounds turn WIDTH vectors into one, whose lane n is the sum of vector n.
INLINE vec fold(vec a, vec b) { return PICK(a, b, EVEN_LANES) + PICK(a, b, ODD_LANES); }

// Where WIDTH does not divide CHANNELS, the last vector steps back over lanes that are already summed.
INLINE vec fresh_lanes(int repeated) {
    vec fresh;
    for (int lane = 0; lane < WIDTH; lane++) fresh[lane] = lane >= repeated;
    return fresh;
}

typedef struct {
    int64_t rows, parts;
    real *data[OPERANDS];
    int64_t length[OPERANDS];
    const int64_t *index[INDICES + 1];
} Call;

typedef struct {
    int64_t begin, end;
} Span;

static void run_rows(Span rows, real *const *data, const int64_t *const *index);

static Span join(Span a, Span b) { return (Span){a.begin < b.begin ? a.begin : b.begin, a.end > b.end ? a.end : b.end}; }
static int is_scattered(int operand) { return operand >= INPUTS && REACHED_BY[operand] != BY_OWN_ROW; }

// The rows of each operand that a part of the loop touches.
static void find_reach(const Call *call, Span rows, Span *reach) {
    const Span nothing = {INT64_MAX, 0};
    Span picked[INDICES + 1];
    for (int n = 0; n < INDICES; n++) {
        picked[n] = nothing;
        for (int64_t row = rows.begin; row < rows.end; row++)
            picked[n] = join(picked[n], (Span){call->index[n][row], call->index[n][row] + 1});
    }
    for (int k = 0; k < OPERANDS; k++) {
        reach[k] = REACHED_BY[k] & BY_OWN_ROW ? rows : nothing;
        if (REACHED_BY[k] & BY_ALL_ROWS) reach[k] = join(reach[k], (Span){0, 1});
        for (int n = 0; n < INDICES; n++)
            if (REACHED_BY[k] & (BY_INDEX << n)) reach[k] = join(reach[k], picked[n]);
    }
}

// Every part but the first scatters into a buffer of its own, and buffers are added in a fixed order.
// So there are no atomics, and the result depends on the number of parts alone.
int run(const Call *call) {
    const int parts = call->parts;
    Span reach[parts][OPERANDS];
    real *buffer[parts][OPERANDS];
    int status[parts];
    memset(buffer, 0, sizeof buffer);

#pragma omp parallel for schedule(static) num_threads(parts) if (parts > 1)
    for (int part = 0; part < parts; part++) {
        Span rows = {call->rows * part / parts, call->rows * (part + 1) / parts};
        real *data[OPERANDS];
        status[part] = DONE;
        find_reach(call, rows, reach[part]);
        for (int k = 0; k < OPERANDS; k++) {
            Span span = reach[part][k];
            data[k] = call->data[k];
            int left_unwritten = k >= INPUTS && !is_scattered(k) && call->length[k] != call->rows;
            if (span.begin < 0 || span.end > call->length[k] || left_unwritten) {
                status[part] = OUT_OF_RANGE;
            } else if (is_scattered(k) && part == 0) {
                memset(data[k], 0, call->length[k] * ROW_LENGTH[k] * sizeof(real));
            } else if (is_scattered(k)) {
                size_t bytes = (span.end - span.begin) * ROW_LENGTH[k] * sizeof(real);
                if (posix_memalign((void **)&buffer[part][k], 64, bytes)) status[part] = OUT_OF_MEMORY;
                else data[k] = (real *)memset(buffer[part][k], 0, bytes) - span.begin * ROW_LENGTH[k];
            }
        }
        if (status[part] == DONE) run_rows(rows, data, call->index);
    }

    int outcome = DONE;
    for (int part = 0; part < parts; part++)
        if (status[part] != DONE) outcome = status[part];

    if (parts > 1 && outcome == DONE) {
#pragma omp parallel for schedule(static) num_threads(parts)
        for (int share = 0; share < parts; share++)
            for (int k = INPUTS; k < OPERANDS; k++)
                for (int part = 1; part < parts && is_scattered(k); part++) {
                    int64_t size = call->length[k] * ROW_LENGTH[k], offset = reach[part][k].begin * ROW_LENGTH[k];
                    int64_t begin = size * share / parts, end = size * (share + 1) / parts;
                    if (begin < offset) begin = offset;
                    if (end > reach[part][k].end * ROW_LENGTH[k]) end = reach[part][k].end * ROW_LENGTH[k];
                    real *total = call->data[k], *partial = buffer[part][k] - offset;
                    for (; begin + WIDTH <= end; begin += WIDTH) AT(total + begin) += AT(partial + begin);
                    for (; begin < end; begin++) total[begin] += partial[begin];
                }
    }
    for (int part = 1; part < parts; part++)
        for (int k = INPUTS; k < OPERANDS; k++) free(buffer[part][k]);
    return outcome;
}
