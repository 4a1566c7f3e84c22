// Rows of activations times a packed matrix, shared among the threads.
#pragma once
#include "division.h"
#include "endings.h"

enum { STREAM_DISTANCE = 2048 };  // how far ahead a single pass over the weights prefetches

// An odd number of cache lines apart, rows do not fight for the same sets.
static size_t row_stride(size_t bytes) { return (CEIL_DIV(bytes, LINE) | 1) * LINE; }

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

// A thread's float32 copy of some 16-bit weights.
struct widened {
    vf *copy;
    const char *original;
};

// `next` is the panel that this thread is likely to need after this task's.
static void multiply_task(const struct matrix *matrix, const struct division *d, int task,
                          const char *next, const struct activations *in,
                          const struct destination *out, struct widened *widened) {
    int format = matrix->format, part = task % d->parts, block = task / (d->panels * d->parts);
    int first = block * d->tiles / d->blocks, count = (block + 1) * d->tiles / d->blocks - first;
    int begin = first + part * count / d->parts, end = first + (part + 1) * count / d->parts;
    int column = task / d->parts % d->panels * PANEL;
    if (begin == end) return;
    // The `count` tiles from `first` on read the same weights in turn, and fetch those that follow.
    if (d->slice_steps < d->steps) first = begin, count = end - begin;
    struct tile tile = {.stride = in->stride, .pace = CEIL_DIV(step_bytes(format), count)};
    const char *weights = panel_of(matrix, d, task);
    vf sums[TASK_TILES][TILE_ROWS][TILE_VECTORS];
    for (int step = 0; step < d->steps; step += d->slice_steps) {
        tile.steps = MIN(d->slice_steps, d->steps - step);
        tile.resumes = step > 0;
        int bytes = tile.steps * step_bytes(format), ends = step + tile.steps == d->steps;
        const char *ahead = count == 1 ? weights + STREAM_DISTANCE : ends ? next : weights + bytes;
        for (int t = begin; t < end; t++) {
            int row = t * d->height + MIN(t, d->taller), height = d->height + (t < d->taller);
            int is_wide = widened->original == weights;
            tile.a = in->data + row * in->stride + 4 * step;
            tile.ahead = ahead + (t - first) * (bytes / count);
            tile.weights = is_wide ? (const char *)widened->copy : weights;
            tile.widened = d->widens && !is_wide ? widened->copy : NULL;
            if (ends) claim_lines(out, row, height, column);
            multiply_tile(is_wide ? F32 : format, height, &tile, sums[t - begin]);
            if (d->widens) widened->original = weights;
            if (ends) finish_tile(matrix, column, sums[t - begin], in, row, height, out);
        }
        weights += bytes;
    }
}

// One phase. For ADD, the destination's rows are padded to whole panels. `following` is the matrix
// that the same rows meet next, and `spare` this thread's `widened_bytes`.
static void matmul(struct member *me, const struct matrix *matrix, const struct matrix *following,
                   const struct activations *in, int rows, struct destination out, vf *spare) {
    const struct division d = divide(matrix, rows, me->size),
                          then = divide(following, rows, me->size);
    const char *upcoming = panel_of(following, &then, (int64_t)then.tasks * me->index / me->size);
    me->wanted = upcoming;
    me->wanted_end = upcoming + MIN(then.panel_bytes, (size_t)cache_bytes / 2);
    if (TILE_VECTORS == 2 && rows == 1 && d.panels % LONE_PANELS == 0 &&
        d.panels >= 2 * LONE_PANELS * me->size) {
        multiply_lone_row(me, matrix, &d, in, &out);
        return;
    }
    if (matrix->format == GROUPED) {
        multiply_grouped(me, matrix, &d, in, rows, &out);
        return;
    }
    int share_end = (int64_t)d.tasks * (me->index + 1) / me->size;
    struct widened widened = {spare};
    EACH_TASK (me, task, d.tasks) {
        int after = task - task % d.parts + d.parts,
            is_last = task < share_end && after >= share_end;
        const char *next = is_last ? upcoming : panel_of(matrix, &d, after);
        multiply_task(matrix, &d, task, next, in, &out, &widened);
    }
}
