// The usual epilogues, applied to the accumulators where they lie. The steps are those of smm_finish_run(), and take a
// fraction of the time that passing the sums through shared memory does.
#pragma once

#include "cuda/hopper/device/load_inputs.cuh"

/// Calls `function(slab, eight, sums)` for each quad: a thread's four sums among the eight rows (swapped) or columns
/// from 8 * `eight`. Those of a swapped tile's missing rows are mostly left out.
template <typename Function>
static __device__ __forceinline__ void smm_for_quads(int rows, Sums &sums, Function function) {
#pragma unroll
    for (int quad = 0; quad < kStripQuads; quad++) {
        if (kSwapped && quad > 0 && quad % 8 == 0 && 8 * quad >= rows) {
            break;
        }
        function(quad / kSlabQuads, quad % kSlabQuads, &sums[quad / kSlabQuads][quad % kSlabQuads * 4]);
    }
}

template <typename Function>
static __device__ __forceinline__ void smm_for_sums(int rows, Sums &sums, Function function) {
    smm_for_quads(rows, sums, [&](int, int, float *quad) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            quad[i] = function(quad[i]);
        }
    });
}

static __device__ __forceinline__ void smm_apply_factor(float factor, int rows, Sums &sums) {
    if (factor != 1.0F) {
        smm_for_sums(rows, sums, [factor](float sum) { return __fmul_rn(sum, factor); });
    }
}

/// Applies what smm_load_inputs() has fetched for this block's tile number `lap`.
static __device__ __forceinline__ void smm_apply_inputs(const Consumer &consumer, int rows, uint32_t lap, Sums &sums) {
    const Shared &shared = smm_shared();
    const uint32_t in_eight = smm_kept(smm_lane()) % 4 * 2;
    InputRing ring = {0, lap % 2};
    ring.wait_full();
    smm_for_quads(rows, sums, [&](int slab, int eight, float *quad) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int across = consumer.part_of(slab) * 64 + consumer.slab_row + i / 2 * 8;
            const int along = 8 * eight + in_eight + i % 2;
            const ColumnInputs column = shared.column_inputs[kSwapped ? across : along];
            const float row_scale = kHasRowScales ? shared.row_scales[kSwapped ? along : across] : 1.0F;
            quad[i] = smm_scale_and_bias(quad[i], row_scale, column.scale, column.bias);
        }
    });
    ring.release();
}

/// Leaves a quad's two results in its first two sums. Unswapped they are in the thread's two rows, at column
/// 4 * eight + lane % 4 of the narrowed tile. Swapped they are in its two rows of the eight, at smm_gated_column().
static __device__ __forceinline__ void smm_apply_gate(const smm_epilogue &epilogue, int rows, Sums &sums) {
    if constexpr (kSwapped) {
        // A gate's partner lies four lanes on. The lanes trade, so that each has both for one of its two columns.
        const bool is_partner = smm_kept(smm_lane()) & 4;
        smm_for_quads(rows, sums, [&](int, int, float *quad) {
            const float own[4] = {quad[0], quad[1], quad[2], quad[3]};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float received = __shfl_xor_sync(kAllLanes, is_partner ? own[i] : own[2 + i], 4);
                quad[2 * i] = is_partner ? received : own[i];
                quad[2 * i + 1] = is_partner ? own[2 + i] : received;
            }
        });
    }
    smm_with_gate(epilogue.activation, epilogue.gate, [&](auto gate) {
        smm_for_quads(rows, sums, [&](int, int, float *quad) {
            quad[0] = gate(quad[0], quad[1]);
            quad[1] = gate(quad[2], quad[3]);
        });
    });
}

/// Which of its warp's eight columns of D a lane has in a swapped tile, after smm_apply_gate().
static __device__ __forceinline__ uint32_t smm_gated_column(uint32_t lane) {
    return lane / 8 + (lane & 4);
}
