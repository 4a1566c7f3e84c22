// The output layer, which computes only the logits that may be picked. The others are -infinity.
//
// A row whose mask allows few tokens takes only their panels. A greedy row first goes through the
// screen, a copy of the weights in bytes, whose error has a bound: see screen.h. It then takes the
// panels that may hold its largest logit. Either way, a logit has the bits of the whole product.
#pragma once
#include <float.h>

#include "products.h"

enum { SPARSE_SHARE = 16 };    // a panel for one row costs up to this many times its share
enum { MOVED_COLUMNS = 2048 };  // in a task
_Static_assert(PANEL % 8 == 0 && PANEL <= 64, "a panel's part of a mask is one word");

struct logit_row {
    const uint8_t *mask;  // or NULL
    int slot;             // where it is staged. The dense rows come first
};

struct head_plan {
    struct logit_row *rows;
    int count, dense;       // the dense rows share a product with all panels
    struct screen *screen;  // or NULL. It takes the weights' place in that product
};

// A bit for each of the panel's columns that exists, and is allowed.
INLINE uint64_t allowed_in(const uint8_t *mask, int column, int outputs) {
    int width = MIN(outputs - column, PANEL);
    uint64_t all = UINT64_MAX >> (64 - width), bits = 0;
    if (!mask) return all;
    for (int i = 0; i < width; i += 8) bits |= (uint64_t)mask[(column + i) / 8] << i;
    return bits & all;
}

static int allows_few(const uint8_t *mask, int outputs) {
    int panels = 0, most = CEIL_DIV(outputs, PANEL * SPARSE_SHARE);
    for (int column = 0; column < outputs && panels <= most; column += PANEL)
        panels += allowed_in(mask, column, outputs) != 0;
    return panels && panels <= most;
}

// An adapter's part is added in whole tiles, so an `adapted` head computes every logit.
static struct head_plan plan_head(struct arena *arena, const struct step *step, int count,
                                  int outputs, int adapted) {
    struct head_plan plan = {take(arena, count, sizeof *plan.rows), count, 0, step->screen};
    if (overflowed(arena)) return plan;
    struct logit_row *row = plan.rows;
    int sparse_from = count;
    for (const struct chunk *c = step->chunks; c < step->chunks + step->chunk_count; c++) {
        const uint8_t *mask = c->mask < 0 ? NULL : step->masks + c->mask;
        int sparse = mask && !adapted && allows_few(mask, outputs);
        if (c->logits && !sparse && (adapted || !c->greedy)) plan.screen = NULL;
        for (int i = 0; i < c->logits; i++)
            *row++ = (struct logit_row){mask, sparse ? --sparse_from : plan.dense++};
    }
    return plan;
}

static void scale_logits(const struct model *model, float *logits, int count) {
    if (model->logit_scale == 1 && !model->logit_cap) return;
    for (int i = 0; i < count; i += LANES) {
        vf x = load_first(logits + i, count - i) * model->logit_scale;
        store_first(logits + i, model->logit_cap ? soft_cap(x, model->logit_cap) : x, count - i);
    }
}

// One panel's logits of one staged row, before `scale_logits`.
static void multiply_panel(const struct matrix *head, const struct scratch *s, int slot, int column,
                           float *logits) {
    const struct activations *in = is_quantized(head) ? &s->quanta : &s->normed;
    const char *a = in->data + slot * in->stride;
    vf sums[TILE_ROWS][TILE_VECTORS];
    if (head->format == GROUPED) {
        for (int strip = column / STRIP; strip < (column + PANEL) / STRIP; strip++)
            multiply_strip(head, strip, a, in->stride, 1, sums);
    } else {
        int steps = head->inputs / step_inputs(head->format), pace = step_bytes(head->format);
        const char *weights = head->data + (size_t)(column / PANEL) * steps * pace;
        struct tile tile = {.a = a, .weights = weights, .steps = steps, .pace = pace};
        tile.ahead = weights + STREAM_DISTANCE;
        multiply_tile(head->format, 1, &tile, sums);
    }
    finish_tile(head, column, sums, in, slot, 1, &(struct destination){STORE, logits});
}

INLINE void write_panel(const struct model *model, const struct scratch *s, int slot, int column,
                        int needed, float *logits) {
    int width = MIN(model->head.outputs - column, PANEL);
    if (needed) {
        multiply_panel(&model->head, s, slot, column, logits);
        scale_logits(model, logits + column, width);
    } else {
        UNROLLED (int i = 0; i < PANEL; i += LANES)
            if (i < width) store_first(logits + column + i, splat(-INFINITY), width - i);
    }
}

// In each lane, the largest allowed of a panel's `logits`, each raised by its own of `margins`.
INLINE vf largest_allowed(const float *logits, const vf *margins, uint64_t allowed, int width) {
    vf top = splat(-INFINITY);
    UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
        vi flags = (int32_t)(allowed >> v * LANES & 0xffff) >> lane_numbers() & 1;
        vf x = load_first(logits + v * LANES, width - v * LANES);
        top = maximum(top, choose(-flags, margins ? x + margins[v] : x, splat(-INFINITY)));
    }
    return top;
}

// The exact logit of an allowed token that the screen ranks high, or -infinity.
static float exact_favourite(const struct matrix *head, const struct scratch *s,
                             const struct logit_row *row, float *logits) {
    int size = head->outputs, best = 0;
    float highest = -INFINITY;
    for (int column = 0; column < size; column += PANEL) {
        uint64_t allowed = allowed_in(row->mask, column, size);
        vf top = largest_allowed(logits + column, NULL, allowed, size - column);
        if (any_above(top, highest)) highest = largest_lane(top), best = column;
    }
    multiply_panel(head, s, row->slot, best, logits);
    uint64_t allowed = allowed_in(row->mask, best, size);
    return largest_lane(largest_allowed(logits + best, NULL, allowed, size - best));
}

// From the screen's logits to exact ones, wherever the largest may be.
static void refine_row(const struct model *model, const struct scratch *s, struct screen *screen,
                       const struct logit_row *row, float *logits) {
    int size = model->head.outputs, computed = 0;
    vf squares = {0};
    for (int i = 0; i < model->head.inputs; i += LANES) {
        vf x = load_operands(operands_of(&s->normed, row->slot) + i);
        squares = fused(x, x, squares);
    }
    float length = sqrtf(sum_of_lanes(squares) + 1e-30f), quantum = s->quanta.scales[row->slot];
    float to_beat = exact_favourite(&model->head, s, row, logits);
    int bounded = isfinite(length + quantum + to_beat);
    for (int column = 0; column < size; column += PANEL) {
        vf margins[TILE_VECTORS];
        UNROLLED (int v = 0; v < TILE_VECTORS; v++)
            margins[v] = load(screen->by_length + column + v * LANES) * length +
                         load(screen->by_quantum + column + v * LANES) * quantum;
        uint64_t allowed = allowed_in(row->mask, column, size);
        vf top = largest_allowed(logits + column, margins, allowed, size - column);
        int needed = !bounded || any_above(top - to_beat, -FLT_MIN);
        write_panel(model, s, row->slot, column, needed, logits);
        computed += needed;
    }
    __atomic_fetch_add(&screen->rows, 1, __ATOMIC_RELAXED);
    __atomic_fetch_add(&screen->exact_panels, computed, __ATOMIC_RELAXED);
}

// The dense rows' product has filled the first rows of `logits`. Each moves down to its own.
static void move_dense_rows(struct member *me, const struct head_plan *plan, struct floats logits) {
    int size = logits.stride;
    EACH_TASK (me, task, CEIL_DIV(size, MOVED_COLUMNS))
        for (int first = task * MOVED_COLUMNS, row = plan->count - 1; row > 0; row--) {
            int slot = plan->rows[row].slot;
            if (slot < MIN(plan->dense, row))
                memcpy(floats_of(logits, row) + first, floats_of(logits, slot) + first,
                       MIN(size - first, MOVED_COLUMNS) * sizeof(float));
        }
}

static void write_logits(struct member *me, const struct model *model, const struct head_plan *plan,
                         const struct scratch *s, struct floats hidden, float *to) {
    const struct matrix *head = &model->head, *dense = plan->screen ? &plan->screen->matrix : head;
    int size = head->outputs;
    struct floats logits = {to, size};
    EACH_ROW (me, row, plan->count) {
        int slot = plan->rows[row].slot;
        normalize(operands_of(&s->normed, slot), floats_of(hidden, row), &model->final_norm,
                  model->hidden);
        stage(s, &s->normed, slot, slot < plan->dense ? dense : head);
    }
    if (plan->dense) multiply(me, s, &s->normed, plan->dense, dense, dense, into(STORE, logits));
    if (plan->dense < plan->count) move_dense_rows(me, plan, logits);
    EACH_TASK (me, index, plan->count) {
        const struct logit_row *row = plan->rows + index;
        float *own = floats_of(logits, index);
        if (row->slot >= plan->dense)
            for (int column = 0; column < size; column += PANEL)
                write_panel(model, s, row->slot, column, allowed_in(row->mask, column, size) != 0,
                            own);
        else if (plan->screen)
            refine_row(model, s, plan->screen, row, own);
        else
            scale_logits(model, own, size);
    }
}
