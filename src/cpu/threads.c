#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#include <stdbool.h>

static bool forked;

static void note_fork(void) {
    forked = true;
}

// On loading, not on first use: another library may have started the shared pool before the fork.
__attribute__((constructor)) static void watch_for_forks(void) {
    (void)pthread_atfork(NULL, NULL, note_fork);
}

int smm_cpu_threads(int32_t limit) {
    const int threads = forked ? 1 : omp_get_max_threads();
    return limit > 0 && limit < threads ? limit : threads;
}
