// From SMM_SOURCE_TYPE to SMM_RESULT_TYPE with an f32 scale for each 128 of a row, or for the whole row, as a sweep.
// These stand before nearly every 8-bit product of a model.
//
// Eight lanes hold 128 elements. With whole rows, a block's warps share the spans of one row.
// Assumes (checked by the host): rows of both sides are whole aligned vectors.
#include "cuda/convert/device/sweep.cuh"
#include "cuda/device/quantize.cuh"

constexpr smm_type source_type = SMM_SOURCE_TYPE;
constexpr smm_type result_type = SMM_RESULT_TYPE;
constexpr int spans = SMM_HELD_SPANS;
constexpr int elements = SMM_SWEEP_SPAN / 32;  // A thread's, in each span.

/// The largest of all the block's threads. `turn` counts the calls.
SMM_DEVICE uint32_t largest_in_block(uint32_t magnitude, uint32_t turn) {
    __shared__ uint32_t of_warps[2][32];
    magnitude = __reduce_max_sync(smm_all_lanes, magnitude);
    if (smm_lane() == 0) {
        of_warps[turn % 2][threadIdx.x / 32] = magnitude;
    }
    __syncthreads();
    return __reduce_max_sync(smm_all_lanes, smm_lane() < blockDim.x / 32 ? of_warps[turn % 2][smm_lane()] : 0);
}

SMM_DEVICE uint32_t largest_in_eight_lanes(uint32_t magnitude) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
        magnitude = max(magnitude, __shfl_xor_sync(smm_all_lanes, magnitude, distance));
    }
    return magnitude;
}

SMM_DEVICE void store_piece(const uint32_t (&pairs)[elements / 2], float factor, char *target) {
    uint32_t codes[elements / 4];
#pragma unroll
    for (int i = 0; i < elements / 4; i++) {
        codes[i] = smm_quantize_pairs<source_type, result_type>(pairs + 2 * i, factor);
    }
    smm_store_vectors(target, codes);
}

extern "C" __global__ void __launch_bounds__(spans > 1 ? SMM_SWEEP_WIDE_THREADS : SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    const bool has_whole_rows = spans > 1 || sweep.quantize.has_whole_rows;
    uint32_t turn = 0;
    smm_for_each_task(sweep.tasks, [&](uint32_t index) {
        const smm_task task = smm_task_at(sweep, index);
        const uint32_t k = task.span * spans * SMM_SWEEP_SPAN + smm_lane() * elements;
        const bool writes_scale = has_whole_rows ? k == 0 : k % 128 == 0 && k < sweep.k;
        const auto prefetch = [&](const char *source) {
#pragma unroll
            for (int offset = 0; offset < spans * SMM_SWEEP_SPAN; offset += SMM_SWEEP_SPAN) {
                smm_prefetch_l2_if(k + offset < sweep.k, source + 2 * offset);
            }
        };
        char *scale = smm_settled(smm_row_address(sweep.quantize.scales, task.group, task.row) +
                                  k / 128 * sweep.quantize.scale_k_stride);
#pragma unroll 1
        for (smm_cursor cursor = smm_start_task(sweep, task, 2 * k, k, prefetch); cursor.exists();
             cursor.advance(sweep), scale += sweep.quantize.scales.step) {
            uint32_t pairs[spans][elements / 2] = {};
#pragma unroll
            for (int span = 0; span < spans; span++) {
                if (k + span * SMM_SWEEP_SPAN < sweep.k) {
                    smm_load_vectors(cursor.source + 2 * span * SMM_SWEEP_SPAN, pairs[span]);
                }
            }
            if (cursor.has_next(sweep)) {
                prefetch(cursor.source + sweep.source.step);
            }
            uint32_t own = 0;
#pragma unroll
            for (const auto &piece : pairs) {
                own = max(own, smm_largest_magnitude(piece));
            }
            const uint32_t largest = has_whole_rows ? largest_in_block(own, turn++) : largest_in_eight_lanes(own);
            const smm_block_scale found =
                smm_scale_for<result_type>(source_type, largest, sweep.quantize.rule, sweep.quantize.amax_floor);
#pragma unroll
            for (int span = 0; span < spans; span++) {
                const int offset = span * SMM_SWEEP_SPAN;
                if (k + offset < sweep.written_k) {
                    store_piece(pairs[span], k + offset < sweep.k ? found.factor : 0, cursor.target + offset);
                }
            }
            if (writes_scale) {
                *reinterpret_cast<uint32_t *>(scale) = found.code;
            }
        }
    });
}
