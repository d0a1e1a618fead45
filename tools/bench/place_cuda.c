// The first visible GPU as a place: one stream in its primary context, through the driver API.
#include <cuda.h>

#include "loader.h"
#include "messages.h"
#include "place.h"

// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) \
    X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemcpyAsync) X(cuMemsetD8Async) \
    X(cuStreamCreate) X(cuStreamSynchronize) X(cuStreamBeginCapture) X(cuStreamEndCapture) \
    X(cuEventCreate) X(cuEventRecord) X(cuEventElapsedTime) \
    X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy)
// clang-format on

static struct { DRIVER_FUNCTIONS(FUNCTION_POINTER) } driver;
static CUstream stream;
static CUevent start_event, end_event;

static bool driver_ok(const char *call, CUresult result) {
    const char *text = NULL;
    if (result == CUDA_SUCCESS) {
        return true;
    }
    driver.cuGetErrorString(result, &text);
    return FAIL("%s failed: %s", call, text ? text : "unknown error");
}

#define CUDA(function, ...) driver_ok(#function, driver.function(__VA_ARGS__))

static double gpu_free_bytes(void) {
    size_t available = 0;
    size_t total = 0;
    // After a kernel has faulted this fails too. The allocation that follows then reports the real reason.
    return CUDA(cuMemGetInfo, &available, &total) ? (double)available : (double)gpu_place()->device.memory_bytes;
}

static bool gpu_allocate(size_t bytes, char **memory) {
    CUdeviceptr address = 0;
    bool good = CUDA(cuMemAlloc, &address, bytes);
    *memory = (char *)address;  // NOLINT(performance-no-int-to-ptr): the driver's addresses are integers.
    return good;
}

static void gpu_release(char *memory) {
    if (memory) {
        driver.cuStreamSynchronize(stream);
        driver.cuMemFree((CUdeviceptr)memory);
    }
}

static bool gpu_finish(void) {
    return CUDA(cuStreamSynchronize, stream);
}

static bool gpu_copy(void *to, const void *from, size_t bytes) {
    return CUDA(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

static bool gpu_transfer(void *to, const void *from, size_t bytes) {
    return gpu_copy(to, from, bytes) && gpu_finish();
}

static bool gpu_fill(void *memory, unsigned char byte, size_t bytes) {
    return CUDA(cuMemsetD8Async, (CUdeviceptr)memory, byte, bytes, stream);
}

static bool gpu_time(queued_work work, void *context, double *milliseconds) {
    float elapsed = 0;
    bool good = CUDA(cuEventRecord, start_event, stream) && work(context) && CUDA(cuEventRecord, end_event, stream) &&
                gpu_finish() && CUDA(cuEventElapsedTime, &elapsed, start_event, end_event);
    *milliseconds = elapsed;
    return good;
}

static bool gpu_capture(queued_work work, void *context, void **graph) {
    if (!CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED)) {
        return false;
    }
    bool queued = work(context);
    CUgraph captured = NULL;
    CUgraphExec runnable = NULL;
    CUresult ended = driver.cuStreamEndCapture(stream, &captured);
    bool good =
        queued && driver_ok("cuStreamEndCapture", ended) && CUDA(cuGraphInstantiateWithFlags, &runnable, captured, 0);
    if (captured) {
        driver.cuGraphDestroy(captured);
    }
    *graph = runnable;
    return good;
}

static bool gpu_replay(void *graph) {
    return CUDA(cuGraphLaunch, graph, stream);
}

static void gpu_release_graph(void *graph) {
    driver.cuGraphExecDestroy(graph);
}

const place *gpu_place(void) {
    static place gpu = {.device = {.size = sizeof(smm_device)},
                        .free_bytes = gpu_free_bytes,
                        .allocate = gpu_allocate,
                        .release = gpu_release,
                        .transfer = gpu_transfer,
                        .copy = gpu_copy,
                        .fill = gpu_fill,
                        .finish = gpu_finish,
                        .time = gpu_time,
                        .capture = gpu_capture,
                        .replay = gpu_replay,
                        .release_graph = gpu_release_graph};
    static const char *const files[] = {"libcuda.so.1", NULL};
    static const char *const names[] = {DRIVER_FUNCTIONS(FUNCTION_NAME) NULL};
    CUdevice device = 0;
    CUcontext context = NULL;
    if (!gpu.stream && library_ok(smm_device_query(SMM_DEVICE_CUDA, 0, &gpu.device)) &&
        load_functions(files, names, &driver) && CUDA(cuInit, 0) && CUDA(cuDeviceGet, &device, 0) &&
        CUDA(cuDevicePrimaryCtxRetain, &context, device) && CUDA(cuCtxSetCurrent, context) &&
        CUDA(cuEventCreate, &start_event, CU_EVENT_DEFAULT) && CUDA(cuEventCreate, &end_event, CU_EVENT_DEFAULT) &&
        CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING)) {
        gpu.stream = stream;
    }
    return gpu.stream ? &gpu : NULL;
}
