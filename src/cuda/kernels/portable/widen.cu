// Widens an FP8 operand to f16 for widened.cu, exactly, and pads it with zeros to whole steps and to `pitch` rows.
//
// The target is a column of 16-byte vectors, one to a row, for each 8 of K. A thread's copies from it then differ by
// constants. Of each 16 elements, 4q + 2h + i (q < 4; h, i < 2) moves to place 2q + i in column h. ldmatrix then gives
// a lane the elements that it would have had from the packed bytes.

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
static __device__ __forceinline__ uint4 widen_halves(uint4 codes, int half) {
    return {smm_widen_fp8<kType>(codes.x, half), smm_widen_fp8<kType>(codes.y, half),
            smm_widen_fp8<kType>(codes.z, half), smm_widen_fp8<kType>(codes.w, half)};
}

// A warp takes one step of a band at a time. A lane has one of its rows, and every other chunk of that.
extern "C" __global__ void __launch_bounds__(SMM_PORTABLE_WIDEN_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_widening params) {
    constexpr uint32_t kWarps = SMM_PORTABLE_WIDEN_THREADS / 32;
    constexpr int kChunks = 4;
    smm_grid_dependency_wait();
    smm_grid_launch_dependents();
    const uint32_t parts = params.pitch / SMM_PORTABLE_BAND_ROWS * params.steps;
    for (uint32_t part = blockIdx.x * kWarps + threadIdx.x / 32; part < parts; part += gridDim.x * kWarps) {
        const uint32_t band = part / params.steps;
        const uint32_t line = band * SMM_PORTABLE_BAND_ROWS + threadIdx.x % 16;
        const uint32_t group = smm_quotient(line, params.rows);
        const int64_t row = group * params.group_stride + (line - group * params.rows) * params.row_stride;
        const int first_k = static_cast<int>((part - band * params.steps) * 128 + threadIdx.x % 32 / 16 * 16);
        // Loading all chunks before storing any overlaps their latency.
        uint4 codes[kChunks];
#pragma unroll
        for (int i = 0; i < kChunks; i++) {
            const int k = first_k + 32 * i;
            codes[i] = load_chunk(params.source + row + k, line < params.lines ? params.k - k : 0);
        }
#pragma unroll
        for (int i = 0; i < 2 * kChunks; i++) {
            const uint32_t column = (first_k + i / 2 * 32) / 8 + i % 2;
            static_cast<uint4 *>(params.target)[column * params.pitch + line] =
                params.type == SMM_TYPE_E4M3 ? widen_halves<SMM_TYPE_E4M3>(codes[i / 2], i % 2)
                                             : widen_halves<SMM_TYPE_E5M2>(codes[i / 2], i % 2);
        }
    }
}
