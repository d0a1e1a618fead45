// Widens an FP8 operand to f16 for strips.cu, exactly, and pads its rows with zeros to whole steps.
//
// Of each 16 elements, 4q + 2h + i (q < 4; h, i < 2) moves to 8h + 2q + i. ldmatrix then gives a lane the elements that
// it would have had from the packed bytes.

#include "cuda/kernels/portable/instructions.cuh"
#include "cuda/kernels/portable/params.h"
#include "cuda/kernels/ptx/grid.cuh"

/// The first `count` bytes of an aligned 16, and zeros for the rest, which are not read.
static __device__ __forceinline__ uint4 load_chunk(const char *source, int count) {
    if (count >= 16) {
        return *reinterpret_cast<const uint4 *>(source);
    }
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) {
        if (i < count) {
            words[i / 4] |= uint32_t{static_cast<uint8_t>(source[i])} << i % 4 * 8;
        }
    }
    return {words[0], words[1], words[2], words[3]};
}

template <smm_type kType>
static __device__ __forceinline__ uint4 widen_low_halves(uint4 codes) {
    return {smm_widen_fp8<kType>(codes.x, 0), smm_widen_fp8<kType>(codes.y, 0), smm_widen_fp8<kType>(codes.z, 0),
            smm_widen_fp8<kType>(codes.w, 0)};
}

extern "C" __global__ void __launch_bounds__(SMM_PORTABLE_WIDEN_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_widening params) {
    constexpr int kBatch = SMM_PORTABLE_WIDEN_BATCH;
    smm_grid_dependency_wait();
    smm_grid_launch_dependents();
    // Two neighbouring threads read the same chunk and write a half each, so that a warp's stores leave no gaps.
    const int half = static_cast<int>(threadIdx.x) % 2;
    const uint32_t block_vectors = kBatch * blockDim.x;
    for (uint32_t first = blockIdx.x * block_vectors + threadIdx.x; first < params.vectors;
         first += gridDim.x * block_vectors) {
        // Loading several chunks before storing any overlaps their latency.
        uint4 codes[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            const uint32_t vector = first + i * blockDim.x;
            const uint32_t line = vector / params.row_vectors;
            const uint32_t group = smm_quotient(line, params.rows);
            const int k = static_cast<int>(vector - line * params.row_vectors) / 2 * 16;
            const int64_t row = group * params.group_stride + (line - group * params.rows) * params.row_stride;
            codes[i] = load_chunk(params.source + row + k, vector < params.vectors ? params.k - k : 0);
        }
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            const uint32_t vector = first + i * blockDim.x;
            const int shift = 16 * half;
            const uint4 own = {codes[i].x >> shift, codes[i].y >> shift, codes[i].z >> shift, codes[i].w >> shift};
            if (vector < params.vectors) {
                static_cast<uint4 *>(params.target)[vector] = params.type == SMM_TYPE_E4M3
                                                                  ? widen_low_halves<SMM_TYPE_E4M3>(own)
                                                                  : widen_low_halves<SMM_TYPE_E5M2>(own);
            }
        }
    }
}
