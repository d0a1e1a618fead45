// SwiGLU of the two halves of each row of SMM_SOURCE_TYPE, rounded to that type and quantised to NVFP4 or MXFP8, as a
// sweep. It also zeroes the padding of tiled scales, so the call is one launch.
//
// A lane makes 16 elements, which are a scale block or half of one. Tasks cover the scales' padded rows.
// Assumes (checked by the host): K is whole blocks, and the result's rows are aligned vectors.
#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/scales.cuh"
#include "cuda/convert/device/sweep.cuh"
#include "cuda/device/activation.cuh"
#include "cuda/device/quantize.cuh"

constexpr smm_type source_type = SMM_SOURCE_TYPE;
constexpr smm_type result_type = SMM_RESULT_TYPE;
constexpr int elements = SMM_SWEEP_SPAN / 32;
constexpr int result_bits = result_type == SMM_TYPE_E2M1 ? 4 : 8;
constexpr int block_k = result_type == SMM_TYPE_E2M1 ? 16 : 32;
using source_chunk = smm_chunk<16, elements>;

SMM_DEVICE void load_halves(const smm_sweep &sweep, const char *address, source_chunk &gate, source_chunk &linear) {
    if (sweep.gated.reads_vectors) {
        smm_load_vectors(address, gate.words);
        smm_load_vectors(address + sweep.gated.linear_offset, linear.words);
        return;
    }
#pragma unroll 1
    for (int i = 0; i < elements; i++, address += sweep.k_stride) {
        smm_shift_in(gate, __ldca(reinterpret_cast<const uint16_t *>(address)));
        smm_shift_in(linear, __ldca(reinterpret_cast<const uint16_t *>(address + sweep.gated.linear_offset)));
    }
}

SMM_DEVICE source_chunk swiglu(const source_chunk &gate, const source_chunk &linear) {
    source_chunk joined;
#pragma unroll
    for (int w = 0; w < joined.word_count; w++) {
        const auto product = [&](int half) {
            return __fmul_rn(smm_silu(smm_widen_half(source_type, gate.words[w], half)),
                             smm_widen_half(source_type, linear.words[w], half));
        };
        joined.words[w] = smm_encode_pair<source_type>(product(0), product(1));
    }
    return joined;
}

/// The whole warp calls it.
SMM_DEVICE smm_block_scale scale_of(const smm_sweep &sweep, const source_chunk &joined, float global) {
    uint32_t largest = smm_largest_magnitude(joined.words);
    if constexpr (block_k > elements) {
        largest = max(largest, __shfl_xor_sync(smm_all_lanes, largest, 1));
    }
    const smm_scaling scaling = {.rule = SMM_SCALE_AMAX,
                                 .type = SMM_SCALE_TYPE,
                                 .global_scale = sweep.gated.global_scale_kind,
                                 .largest = smm_type_largest(result_type),
                                 .amax_floor = sweep.gated.amax_floor};
    return smm_find_scale(&scaling, smm_magnitude_bits(smm_widen_half(source_type, largest, 0)), global);
}

SMM_DEVICE void store_elements(char *address, const source_chunk &joined, float factor) {
    float values[elements];
    smm_decode_chunk<source_type>(joined, values);
#pragma unroll
    for (float &value : values) {
        value = __fmul_rn(value, factor);
    }
    smm_chunk<result_bits, elements> codes;
    smm_encode_chunk<result_type>(values, codes);
    smm_store_vectors(address, codes.words);
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    const auto &gated = sweep.gated;
    smm_for_each_task(sweep.tasks, [&](uint32_t index) {
        const smm_task task = smm_task_at(sweep, index);
        const uint32_t k = task.span * SMM_SWEEP_SPAN + smm_lane() * elements;
        const bool has_elements = k < sweep.k;
        const bool has_scale = k % block_k == 0 && k / block_k < gated.padded_blocks;
        uint8_t *scales = gated.scales + (task.group * gated.scale_group + smm_scale_column(gated.map, k / block_k));
        const auto prefetch = [&](bool is_wanted, const char *source) {
            smm_prefetch_l2_if(is_wanted && has_elements, source);
            smm_prefetch_l2_if(is_wanted && has_elements, source + gated.linear_offset);
        };
        // Under a mask, most first rows may not exist.
        smm_cursor cursor = smm_start_task(sweep, task, k * sweep.k_stride, k / (8 / result_bits), [&](const char *at) {
            prefetch(sweep.mask == nullptr && task.row < sweep.rows, at);
        });
        const bool reads_global = gated.global_scale_kind != SMM_GLOBAL_SCALE_NONE && cursor.exists();
        const float global = reads_global ? __ldca(gated.global_scale + task.group * gated.global_scale_stride) : 1.0F;
#pragma unroll 1
        for (; cursor.exists(); cursor.advance(sweep)) {
            source_chunk gate = {};
            source_chunk linear = {};
            if (has_elements) {
                load_halves(sweep, cursor.source, gate, linear);
            }
            prefetch(cursor.has_next(sweep), cursor.source + sweep.source.step);
            const source_chunk joined = swiglu(gate, linear);
            const smm_block_scale found = scale_of(sweep, joined, global);
            if (has_elements) {
                store_elements(cursor.target, joined, found.factor);
                if (has_scale) {
                    scales[smm_scale_row(gated.map, cursor.row)] = static_cast<uint8_t>(found.code);
                }
            }
        }
        // A column of scales is padding from the last row on, or from the top if it lies past K.
#pragma unroll 1
        for (uint32_t row = (has_elements ? sweep.rows : 0) + task.row; has_scale && row < gated.padded_rows;
             row += sweep.row_step) {
            scales[smm_scale_row(gated.map, row)] = 0;
        }
    });
}
