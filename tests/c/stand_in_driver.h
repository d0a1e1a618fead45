// Defines all of cuda/driver.h, so the static library's own driver is never linked. It runs nothing, but refuses what
// CUDA would, and any tensor map that reaches outside the buffers that were handed out.
#ifndef SMM_TESTS_STAND_IN_DRIVER_H
#define SMM_TESTS_STAND_IN_DRIVER_H

#include <string.h>

#include "core/error.h"
#include "cuda/driver.h"

// Each buffer has a region of addresses to itself, with no memory behind it.
enum { REGION_BITS = 56, REGIONS = 64, MOST_THREADS = 1024, MOST_CLUSTER = 8, MOST_BOX = 256 };

static struct {
    uintptr_t starts[REGIONS];
    uintptr_t ends[REGIONS];
    int regions;
    int launches;
} stand_in;

/// It has no more alignment than was asked for.
static void *new_buffer(size_t bytes, int32_t alignment) {
    const int region = ++stand_in.regions;
    stand_in.starts[region] = ((uintptr_t)region << REGION_BITS) + (uintptr_t)alignment;
    stand_in.ends[region] = stand_in.starts[region] + bytes;
    return (void *)stand_in.starts[region];  // NOLINT(performance-no-int-to-ptr)
}

#define RULE(condition) SMM_TRY((condition) ? SMM_OK : smm_fail(SMM_ERROR_DEVICE, "the driver needs %s", #condition))

smm_status smm_cuda_device_count(int32_t *count) {
    *count = 0;
    return smm_fail(SMM_ERROR_DEVICE, "cards are described by hand");
}

smm_status smm_cuda_device_query(int32_t index, smm_device *device) {
    (void)index;
    return smm_cuda_device_count(&device->processors);
}

smm_status smm_cuda_check_capability(const smm_device *device) {
    RULE(device->capability >= 80);
    return SMM_OK;
}

smm_status smm_cuda_enter(const smm_device *device, bool *pushed) {
    *pushed = false;
    return smm_cuda_check_capability(device);
}

void smm_cuda_leave(bool pushed) {
    (void)pushed;
}

static bool has_code_for(const smm_device *device, const smm_cuda_image *image) {
    static const char *const names[] = {KERNELS_FOR_HOPPER};
    for (size_t i = 0; device->capability != 90 && i < sizeof names / sizeof names[0]; i++) {
        if (strcmp(image->name, names[i]) == 0) {
            return false;
        }
    }
    return true;
}

smm_status smm_cuda_run(const smm_device *device, const smm_cuda_launch *launch, void *stream) {
    (void)stream;
    RULE(has_code_for(device, launch->image));
    RULE(launch->blocks >= 1 && launch->blocks <= INT32_MAX);
    RULE(launch->threads >= 1 && launch->threads <= MOST_THREADS);
    RULE(launch->shared_bytes <= device->shared_memory_bytes);
    if (launch->cluster > 1) {
        RULE(device->capability >= 90 && launch->cluster <= MOST_CLUSTER && launch->blocks % launch->cluster == 0);
    }
    stand_in.launches++;
    return SMM_OK;
}

smm_status smm_cuda_encode_map(const smm_cuda_tensor *tensor, CUtensorMap *map) {
    const uintptr_t start = (uintptr_t)tensor->data;
    const uint32_t line_bytes = tensor->box[0] * tensor->element_bytes;
    const uint32_t swizzle = tensor->swizzle_bytes;
    RULE((uintptr_t)map % 64 == 0 && start % 16 == 0);
    RULE(tensor->rank >= 1 && tensor->rank <= 5);
    RULE(line_bytes % 16 == 0 && (line_bytes <= swizzle || (swizzle != 32 && swizzle != 64 && swizzle != 128)));
    uintptr_t end = start + tensor->extents[0] * tensor->element_bytes;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
        const uint64_t stride = axis > 0 ? tensor->stride_bytes[axis - 1] : 0;
        RULE(tensor->extents[axis] >= 1 && tensor->extents[axis] <= UINT64_C(1) << 32);
        RULE(tensor->box[axis] >= 1 && tensor->box[axis] <= MOST_BOX);
        RULE(stride % 16 == 0 && stride < UINT64_C(1) << 40);
        end += (tensor->extents[axis] - 1) * stride;
    }
    const uintptr_t region = start >> REGION_BITS;
    RULE(region < REGIONS && start >= stand_in.starts[region] && end <= stand_in.ends[region]);
    return SMM_OK;
}

#endif
