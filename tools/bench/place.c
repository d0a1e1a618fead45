// The CPU as a place, and what all places share.
#include "place.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "messages.h"

bool library_ok(smm_status status) {
    return status == SMM_OK || FAIL("%s", smm_last_error());
}

double peak_tflops(const smm_device *device, int operand_bits) {
    // The first match wins, so a longer name comes before one that it contains.
    static const struct {
        const char *name;
        double with_16_bits, with_8_bits;
    } cards[] = {{"H100 PCIe", 756, 1513}, {"H800 PCIe", 756, 1513}, {"H100 NVL", 835, 1671},
                 {"H200 NVL", 835, 1671},  {"H100", 989, 1979},      {"H800", 989, 1979},
                 {"H200", 989, 1979},      {"A100-", 312, 0},        {"A100 ", 312, 0}};
    for (size_t i = 0; i < COUNT_OF(cards) && !strstr(device->name, "MIG"); i++) {
        if (strstr(device->name, cards[i].name)) {
            return operand_bits > 8 ? cards[i].with_16_bits : cards[i].with_8_bits;
        }
    }
    return 0;
}

static place cpu;

/// The number after `label` at the start of a line of the file, or infinity.
static double read_limit(const char *path, const char *label) {
    double limit = INFINITY;
    FILE *file = fopen(path, "r");
    if (!file) {
        return limit;
    }
    for (char line[256]; fgets(line, sizeof line, file);) {
        double value = strncmp(line, label, strlen(label)) == 0 ? strtod(line + strlen(label), NULL) : 0;
        limit = value > 0 ? value : limit;
    }
    fclose(file);
    return limit;
}

static double host_free_bytes(void) {
    double container = fmin(read_limit("/sys/fs/cgroup/memory.max", ""),
                            read_limit("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""));
    return fmin(fmin(container, 1024 * read_limit("/proc/meminfo", "MemAvailable:")), (double)cpu.device.memory_bytes);
}

static bool host_allocate(size_t bytes, char **memory) {
    *memory = aligned_alloc(BUFFER_ALIGNMENT, (bytes / BUFFER_ALIGNMENT + 1) * BUFFER_ALIGNMENT);
    return *memory || FAIL("cannot allocate %zu bytes of host memory", bytes);
}

static void host_release(char *memory) {
    free(memory);
}

static bool host_copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return true;
}

static bool host_fill(void *memory, unsigned char byte, size_t bytes) {
    memset(memory, byte, bytes);
    return true;
}

static bool host_finish(void) {
    return true;
}

static bool host_time(queued_work work, void *context, double *milliseconds) {
    struct timespec start;
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    bool good = work(context);
    clock_gettime(CLOCK_MONOTONIC, &end);
    *milliseconds = (double)(end.tv_sec - start.tv_sec) * 1e3 + (double)(end.tv_nsec - start.tv_nsec) * 1e-6;
    return good;
}

const place *cpu_place(void) {
    cpu = (place){.device = {.size = sizeof(smm_device)},
                  .free_bytes = host_free_bytes,
                  .allocate = host_allocate,
                  .release = host_release,
                  .transfer = host_copy,
                  .copy = host_copy,
                  .fill = host_fill,
                  .finish = host_finish,
                  .time = host_time};
    return library_ok(smm_device_query(SMM_DEVICE_CPU, 0, &cpu.device)) ? &cpu : NULL;
}

#ifndef BENCH_CUDA
const place *gpu_place(void) {
    set_failure("this build has no CUDA support");
    return NULL;
}
#endif
