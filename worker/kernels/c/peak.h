// Loops that do nothing but multiply, or nothing but read: the machine's limits.
#pragma once
#include "matmul.h"

// Operations a second, a multiplication and an addition counting as two.
double arithmetic_rate(int threads) {
    enum { STEPS = 1 << 21 };
    int size = 1;
    double began = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(max : size)
    {
        // Through volatile, the compiler can neither fold the sums together nor drop them.
        volatile vf opaque = {0};
        vf x = opaque, sums[TILE_ROWS * TILE_VECTORS];
        UNROLL for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++) sums[i] = opaque;
        for (int step = 0; step < STEPS; step++)
            UNROLL for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++)
                sums[i] = dot(sums[i], sums[i], x);
        UNROLL for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++) opaque = sums[i];
        size = omp_get_num_threads();
    }
    return 2.0 * PAIR * TILE_ROWS * PANEL * STEPS * size / (omp_get_wtime() - began);
}

// Bytes a second.
double read_rate(int threads, const char *memory, size_t size) {
    double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        vi seen = {0};
#pragma omp for schedule(static)
        for (size_t line = 0; line < size / LINE; line++) {
            __builtin_prefetch(memory + line * LINE + STREAM_DISTANCE, 0, 2);
            UNROLL for (int i = 0; i < LINE; i += VECTOR) seen ^= (vi)load(memory + line * LINE + i);
        }
        volatile vi kept __attribute__((unused)) = seen;
    }
    return size / (omp_get_wtime() - began);
}
