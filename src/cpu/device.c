#include "cpu/device.h"

#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "core/error.h"
#include "core/layout.h"

static smm_device host = {.size = sizeof host, .kind = SMM_DEVICE_CPU, .name = "CPU"};

static void read_name(void) {
#ifdef __x86_64__
    const unsigned first_name_leaf = 0x80000002;
    unsigned words[13] = {0};
    for (size_t leaf = 0; leaf < 3; leaf++) {
        unsigned *part = &words[4 * leaf];
        if (!__get_cpuid(first_name_leaf + leaf, &part[0], &part[1], &part[2], &part[3])) {
            return;
        }
    }
    const char *name = (const char *)words + strspn((const char *)words, " ");
    int length = (int)strlen(name);
    while (length > 0 && name[length - 1] == ' ') {
        length--;
    }
    if (length > 0) {
        (void)snprintf(host.name, sizeof host.name, "%.*s", length, name);
    }
#endif
}

static void inspect_host(void) {
    read_name();
    host.processors = omp_get_num_procs();
    host.memory_bytes = smm_max(sysconf(_SC_PHYS_PAGES), 0) * sysconf(_SC_PAGESIZE);
#ifdef _SC_LEVEL2_CACHE_SIZE
    host.l2_bytes = smm_max(sysconf(_SC_LEVEL2_CACHE_SIZE), 0);
#endif
}

smm_status smm_cpu_device_count(int32_t *count) {
    *count = 1;
    return SMM_OK;
}

smm_status smm_cpu_device_query(int32_t index, smm_device *device) {
    static pthread_once_t inspected = PTHREAD_ONCE_INIT;
    if (index != 0) {
        return smm_fail(SMM_ERROR_INVALID, "index is %d but must be 0 for the CPU", index);
    }
    (void)pthread_once(&inspected, inspect_host);
    *device = host;
    device->processors = (int32_t)smm_max(host.processors, omp_get_max_threads());
    return SMM_OK;
}

bool smm_cpu_has_baseline(void) {
    return true;
}

#ifdef __x86_64__
// F16C is older than AVX2, and no processor has the one without the other.
bool smm_cpu_has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool smm_cpu_has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}
#endif
