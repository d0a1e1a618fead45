// Makes a pair of tensor maps for each group under SMM_GROUPING_K_PACKED, where every group has its own row stride and
// only the device knows it. One warp edits copies of the host's maps in shared memory, a group at a time.
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/ptx/shared.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/hopper/device/params.h"

extern "C" __global__ void __launch_bounds__(32) SMM_KERNEL_NAME(const __grid_constant__ smm_group_maps_params params) {
    __shared__ smm_tensor_map maps[2];
    smm_grid_launch_dependents();
    maps[smm_lane() / 16].opaque[smm_lane() % 16] = params.operands[smm_lane() / 16].map.opaque[smm_lane() % 16];
    smm_grid_dependency_wait();
    TileScheduler<1> scheduler(params.schedule);
    smm_tile tile;
    for (uint32_t group = blockIdx.x; scheduler.find(group, tile); group += gridDim.x) {
#pragma unroll
        for (int i = 0; i < 2 && tile.k_size > 0; i++) {
            const smm_packed_operand &operand = params.operands[i];
            const uint32_t map = smm_shared_address(&maps[i]);
            smm_tensor_map *result = params.result + 2 * size_t{group} + i;
            reinterpret_cast<uint32_t *>(result)[smm_lane()] = 0;  // It is published by exchanges, which read it too.
            __syncwarp();
            if (smm_lane() == 0) {
                smm_tensormap_replace_rows(map, operand.data + tile.k_begin * operand.rows * params.element_bytes,
                                           tile.k_size * params.element_bytes);
            }
            __syncwarp();
            smm_tensormap_publish(result, map);
        }
    }
}
