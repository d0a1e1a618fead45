// Finds and reads the scales of a thread's chunks.
#pragma once

#include "cuda/convert/device/tiles.cuh"
#include "cuda/device/ptx/convert.cuh"

/// How far a search of groups' offsets has come, as smm_per_group_scale_row() takes it.
struct smm_group_search {
    uint32_t next;
    int32_t start;
};

/// The whole warp passes, 32 at a time, the offsets up to the first that is above `row`.
SMM_DEVICE smm_group_search smm_pass_groups(const int32_t *offsets, uint32_t groups, int32_t row) {
    const uint32_t lane = threadIdx.x % 32;
    smm_group_search search = {0, 0};
    for (uint32_t passed = 32; passed == 32; search.next += passed) {
        const int32_t offset = search.next + lane <= groups ? __ldca(offsets + search.next + lane) : INT32_MAX;
        const uint32_t beyond = __ballot_sync(smm_all_lanes, offset > row);
        passed = beyond ? __ffs(beyond) - 1 : 32;
        search.start = max(search.start, __reduce_max_sync(smm_all_lanes, lane < passed ? offset : 0));
    }
    return search;
}

/// The per-group scale rows of a place, or -1.
SMM_DEVICE void smm_find_per_group_rows(const smm_conversion &conversion, const smm_place &place, int64_t (&rows)[2]) {
    const int32_t lowest = __reduce_min_sync(smm_all_lanes, place.rows ? place.row : INT32_MAX - 1);
    const smm_group_search search = smm_pass_groups(conversion.counts, conversion.counted_groups, lowest);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        rows[r] = r < place.rows ? smm_per_group_scale_row(&conversion, place.row + r, search.next, search.start) : -1;
    }
}

/// Where the scales of one of a place's rows are stored.
SMM_DEVICE uint32_t smm_row_block_of(const smm_convert_job &job, const smm_side &side, int32_t row) {
    return smm_divide(smm_stored_row(side.layout.row_order, row), job.block_rows);
}

/// The scales of a place's two rows, which stay the same throughout a tile.
struct smm_scale_rows {
    int64_t starts[2];  ///< The index of the first scale of each, or -1 for none.
};

SMM_DEVICE int64_t smm_scale_row(const smm_scale_map &map, int64_t row_block) {
    const uint32_t row_in_tile = row_block & ((1U << map.row_shift) - 1);
    return (row_block >> map.row_shift) * map.row_tile_stride +
           (row_in_tile % 32 * map.row_step + row_in_tile / 32 * 4);
}

SMM_DEVICE int64_t smm_scale_row_start(const smm_convert_job &job, const smm_side &side, uint32_t group,
                                       int64_t row_block) {
    return group * side.layout.scales.group_stride + smm_scale_row(job.scale_map, row_block);
}

SMM_DEVICE int64_t smm_scale_column(const smm_scale_map &map, uint32_t k_block) {
    return (k_block >> map.k_shift) * map.k_tile_stride + (k_block & ((1U << map.k_shift) - 1));
}

/// For reading. A row without scales gets the other's, so that both loads share a branch and overlap. All the warp's
/// threads call it together.
SMM_DEVICE smm_scale_rows smm_find_scale_rows(const smm_convert_job &job, const smm_side &side,
                                              const smm_place &place) {
    if (side.layout.scales.type == SMM_TYPE_NONE) {
        return {{-1, -1}};
    }
    int64_t blocks[2] = {smm_row_block_of(job, side, place.row),
                         smm_row_block_of(job, side, place.row + (place.rows == 2))};
    if (side.layout.scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        smm_find_per_group_rows(job.conversion, place, blocks);
        blocks[0] = blocks[0] < 0 ? blocks[1] : blocks[0];
        blocks[1] = blocks[1] < 0 ? blocks[0] : blocks[1];
        if (blocks[0] < 0) {
            return {{-1, -1}};
        }
    }
    return {{smm_scale_row_start(job, side, place.group, blocks[0]),
             smm_scale_row_start(job, side, place.group, blocks[1])}};
}

/// The scales of a place's chunks, or 1. Keep `rows` from one call to the next; all the warp's threads call it
/// together.
SMM_DEVICE void smm_read_scales(const smm_convert_job &job, const smm_side &side, const smm_place &place,
                                smm_scale_rows &rows, float (&scales)[2]) {
    if (place.starts_tile) {
        rows = smm_find_scale_rows(job, side, place);
    }
    scales[0] = scales[1] = 1.0F;
    if (place.elements == 0 || rows.starts[0] < 0) {
        return;
    }
    const smm_type type = side.layout.scales.type;
    const int64_t column = smm_scale_column(job.scale_map, smm_divide(place.k, job.block_k));
    if (type == SMM_TYPE_F32) {
        scales[0] = __ldca(static_cast<const float *>(side.scales) + column + rows.starts[0]);
        scales[1] = __ldca(static_cast<const float *>(side.scales) + column + rows.starts[1]);
        return;
    }
    if (type == SMM_TYPE_F16 || type == SMM_TYPE_BF16) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t code = __ldca(static_cast<const uint16_t *>(side.scales) + column + rows.starts[r]);
            scales[r] = type == SMM_TYPE_F16 ? smm_cvt_f32_f16(code) : smm_decode_bf16(code);
        }
        return;
    }
    const uint32_t codes[2] = {__ldca(static_cast<const uint8_t *>(side.scales) + column + rows.starts[0]),
                               __ldca(static_cast<const uint8_t *>(side.scales) + column + rows.starts[1])};
#pragma unroll
    for (int r = 0; r < 2; r++) {
        scales[r] = type == SMM_TYPE_E4M3 ? smm_decode_e4m3(codes[r]) : smm_decode_e8m0(codes[r]);
    }
}
