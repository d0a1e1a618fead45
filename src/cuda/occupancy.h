// How blocks share an SM's memory.
//
// Blocks start wherever the kernel before has left room, so they would crowd onto the SMs that it leaves first. Asking
// for shared memory that it does not use limits how many blocks of a launch an SM holds.
#ifndef SMM_CUDA_OCCUPANCY_H
#define SMM_CUDA_OCCUPANCY_H

#include "scalemm.h"

enum {
    SMM_RESERVED_SHARED_BYTES = 1024,  ///< What the driver takes for each block.
    SMM_SHARED_GRANULE = 128,
};

/// The blocks of `bytes` that an SM has shared memory for.
static inline int64_t smm_blocks_that_fit(const smm_device *device, int64_t bytes) {
    return (device->shared_memory_bytes + SMM_RESERVED_SHARED_BYTES) / (bytes + SMM_RESERVED_SHARED_BYTES);
}

/// What each of `blocks` gets if they fill an SM.
static inline int64_t smm_shared_bytes_each(const smm_device *device, int64_t blocks) {
    return (device->shared_memory_bytes + SMM_RESERVED_SHARED_BYTES) / blocks - SMM_RESERVED_SHARED_BYTES;
}

#endif
