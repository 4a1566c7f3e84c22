// What Python passes in. abi.py mirrors these structures; change both, and ABI_VERSION.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { ABI_VERSION = 13 };
enum { PAGE = 16 };           // tokens
enum { ALIGN = 64 };          // rows of activations are padded with zeros to a multiple of this
enum { ZERO_QUANTUM = 128 };  // quantized activations are unsigned bytes
enum { TAPS = 4 };            // of a short convolution
enum { RANK_ALIGN = 4 };      // the ranks of adapters are padded to a multiple of this
enum format { F32, BF16, F16, INT8, GROUPED };

// What one adapter adds to a matrix, as operands: see low_rank.py. All zeros if it adds nothing.
struct low_rank {
    const void *down, *up;
    const int *firsts;  // for each vector of outputs, where its `span` of the `rank` values starts
    int rank, span;
};

// A weight, packed into panels of PANEL outputs that are read from start to end: see matrix.py.
struct matrix {
    const char *data;
    const float *scale;       // per output, for INT8 and GROUPED
    const int32_t *offset;    // per output, for INT8: what ZERO_QUANTUM adds to the sum
    const float *bias;        // or NULL
    const float *balance;     // or NULL. Inputs are multiplied by these, and then rotated
    const int32_t *order;     // or NULL. The input that each column of the weights belongs to
    const uint16_t *factors;  // for GROUPED, as halves: [strip][group][scales, middles][STRIP]
    const struct low_rank *low_ranks;  // or NULL. By the `adapter` of a chunk
    int outputs;
    int inputs;  // padded
    int format;
    int bits, group, symmetric;  // for GROUPED; a middle is code 2^(bits-1)'s value, 0 if symmetric
};

struct chunk {
    int count, start, logits;
    int table, pages;  // where its page table starts in `tables`, and how long it is
    int state;         // which of the model's states its recurrent layers advance
    int adapter;       // counted from 1; 0 is the model alone
    int greedy;        // only its largest logits are needed
    int mask;          // where the bits of the tokens that it needs start in `masks`, or -1
};

// The head in bytes: see screen.h. An output's logit is off by at most its `by_length` times the
// row's length, and its `by_quantum` times the row's scale.
struct screen {
    struct matrix matrix;
    float *by_length, *by_quantum;
    int64_t rows, exact_panels;  // counts: what has gone through it, and what it has left over
};

struct step {
    const struct chunk *chunks;
    const int *tables;
    int chunk_count, mask_bytes;
    const uint8_t *masks;
    struct screen *screen;  // or NULL
};

// One layer's attention.
struct attention {
    char *kv;            // this layer's part of the first page: [kv_heads][keys, then values]
    const float *sinks;  // or NULL
    const int *places;   // or NULL. Where each page lies, for this layer
    size_t page_bytes;
    int page_count, heads, kv_heads, key_size, value_size;
    int window;  // 0: none
    float scale, softcap;
};

// The parts of a decoder, as decoder.py explains them. One that a model lacks is all zeros. Vectors
// are padded with zeros to ALIGN.
struct norm {
    const float *weight, *bias;
    float epsilon;
    int centered;
};

// What happens to the heads between their projection and attention.
struct heads {
    struct norm query_norm, key_norm, value_norm;
    int first_frequency, pairs;  // among the model's frequencies
    int writes, values_are_keys, gated;
};

struct delta {
    const float *taps;  // [TAPS][channels]
    const float *rates, *time_bias;
    struct norm norm;
    size_t offset;  // of this layer's floats in a state
    int key_heads, value_heads, key_size, value_size;
};

enum { SILU, GELU_TANH, CLAMPED };

struct activation {
    int kind;
    float slope, limit;
};

struct mlp {
    struct matrix up, down;  // if `gated`, vectors of gate and of up take turns in the first
    struct activation activation;
    int gated;
};

struct experts {
    struct matrix router;
    const struct mlp *each;  // all of one shape
    const float *scales;
    int count, chosen, normalized;
};

struct layer {
    struct matrix projections[4], output;  // several projections only if their formats differ
    struct attention attention;
    struct heads heads;
    struct delta delta;
    struct mlp mlp, token_mlp;
    struct experts experts;
    struct norm before_mixer, after_mixer, before_mlp, after_mlp, after_token_mlp;
    struct norm before_router, before_experts, after_experts, after_sum;
    const float *weigher;
    int projection_count, parallel;
    float scale;
};

struct model {
    const struct layer *layers;
    struct matrix embedding, head, token_projection;
    struct norm final_norm, token_norm;
    const float *frequencies, *turn_scales;  // of all its rotaries, end to end
    float *states;                           // [state_count][state_floats]
    const volatile int *interrupt;  // another thread sets it, to pause a step
    size_t state_floats;
    int layer_count, last_remembering, hidden, frequency_count, page_count, state_count;
    int adapter_count, largest_rank;
    float embedding_scale, branch_scale, logit_scale, logit_cap;
};

// Scratch memory that the caller owns. A call that finds it too small does nothing but say so.
struct arena {
    char *memory;
    size_t size, needed;
};

enum status { OK, ARENA_TOO_SMALL, BAD_CHUNK, BAD_TOKEN, PAUSED, BAD_EXPERT, BAD_ADAPTER };
