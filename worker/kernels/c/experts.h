// A mixture of experts: a step's rows are sorted by expert, so each expert is read once.
//
// A pair is a row and one of its choices. Every pair gets a result of its own, and a row adds
// them in the order of its choices, so its bits do not depend on the other rows.
#pragma once
#include "products.h"

enum {
    SOLO_ROWS = 256,    // at most, for an expert that one thread computes from start to end
    SOLOS_EACH = 4,     // such an expert is at most this part of a thread's work
    READING_ROWS = 16,  // reading an expert from memory takes as long as multiplying these
};

struct choice {
    int expert, place;  // `place` is the pair's, once they are sorted by expert
    float weight;
};

// An expert that has rows.
struct turn {
    int expert, first, rows;
};

// It decides which phases follow, and a thread may be layers behind. So each layer has its own.
struct schedule {
    struct turn *turns;
    int solos, count;  // the first `solos` are single tasks; all threads share each of the others
};

struct mixing {
    struct choice *choices;  // [row][chosen]
    int *sources;            // the row of each place
    struct activations inputs;
    struct floats results;  // by place
    struct scratch *solos;  // one for each thread
};

static struct schedule *take_schedules(struct arena *arena, int layers, int experts) {
    struct schedule *schedules = take(arena, layers, sizeof *schedules);
    struct turn *turns = take(arena, layers * experts, sizeof *turns);
    for (int i = 0; turns && i < layers; i++) schedules[i].turns = turns + i * experts;
    return schedules;
}

// `most` has room for any one expert.
static struct mixing take_mixing(struct arena *arena, int rows, int chosen, struct widths most,
                                 int threads) {
    struct mixing m;
    m.choices = take(arena, rows * chosen, sizeof *m.choices);
    m.sources = take(arena, rows * chosen, sizeof *m.sources);
    m.inputs = take_operands(arena, rows, ROUND_UP(most.hidden, ALIGN));
    m.results = take_floats(arena, rows * chosen, most.hidden);
    m.solos = take(arena, threads, sizeof *m.solos);
    for (int i = 0; i < threads; i++) {
        struct scratch own = take_scratch(arena, MIN(rows * chosen, SOLO_ROWS), most, 1);
        if (m.solos) m.solos[i] = own;
    }
    return m;
}

// One row's experts, the best first. They are distinct even if a score is NaN.
static void route(const struct experts *experts, const float *scores, struct choice *best) {
    int chosen = experts->chosen;
    for (int e = 0; e < experts->count; e++) {
        int i = MIN(e, chosen);
        for (; i && scores[e] > best[i - 1].weight; i--)
            if (i < chosen) best[i] = best[i - 1];
        if (i < chosen) best[i] = (struct choice){.expert = e, .weight = scores[e]};
    }
    float top = best[0].weight, total = 0;
    for (int i = 0; i < chosen; i++) total += best[i].weight = expf(best[i].weight - top);
    if (!experts->normalized) {
        total = 0;
        for (int e = 0; e < experts->count; e++) total += expf(scores[e] - top);
    }
    if (!all_finite(scores, experts->count)) total = NAN;  // even that of an expert left out
    for (int i = 0; i < chosen; i++)
        best[i].weight *= (experts->scales ? experts->scales[best[i].expert] : 1) / total;
}

static void sort_pairs(const struct experts *experts, const struct mixing *m, int rows, int threads,
                       struct schedule *schedule) {
    int pairs = rows * experts->chosen, sizes[experts->count], next[experts->count];
    memset(sizes, 0, sizeof sizes);
    for (int p = 0; p < pairs; p++) sizes[m->choices[p].expert]++;
    int64_t work = 0;
    schedule->solos = schedule->count = 0;
    for (int e = 0; e < experts->count; e++)
        if (sizes[e]) schedule->count++, work += MAX(sizes[e], READING_ROWS);
    int largest = MIN(work / (threads * SOLOS_EACH), SOLO_ROWS);
    for (int e = 0, first = 0, shared = schedule->count; e < experts->count; first += sizes[e++]) {
        next[e] = first;
        if (!sizes[e]) continue;
        int index = MAX(sizes[e], READING_ROWS) <= largest ? schedule->solos++ : --shared;
        schedule->turns[index] = (struct turn){e, first, sizes[e]};
    }
    for (int p = 0; p < pairs; p++) {
        m->choices[p].place = next[m->choices[p].expert]++;
        m->sources[m->choices[p].place] = p / experts->chosen;
    }
}

static void run_turn(struct member *me, const struct scratch *s, const struct experts *experts,
                     const struct mixing *m, const struct schedule *schedule, int index,
                     const struct matrix *following) {
    const struct turn *turn = schedule->turns + index;
    const struct mlp *mlp = experts->each + turn->expert;
    EACH_ROW (me, row, turn->rows) {
        memcpy(operands_of(&s->normed, row), operands_of(&m->inputs, m->sources[turn->first + row]),
               mlp->up.inputs * sizeof(operand));
        stage(s, &s->normed, row, &mlp->up);
    }
    expand(me, s, mlp, turn->rows);
    if (index + 1 < schedule->count) following = &experts->each[turn[1].expert].up;
    struct floats results = {floats_of(m->results, turn->first), m->results.stride};
    multiply(me, s, &s->inner, turn->rows, &mlp->down, following, into(STORE, results));
}

// From `inputs` and `choices` to `results`.
static void run_experts(struct member *me, const struct scratch *s, const struct experts *experts,
                        const struct mixing *m, int rows, struct schedule *schedule,
                        const struct matrix *following) {
    EACH_TASK (me, task, 1) sort_pairs(experts, m, rows, me->size, schedule);
    EACH_TASK (me, index, schedule->solos) {
        DECLARE_TEAM(team, 1);
        struct member solo = {.team = team, .size = 1};
        run_turn(&solo, m->solos + me->index, experts, m, schedule, index, following);
    }
    for (int index = schedule->solos; index < schedule->count; index++)
        run_turn(me, s, experts, m, schedule, index, following);
}

static void sum_choices(const struct experts *experts, const struct mixing *m, int row, int size,
                        float *to) {
    const struct choice *choices = m->choices + row * experts->chosen;
    for (int i = 0; i < size; i += LANES) {
        vf sum = {0};
        for (const struct choice *c = choices; c < choices + experts->chosen; c++)
            sum = fused(load_first(floats_of(m->results, c->place) + i, size - i), splat(c->weight),
                        sum);
        store_first(to + i, sum, size - i);
    }
}
