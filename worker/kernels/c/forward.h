// A whole step of a decoder: see decoder.py for what its parts compute.
#pragma once
#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "head.h"

struct forward {
    const struct model *model;
    struct plan all, sampled;
    struct scratch scratch, sampled_scratch;  // the same memory, with the adapters of each plan
    struct floats hidden, kept;  // `kept` is `hidden` for the rows that need logits
    struct floats change, sum;   // of one branch, and of those that are added together
    struct floats turns;         // a token's cosines, then its sines
    struct floats token_inputs;  // their projected part
    struct group *groups;
    struct mixing mixing;
    struct schedule *schedules;
    struct head_plan head;
};

// The rows that a layer works on. A token's place among them is its `target`.
struct stream {
    const struct plan *plan;
    const struct scratch *scratch;
    struct floats hidden;
    int rows;
};

static int projected_width(const struct layer *layer) {
    int width =
        layer->heads.values_are_keys * layer->attention.kv_heads * layer->attention.key_size;
    for (int i = 0; i < layer->projection_count; i++) width += layer->projections[i].outputs;
    return width;
}

// A shape whose groups of tokens, and their memory, suit every layer.
static struct attention widest_attention(const struct model *model) {
    struct attention most = {0};
    for (int i = 0; i < model->layer_count; i++) {
        const struct attention *at = &model->layers[i].attention;
        if (at->heads && at->heads * most.kv_heads >= most.heads * at->kv_heads)
            most.heads = at->heads, most.kv_heads = at->kv_heads;
        most.key_size = MAX(most.key_size, at->key_size);
        most.value_size = MAX(most.value_size, at->value_size);
    }
    return most;
}

// NULL if none of the plan's tokens has an adapter.
static const struct adapting *plan_adapters(struct arena *arena, const struct plan *plan, int rows,
                                            int rank) {
    if (!rank) return NULL;
    struct adapting *adapting = take_adapting(arena, rows, rank);
    if (overflowed(arena)) return NULL;
    for (const struct placed_chunk *c = plan->chunks; c < plan->chunks + plan->chunk_count; c++)
        for (int i = 0; i < c->count; i++)
            adapting->adapters[c->first.target + i] = c->chunk->adapter;
    find_runs(adapting, rows);
    return adapting->run_count ? adapting : NULL;
}

static struct forward prepare_forward(struct arena *arena, const struct model *model,
                                      const struct step *step, int rows, int sampled, int threads) {
    struct widths most = {model->hidden}, expert = {model->hidden};
    int experts = 0, chosen = 0;
    for (const struct layer *l = model->layers; l < model->layers + model->layer_count; l++) {
        most.inner = MAX(most.inner, l->output.inputs);
        most.wide = MAX(most.wide, MAX(projected_width(l), l->experts.count));
        make_room(&most, &l->mlp);
        make_room(&most, &l->token_mlp);
        if (l->experts.count)
            make_room(&most, l->experts.each), make_room(&expert, l->experts.each);
        experts = MAX(experts, l->experts.count);
        chosen = MAX(chosen, l->experts.chosen);
    }
    struct attention shape = widest_attention(model);
    struct forward f = {.model = model};
    const int *firsts = rows_by_adapter(arena, step, model->adapter_count);
    f.all = make_plan(arena, step, firsts, rows, 0, &shape, threads);
    f.sampled = make_plan(arena, step, firsts, sampled, 1, &shape, threads);
    f.groups = take_groups(arena, &shape, threads);
    f.hidden = take_floats(arena, rows, model->hidden);
    f.kept = take_floats(arena, sampled, model->hidden);
    f.turns = take_floats(arena, rows, 2 * model->frequency_count);
    f.scratch = f.sampled_scratch = take_scratch(arena, rows, most, threads);
    f.scratch.adapting = plan_adapters(arena, &f.all, rows, model->largest_rank);
    f.sampled_scratch.adapting = plan_adapters(arena, &f.sampled, sampled, model->largest_rank);
    f.head = plan_head(arena, step, sampled, model->head.outputs,
                       model->head.low_ranks && f.sampled_scratch.adapting);
    f.change = take_floats(arena, rows, model->hidden);
    f.sum = take_floats(arena, rows, model->hidden);
    f.token_inputs = take_floats(arena, rows, model->token_projection.outputs);
    if (experts) {
        f.mixing = take_mixing(arena, rows, chosen, expert, threads);
        f.schedules = take_schedules(arena, model->layer_count, experts);
    }
    return f;
}

static void norm_and_multiply(struct member *me, const struct forward *f, struct stream in,
                              const struct norm *norm, const struct matrix *matrix,
                              const struct matrix *following, struct floats out) {
    const struct scratch *s = in.scratch;
    stage_normed(me, s, in.hidden, in.rows, f->model->hidden, norm, matrix);
    multiply(me, s, &s->normed, in.rows, matrix, following, into(STORE, out));
}

static float weight_of(const struct forward *f, const float *weigher, int row) {
    vf sum = {0};
    for (int i = 0; i < f->model->hidden; i += LANES)
        sum =
            fused(load_operands(operands_of(&f->scratch.normed, row) + i), load(weigher + i), sum);
    return sigmoid(sum_of_lanes(sum));
}

// A branch's last product, of the staged rows of `inner`. Its result is added to `total`.
static void end_branch(struct member *me, const struct forward *f, struct stream in,
                       const struct matrix *matrix, const struct matrix *following,
                       const struct norm *after, const float *weigher, struct floats total) {
    const struct scratch *s = in.scratch;
    int rows = in.rows;
    float scale = f->model->branch_scale;
    if (!after->weight && !weigher && scale == 1) {
        multiply(me, s, &s->inner, rows, matrix, following, into(ADD, total));
        return;
    }
    multiply(me, s, &s->inner, rows, matrix, following, into(STORE, f->change));
    EACH_ROW (me, row, rows)
        add_normed(floats_of(total, row), floats_of(f->change, row), after, f->model->hidden,
                   weigher ? scale * weight_of(f, weigher, row) : scale);
}

// `given` has for each token the embedding that replaces its own, or NULL. `places` is
// [token][frequency], and RoPE takes it in place of the position. Either may be NULL as a whole.
static void embed(struct member *me, const struct forward *f, const int *ids,
                  const float *const *given, const int *places) {
    const struct model *model = f->model;
    EACH_ROW (me, t, f->all.token_count) {
        const struct token *token = f->all.tokens + t;
        float *hidden = floats_of(f->hidden, token->row), *turn = floats_of(f->turns, token->row);
        look_up_row(&model->embedding, ids[token->source], hidden);
        if (model->embedding_scale != 1) scale_row(hidden, model->hidden, model->embedding_scale);
        if (given && given[token->source])
            memcpy(hidden, given[token->source], model->hidden * sizeof(float));
        for (int count = model->frequency_count, i = 0; i < count; i++) {
            int place = places ? places[token->source * count + i] : token->position;
            float angle = place * model->frequencies[i];
            turn[i] = cosf(angle) * model->turn_scales[i];
            turn[count + i] = sinf(angle) * model->turn_scales[i];
        }
    }
}

static void project_mixer(struct member *me, const struct forward *f, const struct layer *layer,
                          struct stream in) {
    struct floats out = f->scratch.wide;
    const struct matrix *end = layer->projections + layer->projection_count;
    for (const struct matrix *part = layer->projections; part < end; out.data += part++->outputs)
        norm_and_multiply(me, f, in, &layer->before_mixer, part,
                          part + 1 < end ? part + 1 : &layer->output, out);
}

static void rotate_and_write(struct member *me, const struct forward *f, const struct layer *layer,
                             const struct plan *plan) {
    const struct attention *at = &layer->attention;
    const struct heads *heads = &layer->heads;
    int size = at->key_size, query_size = heads->gated ? 2 * size : size;
    EACH_ROW (me, t, plan->token_count) {
        const struct token *token = plan->tokens + t;
        const float *cosines = floats_of(f->turns, token->row) + heads->first_frequency;
        const float *sines = cosines + f->model->frequency_count;
        float *queries = floats_of(f->scratch.wide, token->target);
        for (int h = 0; h < at->heads; h++) {
            norm_in_place(queries + h * query_size, &heads->query_norm, size);
            rotate(queries + h * query_size, heads->pairs, cosines, sines);
        }
        if (!heads->writes) continue;
        float *keys = queries + at->heads * query_size, *values = keys + at->kv_heads * size;
        if (heads->values_are_keys) memcpy(values, keys, at->kv_heads * size * sizeof(float));
        for (int h = 0; h < at->kv_heads; h++) {
            norm_in_place(keys + h * size, &heads->key_norm, size);
            rotate(keys + h * size, heads->pairs, cosines, sines);
            norm_in_place(values + h * at->value_size, &heads->value_norm, at->value_size);
        }
        write_kv(at, token, keys, values);
    }
}

// From the rows of `in` to staged rows of `inner`, for the tokens of `out`.
static void run_mixer(struct member *me, const struct forward *f, const struct layer *layer,
                      struct stream in, struct stream out) {
    const struct scratch *s = &f->scratch;
    const struct attention *at = &layer->attention;
    project_mixer(me, f, layer, in);
    if (at->heads) {
        rotate_and_write(me, f, layer, in.plan);
        struct queries queries = {s->wide.data, s->wide.stride, layer->heads.gated,
                                  .by_target = in.plan == out.plan};
        attend(me, at, out.plan, &queries, &s->inner, f->groups + me->index);
    } else {
        run_delta(me, &layer->delta, f->model, out.plan, s->wide, &s->inner);
    }
    int used = at->heads * at->value_size + layer->delta.value_heads * layer->delta.value_size;
    if (used < layer->output.inputs)
        EACH_ROW (me, row, out.rows)
            memset(operands_of(&s->inner, row) + used, 0,
                   (layer->output.inputs - used) * sizeof(operand));
    stage_rows(me, s, &s->inner, out.rows, &layer->output);
}

static void add_experts(struct member *me, const struct forward *f, const struct layer *layer,
                        struct stream in, const struct matrix *following, struct floats total) {
    const struct experts *experts = &layer->experts;
    const struct mixing *m = &f->mixing;
    int size = f->model->hidden;
    norm_and_multiply(me, f, in, &layer->before_router, &experts->router, &experts->router,
                      f->scratch.wide);
    EACH_ROW (me, row, in.rows) {
        route(experts, floats_of(f->scratch.wide, row), m->choices + row * experts->chosen);
        normalize(operands_of(&m->inputs, row), floats_of(in.hidden, row), &layer->before_experts,
                  size);
    }
    run_experts(me, &f->scratch, experts, m, in.rows, f->schedules + (layer - f->model->layers),
                following);
    EACH_ROW (me, row, in.rows) {
        sum_choices(experts, m, row, size, floats_of(f->change, row));
        add_normed(floats_of(total, row), floats_of(f->change, row), &layer->after_experts, size,
                   f->model->branch_scale);
    }
}

static void add_token_mlp(struct member *me, const struct forward *f, int index, struct stream in,
                          const float *table_rows, const struct matrix *following) {
    const struct model *model = f->model;
    const struct mlp *mlp = &model->layers[index].token_mlp;
    const struct scratch *s = &f->scratch;
    int size = mlp->up.outputs;
    norm_and_multiply(me, f, in, &(struct norm){0}, &mlp->up, &mlp->down, s->wide);
    EACH_ROW (me, t, in.rows) {
        const struct token *token = in.plan->tokens + t;
        const float *looked_up =
            table_rows + ((size_t)token->source * model->layer_count + index) * size;
        struct normed projected = apply_norm(
            &model->token_norm, floats_of(f->token_inputs, token->row) + index * size, size);
        for (int i = 0; i < mlp->down.inputs; i += LANES) {
            vf gate = load_first(floats_of(s->wide, token->target) + i, size - i);
            vf up = read_normed(&projected, i) + load_first(looked_up + i, size - i);
            store_operands(operands_of(&s->inner, token->target) + i,
                           activate(&mlp->activation, gate, up));
        }
        stage(s, &s->inner, token->target, &mlp->down);
    }
    end_branch(me, f, in, &mlp->down, following, &model->layers[index].after_token_mlp, NULL,
               in.hidden);
}

// From the mixer's last product to the end of the MLP and the experts.
static void feed_forward(struct member *me, const struct forward *f, const struct layer *layer,
                         struct stream in, const struct matrix *following) {
    const struct scratch *s = in.scratch;
    const struct mlp *mlp = layer->mlp.up.data ? &layer->mlp : NULL;
    const struct matrix *router = layer->experts.count ? &layer->experts.router : NULL;
    int size = f->model->hidden,
        summed = layer->parallel || (mlp && router) || layer->after_sum.weight;
    struct floats total = summed ? f->sum : in.hidden;
    if (summed)
        EACH_ROW (me, row, in.rows)
            memset(floats_of(total, row), 0, ROUND_UP(size, ALIGN) * sizeof(float));
    end_branch(me, f, in, &layer->output, mlp ? &mlp->up : router, &layer->after_mixer, NULL,
               layer->parallel ? total : in.hidden);
    if (mlp) {
        stage_normed(me, s, in.hidden, in.rows, size, &layer->before_mlp, &mlp->up);
        expand(me, s, mlp, in.rows);
        end_branch(me, f, in, &mlp->down, router ? router : following, &layer->after_mlp,
                   layer->weigher, total);
    }
    if (router) add_experts(me, f, layer, in, following, total);
    if (summed)
        EACH_ROW (me, row, in.rows)
            add_normed(floats_of(in.hidden, row), floats_of(total, row), &layer->after_sum, size,
                       1);
}

static void run_forward(struct member *me, const struct forward *f, const int *ids,
                        const float *table_rows, const float *const *given, const int *places,
                        float *logits) {
    const struct model *model = f->model;
    struct stream now = {&f->all, &f->scratch, f->hidden, f->all.token_count};
    embed(me, f, ids, given, places);
    if (model->token_projection.data)
        norm_and_multiply(me, f, now, &(struct norm){0}, &model->token_projection,
                          model->layers->projections, f->token_inputs);
    for (int index = 0; index < model->layer_count; index++) {
        const struct layer *layer = model->layers + index;
        struct stream before = now;
        if (index == model->last_remembering) {  // of the other rows, only that memory is wanted
            now = (struct stream){&f->sampled, &f->sampled_scratch, f->kept, f->sampled.token_count};
            EACH_ROW (me, t, now.rows)
                memcpy(floats_of(f->kept, now.plan->tokens[t].target),
                       floats_of(f->hidden, now.plan->tokens[t].row),
                       ROUND_UP(model->hidden, ALIGN) * sizeof(float));
        }
        run_mixer(me, f, layer, before, now);
        if (!now.rows) return;
        const struct matrix *next =
            index + 1 < model->layer_count ? layer[1].projections : &model->head;
        feed_forward(me, f, layer, now, layer->token_mlp.up.data ? &layer->token_mlp.up : next);
        if (layer->token_mlp.up.data) add_token_mlp(me, f, index, now, table_rows, next);
        if (layer->scale != 1)
            EACH_ROW (me, row, now.rows)
                scale_row(floats_of(now.hidden, row), model->hidden, layer->scale);
    }
    write_logits(me, model, &f->head, now.scratch, now.hidden, logits);
}
