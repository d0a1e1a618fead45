#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "core/error.h"

// cuda.h renames some of these with a version suffix; going through a second macro picks that up.
#define DRIVER_FUNCTIONS(X)              \
    X(cuInit)                            \
    X(cuDriverGetVersion)                \
    X(cuGetErrorString)                  \
    X(cuDeviceGetCount)                  \
    X(cuDeviceGet)                       \
    X(cuDeviceGetName)                   \
    X(cuDeviceGetAttribute)              \
    X(cuDeviceTotalMem)                  \
    X(cuDevicePrimaryCtxRetain)          \
    X(cuCtxGetDevice)                    \
    X(cuCtxPushCurrent)                  \
    X(cuCtxPopCurrent)                   \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuLibraryLoadData)                 \
    X(cuLibraryGetKernel)                \
    X(cuKernelGetAttribute)              \
    X(cuKernelSetAttribute)              \
    X(cuLaunchKernelEx)                  \
    X(cuTensorMapEncodeTiled)
#define QUOTED(name) #name
#define DECLARE(name) __typeof__(name) *(name);
#define LIST(name) {QUOTED(name), (void **)&driver.name},

enum { LEAST_CAPABILITY = 80, DEPENDENT_LAUNCH_CAPABILITY = 90 };

static struct {
    DRIVER_FUNCTIONS(DECLARE)
    int device_count;
    char failure[256];  // Empty if the driver is usable.
} driver;

static struct {
    atomic_bool known;
    smm_device properties;
    CUdevice handle;
    _Atomic(CUcontext) context;
} devices[SMM_CUDA_MAX_DEVICES];

static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;

static const char *result_text(CUresult result) {
    const char *text = NULL;
    return driver.cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

static smm_status checked(CUresult result, const char *action, const char *subject) {
    if (result == CUDA_SUCCESS) {
        return SMM_OK;
    }
    return smm_fail(SMM_ERROR_DEVICE, "CUDA could not %s %s: %s (error %d)", action, subject, result_text(result),
                    (int)result);
}

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        (void)snprintf(driver.failure, sizeof driver.failure, "no NVIDIA driver was found: %s", dlerror());
        return;
    }
    const struct {
        const char *name;
        void **address;
    } symbols[] = {DRIVER_FUNCTIONS(LIST)};
    bool complete = true;
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        *symbols[i].address = dlsym(library, symbols[i].name);
        complete = complete && *symbols[i].address != NULL;
    }
    int version = 0;
    if (driver.cuDriverGetVersion != NULL) {
        (void)driver.cuDriverGetVersion(&version);
    }
    if (!complete || version / 1000 < CUDA_VERSION / 1000) {
        (void)snprintf(driver.failure, sizeof driver.failure,
                       "the NVIDIA driver supports CUDA %d.%d but this build needs %d.0; update the driver",
                       version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
        return;
    }
    CUresult result = driver.cuInit(0);
    if (result == CUDA_SUCCESS) {
        result = driver.cuDeviceGetCount(&driver.device_count);
    }
    if (result != CUDA_SUCCESS) {
        (void)snprintf(driver.failure, sizeof driver.failure, "CUDA could not start: %s", result_text(result));
    }
}

smm_status smm_cuda_device_count(int32_t *count) {
    (void)pthread_once(&driver_once, load_driver);
    if (driver.failure[0] != '\0') {
        *count = 0;
        return smm_fail(SMM_ERROR_DEVICE, "%s", driver.failure);
    }
    *count = driver.device_count < SMM_CUDA_MAX_DEVICES ? driver.device_count : SMM_CUDA_MAX_DEVICES;
    return SMM_OK;
}

static smm_status read_properties(int32_t index, smm_device *device) {
    enum { MAJOR, MINOR, PROCESSORS, SHARED, L2, MEMORY_KHZ, BUS_BITS, COUNT };
    static const CUdevice_attribute attributes[COUNT] = {
        [MAJOR] = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        [MINOR] = CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        [PROCESSORS] = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        [SHARED] = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        [L2] = CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        [MEMORY_KHZ] = CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
        [BUS_BITS] = CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
    };
    CUdevice handle = 0;
    int values[COUNT];
    size_t memory_bytes = 0;
    SMM_TRY(checked(driver.cuDeviceGet(&handle, index), "find", "the device"));
    devices[index].handle = handle;
    for (int i = 0; i < COUNT; i++) {
        SMM_TRY(checked(driver.cuDeviceGetAttribute(&values[i], attributes[i], handle), "query", "the device"));
    }
    SMM_TRY(checked(driver.cuDeviceTotalMem(&memory_bytes, handle), "query", "the device's memory"));
    *device = (smm_device){
        .size = sizeof *device,
        .kind = SMM_DEVICE_CUDA,
        .index = index,
        .capability = 10 * values[MAJOR] + values[MINOR],
        .processors = values[PROCESSORS],
        .shared_memory_bytes = values[SHARED],
        .l2_bytes = values[L2],
        .memory_bytes = (int64_t)memory_bytes,
        .memory_bytes_per_s = INT64_C(2000) * values[MEMORY_KHZ] * (values[BUS_BITS] / 8),  // Two transfers a clock.
    };
    return checked(driver.cuDeviceGetName(device->name, sizeof device->name, handle), "name", "the device");
}

static smm_status know_device(int32_t index) {
    int32_t count = 0;
    SMM_TRY(smm_cuda_device_count(&count));
    if (index < 0 || index >= count) {
        return smm_fail(SMM_ERROR_INVALID, "the CUDA device index is %d but there are %d devices", index, count);
    }
    smm_status status = SMM_OK;
    if (!devices[index].known) {
        (void)pthread_mutex_lock(&cache_lock);
        if (!devices[index].known) {
            status = read_properties(index, &devices[index].properties);
            devices[index].known = status == SMM_OK;
        }
        (void)pthread_mutex_unlock(&cache_lock);
    }
    return status;
}

smm_status smm_cuda_check_capability(const smm_device *device) {
    if (device->capability < LEAST_CAPABILITY) {
        return smm_fail(
            SMM_ERROR_UNSUPPORTED,
            "device %d has compute capability %d.%d but 8.0 is the least supported; pass CPU buffers instead",
            device->index, device->capability / 10, device->capability % 10);
    }
    return SMM_OK;
}

smm_status smm_cuda_device_query(int32_t index, smm_device *device) {
    SMM_TRY(know_device(index));
    *device = devices[index].properties;
    return smm_cuda_check_capability(device);
}

smm_status smm_cuda_enter(const smm_device *device, bool *pushed) {
    *pushed = false;
    SMM_TRY(know_device(device->index));
    const int32_t actual = devices[device->index].properties.capability;
    if (actual != device->capability) {
        return smm_fail(SMM_ERROR_INVALID, "the plan is for compute capability %d.%d but device %d has %d.%d",
                        device->capability / 10, device->capability % 10, device->index, actual / 10, actual % 10);
    }
    // As with CUDA's runtime, the default stream is that of the current context, which may be a green one.
    const CUdevice handle = devices[device->index].handle;
    CUdevice current = 0;
    if (driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == handle) {
        return SMM_OK;
    }
    CUcontext primary = devices[device->index].context;
    if (primary == NULL) {  // Threads that race here all get the same context, which is never released.
        SMM_TRY(checked(driver.cuDevicePrimaryCtxRetain(&primary, handle), "open", "the primary context"));
        devices[device->index].context = primary;
    }
    SMM_TRY(checked(driver.cuCtxPushCurrent(primary), "enter", "the primary context"));
    *pushed = true;
    return SMM_OK;
}

void smm_cuda_leave(bool pushed) {
    if (pushed) {
        CUcontext left = NULL;
        (void)driver.cuCtxPopCurrent(&left);
    }
}

// A kernel of a library, unlike a function of a module, runs in any context of its device.
static smm_status load_kernel(const smm_cuda_image *image, int32_t index, CUkernel *kernel) {
    const CUdevice device = devices[index].handle;
    const char *name = image->name;
    CUlibrary library = NULL;
    int static_bytes = 0;
    if (image->fatbin == NULL) {
        return smm_fail(SMM_ERROR_UNSUPPORTED, "%s was left out of this build by SCALEMM_KERNELS", name);
    }
    SMM_TRY(checked(driver.cuLibraryLoadData(&library, image->fatbin, NULL, NULL, 0, NULL, NULL, 0), "load", name));
    SMM_TRY(checked(driver.cuLibraryGetKernel(kernel, library, name), "find", name));
    SMM_TRY(checked(driver.cuKernelGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, *kernel, device),
                    "query", name));
    // An SM drains before it changes its split of shared memory and L1, so one split for all lets kernels overlap.
    SMM_TRY(checked(driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                                CU_SHAREDMEM_CARVEOUT_MAX_SHARED, *kernel, device),
                    "configure", name));
    const int dynamic_bytes = (int)devices[index].properties.shared_memory_bytes - static_bytes;
    return checked(
        driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes, *kernel, device),
        "configure", name);
}

static smm_status find_kernel(smm_cuda_image *image, int32_t index, CUkernel *kernel) {
    *kernel = image->loaded[index];
    if (*kernel != NULL) {
        return SMM_OK;
    }
    smm_status status = SMM_OK;
    (void)pthread_mutex_lock(&cache_lock);
    *kernel = image->loaded[index];
    if (*kernel == NULL) {
        // A kernel's first use may come during graph capture, whose strict modes forbid what loading does.
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        (void)driver.cuThreadExchangeStreamCaptureMode(&mode);
        status = load_kernel(image, index, kernel);
        (void)driver.cuThreadExchangeStreamCaptureMode(&mode);
        image->loaded[index] = status == SMM_OK ? *kernel : NULL;
    }
    (void)pthread_mutex_unlock(&cache_lock);
    return status;
}

smm_status smm_cuda_run(const smm_device *device, const smm_cuda_launch *launch, void *stream) {
    CUkernel kernel = NULL;
    SMM_TRY(find_kernel(launch->image, device->index, &kernel));
    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (device->capability >= DEPENDENT_LAUNCH_CAPABILITY) {
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                  .value.programmaticStreamSerializationAllowed = 1};
    }
    if (launch->cluster > 1) {
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                  .value.clusterDim = {launch->cluster, 1, 1}};
    }
    const CUlaunchConfig config = {
        .gridDimX = launch->blocks,
        .gridDimY = 1,
        .gridDimZ = 1,
        .blockDimX = launch->threads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = launch->shared_bytes,
        .hStream = stream,
        .attrs = attributes,
        .numAttrs = count,
    };
    void *arguments[] = {(void *)launch->params};
    return checked(driver.cuLaunchKernelEx(&config, (CUfunction)kernel, arguments, NULL), "launch",
                   launch->image->name);
}

smm_status smm_cuda_encode_map(const smm_cuda_tensor *tensor, CUtensorMap *map) {
    static const cuuint32_t unit_steps[5] = {1, 1, 1, 1, 1};
    const CUtensorMapSwizzle swizzle = tensor->swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : tensor->swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : tensor->swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                                     : CU_TENSOR_MAP_SWIZZLE_NONE;
    const CUtensorMapDataType type =
        tensor->element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    return checked(
        driver.cuTensorMapEncodeTiled(map, type, tensor->rank, (void *)tensor->data, tensor->extents,
                                      tensor->stride_bytes, tensor->box, unit_steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                      swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encode", "a tensor map");
}
