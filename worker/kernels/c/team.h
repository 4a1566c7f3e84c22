// How threads share work. A call is a series of phases, each a number of independent tasks.
//
// A thread starts on a contiguous share of the tasks, which keeps its reads sequential, and then
// helps with the others' shares. A phase ends when its tasks are done, not when all threads have
// arrived: a thread that lost its core to Redis or to Python holds up at most one task.
//
// So a call can pause between any two tasks. Its threads leave, and later start it again with the
// same team. Like any thread that comes late, they find nothing to do in the phases that are done.
#pragma once
#include <limits.h>
#include <omp.h>
#include <sched.h>
#include <setjmp.h>
#include <stdatomic.h>
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "arena.h"

// Longer than nearly every task. A thread that waits longer frees its core for the one it awaits.
#define SPIN_SECONDS 200e-6

struct counter {
    _Alignas(2 * LINE) _Atomic uint64_t claimed;  // the phase, and below it a count of tasks
};

struct team {
    _Alignas(2 * LINE) _Atomic uint32_t done;  // tasks, over all phases
    _Atomic uint32_t sleepers;
    struct counter shares[];
};

// When a thread leaves its team, and where it then goes.
struct pause {
    const volatile int *asked;
    double at;  // by `omp_get_wtime`, or 0. It does one task even if that has passed
    int worked;
    jmp_buf exit;
};

struct member {
    struct team *team;
    struct pause *pause;  // or NULL
    int index, size;
    uint32_t phase, expected;
    int tasks, visited, finished;
    const char *wanted, *wanted_end;  // memory that it needs next, and fetches while it waits
};

// A team lives on the caller's stack.
#define DECLARE_TEAM(name, threads)                                                               \
    _Alignas(2 * LINE) char name##_bytes[sizeof(struct team) + threads * sizeof(struct counter)]; \
    struct team *name = memset(name##_bytes, 0, sizeof name##_bytes)

static struct member join(struct team *team) {
    return (struct member){
        .team = team, .index = omp_get_thread_num(), .size = omp_get_num_threads()};
}

INLINE int share_start(const struct member *me, int owner) {
    return (int64_t)me->tasks * owner / me->size;
}

// Whether its tasks were the phase's last.
static int report_tasks(struct member *me) {
    struct team *team = me->team;
    if (!me->finished || atomic_fetch_add(&team->done, me->finished) + me->finished != me->expected)
        return 0;
#if defined(__linux__)
    if (team->sleepers) syscall(SYS_futex, &team->done, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
#endif
    return 1;
}

INLINE void leave_if_asked(struct member *me) {
    struct pause *pause = me->pause;
    if (*pause->asked || (pause->at && pause->worked && omp_get_wtime() >= pause->at)) {
        report_tasks(me);
        longjmp(pause->exit, 1);
    }
    pause->worked = 1;
}

static void finish_phase(struct member *me) {
    struct team *team = me->team;
    if (report_tasks(me)) return;
    double began = 0;
    for (uint32_t spins = 1, done; (done = team->done) < me->expected; spins++) {
        if (me->wanted < me->wanted_end) {  // by loads: prefetches in such a burst gained nothing
            for (int i = 0; i < 8 && me->wanted < me->wanted_end; i++, me->wanted += LINE)
                (void)*(const volatile char *)me->wanted;
            continue;
        }
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        if (spins % 64) continue;
        if (!began) began = omp_get_wtime();
        if (omp_get_wtime() - began < SPIN_SECONDS) continue;
#if defined(__linux__)
        team->sleepers++;
        syscall(SYS_futex, &team->done, FUTEX_WAIT_PRIVATE, done, 0, 0, 0);
        team->sleepers--;
#else
        sched_yield();
#endif
    }
}

// The next task, or -1 once the whole phase is done.
static int next_task(struct member *me) {
    for (; me->visited < me->size; me->visited++) {
        int owner = (me->index + me->visited) % me->size;
        int start = share_start(me, owner), length = share_start(me, owner + 1) - start;
        _Atomic uint64_t *claimed = &me->team->shares[owner].claimed;
        uint64_t base = (uint64_t)me->phase << 32, seen = *claimed;
        for (uint64_t taken; (taken = MAX(seen, base) - base) < (uint64_t)length;) {
            if (me->pause) leave_if_asked(me);
            if (atomic_compare_exchange_strong(claimed, &seen, base + taken + 1)) {
                me->finished++;
                return start + taken;
            }
        }
    }
    finish_phase(me);
    return -1;
}

static int first_task(struct member *me, int tasks) {
    me->phase++;
    me->expected += me->tasks = tasks;
    me->visited = me->finished = 0;
    return next_task(me);
}

// One phase. Every thread must reach the same phases, with the same counts.
#define EACH_TASK(me, task, count) \
    for (int task = first_task(me, count); task >= 0; task = next_task(me))

// A phase over rows, a few to a task.
#define EACH_ROW(me, row, count)              \
    EACH_TASK (me, task_, CEIL_DIV(count, 8)) \
        for (int row = task_ * 8; row < MIN(count, task_ * 8 + 8); row++)
