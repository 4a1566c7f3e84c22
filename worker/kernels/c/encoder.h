// A model that pools, from the tokens of some texts to the pooled state of each.
#pragma once
#include "encoder_attention.h"
#include "rows.h"

struct encoding {
    const struct encoder *model;
    const struct text *texts;
    int text_count;
    int *starts;            // each text's first row, and the end of the last
    int *places, *located;  // each row's place in its text, and its row of `model->positions`
    float *hidden, *kept;   // `kept` has one row for each text
    size_t hidden_stride;   // in floats
    struct activations normed, qkv, attended, inner, quanta;
    struct head_memory *memories;
    char *widened;
    size_t widened_bytes;
};

static struct encoding prepare_encoding(struct arena *arena, const struct encoder *model,
                                        const struct text *texts, int count, int threads) {
    const struct encoder_layer *layer = model->layers;
    int rows = 0, longest = 0, inner = 0;
    for (int t = 0; t < count; t++) rows += texts[t].count, longest = MAX(longest, texts[t].count);
    for (int i = 0; i < model->layer_count; i++) inner = MAX(inner, layer[i].down.inputs);
    int widest = MAX(MAX(layer->qkv.inputs, layer->output.inputs), inner);
    struct encoding e = {
        .model = model,
        .texts = texts,
        .text_count = count,
        .hidden_stride = row_stride(layer->qkv.inputs * sizeof(float)) / sizeof(float),
        .widened_bytes = widened_bytes(widest),
    };
    e.starts = take(arena, count + 1, sizeof(int));
    e.places = take(arena, rows, sizeof(int));
    e.located = take(arena, rows, sizeof(int));
    e.hidden = take(arena, rows * e.hidden_stride, sizeof(float));
    e.kept = take(arena, count * e.hidden_stride, sizeof(float));
    e.normed = take_operands(arena, rows, layer->qkv.inputs);
    e.attended = take_operands(arena, rows, layer->output.inputs);
    e.quanta = take_quanta(arena, is_quantized(&layer->qkv) ? rows : 0, widest);
    // These two are never needed at the same time, and the cache holds more if they are one.
    int qkv_width = ROUND_UP(layer->qkv.outputs, ALIGN);
    e.qkv = e.inner = take_operands(arena, rows + TILE_ROWS, MAX(qkv_width, inner));
    e.widened = take(arena, threads, e.widened_bytes);
    e.memories = take(arena, threads, sizeof *e.memories);
    for (int i = 0; i < threads; i++) {
        struct head_memory own = take_head_memory(arena, model, longest);
        if (e.memories) e.memories[i] = own;
    }
    return e;
}

// Also checks the tokens.
static int number_rows(struct encoding *e, const int *ids, const int *types) {
    const struct encoder *model = e->model;
    int row = 0;
    for (int t = 0; t < e->text_count; t++) {
        e->starts[t] = row;
        for (int place = 0, last = model->padding; place < e->texts[t].count; place++, row++) {
            if ((unsigned)ids[row] >= (unsigned)model->vocabulary) return BAD_TOKEN;
            if ((unsigned)types[row] >= (unsigned)model->type_count) return BAD_TOKEN;
            e->places[row] = place;
            e->located[row] = ids[row] == model->padding ? model->padding : ++last;
        }
    }
    e->starts[e->text_count] = row;
    // What attention reads past the last row must not be so small as to slow the processor down.
    memset(operands_of(&e->qkv, row), 0, TILE_ROWS * e->qkv.stride);
    return OK;
}

// Writes the normed row to `floats` and to `operands`, where they are not NULL.
INLINE void renorm(const float *x, int size, struct encoder_norm norm, int rms, float epsilon,
                   float *floats, operand *operands) {
    struct normed row = apply_norm(&(struct norm){norm.weight, norm.bias, epsilon, !rms}, x, size);
    for (int i = 0; i + LANES <= size; i += LANES) {
        vf y = read_normed(&row, i);
        if (floats) store(floats + i, y);
        if (operands) store_operands(operands + i, y);
    }
}

static void look_up_word(const struct encoding *e, int row, int id, int type) {
    const struct encoder *model = e->model;
    size_t size = model->hidden;
    float *x = e->hidden + row * e->hidden_stride;
    const uint16_t *halves = (const uint16_t *)model->words + id * size;
    if (model->word_format == F32) memcpy(x, model->words + id * size * 4, size * 4);
    for (size_t i = 0; model->word_format == F16 && i < size; i += LANES)
        store(x + i, load_halves(halves + i));
    for (size_t i = 0; model->word_format == BF16 && i < size; i++)
        memcpy(x + i, &(uint32_t){(uint32_t)halves[i] << 16}, 4);
    for (size_t i = 0; model->types && i < size; i++) x[i] += model->types[type * size + i];
    for (size_t i = 0; model->positions && i < size; i++)
        x[i] += model->positions[e->located[row] * size + i];
    renorm(x, size, model->first_norm, model->rms, model->epsilon, x, NULL);

    // Nothing else writes the padding of these rows.
    int used = model->heads * model->head_size, padded = model->layers->qkv.inputs;
    memset(x + size, 0, (padded - size) * sizeof(float));
    memset(operands_of(&e->normed, row) + size, 0, (padded - size) * sizeof(operand));
    memset(operands_of(&e->attended, row) + used, 0,
           (ROUND_UP(used, ALIGN) - used) * sizeof(operand));
}

static void project(struct member *me, const struct encoding *e, const struct activations *in,
                    int rows, const struct matrix *matrix, const struct matrix *following,
                    struct destination out) {
    if (is_quantized(matrix)) {
        if (in != &e->normed)
            EACH_ROW (me, row, rows) quantize(&e->quanta, row, operands_of(in, row), matrix);
        in = &e->quanta;
    }
    matmul(me, matrix, following, in, rows, out, (vf *)(e->widened + me->index * e->widened_bytes));
}

// Where norms come after the sums, `norm` is the one that the sum before has left to be done.
static void norm_and_project(struct member *me, const struct encoding *e, float *hidden, int rows,
                             struct encoder_norm norm, const struct matrix *matrix,
                             const struct matrix *following, enum ending ending) {
    const struct encoder *model = e->model;
    EACH_ROW (me, row, rows) {
        float *x = hidden + row * e->hidden_stride;
        operand *normed = operands_of(&e->normed, row);
        renorm(x, model->hidden, norm, model->rms, model->epsilon, model->norm_after ? x : NULL,
               normed);
        if (is_quantized(matrix)) quantize(&e->quanta, row, normed, matrix);
    }
    project(me, e, &e->normed, rows, matrix, following,
            (struct destination){ending, e->inner.data, e->inner.stride});
}

// The norms of queries and keys, if there are any, and RoPE.
static void turn_heads(const struct encoding *e, const struct encoder_layer *layer, int row) {
    const struct encoder *model = e->model;
    int size = model->head_size, half = size / 2;
    const float *turn = layer->turns + (size_t)e->places[row] * size;
    float x[size], y[size];
    for (int h = 0; h < model->heads + model->kv_heads; h++) {
        operand *head = operands_of(&e->qkv, row) + h * size;
        struct encoder_norm norm = {h < model->heads ? layer->query_norm : layer->key_norm, NULL};
        for (int i = 0; i < size; i += LANES) store(x + i, load_operands(head + i));
        if (norm.weight) renorm(x, size, norm, 1, model->epsilon, x, NULL);
        for (int i = 0; i < half; i++) {
            y[i] = x[i] * turn[i] - x[half + i] * turn[half + i];
            y[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i];
        }
        for (int i = 0; i < size; i += LANES) store_operands(head + i, load(y + i));
    }
}

// The one token whose state is the text's, or -1.
static int lone_token(const struct encoder *model, struct text text) {
    if (model->mode_count > 1) return -1;
    return *model->modes == POOL_FIRST ? text.skip : *model->modes == POOL_LAST ? text.count - 1 : -1;
}

// With `lone`, only for each text's lone token, which gets the text's number as its row.
static void attend_texts(struct member *me, const struct encoding *e, int reach, int lone) {
    const struct encoder *model = e->model;
    EACH_TASK (me, task, e->text_count * model->kv_heads) {
        int t = task / model->kv_heads, head = task % model->kv_heads, start = e->starts[t];
        struct text_rows text = {e->qkv.data + start * e->qkv.stride, e->qkv.stride,
                                 e->texts[t].count};
        int first = lone ? lone_token(model, e->texts[t]) : 0;
        attend_text(model, reach, e->memories + me->index, &text, head, first,
                    lone ? first + 1 : text.count, (char *)operands_of(&e->attended, lone ? t : start),
                    e->attended.stride);
        if (lone && !head)
            memcpy(e->kept + t * e->hidden_stride, e->hidden + (start + first) * e->hidden_stride,
                   model->layers->qkv.inputs * sizeof(float));
    }
}

static void pool_text(const float *rows, size_t stride, int size, struct text text, int mode,
                      float *out) {
    int first = mode == POOL_LAST ? text.count - 1 : text.skip;
    int end = mode == POOL_FIRST ? first + 1 : text.count;
    float total = 0;
    for (int i = 0; i < size; i++) out[i] = mode == POOL_MAX ? -INFINITY : 0;
    for (int t = first; t < end; t++) {
        float weight = mode == POOL_WEIGHTED ? t + 1 : 1;
        for (int i = 0; i < size; i += LANES) {
            vf x = load(rows + t * stride + i), so_far = load(out + i);
            store(out + i, mode == POOL_MAX ? maximum(so_far, x) : fused(x, splat(weight), so_far));
        }
        total += weight;
    }
    for (int i = 0; mode != POOL_MAX && i < size; i++)
        out[i] /= mode == POOL_ROOT ? sqrtf(total) : total;
}

static void run_encoder(struct member *me, const struct encoding *e, const int *ids,
                        const int *types, float *pooled) {
    static const enum ending activated[] = {GELU_OPERANDS, GEGLU_OPERANDS, SWIGLU};
    const struct encoder *model = e->model;
    int rows = e->starts[e->text_count], size = model->hidden, after = model->norm_after;
    int lone = lone_token(model, *e->texts) >= 0;
    float *hidden = e->hidden;
    struct encoder_norm pending = {0};
    EACH_ROW (me, row, rows) look_up_word(e, row, ids[row], types[row]);
    for (int index = 0; index < model->layer_count; index++) {
        const struct encoder_layer *layer = model->layers + index;
        int last = index + 1 == model->layer_count;
        norm_and_project(me, e, hidden, rows, after ? pending : layer->attention_norm, &layer->qkv,
                         &layer->output, OPERANDS);
        if (layer->turns)
            EACH_ROW (me, row, rows) turn_heads(e, layer, row);
        attend_texts(me, e, layer->reach, last && lone);
        if (last && lone) hidden = e->kept, rows = e->text_count;
        struct destination sum = {ADD, hidden, e->hidden_stride * sizeof(float)};
        project(me, e, &e->attended, rows, &layer->output, &layer->up, sum);
        norm_and_project(me, e, hidden, rows, after ? layer->attention_norm : layer->mlp_norm,
                         &layer->up, &layer->down, activated[model->mlp_kind]);
        // A narrow panel may end before the padding does.
        int written = ROUND_UP(layer->up.outputs, PANEL), spare = layer->down.inputs - written;
        if (spare > 0)
            EACH_ROW (me, row, rows)
                memset(operands_of(&e->inner, row) + written, 0, spare * sizeof(operand));
        project(me, e, &e->inner, rows, &layer->down, last ? &layer->down : &layer[1].qkv, sum);
        pending = after ? layer->mlp_norm : model->last_norm;
    }
    EACH_ROW (me, row, rows) {
        float *x = hidden + row * e->hidden_stride;
        renorm(x, size, pending, model->rms, model->epsilon, lone ? pooled + row * size : x, NULL);
    }
    EACH_TASK (me, task, lone ? 0 : e->text_count * model->mode_count) {
        int t = task / model->mode_count;
        pool_text(hidden + e->starts[t] * e->hidden_stride, e->hidden_stride, size, e->texts[t],
                  model->modes[task % model->mode_count], pooled + (size_t)task * size);
    }
}

// `ids` and `types` have the tokens of all texts in turn. `pooled` is [text][mode][hidden size].
int encode(struct arena *arena, int threads, const struct encoder *model, int count,
           const struct text *texts, const int *ids, const int *types, float *pooled) {
    for (const struct text *text = texts; text < texts + count; text++)
        if (text->skip < 0 || text->skip >= text->count || text->count > model->longest)
            return BAD_CHUNK;
    if (!count) return OK;
    reset(arena);
    struct encoding state = prepare_encoding(arena, model, texts, count, threads);
    if (overflowed(arena)) return ARENA_TOO_SMALL;
    if (number_rows(&state, ids, types) != OK) return BAD_TOKEN;
    DECLARE_TEAM(team, threads);
#pragma omp parallel num_threads(threads)
    {
        struct member me = join(team);
        run_encoder(&me, &state, ids, types, pooled);
    }
    return OK;
}
