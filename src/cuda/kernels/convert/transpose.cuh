// SMM_ACCESS_TRANSPOSE: casts a matrix whose rows interleave, with one scale for all, to K-major FP8.
//
// A thread reads 8 rows x 8 of K as vectors across the rows, and converts them to 8 bytes for each row. Shared memory
// regroups those, so that the reads and the writes are both whole lines. Tiles go across the rows first, as the source.
// Assumes (checked by the host): rows in eights aligned to 16 bytes, no mask, and a result that takes whole vectors.
#pragma once

#include "cuda/kernels/convert/quantize.cuh"

constexpr int patch = 8;
constexpr int vectors_in_row = SMM_TRANSPOSE_K / 16;
static_assert(SMM_TRANSPOSE_ROWS == patch * vectors_in_row, "a thread's place is its index over, and modulo, 8");
static_assert(SMM_TRANSPOSE_THREADS * patch * patch == SMM_TRANSPOSE_ROWS * SMM_TRANSPOSE_K);

using staged_tile = uint4[SMM_TRANSPOSE_ROWS][vectors_in_row];

/// The matrix's given scale, or the bits of its amax.
SMM_DEVICE uint32_t load_scale_source(const smm_convert_job &job, uint32_t group) {
    const smm_side &to = job.conversion.to;
    const uint32_t *source = job.reduction == SMM_REDUCTION_NONE
                                 ? static_cast<const uint32_t *>(to.scales) + group * to.layout.scales.group_stride
                                 : job.slots + group;
    return to.layout.scales.type == SMM_TYPE_NONE ? __float_as_uint(1.0F) : __ldca(source);
}

SMM_DEVICE float matrix_factor(const smm_convert_job &job, uint32_t group, uint32_t scale_source, bool writes_scale) {
    if (job.reduction == SMM_REDUCTION_NONE) {
        return smm_given_scale(&job.conversion.scaling, __uint_as_float(scale_source), 1.0F).factor;
    }
    const smm_block_scale scale = smm_find_scale(&job.conversion.scaling, scale_source, 1.0F);
    if (writes_scale) {
        smm_write_scale(&job.conversion, group, 0, 0, scale.code);
    }
    return scale.factor;
}

/// `lines[i]` holds the patch's rows at its i-th K. A row's vectors are permuted by its patch, against bank conflicts.
template <smm_type Type>
SMM_DEVICE void stage_patch(const smm_chunk<16, patch> (&lines)[patch], float factor, int32_t valid_k,
                            staged_tile &staged) {
    const uint32_t row_patch = threadIdx.x % vectors_in_row;
    const uint32_t k_patch = threadIdx.x / vectors_in_row;
#pragma unroll
    for (int row = 0; row < patch; row++) {
        float values[patch];
#pragma unroll
        for (int i = 0; i < patch; i++) {
            float line[patch];
            smm_decode_chunk<source_type>(lines[i], line);
            values[i] = line[row] * factor;
        }
        smm_chunk<8, patch> result;
        smm_encode_chunk<Type>(values, result);
        smm_zero_tail(result, valid_k);
        uint2 *vector = reinterpret_cast<uint2 *>(&staged[row_patch * patch + row][k_patch / 2 ^ row_patch]);
        vector[k_patch % 2] = make_uint2(result.words[0], result.words[1]);
    }
}

SMM_DEVICE void write_tile(const smm_convert_job &job, const staged_tile &staged, uint32_t group, uint32_t first_row,
                           uint32_t first_k) {
    constexpr int rows_at_once = SMM_TRANSPOSE_THREADS / vectors_in_row;
    const uint32_t vector = threadIdx.x % vectors_in_row;
    const uint32_t k = first_k + 16 * vector;
    uint32_t row = threadIdx.x / vectors_in_row;
    char *target = static_cast<char *>(job.conversion.to.data) +
                   (group * job.target.group + (first_row + row) * job.target.row + k);
#pragma unroll
    for (int i = 0; i < SMM_TRANSPOSE_ROWS / rows_at_once; i++) {
        if (k < job.written_k && first_row + row < uint32_t(job.conversion.rows)) {
            __stwb(reinterpret_cast<uint4 *>(target), staged[row][vector ^ row / patch]);
        }
        row += rows_at_once;
        target += rows_at_once * job.target.row;
    }
}

SMM_DEVICE void cast_transposed(const smm_convert_job &job) {
    __shared__ staged_tile staged;
    const smm_conversion &conversion = job.conversion;
#pragma unroll 1
    for (uint32_t tile = blockIdx.x - job.first_block; tile < job.tiles; tile += job.blocks) {
        const uint32_t band = smm_divide(tile, job.row_tiles);
        const uint32_t group = smm_divide(band, job.k_tiles);
        const uint32_t first_row = (tile - band * job.row_tiles.value) * SMM_TRANSPOSE_ROWS;
        const uint32_t first_k = (band - group * job.k_tiles.value) * SMM_TRANSPOSE_K;
        const uint32_t row = first_row + threadIdx.x % vectors_in_row * patch;
        const uint32_t k = first_k + threadIdx.x / vectors_in_row * patch;
        const int32_t valid_k = row < uint32_t(conversion.rows) ? smm_clamp_count(conversion.k - k, patch) : 0;
        const int64_t line_bytes = 2 * smm_opaque(conversion.from.layout.k_stride);
        const char *source =
            static_cast<const char *>(conversion.from.data) + (group * job.source.group + k * line_bytes + 2 * row);
        smm_chunk<16, patch> lines[patch] = {};
#pragma unroll
        for (int i = 0; i < patch; i++, source += line_bytes) {
            if (i < valid_k) {
                smm_load_vectors(source, lines[i].words);
            }
        }
        const float factor = matrix_factor(job, group, load_scale_source(job, group), row == 0 && k == 0);
        __syncthreads();  // The previous tile has been written.
        if (conversion.to.layout.type == SMM_TYPE_E4M3) {
            stage_patch<SMM_TYPE_E4M3>(lines, factor, valid_k, staged);
        } else {
            stage_patch<SMM_TYPE_E5M2>(lines, factor, valid_k, staged);
        }
        __syncthreads();
        write_tile(job, staged, group, first_row, first_k);
    }
}
