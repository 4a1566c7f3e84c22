// Hands out pieces of the caller's scratch memory.
#pragma once
#include "abi.h"
#include "vector.h"

// Under AddressSanitizer, only the pieces themselves may be touched.
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(memory, size) ((void)0)
#endif

static void reset(struct arena *arena) {
    ASAN_POISON_MEMORY_REGION(arena->memory, arena->size);
    arena->needed = 0;
}

static int overflowed(const struct arena *arena) { return arena->needed > arena->size; }

// NULL once the arena has overflowed; the count of what is needed goes on.
static void *take(struct arena *arena, size_t count, size_t size) {
    size_t start = arena->needed;
    arena->needed += ROUND_UP(count * size, LINE) + LINE;
    if (overflowed(arena)) return NULL;
    ASAN_UNPOISON_MEMORY_REGION(arena->memory + start, count * size);
    return arena->memory + start;
}
