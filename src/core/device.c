// The entry points that ask about the library, its devices and its kernels.
#include "core/device.h"

#include "core/checks.h"

#define TEXT(token) #token
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)

static const smm_backend *const backends[] = {
    [SMM_DEVICE_CPU] = &smm_cpu_backend,
#ifdef SMM_WITH_CUDA
    [SMM_DEVICE_CUDA] = &smm_cuda_backend,
#endif
};

enum { BACKEND_COUNT = sizeof backends / sizeof backends[0] };

const char *smm_version(void) {
    return VERSION_TEXT(SMM_VERSION_MAJOR, SMM_VERSION_MINOR, SMM_VERSION_PATCH);
}

static smm_status check_kind(const char *owner, smm_device_kind kind) {
    SMM_TRY(smm_check_range(owner, "kind", kind, 0, SMM_DEVICE_CUDA));
    if ((int)kind >= BACKEND_COUNT) {
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "%skind is CUDA but this build of scalemm is CPU-only; rebuild it with nvcc, or use the CPU",
                        owner);
    }
    return SMM_OK;
}

smm_status smm_device_count(smm_device_kind kind, int32_t *count) {
    if (!count) {
        return smm_fail(SMM_ERROR_INVALID, "count is NULL but must point to an int32_t");
    }
    *count = 0;
    SMM_TRY(check_kind("", kind));
    return backends[kind]->device_count(count);
}

smm_status smm_device_query(smm_device_kind kind, int32_t index, smm_device *device) {
    SMM_TRY(smm_check_struct("device", device, SMM_FIRST_SIZE(smm_device, name)));
    SMM_TRY(check_kind("", kind));
    SMM_TRY(smm_check_range("", "index", index, 0, INT32_MAX));
    smm_device full = {.size = sizeof full, .kind = kind, .index = index};
    const smm_status status = backends[kind]->device_query(index, &full);
    smm_write_struct(device, &full, sizeof full);
    return status;
}

smm_status smm_device_resolve(const smm_device *given, smm_device *device, const smm_backend **backend) {
    if (given) {
        SMM_TRY(smm_read_struct("device", given, SMM_FIRST_SIZE(smm_device, name), device, sizeof *device));
        SMM_TRY(check_kind("device.", given->kind));
        SMM_TRY(smm_check_range("device.", "index", given->index, 0, INT32_MAX));
        SMM_TRY(smm_check_range("device.", "processors", given->processors, 1, UINT16_MAX));
        device->name[sizeof device->name - 1] = '\0';
    } else {
        device->size = sizeof *device;
        SMM_TRY(smm_device_query(SMM_DEVICE_CPU, 0, device));
    }
    *backend = backends[device->kind];
    return SMM_OK;
}

int32_t smm_kernel_count(void) {
    int32_t count = 0;
    for (int kind = 0; kind < BACKEND_COUNT; kind++) {
        count += backends[kind]->kernel_count();
    }
    return count;
}

smm_status smm_kernel_query(int32_t index, smm_kernel_info *info) {
    SMM_TRY(smm_check_struct("info", info, SMM_FIRST_SIZE(smm_kernel_info, tile_k)));
    SMM_TRY(smm_check_range("", "index", index, 0, smm_kernel_count() - 1));
    int kind = 0;
    while (kind + 1 < BACKEND_COUNT && index >= backends[kind]->kernel_count()) {
        index -= backends[kind++]->kernel_count();
    }
    smm_kernel_info full = {.size = sizeof full, .device_kind = (smm_device_kind)kind};
    backends[kind]->kernel_query(index, &full);
    smm_write_struct(info, &full, sizeof full);
    return SMM_OK;
}
