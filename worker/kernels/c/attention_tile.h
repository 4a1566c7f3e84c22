// The inner loops of attention: a few rows of queries, and one span of keys and values.
//
// In a page, keys lie as [key size / PAIR][PAGE][PAIR] and values as [PAGE / PAIR][value
// size][PAIR], so both products are the tiles of a matmul.
#pragma once
#include "plan.h"
#include "rows.h"

// Weights are relative to a peak that is raised only when a score passes it by this many bits.
#define PEAK_SLACK 6.0f
enum { HEAD_ALIGN = 16, KEY_STEP = PAGE * 4, SPAN_VECTORS = SPAN / LANES };

struct row_state {
    vf total;  // of the weights, lane by lane
    float peak;
    int position;
};

// One thread's memory for a group.
struct group {
    struct row_state *states;
    operand *queries;
    float *sums;
};

// Some tokens of a group, and the span that they read.
struct visit {
    int start, first, end;
    const char *pages[SPAN_PAGES];
};

INLINE int key_width(const struct attention *at) { return ROUND_UP(at->key_size, HEAD_ALIGN); }
INLINE int value_width(const struct attention *at) { return ROUND_UP(at->value_size, HEAD_ALIGN); }
INLINE size_t keys_bytes(const struct attention *at) {
    return key_width(at) * PAGE * sizeof(operand);
}

// A narrow panel reads one page at a time, but memory is faster when read at several places. So a
// tile that is low enough to wait for memory fetches a line of each page in turn.
INLINE int fetches_in_turn(int rows) { return (int)PANEL == PAGE && rows <= 4; }

INLINE void fetch_in_turn(const char *const *pages, size_t start, size_t turn) {
    __builtin_prefetch(pages[turn % SPAN_PAGES] + start + turn / SPAN_PAGES * LINE, 0, 2);
}

INLINE void score(int rows, const struct attention *at, const operand *queries,
                  const char *const *pages, const char *const *ahead, int length,
                  vf scores[][SPAN_VECTORS]) {
    enum { TILE_PAGES = CEIL_DIV(PANEL, PAGE) };
    int steps = key_width(at) / PAIR;
    for (int column = 0; column < length; column += PANEL) {
        vf sums[TILE_ROWS][TILE_VECTORS] = {0};
        const char *const *own = pages + column / PAGE, *const *later = ahead + column / PAGE;
        for (size_t k = 0; k < (size_t)steps; k++) {
            vf b[TILE_VECTORS];
            if (fetches_in_turn(rows))
                fetch_in_turn(ahead, 0, column / PAGE * steps + k);
            else
                UNROLLED (int p = 0; p < TILE_PAGES; p++)
                    __builtin_prefetch(later[p] + k * KEY_STEP, 0, 2);
            UNROLLED (int v = 0; v < TILE_VECTORS; v++)
                b[v] = load(own[v * LANES / PAGE] + k * KEY_STEP + (column + v * LANES) % PAGE * 4);
            accumulate(0, rows, TILE_VECTORS, sums, (const char *)queries + 4 * k, 4 * steps, b);
        }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < TILE_VECTORS; v++) scores[r][column / LANES + v] = sums[r][v];
    }
}

// This and `mix_tile` are functions of their own, or GCC leaves some of their sums in memory.
__attribute__((noinline)) static void score_tile(int rows, const struct attention *at,
                                                 const operand *queries, const char *const *pages,
                                                 const char *const *ahead, int length,
                                                 vf scores[][SPAN_VECTORS]){
#define SCORE_ROWS(n) score(n, at, queries, pages, ahead, length, scores)
    WITH_CONSTANT_ROWS(rows, SCORE_ROWS)}

// Turns one row's scores, which are in bits, into weights.
INLINE void weigh(const struct attention *at, struct row_state *state, int start, vf *scores,
                  operand *weights, float *sums) {
    int end = state->position + 1 - start, begin = at->window ? end - at->window : 0;
    if (at->softcap)
        for (int v = 0; v < MIN(SPAN_VECTORS, CEIL_DIV(end, LANES)); v++)
            scores[v] = soft_cap(scores[v], at->softcap * LOG2E);
    if (begin > 0 || end < SPAN)
        for (int v = 0; v < SPAN_VECTORS; v++) {
            vi index = lane_numbers() + v * LANES;
            scores[v] = choose((index >= begin) & (index < end), scores[v], splat(-INFINITY));
        }
    vf top = scores[0];
    UNROLLED (int v = 1; v < SPAN_VECTORS; v++) top = maximum(top, scores[v]);
    if (any_above(top, state->peak + PEAK_SLACK)) {
        float peak = largest_lane(top);
        vf shrink = power_of_two(splat(state->peak - peak), 0);
        for (int i = 0; i < value_width(at); i += LANES) store(sums + i, load(sums + i) * shrink);
        state->total *= shrink;
        state->peak = peak;
    }
    vf total = state->total, peak = splat(state->peak);
    UNROLLED (int v = 0; v < SPAN_VECTORS; v++) {
        vf weight = power_of_two(scores[v] - peak, PAIR == 2);
        store_operands(weights + v * LANES, weight);
        total += weight;
    }
    state->total = total;
}

// Adds the weighted values to `vectors` vectors of each row's sums, from `column` on.
INLINE void mix(int rows, int vectors, const struct attention *at, int column,
                const operand *weights, const char *const *pages, const char *const *ahead,
                int length, float *out) {
    size_t width = value_width(at), first = keys_bytes(at) + 4 * column;
    // The columns are read with a stride, but memory is faster when fetched in order.
    size_t fetched = keys_bytes(at) + 4 * column * (PAGE / PAIR), turn = 0;
    vf sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < vectors; v++)
            sums[r][v] = load(out + r * width + column + v * LANES);
    int p = 0;
    do {  // GCC spills the sums around a loop that might not run
        const char *values = pages[p] + first, *later = ahead[p] + fetched;
        const char *a = (const char *)(weights + p * PAGE);
        const char *end = a + 4 * CEIL_DIV(MIN(length - p * PAGE, PAGE), PAIR);
        do {
            vf b[TILE_VECTORS];
            if (fetches_in_turn(rows))
                fetch_in_turn(ahead, fetched, turn++);
            else
                UNROLLED (int i = 0; i < vectors * VECTOR; i += LINE)
                    __builtin_prefetch(later + i, 0, 2);
            UNROLLED (int v = 0; v < vectors; v++) b[v] = load(values + v * VECTOR);
            accumulate(0, rows, vectors, sums, a, SPAN * sizeof(operand), b);
            a += 4, values += 4 * width, later += vectors * VECTOR;
        } while (a < end);
    } while (++p * PAGE < length);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < vectors; v++)
            store(out + r * width + column + v * LANES, sums[r][v]);
}

__attribute__((noinline)) static void mix_tile(int rows, const struct attention *at,
                                               const operand *weights, const char *const *pages,
                                               const char *const *ahead, int length, float *sums) {
    int width = value_width(at), column = 0;
#define MIX_PANEL(n) mix(n, TILE_VECTORS, at, column, weights, pages, ahead, length, sums)
#define MIX_VECTOR(n) mix(n, 1, at, column, weights, pages, ahead, length, sums)
    for (; column + PANEL <= width; column += PANEL) WITH_CONSTANT_ROWS(rows, MIX_PANEL)
    for (; column < width; column += LANES) WITH_CONSTANT_ROWS(rows, MIX_VECTOR)
}

INLINE void attend_tile(int rows, const struct attention *at, const struct group *group, int row,
                        const struct visit *visit, const char *const *ahead) {
    struct row_state *states = group->states + row;
    int width = value_width(at), length = 0;
    float *sums = group->sums + row * width;
    for (int r = 0; r < rows; r++) length = MAX(length, states[r].position + 1 - visit->start);
    length = MIN(length, SPAN);
    vf scores[TILE_ROWS][SPAN_VECTORS];
    _Alignas(LINE) operand weights[TILE_ROWS][SPAN];
    score_tile(rows, at, group->queries + row * key_width(at), visit->pages, ahead, length, scores);
    for (int r = 0; r < rows; r++)
        weigh(at, states + r, visit->start, scores[r], weights[r], sums + r * width);
    mix_tile(rows, at, weights[0], visit->pages, ahead, length, sums);
}
