// Quantises real values, held in registers as SMM_SOURCE_TYPE. As f32 they may be of any type in memory.
//
// Where a scale block fits in a tile, the values stay in registers while its amax is found, so each is read once.
// Larger blocks take an earlier pass, which gathers amax by atomic integer maxima: their order cannot matter.
#pragma once

#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/scales.cuh"

constexpr smm_type source_type = SMM_SOURCE_TYPE;
constexpr int elements = SMM_QUANTIZE_CHUNK;
using source_chunk = smm_chunk<source_type == SMM_TYPE_F32 ? 32 : 16, elements>;

template <int Bits>
SMM_DEVICE void load_widened(const smm_convert_job &job, const smm_place &place, smm_chunk<32, elements> (&chunks)[2]) {
    smm_chunk<Bits, elements> narrow[2];
    smm_load_chunks(job, place, narrow);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float values[elements];
        smm_decode_chunk(job.conversion.from.layout.type, narrow[r], values);
        smm_encode_chunk<SMM_TYPE_F32>(values, chunks[r]);
    }
}

template <int Bits>
SMM_DEVICE void load_source(const smm_convert_job &job, const smm_place &place,
                            smm_chunk<Bits, elements> (&chunks)[2]) {
    if constexpr (Bits == 32) {
        const smm_type type = job.conversion.from.layout.type;
        if (type == SMM_TYPE_F16 || type == SMM_TYPE_BF16) {
            return load_widened<16>(job, place, chunks);
        }
        if (type != SMM_TYPE_F32) {
            return load_widened<8>(job, place, chunks);
        }
    }
    smm_load_chunks(job, place, chunks);
}

/// As smm_amax_with() over a chunk. 16-bit values are compared two at a time, unless that meets one to leave out.
SMM_DEVICE uint32_t amax_of(const source_chunk &chunk, bool finite_only) {
    if constexpr (source_type != SMM_TYPE_F32) {
        using pair = std::conditional_t<source_type == SMM_TYPE_F16, __half2, __nv_bfloat162>;
        pair largest = __habs2(smm_bit_cast<pair>(chunk.words[0]));
#pragma unroll
        for (int w = 1; w < chunk.word_count; w++) {
            largest = __hmax2_nan(largest, __habs2(smm_bit_cast<pair>(chunk.words[w])));
        }
        const uint32_t amax = smm_magnitude_bits(__low2float(__hmax2_nan(largest, __lowhigh2highlow(largest))));
        if (!finite_only || amax < SMM_F32_INFINITY) {
            return amax;
        }
    }
    float values[elements];
    smm_decode_chunk<source_type>(chunk, values);
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < elements; i++) {
        amax = smm_amax_with(amax, values[i], finite_only);
    }
    return amax;
}

SMM_DEVICE uint32_t *slot_of(const smm_convert_job &job, const smm_place &place, int r) {
    return job.slots + place.group * job.slot_group_stride +
           smm_divide(place.row + r, job.block_rows) * job.slot_row_stride + smm_divide(place.k, job.block_k);
}

SMM_DEVICE void reduce_over_tile(uint32_t (&amax)[2]) {
    __shared__ uint2 of_warps[SMM_CONVERT_MAX_THREADS / 32];
    const uint32_t lane = threadIdx.x % 32;
    const uint2 own = make_uint2(__reduce_max_sync(smm_all_lanes, amax[0]), __reduce_max_sync(smm_all_lanes, amax[1]));
    __syncthreads();  // The previous tile's readers are done.
    if (lane == 0) {
        of_warps[threadIdx.x / 32] = own;
    }
    __syncthreads();
    const uint2 other = lane < blockDim.x / 32 ? of_warps[lane] : make_uint2(0, 0);
    amax[0] = __reduce_max_sync(smm_all_lanes, other.x);
    amax[1] = __reduce_max_sync(smm_all_lanes, other.y);
}

SMM_DEVICE void read_slots(const smm_convert_job &job, const smm_place &place, uint32_t (&amax)[2]) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        amax[r] = r < place.rows && place.elements ? __ldca(slot_of(job, place, r)) : 0;
    }
}

SMM_DEVICE void reduce_amax(const smm_convert_job &job, const source_chunk (&chunks)[2], uint32_t (&amax)[2]) {
    amax[0] = amax_of(chunks[0], job.conversion.scaling.finite_only);
    amax[1] = amax_of(chunks[1], job.conversion.scaling.finite_only);
    if (job.reduction == SMM_REDUCTION_LANES) {
#pragma unroll 1
        for (uint32_t distance = 1; distance < job.block_lanes; distance *= 2) {
            amax[0] = max(amax[0], __shfl_xor_sync(smm_all_lanes, amax[0], distance));
            amax[1] = max(amax[1], __shfl_xor_sync(smm_all_lanes, amax[1], distance));
        }
    } else {
        if (job.reduction == SMM_REDUCTION_TILE) {
            amax[0] = amax[1] = max(amax[0], amax[1]);
        }
        reduce_over_tile(amax);
    }
}

/// The thread that holds a block's first chunk writes its scale. Keep `rows` from one call to the next.
SMM_DEVICE void write_scales(const smm_convert_job &job, const smm_place &place, smm_scale_rows &rows,
                             const smm_block_scale (&scales)[2]) {
    const smm_side &to = job.conversion.to;
    if (place.starts_tile) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t stored_row = smm_stored_row(to.layout.row_order, place.row + r);
            const uint32_t row_block = smm_divide(stored_row, job.block_rows);
            const bool starts_block = r < place.rows && row_block * job.block_rows.value == stored_row;
            rows.starts[r] = starts_block ? smm_scale_row_start(job, to, place.group, row_block) : -1;
        }
    }
    const uint32_t k_block = smm_divide(place.k, job.block_k);
    if (place.elements && k_block * job.block_k.value == place.k) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (rows.starts[r] >= 0) {
                smm_put_scale(&to, rows.starts[r] + smm_scale_column(job.scale_map, k_block), scales[r].code);
            }
        }
    }
}

template <int Bits, unsigned Types>
SMM_DEVICE void write_elements(const smm_convert_job &job, const smm_place &place, const source_chunk (&chunks)[2],
                               const smm_block_scale (&scales)[2]) {
    smm_chunk<Bits, elements> results[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float values[elements];
        smm_decode_chunk<source_type>(chunks[r], values);
        if (job.conversion.scaling.rule == SMM_SCALE_POW2_EPSILON) {
#pragma unroll
            for (int i = 0; i < elements; i++) {
                values[i] = smm_divide_by_scale(values[i], scales[r]);
            }
        } else {
#pragma unroll
            for (int i = 0; i < elements; i++) {
                values[i] *= scales[r].factor;
            }
        }
        smm_with_type<Types & kElementsOfWidth<Bits>>(
            job.conversion.to.layout.type, [&]<smm_type Type>() { smm_encode_chunk<Type>(values, results[r]); });
    }
    smm_store_chunks(job, place, results);
}

/// `Types` are those that the elements may have. `is_known` says that the scales are given or in slots.
template <unsigned Types>
SMM_DEVICE void quantize(const smm_convert_job &job, bool is_known) {
    const bool is_given = is_known && job.reduction == SMM_REDUCTION_NONE;
    const smm_side &to = job.conversion.to;
    const smm_scaling &scaling = job.conversion.scaling;
    smm_block_scale scales[2] = {};
    smm_scale_rows scale_rows = {};
    float global = 1.0F;
    smm_for_each_tile<elements>(job, [&](const smm_place &place) {
        // A scale that is known beforehand and spans K serves the whole tile.

        const bool changes = place.starts_tile || job.conversion.k_blocks > 1 || !is_known;
        if (place.starts_tile && scaling.global_scale != SMM_GLOBAL_SCALE_NONE) {
            global = smm_read_global_scale(&to, place.group);
        }
        float given[2] = {};
        if (changes && is_given) {
            smm_read_scales(job, to, place, scale_rows, given);
        }
        source_chunk chunks[2];
        if (!is_known) {
            smm_look_ahead(job, place);
        }
        load_source(job, place, chunks);
        if (changes && is_given) {
            scales[0] = smm_given_scale(&scaling, given[0], global);
            scales[1] = smm_given_scale(&scaling, given[1], global);
        } else if (changes) {
            uint32_t amax[2];
            if (is_known) {
                read_slots(job, place, amax);
            } else {
                reduce_amax(job, chunks, amax);
            }
            scales[0] = smm_find_scale(&scaling, amax[0], global);
            scales[1] = job.reduction == SMM_REDUCTION_TILE ? scales[0] : smm_find_scale(&scaling, amax[1], global);
            write_scales(job, place, scale_rows, scales);
        }
        if constexpr ((Types & kElementsOfWidth<4>) == 0) {
            write_elements<8, Types>(job, place, chunks, scales);
        } else if ((Types & kElementsOfWidth<8>) == 0 || smm_type_is_4_bit(to.layout.type)) {
            write_elements<4, Types>(job, place, chunks, scales);
        } else if constexpr ((Types & kElementsOfWidth<8>) != 0) {
            write_elements<8, Types>(job, place, chunks, scales);
        }
    });
}

/// All the warp's threads call it together; if they share a slot, one of them speaks for all.
SMM_DEVICE void raise_slot(uint32_t *slot, uint32_t amax) {
    const auto address = reinterpret_cast<unsigned long long>(slot);
    if (__all_sync(smm_all_lanes, address == __shfl_sync(smm_all_lanes, address, 0))) {
        amax = __reduce_max_sync(smm_all_lanes, amax);
        amax = threadIdx.x % 32 == 0 ? amax : 0;
    }
    if (amax) {
        atomicMax(slot, amax);
    }
}

/// Each thread keeps a running amax for as long as its warp stays in the same blocks.
[[maybe_unused]] SMM_DEVICE void gather_amax(const smm_convert_job &job) {
    uint32_t *slots[2] = {job.slots, job.slots};
    uint32_t amax[2] = {};
    smm_for_each_tile<elements>(job, [&](const smm_place &place) {
        source_chunk chunks[2];
        load_source(job, place, chunks);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const bool exists = r < place.rows && place.elements;
            uint32_t *slot = exists ? slot_of(job, place, r) : slots[r];
            if (__any_sync(smm_all_lanes, slot != slots[r])) {
                raise_slot(slots[r], amax[r]);
                slots[r] = slot;
                amax[r] = 0;
            }
            amax[r] = max(amax[r], exists ? amax_of(chunks[r], job.conversion.scaling.finite_only) : 0);
        }
    });
    if (slots[0] == slots[1]) {
        amax[0] = max(amax[0], amax[1]);
        amax[1] = 0;
    }
    raise_slot(slots[0], amax[0]);
    raise_slot(slots[1], amax[1]);
}

[[maybe_unused]] SMM_DEVICE void pad_scales(const smm_convert_job &job) {
    smm_for_each_item(job, [&](int64_t item) { smm_zero_scale_padding(&job.conversion, item); });
}

// ---- The cases of smm_quantize_case run on a copy of the job, in which the settings that they imply are constants
// ----

SMM_DEVICE void fix_scales(smm_convert_job &job, smm_type type, smm_global_scale global_scale) {
    job.conversion.to.layout.scales.type = job.conversion.scaling.type = type;
    job.conversion.to.layout.global_scale = job.conversion.scaling.global_scale = global_scale;
}

[[maybe_unused]] SMM_DEVICE smm_convert_job with_f32_scales(const smm_convert_job &job) {
    smm_convert_job fixed = smm_as_plain(job);
    fix_scales(fixed, SMM_TYPE_F32, SMM_GLOBAL_SCALE_NONE);
    fixed.conversion.to.layout.row_order = SMM_ROWS_IN_ORDER;
    fixed.conversion.to.layout.scales.layout = SMM_SCALES_STRIDED;
    fixed.scale_map.row_shift = fixed.scale_map.k_shift = 0;
    return fixed;
}

/// For kernels held to 64 registers, which the other ways of reading would exceed.
[[maybe_unused]] SMM_DEVICE smm_convert_job with_simple_reads(const smm_convert_job &job) {
    smm_convert_job fixed = job;
    fixed.access = job.access == SMM_ACCESS_ALIGNED ? SMM_ACCESS_ALIGNED : SMM_ACCESS_GATHER;
    return fixed;
}
