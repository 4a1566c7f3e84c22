// Attention over pages, read in place.
//
// A task is a group of tokens and one KV head; a row is one token's query for one head. Each row
// keeps a running softmax as it goes through the spans of its sequence in order. Neighbours that
// have the same pages in a span visit it together, so one mechanism serves prefill, decode and
// shared prefixes, and a row's result is the same whoever shares its visits.
#pragma once
#include "attention_tile.h"

// A token's heads lie end to end. If `gated`, each is followed by a gate for its result.
struct queries {
    const float *data;
    size_t stride;
    int gated, by_target;  // the latter if a token's row here is its `target`
};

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
        attend_tile(height, at, group, row, visit, ahead);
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
