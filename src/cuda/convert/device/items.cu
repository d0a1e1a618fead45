// The small or rare steps of a conversion, which take one item a thread.
#include "cuda/convert/device/tiles.cuh"

/// Neighbouring threads take neighbouring columns, so their reads of a row-major matrix coalesce.
SMM_DEVICE void convert_column_block(const smm_conversion &conversion, smm_block_index block) {
    const smm_side &from = conversion.from;
    const smm_side &to = conversion.to;
    const smm_scaling &scaling = conversion.scaling;
    const smm_side &scaled = conversion.kind == SMM_CONVERSION_QUANTIZE ? to : from;
    const int64_t first = block.row_block * scaled.layout.scales.block_rows;
    const int32_t end = smm_min(first + scaled.layout.scales.block_rows, smm_rows_of(&conversion, block.group));
    if (first >= end) {
        return;
    }
    const auto offset = [&](const smm_side &side, int32_t row) {
        return smm_row_start(&side, block.group, row) + block.k_block * side.layout.k_stride;
    };
    const int32_t row_block = smm_stored_row_block(&scaled, block.row_block);
    const float global = smm_read_global_scale(&scaled, block.group);
    smm_block_scale scale = {};
    if (scaling.rule == SMM_SCALE_GIVEN) {
        const float stored = smm_read_scale(&conversion, &scaled, block.group, row_block, block.k_block);
        scale.factor = conversion.kind == SMM_CONVERSION_QUANTIZE
                           ? smm_quantizing_factor(scaled.layout.global_scale, stored, global)
                           : smm_dequantizing_factor(scaled.layout.global_scale, stored, global);
    } else {
        uint32_t amax = 0;
#pragma unroll 1
        for (int32_t row = first; row < end; row++) {
            amax = smm_amax_with(amax, smm_load(from.layout.type, from.data, offset(from, row)), scaling.finite_only);
        }
        scale = smm_find_scale(&scaling, amax, global);
        smm_write_scale(&conversion, block.group, row_block, block.k_block, scale.code);
    }
#pragma unroll 1
    for (int32_t row = first; row < end; row++) {
        const float value = smm_load(from.layout.type, from.data, offset(from, row));
        smm_store(to.layout.type, to.data, offset(to, row), smm_apply_scale(scaling.rule, value, scale));
    }
}

/// Only weights have zero points, and they are quantised once, so a thread takes a whole block.
SMM_DEVICE void quantize_with_zero_point(const smm_conversion &conversion, smm_block_index block) {
    const smm_side &from = conversion.from;
    const smm_side &to = conversion.to;
    const int32_t row = block.row_block;
    if (row >= smm_rows_of(&conversion, block.group)) {
        return;
    }
    const int32_t first = block.k_block * to.layout.scales.block_k;
    const int32_t end = smm_min(first + to.layout.scales.block_k, conversion.k);
    const int64_t source = smm_row_start(&from, block.group, row);
    const auto value = [&](int32_t k) {
        return smm_load(from.layout.type, from.data, source + k * from.layout.k_stride);
    };
    int8_t *stored_zero_point = smm_zero_point_at(&conversion, block.group, row, block.k_block);
    smm_block_scale scale;
    int32_t zero_point;
    if (conversion.scaling.rule == SMM_SCALE_GIVEN) {
        scale =
            smm_given_scale(&conversion.scaling, smm_read_scale(&conversion, &to, block.group, row, block.k_block), 1);
        zero_point = *stored_zero_point;
    } else {
        smm_range range = {0, 0};
#pragma unroll 1
        for (int32_t k = first; k < end; k++) {
            range = smm_range_with(range, value(k));
        }
        *stored_zero_point = zero_point = smm_find_zero_point(&conversion.scaling, to.layout.type, range, &scale);
        smm_write_scale(&conversion, block.group, row, block.k_block, scale.code);
    }
    const int64_t target = smm_row_start(&to, block.group, row);
    uint8_t *bytes = static_cast<uint8_t *>(to.data);
    uint32_t even = 0;
#pragma unroll 1
    for (int32_t k = first; k < end; k++) {
        const float element = smm_apply_zero_point(value(k), scale.factor, zero_point);
        if (to.layout.type == SMM_TYPE_I8) {
            bytes[target + k * to.layout.k_stride] = smm_encode_i8(element);
        } else if (k % 2 == 1) {
            bytes[(target + k) / 2] = even | smm_encode_i4(element) << 4;
        } else if (even = smm_encode_i4(element); k + 1 == end) {
            bytes[(target + k) / 2] = even;
        }
    }
}

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_MAX_THREADS, 1)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    const smm_convert_job &job = params.jobs[smm_start_block(params) ? 0 : 1];
    const smm_conversion &conversion = job.conversion;
    smm_for_each_item(job, [&](int64_t item) {
        switch (job.routine) {
            case SMM_ROUTINE_PAD_SCALES:
                smm_zero_scale_padding(&conversion, item);
                break;
            case SMM_ROUTINE_COPY_SCALES:
                smm_copy_scale(&conversion, item);
                break;
            case SMM_ROUTINE_CLEAR_SLOTS:
                job.slots[item] = 0;
                break;
            case SMM_ROUTINE_GLOBAL_SCALES:
                job.slots[item] = smm_f32_bits(smm_global_scale_for(&conversion.scaling, job.slots[item]));
                break;
            case SMM_ROUTINE_ZERO_POINTS:
                quantize_with_zero_point(conversion, smm_block_at(&conversion, item));
                break;
            default:
                convert_column_block(conversion, smm_block_at(&conversion, item));
        }
    });
}
