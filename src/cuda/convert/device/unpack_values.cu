// Dequantises packed weights. It is apart from pack.cu, whose many registers would leave too few loads under way.
#include "core/unpack_values.h"
#include "cuda/device/ptx/grid.cuh"

extern "C" __global__ void SMM_KERNEL_NAME(const __grid_constant__ smm_pack_job job) {
    smm_grid_launch_dependents();
    smm_grid_dependency_wait();
    const int64_t items = smm_pack_items(&job);
    for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < items;
         item += int64_t{gridDim.x} * blockDim.x) {
        smm_unpack_values_item(&job, item);
    }
}
