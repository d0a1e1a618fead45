// The CUDA driver, loaded at first use, and the launching of embedded kernels. All of it is thread-safe.
#ifndef SMM_CUDA_DRIVER_H
#define SMM_CUDA_DRIVER_H

#include <cuda.h>
#include <stdatomic.h>

#include "scalemm.h"

#define SMM_CUDA_MAX_DEVICES 32

/// One embedded kernel and where it is loaded. The build defines `smm_image_NAME` for each smm_add_kernel(NAME ...);
/// the image holds one entry point, `extern "C" __global__ void SMM_KERNEL_NAME(params)`.
typedef struct smm_cuda_image {
    const char *name;
    const unsigned char *fatbin;  ///< NULL if the build left it out.
    _Atomic(CUkernel) loaded[SMM_CUDA_MAX_DEVICES];
} smm_cuda_image;

typedef struct smm_cuda_launch {
    smm_cuda_image *image;
    uint32_t blocks;
    uint32_t threads;
    uint32_t shared_bytes;  ///< Dynamic shared memory.
    uint32_t cluster;       ///< Blocks in a cluster; 0 or 1 for none.
    const void *params;     ///< The kernel's one argument, a struct passed by value.
} smm_cuda_launch;

smm_status smm_cuda_device_count(int32_t *count);
smm_status smm_cuda_device_query(int32_t index, smm_device *device);

/// SMM_ERROR_UNSUPPORTED for a card that no kernel runs on.
smm_status smm_cuda_check_capability(const smm_device *device);

/// Unless a context of the device is current, makes its primary one so until smm_cuda_leave(), which takes `*pushed`.
smm_status smm_cuda_enter(const smm_device *device, bool *pushed);
void smm_cuda_leave(bool pushed);

/// Queues a kernel; call it between smm_cuda_enter() and smm_cuda_leave().
///
/// From compute capability 9.0 every launch is a dependent one: the kernel may start while the one before it still
/// runs. So each block must call smm_grid_dependency_wait() before it reads or writes global memory, and before it
/// exits, or later kernels could overtake earlier ones.
smm_status smm_cuda_run(const smm_device *device, const smm_cuda_launch *launch, void *stream);

/// A tensor for TMA, innermost axis first.
typedef struct smm_cuda_tensor {
    const void *data;
    uint32_t element_bytes;  ///< 1 or 2.
    uint32_t rank;
    uint64_t extents[5];
    uint64_t stride_bytes[4];  ///< Of the axes after the first.
    uint32_t box[5];
    uint32_t swizzle_bytes;  ///< 0, 32, 64 or 128.
} smm_cuda_tensor;

smm_status smm_cuda_encode_map(const smm_cuda_tensor *tensor, CUtensorMap *map);

#endif
