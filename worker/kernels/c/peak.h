// Loops that do nothing but multiply, or nothing but read: the machine's limits.
#pragma once
#include <math.h>

#include "matmul.h"

// The compiler must take `object` as read and changed, so it can neither foresee nor drop the work.
#define HIDE(object) __asm__ volatile("" : "+m"(object))

// Sums stay in registers only if their loop is unrolled whole, and UNROLLED stops at 16 turns.
#define EACH_SUM(i) _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++)

// Operations a second, a multiplication and an addition counting as two. A shared host takes a
// core away often but briefly, so the best of many short tries counts.
double arithmetic_rate(int threads) {
    enum { TRIES = 400, STEPS = 1 << 18, SUMS = TILE_ROWS * TILE_VECTORS };
    int size = 1;
    double began = 0, shortest = INFINITY;
#pragma omp parallel num_threads(threads)
    for (int try = 0; try < TRIES; try++) {
#pragma omp single
        size = omp_get_num_threads(), began = omp_get_wtime();
        vf hidden[SUMS + 1] = {0}, sums[SUMS];
        HIDE(hidden);
        EACH_SUM (i) sums[i] = hidden[i];
        vf x = hidden[SUMS];
        for (int step = 0; step < STEPS; step++) {
            EACH_SUM (i) sums[i] = dot(sums[i], x, x);
        }
        EACH_SUM (i) hidden[i] = sums[i];
        HIDE(hidden);
#pragma omp barrier
#pragma omp single
        shortest = fmin(shortest, omp_get_wtime() - began);
    }
    return 2.0 * PAIR * LANES * SUMS * STEPS * size / shortest;
}

// Bytes a second. Each thread reads at `streams` places in turn.
double read_rate(int threads, int streams, int prefetches, const char *memory, size_t size) {
    size_t length = size / streams / LINE * LINE;
    double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        vi seen = {0};
#pragma omp for schedule(static)
        for (size_t at = 0; at < length; at += LINE)
            for (int stream = 0; stream < streams; stream++) {
                const char *line = memory + stream * length + at;
                if (prefetches) __builtin_prefetch(line + STREAM_DISTANCE, 0, 2);
                UNROLLED (int i = 0; i < LINE; i += VECTOR) seen ^= (vi)load(line + i);
            }
        vi result = seen;
        HIDE(result);
    }
    return streams * length / (omp_get_wtime() - began);
}
