// Attention over pages, read in place.
//
// A task is a group of tokens and one KV head; a row is one token's query for one head. Each row
// keeps a running softmax as it goes through the spans of its sequence in order. Neighbours that
// have the same pages in a span visit it together, so one mechanism serves prefill, decode and
// shared prefixes, and a row's result is the same whoever shares its visits.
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

// A token's heads lie end to end. If `gated`, each is followed by a gate for its result.
struct queries {
    const float *data;
    size_t stride;
    int gated, by_target;  // the latter if a token's row here is its `target`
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

INLINE char *page_of(const struct attention *at, int head, int page) {
    size_t bytes = (key_width(at) + value_width(at)) * PAGE * sizeof(operand);
    return at->kv + (at->places ? at->places[page] : page) * at->page_bytes + head * bytes;
}

static struct group *take_groups(struct arena *arena, const struct attention *at, int threads) {
    int rows = group_tokens(at) * (at->heads / at->kv_heads);
    struct group *groups = take(arena, threads, sizeof *groups);
    for (int i = 0; i < threads; i++) {
        struct group own;
        own.states = take(arena, rows, sizeof(struct row_state));
        own.queries = take(arena, rows * key_width(at), sizeof(operand));
        own.sums = take(arena, rows * value_width(at), sizeof(float));
        if (groups) groups[i] = own;
    }
    return groups;
}

static void write_kv(const struct attention *at, const struct token *token, const float *keys,
                     const float *values) {
    int slot = token->position % PAGE, width = key_width(at);
    for (int head = 0; head < at->kv_heads; head++) {
        char *page = page_of(at, head, token->pages[token->position / PAGE]);
        const float *value = values + head * at->value_size;
        // A hidden value is still multiplied, by a weight of zero, so its NaN would reach earlier
        // tokens and the page's next user. In the key, it reaches only those who see this token.
        int finite = all_finite(value, at->value_size), size = finite ? at->value_size : 0;
        operand key[width];
        convert(key, keys + head * at->key_size, at->key_size, width, finite ? 1 : NAN);
        for (int k = 0; k < width / PAIR; k++)
            memcpy(page + k * KEY_STEP + slot * 4, key + k * PAIR, 4);
        operand *lanes = (operand *)(page + keys_bytes(at)) + slot / PAIR * value_width(at) * PAIR;
        for (int i = 0; i < value_width(at); i += LANES)
            store_in_lanes(lanes + i * PAIR, slot % PAIR, load_first(value + i, size - i));
    }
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

INLINE void attend_tile(int rows, const struct attention *at, const struct group *group, int row,
                        const struct visit *visit, const char *const *ahead) {
    struct row_state *states = group->states + row;
    int width = value_width(at), length = 0, column = 0;
    float *sums = group->sums + row * width;
    for (int r = 0; r < rows; r++) length = MAX(length, states[r].position + 1 - visit->start);
    length = MIN(length, SPAN);
    vf scores[TILE_ROWS][SPAN_VECTORS];
    _Alignas(LINE) operand weights[TILE_ROWS][SPAN];
    score(rows, at, group->queries + row * key_width(at), visit->pages, ahead, length, scores);
    for (int r = 0; r < rows; r++)
        weigh(at, states + r, visit->start, scores[r], weights[r], sums + r * width);
    for (; column + PANEL <= width; column += PANEL)
        mix(rows, TILE_VECTORS, at, column, weights[0], visit->pages, ahead, length, sums);
    for (; column < width; column += LANES)
        mix(rows, 1, at, column, weights[0], visit->pages, ahead, length, sums);
}

__attribute__((noinline)) static void attend_visit(const struct attention *at,
                                                   const struct group *group,
                                                   const struct visit *visit,
                                                   const struct visit *next) {
    int share = at->heads / at->kv_heads, rows = (visit->end - visit->first) * share;
    int tiles = CEIL_DIV(rows, TILE_ROWS);
    for (int t = 0, row = visit->first * share; t < tiles; t++) {
        int height = (t + 1) * rows / tiles - t * rows / tiles;
        // Between them, the tiles fetch the pages of the next visit.
        const char *ahead[SPAN_PAGES];
        for (int p = 0; p < SPAN_PAGES; p++)
            ahead[p] = (p * tiles / SPAN_PAGES == t ? next : visit)->pages[p];
#define ATTEND(n) attend_tile(n, at, group, row, visit, ahead)
        WITH_CONSTANT_ROWS(height, ATTEND)
        row += height;
    }
}

INLINE int sees(const struct attention *at, const struct token *token, int start) {
    return token->position >= start &&
           (!at->window || token->position - at->window < start + SPAN - 1);
}

INLINE int same_pages(const struct token *a, const struct token *b, int start) {
    return a->pages == b->pages ||
           (MIN(a->position, b->position) >= start + SPAN - PAGE &&
            !memcmp(a->pages + start / PAGE, b->pages + start / PAGE, SPAN_PAGES * sizeof(int)));
}

// Moves on to the next visit, if there is one.
static int advance(const struct attention *at, int head, const struct token *tokens, int count,
                   int last_position, struct visit *visit) {
    int start = visit->start, first = visit->end;
    for (;; first++) {
        if (first == count) first = 0, start += SPAN;
        if (start > last_position) return 0;
        if (sees(at, tokens + first, start)) break;
    }
    int end = first + 1, furthest = first;
    for (; end < count && sees(at, tokens + end, start) &&
           same_pages(tokens + end - 1, tokens + end, start);
         end++)
        if (tokens[end].position > tokens[furthest].position) furthest = end;
    *visit = (struct visit){.start = start, .first = first, .end = end};
    int last_page = tokens[furthest].position / PAGE;
    for (int p = 0; p < SPAN_PAGES; p++)
        visit->pages[p] =
            page_of(at, head, tokens[furthest].pages[MIN(start / PAGE + p, last_page)]);
    return 1;
}

INLINE const float *query_of(const struct attention *at, const struct queries *queries,
                             const struct token *token, int head) {
    return queries->data + (queries->by_target ? token->target : token->row) * queries->stride +
           head * (at->key_size + queries->gated * at->value_size);
}

static void apply_gate(float *sums, const float *gate, int size) {
    for (int i = 0; i < size; i += LANES)
        store(sums + i, times_sigmoid(load(sums + i), load_first(gate + i, size - i), PAIR == 2));
}

// One phase. The KV of the step's own tokens is already in the pages.
static void attend(struct member *me, const struct attention *at, const struct plan *plan,
                   const struct queries *queries, const struct activations *out,
                   const struct group *group) {
    int share = at->heads / at->kv_heads, width = value_width(at);
    EACH_TASK (me, task, at->kv_heads * plan->group_count) {
        int head = task % at->kv_heads, *bounds = plan->groups + task / at->kv_heads;
        const struct token *tokens = plan->tokens + bounds[0];
        int count = bounds[1] - bounds[0], last_position = 0;

        for (int t = 0, row = 0; t < count; t++) {
            last_position = MAX(last_position, tokens[t].position);
            for (int h = head * share; h < (head + 1) * share; h++, row++) {
                convert(group->queries + row * key_width(at), query_of(at, queries, tokens + t, h),
                        at->key_size, key_width(at), at->scale * LOG2E);
                group->states[row] = (struct row_state){
                    .total = {at->sinks ? 1 : 0},
                    .peak = at->sinks ? at->sinks[h] * LOG2E : -1e30f,
                    .position = tokens[t].position,
                };
            }
        }
        memset(group->sums, 0, count * share * width * sizeof(float));

        struct visit next = {0};
        for (int more = advance(at, head, tokens, count, last_position, &next); more;) {
            struct visit visit = next;
            more = advance(at, head, tokens, count, last_position, &next);
            attend_visit(at, group, &visit, &next);
        }

        for (int t = 0, row = 0; t < count; t++)
            for (int h = head * share; h < (head + 1) * share; h++, row++) {
                operand padded[width],
                    *to = operands_of(out, tokens[t].target) + h * at->value_size;
                float factor = 1 / sum_of_lanes(group->states[row].total);
                if (queries->gated)
                    apply_gate(group->sums + row * width,
                               query_of(at, queries, tokens + t, h) + at->key_size, at->value_size);
                int fits = width == at->value_size;
                convert(fits ? to : padded, group->sums + row * width, width, width, factor);
                if (!fits) memcpy(to, padded, at->value_size * sizeof(operand));
            }
    }
}
