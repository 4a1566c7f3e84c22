// What Python passes to `encode`. abi.py mirrors these; change both, and ABI_VERSION.
#pragma once
#include "abi.h"

enum mlp_kind { PLAIN_GELU, GATED_GELU, GATED_SILU };
enum pooling { POOL_FIRST, POOL_MAX, POOL_MEAN, POOL_ROOT, POOL_WEIGHTED, POOL_LAST };

struct encoder_norm {
    const float *weight, *bias;  // with no weight, there is no norm
};

struct encoder_layer {
    struct matrix qkv, output, up, down;
    struct encoder_norm attention_norm, mlp_norm;
    const float *query_norm, *key_norm;  // or NULL
    const float *turns;                  // or NULL: [position][cosines, then sines]
    int reach;                           // how far from a token its keys may lie; 0 for any
};

// The hidden size and the size of a head are multiples of 16.
struct encoder {
    const struct encoder_layer *layers;
    const char *words;
    const float *positions, *types;  // or NULL
    const float *relative;  // or NULL: [head][key - query + longest - 1], and then ALIGN to spare
    const int *modes;       // of pooling
    struct encoder_norm first_norm, last_norm;
    int layer_count, mode_count, vocabulary, type_count, longest;
    int padding;  // positions count on from this token's id, and pass over it
    int word_format, hidden, heads, kv_heads, head_size;
    int norm_after, rms, causal, mlp_kind;
    float epsilon, scale;
};

struct text {
    int count, skip;  // the first `skip` tokens are not pooled
};
