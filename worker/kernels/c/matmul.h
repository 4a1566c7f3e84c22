// Rows of activations times a packed matrix, shared among the threads.
#pragma once
#include "grouped.h"
#include "low_rank.h"
#include "team.h"
#include "tile.h"

enum {
    TASK_TILES = 4,             // at most; fewer, until
    THREAD_TASKS = 32,          // each thread has about this many tasks
    BLOCK_BYTES = 384 << 10,    // of activations, which stay in L2 while the panels go by
    WIDENED_BYTES = 512 << 10,  // the largest panel worth keeping as float32
    WIDENING_TILES = 8,         // fewer tiles than this widen a panel in registers
    STREAM_DISTANCE = 2048,     // how far ahead a single pass over the weights prefetches
    GROUPED_TILES = 12,         // at most, in a task with grouped weights
};

// Whether a panel of 16-bit weights that many tiles read is kept as float32. Some CPUs widen it in
// registers at no cost, so cpu.py times both ways. They give the same bits.
int keeps_widened = 1;

struct activations {
    char *data;  // operands, or quanta
    size_t stride;
    float *scales;  // for INT8's quanta, one to a row
};

enum ending { STORE, ADD, SWIGLU, GEGLU_OPERANDS, GELU_OPERANDS, OPERANDS };

struct destination {
    enum ending ending;
    void *data;  // floats for STORE and ADD, else operands in whole panels
    size_t stride;
    const struct adapting *adapting;  // or NULL. Its rows were reduced for this matrix
};

INLINE int is_quantized(const struct matrix *matrix) { return matrix->format >= INT8; }

// An odd number of cache lines apart, rows do not fight for the same sets.
static size_t row_stride(size_t bytes) { return (CEIL_DIV(bytes, LINE) | 1) * LINE; }

// max(x, 0) less |x| times the normal distribution's tail, whose logarithm is near a polynomial.
// The error is 2e-7, or 7e-5 when `rough`.
INLINE vf gelu(vf x, int rough) {
    static const float coarse[] = {0.0254853291f, -0.496503967f, 1.1318143f, -1.00275109f};
    static const float fine[] = {3.15676574e-05f, 0.000755214306f, 0.0080319297f, 0.0533309287f,
                                 -0.458837473f,   1.15117713f,      -0.999996086f};
    const float *terms = rough ? coarse : fine;
    vf below = maximum(splat(-6), (vf)((vi)x | INT32_MIN)), tail = splat(terms[0]);
    int count = rough ? 4 : 7;
    UNROLLED (int i = 1; i < count; i++) tail = fused(tail, below, splat(terms[i]));
    return fused(below, power_of_two(tail, rough), maximum(splat(0), x));
}

INLINE void finish_row(const struct matrix *matrix, int column, const vf *sums, const vf *added,
                       const struct activations *in, int row, const struct destination *out) {
    vf x[TILE_VECTORS];
    UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
        x[v] = sums[v];
        if (matrix->format == INT8) {
            vu whole = (vu)x[v] - (vu)load(matrix->offset + column + v * LANES);
            x[v] = __builtin_convertvector((vi)whole, vf) * in->scales[row] *
                   load(matrix->scale + column + v * LANES);
        }
        if (matrix->format == GROUPED) x[v] *= load(matrix->scale + column + v * LANES);
        if (matrix->bias) x[v] += load(matrix->bias + column + v * LANES);
        if (added) x[v] += added[v];
    }
    char *line = (char *)out->data + row * out->stride;
    if (out->ending == SWIGLU) {  // vectors of gate and of up take turns
        UNROLLED (int v = 0; v < TILE_VECTORS; v += 2)
            store_operands((operand *)line + (column + v * LANES) / 2,
                           times_sigmoid(x[v] * x[v + 1], x[v], PAIR == 2));
        return;
    }
    if (out->ending == GEGLU_OPERANDS) {
        UNROLLED (int v = 0; v < TILE_VECTORS; v += 2)
            store_operands((operand *)line + (column + v * LANES) / 2,
                           gelu(x[v], PAIR == 2) * x[v + 1]);
        return;
    }
    if (out->ending > GEGLU_OPERANDS) {
        if (out->ending == GELU_OPERANDS)
            UNROLLED (int v = 0; v < TILE_VECTORS; v++) x[v] = gelu(x[v], PAIR == 2);
        UNROLLED (int v = 0; v < TILE_VECTORS; v++)
            store_operands((operand *)line + column + v * LANES, x[v]);
        return;
    }
    float *to = (float *)line + column;
    int width = matrix->outputs - column;
    UNROLLED (int v = 0; v < TILE_VECTORS; v++, to += LANES, width -= LANES) {
        if (out->ending == ADD)
            store(to, load(to) + x[v]);
        else if (width >= LANES)
            store(to, x[v]);
        else
            for (int i = 0; i < width; i++) to[i] = x[v][i];
    }
}

// With constants for all that `finish_row` asks, its branches are gone.
INLINE void finish_plainly(enum ending ending, int outputs, int column, vf sums[][TILE_VECTORS],
                           int row, int height, const struct destination *out) {
    const struct matrix plain = {.format = F32, .outputs = outputs};
    const struct destination to = {ending, out->data, out->stride};
    for (int r = 0; r < height; r++) finish_row(&plain, column, sums[r], NULL, NULL, row + r, &to);
}

INLINE void finish_tile(const struct matrix *matrix, int column, vf sums[][TILE_VECTORS],
                        const struct activations *in, int row, int height,
                        const struct destination *out) {
#define PLAINLY(ending) finish_plainly(ending, matrix->outputs, column, sums, row, height, out)
    if (!is_quantized(matrix) && !matrix->bias && !out->adapting) switch (out->ending) {
        case STORE: PLAINLY(STORE); return;
        case ADD: PLAINLY(ADD); return;
        case SWIGLU: PLAINLY(SWIGLU); return;
        default: break;
    }
    vf added[TILE_ROWS][TILE_VECTORS];
    if (out->adapting) raise_tile(out->adapting, matrix, column, row, height, added);
    for (int r = 0; r < height; r++)
        finish_row(matrix, column, sums[r], out->adapting ? added[r] : NULL, in, row + r, out);
}

// Scratch memory for each thread's float32 copy of a panel.
static size_t widened_bytes(int inputs) {
    return PAIR == 2 ? 0 : MIN((size_t)inputs * step_bytes(F32), WIDENED_BYTES);
}

// How a product is cut into tasks: blocks of rows, then panels, then a few tiles.
struct division {
    int steps, tiles, blocks, panels, parts, tasks;
    size_t panel_bytes;
};

static struct division divide_grouped(const struct matrix *matrix, int rows, int threads) {
    struct division d = {
        .tiles = CEIL_DIV(rows, TILE_ROWS),
        .panels = CEIL_DIV(matrix->outputs, PANEL),
        .parts = 1,
        .panel_bytes = code_bytes(matrix->bits, matrix->inputs) * (PANEL / STRIP),
    };
    int fitting = MIN(MAX(BLOCK_BYTES / (matrix->inputs * TILE_ROWS), TASK_TILES), GROUPED_TILES);
    int to_share = MIN(CEIL_DIV(threads * THREAD_TASKS / 4, d.panels), CEIL_DIV(d.tiles, 2));
    d.blocks = MAX(CEIL_DIV(d.tiles, fitting), to_share);
    d.tasks = d.blocks * d.panels;
    return d;
}

static struct division divide(const struct matrix *matrix, int rows, int threads) {
    if (matrix->format == GROUPED) return divide_grouped(matrix, rows, threads);
    struct division d = {
        .steps = matrix->inputs / step_inputs(matrix->format),
        .tiles = CEIL_DIV(rows, TILE_ROWS),
        .panels = CEIL_DIV(matrix->outputs, PANEL),
    };
    d.panel_bytes = (size_t)d.steps * step_bytes(matrix->format);
    d.blocks = CEIL_DIV(d.tiles, MAX(BLOCK_BYTES / (4 * d.steps * TILE_ROWS), 4 * TASK_TILES));
    int task_tiles = MIN(1 + d.panels * d.tiles / (threads * THREAD_TASKS), TASK_TILES);
    d.parts = CEIL_DIV(d.tiles, d.blocks * task_tiles);
    d.tasks = d.blocks * d.panels * d.parts;
    return d;
}

INLINE const char *panel_of(const struct matrix *matrix, const struct division *d, int task) {
    return matrix->data + task / d->parts % d->panels * d->panel_bytes;
}

static void multiply_lone_row(struct member *me, const struct matrix *matrix,
                              const struct division *d, const struct activations *in,
                              const struct destination *out) {
    EACH_TASK (me, task, d->panels / LONE_PANELS) {
        int first = task * LONE_PANELS;
        const char *weights = matrix->data + first * d->panel_bytes;
        vf sums[LONE_PANELS][TILE_VECTORS];
#define PANELS(format) multiply_panels(format, in->data, weights, d->panel_bytes, d->steps, sums)
        switch (matrix->format) {
            case F32: PANELS(F32); break;
            case BF16: PANELS(BF16); break;
            case F16: PANELS(F16); break;
            case INT8: PANELS(INT8); break;
            default: multiply_strips(matrix, first, in->data, sums);
        }
        for (int p = 0; p < LONE_PANELS; p++)
            finish_tile(matrix, (first + p) * PANEL, sums + p, in, 0, 1, out);
    }
}

// Another core may have read them last. They arrive while the tile is computed.
INLINE void claim_lines(const struct destination *out, int row, int height, int column) {
    int gated = out->ending == SWIGLU || out->ending == GEGLU_OPERANDS;
    int size = out->ending < SWIGLU ? sizeof(float) : sizeof(operand) >> gated;
    for (int r = row; r < row + height; r++)
        for (int i = 0; i < PANEL * size; i += LINE)
            __builtin_prefetch((char *)out->data + r * out->stride + column * size + i, 1);
}

static void multiply_grouped(struct member *me, const struct matrix *matrix,
                             const struct division *d, const struct activations *in, int rows,
                             const struct destination *out) {
    EACH_TASK (me, task, d->tasks) {
        int block = task / d->panels, column = task % d->panels * PANEL;
        int end = MIN((block + 1) * d->tiles / d->blocks * TILE_ROWS, rows);
        for (int height, row = block * d->tiles / d->blocks * TILE_ROWS; row < end; row += height) {
            height = strip_rows(matrix->bits, end - row);
            claim_lines(out, row, height, column);
            vf sums[TILE_ROWS][TILE_VECTORS];
            const char *a = in->data + row * in->stride;
            for (int strip = column / STRIP; strip < (column + PANEL) / STRIP; strip++)
                multiply_strip(matrix, strip, a, in->stride, height, sums);
            finish_tile(matrix, column, sums, in, row, height, out);
        }
    }
}

// One phase. For ADD, the destination's rows are padded to whole panels. `following` is the matrix
// that the same rows meet next.
static void matmul(struct member *me, const struct matrix *matrix, const struct matrix *following,
                   const struct activations *in, int rows, struct destination out, vf *widened) {
    const struct division d = divide(matrix, rows, me->size),
                          then = divide(following, rows, me->size);
    int format = matrix->format, share_end = (int64_t)d.tasks * (me->index + 1) / me->size;
    int widening = PAIR == 1 && keeps_widened && (format == BF16 || format == F16) &&
                   d.tiles >= WIDENING_TILES && (size_t)d.steps * step_bytes(F32) <= WIDENED_BYTES;
    const char *upcoming = panel_of(following, &then, (int64_t)then.tasks * me->index / me->size);
    const char *held = NULL;  // the panel that `widened` has
    me->wanted = upcoming;
    me->wanted_end = upcoming + then.panel_bytes;
    if (TILE_VECTORS == 2 && rows == 1 && d.panels % LONE_PANELS == 0 &&
        d.panels >= 2 * LONE_PANELS * me->size) {
        multiply_lone_row(me, matrix, &d, in, &out);
        return;
    }
    if (format == GROUPED) {
        multiply_grouped(me, matrix, &d, in, rows, &out);
        return;
    }

    EACH_TASK (me, task, d.tasks) {
        int block = task / (d.panels * d.parts), part = task % d.parts;
        int column = task / d.parts % d.panels * PANEL, after = task - part + d.parts;
        int first = block * d.tiles / d.blocks, count = (block + 1) * d.tiles / d.blocks - first;
        const char *weights = panel_of(matrix, &d, task), *next = panel_of(matrix, &d, after);
        if (task < share_end && after >= share_end) next = upcoming;
        struct tile tile = {
            .stride = in->stride, .steps = d.steps, .pace = CEIL_DIV(step_bytes(format), count)};
        for (int t = part * count / d.parts; t < (part + 1) * count / d.parts; t++) {
            // Tiles of nearly equal height: one of a single row would wait on its own sums.
            int row = (int64_t)(first + t) * rows / d.tiles;
            int height = (int64_t)(first + t + 1) * rows / d.tiles - row;
            tile.a = in->data + row * in->stride;
            // Between them, a panel's tiles fetch the next panel from memory.
            tile.ahead = count == 1 ? weights + STREAM_DISTANCE : next + t * d.panel_bytes / count;
            claim_lines(&out, row, height, column);
            vf sums[TILE_ROWS][TILE_VECTORS];
            int is_wide = held == weights;
            tile.weights = is_wide ? (const char *)widened : weights;
            tile.widened = widening && !is_wide ? widened : NULL;
            multiply_tile(is_wide ? F32 : format, height, &tile, sums);
            if (widening) held = weights;
            finish_tile(matrix, column, sums, in, row, height, &out);
        }
    }
}
