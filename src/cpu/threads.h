// How many OpenMP threads CPU work may use.
#ifndef SMM_CPU_THREADS_H
#define SMM_CPU_THREADS_H

#include <stdint.h>

/// OpenMP's current setting, cut to `limit` unless that is 0. It is 1 in a forked child, where libgomp would hang
/// waiting for threads that the fork did not copy.
int smm_cpu_threads(int32_t limit);

#endif
