// Quantises the hidden values of the rows that exist, from SMM_SOURCE_TYPE. It may work in place.
#include "cuda/moe/device/vectors.cuh"

extern "C" __global__ void __launch_bounds__(SMM_MOE_THREADS, 4)
    SMM_KERNEL_NAME(const __grid_constant__ smm_moe_quantize_params params) {
    __shared__ uint32_t amaxes[SMM_MOE_THREADS];
    const smm_moe_quantize &quantize = params.quantize;
    smm_grid_launch_dependents();
    smm_prefetch_l2_if(threadIdx.x == 0 && params.rehearses, quantize.row_count);
#pragma unroll 1
    for (int lap = params.rehearses ? -1 : 0;; lap++) {
        const uint32_t first = (blockIdx.x + max(lap, 0) * gridDim.x) * params.block_rows;
        if (first >= quantize.most_rows) {
            return;
        }
        RowMover<true> mover(quantize.move, params.row_vectors, lap < 0 ? 0 : quantize.move.k, first,
                             min(params.block_rows, quantize.most_rows - first));
        amaxes[threadIdx.x] = 0;
        __syncthreads();
        if (lap >= 0) {
            smm_grid_dependency_wait();
            const uint32_t rows = __ldca(quantize.row_count);
            if (first >= rows) {
                return;
            }
            mover.keep_rows(rows - first);
        }
        mover.start();
        mover.find_row_amaxes(amaxes);
        __syncthreads();
        mover.move(amaxes, true, [first](uint32_t row, uint32_t place, uint32_t, auto write) {
            if (place == 0) {
                write(first + row);
            }
        });
        __syncthreads();
    }
}
