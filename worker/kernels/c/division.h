// How a product is cut into tasks: blocks of rows, then panels, then a few tiles.
#pragma once
#include <unistd.h>

#include "grouped.h"
#include "tile.h"

enum {
    TASK_TILES = 16,     // at most; fewer, until
    THREAD_TASKS = 32,   // each thread has about this many tasks, or a quarter if they must be tall
    REUSING_TILES = 8,   // so many make up for reading weights once more, or for widening them
    GROUPED_TILES = 12,  // at most, in a task with grouped weights
};

// Whether 16-bit weights that many tiles read are kept as float32. Some CPUs widen them in
// registers at no cost, so cpu.py times both ways. They give the same bits.
int keeps_widened = 1;

// Of a core's L2 cache. No result depends on it.
int cache_bytes = 512 << 10;

__attribute__((constructor)) static void find_cache(void) {
#if defined(_SC_LEVEL2_CACHE_SIZE)
    long reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (reported > 0) cache_bytes = MIN(MAX(reported, 256 << 10), 2 << 20);
#endif
}

// A panel that would fill half of the cache is read in slices: each by all tiles of a task in turn.
struct division {
    int steps, slice_steps, widens;
    int tiles, blocks, panels, parts, tasks;
    int height, taller;  // tiles have nearly equal heights, and the first few one row more
    size_t panel_bytes;
};

// Scratch memory for each thread's float32 copy of a panel or a slice.
static size_t widened_bytes(int inputs) {
    return PAIR == 2 ? 0 : MIN(inputs * step_bytes(F32), cache_bytes / 2);
}

// How many tiles' activations stay in the cache while the panels go by.
INLINE int fitting_tiles(int row_bytes) { return cache_bytes / 2 / (row_bytes * TILE_ROWS); }

static struct division divide_grouped(const struct matrix *matrix, int rows, int threads) {
    struct division d = {
        .tiles = CEIL_DIV(rows, TILE_ROWS),
        .panels = CEIL_DIV(matrix->outputs, PANEL),
        .parts = 1,
        .panel_bytes = code_bytes(matrix->bits, matrix->inputs) * (PANEL / STRIP),
    };
    int fitting = MIN(MAX(fitting_tiles(matrix->inputs), GROUPED_TILES / 3), GROUPED_TILES);
    int to_share = MIN(CEIL_DIV(threads * THREAD_TASKS / 4, d.panels), CEIL_DIV(d.tiles, 2));
    d.blocks = MAX(CEIL_DIV(d.tiles, fitting), to_share);
    d.tasks = d.blocks * d.panels;
    return d;
}

static struct division divide(const struct matrix *matrix, int rows, int threads) {
    int format = matrix->format;
    if (format == GROUPED) return divide_grouped(matrix, rows, threads);
    struct division d = {
        .steps = matrix->inputs / step_inputs(format),
        .tiles = CEIL_DIV(rows, TILE_ROWS),
        .panels = CEIL_DIV(matrix->outputs, PANEL),
    };
    d.height = rows / d.tiles, d.taller = rows % d.tiles;
    d.panel_bytes = (size_t)d.steps * step_bytes(format);
    d.widens =
        PAIR == 1 && keeps_widened && (format == BF16 || format == F16) && d.tiles >= REUSING_TILES;

    int quarters = d.steps * step_bytes(d.widens ? F32 : format) / (cache_bytes / 4);
    int is_sliced = quarters >= 2;
    d.slice_steps = is_sliced ? ROUND_UP(CEIL_DIV(d.steps, quarters), TOGETHER) : d.steps;

    d.blocks = CEIL_DIV(d.tiles, MAX(fitting_tiles(4 * d.steps), 2 * REUSING_TILES));
    // A thread with whole blocks has the same rows in every phase, so they stay in its own cache.
    if (d.tiles >= REUSING_TILES * threads) d.blocks = ROUND_UP(d.blocks, threads);
    int wanted = threads * THREAD_TASKS / (is_sliced ? 4 : 1);
    int task_tiles = MIN(1 + d.panels * d.tiles / wanted, TASK_TILES);
    d.parts = CEIL_DIV(d.tiles, d.blocks * task_tiles);
    d.tasks = d.blocks * d.panels * d.parts;
    return d;
}

INLINE const char *panel_of(const struct matrix *matrix, const struct division *d, int task) {
    return matrix->data + task / d->parts % d->panels * d->panel_bytes;
}
