// The functions that Python calls. This file is compiled once for each level of CPU.
#include "forward.h"
#include "peak.h"
#include "screen.h"
#include "encoder.h"

// What Python must know to pack weights and to size pages.
void describe(int *facts) {
    int own[] = {ABI_VERSION, LANES, PANEL, PAIR, PAIRS_SATURATE};
    memcpy(facts, own, sizeof own);
}

// `in` is [rows][width] and `out` [rows][outputs].
int linear(struct arena *arena, int threads, const struct matrix *matrix, const float *in, int rows,
           int width, float *out) {
    int quantized = is_quantized(matrix);
    reset(arena);
    struct activations operands = take_operands(arena, rows, matrix->inputs);
    struct activations quanta = take_quanta(arena, quantized ? rows : 0, matrix->inputs);
    size_t each = widened_bytes(matrix->inputs);
    char *widened = take(arena, threads, each);
    if (overflowed(arena)) return ARENA_TOO_SMALL;
    if (!rows) return OK;
    DECLARE_TEAM(team, threads);
#pragma omp parallel num_threads(threads)
    {
        struct member me = join(team);
        EACH_ROW (&me, row, rows) {
            convert(operands_of(&operands, row), in + (size_t)row * width, width, matrix->inputs,
                    1);
            if (quantized) quantize(&quanta, row, operands_of(&operands, row), matrix);
        }
        matmul(&me, matrix, matrix, quantized ? &quanta : &operands, rows,
               (struct destination){STORE, out, matrix->outputs * sizeof(float)},
               (vf *)(widened + me.index * each));
    }
    return OK;
}

static int all_below(const int *ids, int count, int limit) {
    for (int i = 0; i < count; i++)
        if ((unsigned)ids[i] >= (unsigned)limit) return 0;
    return 1;
}

// `out` is [count][inputs].
int look_up(const struct matrix *matrix, const int *ids, int count, float *out) {
    if (!all_below(ids, count, matrix->outputs)) return BAD_TOKEN;
    for (int i = 0; i < count; i++) look_up_row(matrix, ids[i], out + (size_t)i * matrix->inputs);
    return OK;
}

// Fills `screen`, whose memory is that of an INT8 matrix of the head's shape.
void make_screen(int threads, const struct matrix *head, const struct screen *screen) {
#pragma omp parallel for num_threads(threads)
    for (int column = 0; column < ROUND_UP(head->outputs, PANEL); column += LANES)
        write_screen_vector(head, screen, column);
}

// Writes the step's KV, then attends. All four are [tokens][heads][head size].
int paged_attention(struct arena *arena, int threads, const struct attention *at,
                    const struct step *step, const float *queries, const float *keys,
                    const float *values, operand *out) {
    int rows, sampled;
    if (measure(step, at->page_count, &rows, &sampled) != OK) return BAD_CHUNK;
    reset(arena);
    struct plan plan = make_plan(arena, step, NULL, rows, 0, at, threads);
    struct group *groups = take_groups(arena, at, threads);
    if (overflowed(arena)) return ARENA_TOO_SMALL;
    struct activations result = {(char *)out, at->heads * at->value_size * sizeof(operand), NULL};
    DECLARE_TEAM(team, threads);
#pragma omp parallel num_threads(threads)
    {
        struct member me = join(team);
        EACH_ROW (&me, t, rows) {
            size_t heads = (size_t)plan.tokens[t].row * at->kv_heads;
            write_kv(at, plan.tokens + t, keys + heads * at->key_size,
                     values + heads * at->value_size);
        }
        attend(&me, at, &plan, &(struct queries){queries, at->heads * at->key_size}, &result,
               groups + me.index);
    }
    return OK;
}

// `in` and `out` are [rows][hidden]; `ids` and `weights` are [rows][chosen].
int mix_experts(struct arena *arena, int threads, const struct experts *experts, int rows,
                const float *in, const int *ids, const float *weights, float *out) {
    int size = experts->each->down.outputs, chosen = experts->chosen;
    if (!all_below(ids, rows * chosen, experts->count)) return BAD_EXPERT;
    if (!rows) return OK;
    struct widths most = {size};
    make_room(&most, experts->each);
    reset(arena);
    // Nothing here says that a row's choices differ, so one expert may get every pair.
    struct scratch scratch = take_scratch(arena, rows * chosen, most, threads);
    struct mixing m = take_mixing(arena, rows, chosen, most, threads);
    struct schedule *schedule = take_schedules(arena, 1, experts->count);
    if (overflowed(arena)) return ARENA_TOO_SMALL;
    DECLARE_TEAM(team, threads);
#pragma omp parallel num_threads(threads)
    {
        struct member me = join(team);
        EACH_ROW (&me, row, rows) {
            normalize(operands_of(&m.inputs, row), in + (size_t)row * size, &(struct norm){0},
                      size);
            for (int p = row * chosen; p < (row + 1) * chosen; p++)
                m.choices[p] = (struct choice){.expert = ids[p], .weight = weights[p]};
        }
        run_experts(&me, &scratch, experts, &m, rows, schedule, &experts->each->up);
        EACH_ROW (&me, row, rows) sum_choices(experts, &m, row, size, out + (size_t)row * size);
    }
    return OK;
}

// How much of a state one such layer takes.
int delta_floats(const struct delta *delta) { return delta->key_heads * key_head_floats(delta); }

// All that a step needs to go on after a pause. It lies at the start of the step's arena.
struct forward_call {
    struct forward state;
    const int *ids, *places;
    const float *table_rows, *const *given;
    float *logits;
    int threads;
    struct team team;
};

static struct forward_call *call_in(const struct arena *arena) {
    return (void *)ROUND_UP((uintptr_t)arena->memory, _Alignof(struct forward_call));
}

// Whether this thread has seen the step end.
static int run_until_pause(struct forward_call *call, double at) {
    struct pause pause = {call->state.model->interrupt, at};
    struct member me = {&call->team, &pause, omp_get_thread_num(), call->threads};
    if (setjmp(pause.exit)) return 0;
    run_forward(&me, &call->state, call->ids, call->table_rows, call->given, call->places,
                call->logits);
    return 1;
}

// For about that many seconds at most, which may be infinite. The arena is as `forward` left it,
// and so is all that `forward` was given.
int resume_forward(struct arena *arena, double seconds) {
    struct forward_call *call = call_in(arena);
    double at = isinf(seconds) ? 0 : omp_get_wtime() + seconds;
    int ended = 0;
#pragma omp parallel num_threads(call->threads) reduction(| : ended)
    ended = run_until_pause(call, at);
    return ended ? OK : PAUSED;
}

// `logits` is [rows that need them][vocabulary]. `table_rows` is what the tokens look up for the
// layers' token inputs, or NULL if the model has none. `given` and `places` are for images; see `embed`.
int forward(struct arena *arena, int threads, const struct model *model, const struct step *step,
            const int *ids, const float *table_rows, const float *const *given, const int *places,
            float *logits) {
    int rows, sampled;
    if (measure(step, model->page_count, &rows, &sampled) != OK) return BAD_CHUNK;
    for (int i = 0; model->state_floats && i < step->chunk_count; i++)
        if ((unsigned)step->chunks[i].state >= (unsigned)model->state_count) return BAD_CHUNK;
    for (int i = 0; i < step->chunk_count; i++)
        if ((unsigned)step->chunks[i].adapter > (unsigned)model->adapter_count) return BAD_ADAPTER;
    for (int i = 0, bytes = CEIL_DIV(model->head.outputs, 8); i < step->chunk_count; i++)
        if (step->chunks[i].mask >= 0 && step->chunks[i].mask > step->mask_bytes - bytes)
            return BAD_CHUNK;
    if (!all_below(ids, rows, model->embedding.outputs)) return BAD_TOKEN;
    if (!rows) return OK;
    reset(arena);
    size_t size = sizeof(struct forward_call) + threads * sizeof(struct counter);
    take(arena, 1, size + _Alignof(struct forward_call));
    struct forward state = prepare_forward(arena, model, step, rows, sampled, threads);
    if (overflowed(arena)) return ARENA_TOO_SMALL;
    struct forward_call *call = memset(call_in(arena), 0, size);
    *call = (struct forward_call){state, ids, places, table_rows, given, logits, threads};
    return resume_forward(arena, INFINITY);
}
