// What the processor is.
#ifndef SMM_CPU_DEVICE_H
#define SMM_CPU_DEVICE_H

#include "scalemm.h"

smm_status smm_cpu_device_count(int32_t *count);
smm_status smm_cpu_device_query(int32_t index, smm_device *device);

/// Whether the processor, and the system, support each instruction set.
bool smm_cpu_has_baseline(void);
#ifdef __x86_64__
bool smm_cpu_has_avx2(void);
bool smm_cpu_has_avx512(void);
#endif

#endif
