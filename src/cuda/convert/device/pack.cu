// Packs or unpacks weights. A thread takes one item of core/pack_job.h at a time.
#include "core/pack_job.h"
#include "cuda/device/ptx/grid.cuh"

extern "C" __global__ void SMM_KERNEL_NAME(const __grid_constant__ smm_pack_job job) {
    // A product that follows may take packed weights for constant, so it is not let in early.
    if (job.step == SMM_UNPACK_PIECES) {
        smm_grid_launch_dependents();
    }
    smm_grid_dependency_wait();
    const int64_t items = smm_pack_items(&job);
    for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items;
         item += int64_t{gridDim.x} * blockDim.x) {
        smm_pack_item(&job, item);
    }
}
