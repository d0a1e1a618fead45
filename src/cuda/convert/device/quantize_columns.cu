// SMM_QUANTIZE_FP8_COLUMNS: scale blocks that are one element wide and as tall as the tile.
//
//   every warp:       amax of its 8 rows, for each column  -> shared memory
//   a thread a column: amax of the tile, then the scale    -> global and shared memory
//   every thread:      its own elements, still in registers
#include "cuda/convert/device/quantize.cuh"

constexpr int tile_columns = SMM_COLUMN_TILE_CHUNKS * elements;

/// Two 16-bit magnitudes, with 0 for one that is not finite: adding to it carries into its sign bit.
SMM_DEVICE uint32_t finite_magnitudes(uint32_t pair) {
    const uint32_t magnitudes = pair & 0x7FFF7FFFU;
    const uint32_t not_finite =
        (magnitudes + (0x7FFF - smm_format_of(source_type).largest_code) * 0x10001U) & 0x80008000U;
    return magnitudes & ~(not_finite - (not_finite >> 15));
}

SMM_DEVICE void share_warp_amax(const source_chunk (&chunks)[2], uint32_t *of_warp) {
    constexpr uint32_t magnitude_bits = 0x7FFF7FFFU;
    uint32_t of_columns[source_chunk::word_count];
    uint32_t largest = 0;
#pragma unroll
    for (int w = 0; w < source_chunk::word_count; w++) {
        of_columns[w] = __vmaxu2(chunks[0].words[w] & magnitude_bits, chunks[1].words[w] & magnitude_bits);
        largest = __vmaxu2(largest, of_columns[w]);
    }
    if (__builtin_expect(finite_magnitudes(largest) != largest, false)) {
#pragma unroll
        for (int w = 0; w < source_chunk::word_count; w++) {
            of_columns[w] = __vmaxu2(finite_magnitudes(chunks[0].words[w]), finite_magnitudes(chunks[1].words[w]));
        }
    }
    // Four lanes hold each chunk. In each of two rounds a lane hands half of its columns to a partner.
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int kept = 4; kept >= 2; kept /= 2) {
        const bool is_upper = lane & (4 * kept);
#pragma unroll
        for (int w = 0; w < kept; w++) {
            const uint32_t sent = is_upper ? of_columns[w] : of_columns[w + kept];
            const uint32_t own = is_upper ? of_columns[w + kept] : of_columns[w];
            of_columns[w] = __vmaxu2(own, __shfl_xor_sync(smm_all_lanes, sent, 4 * kept));
        }
    }
    static_assert(SMM_COLUMN_TILE_CHUNKS == 8 && source_chunk::word_count == 8);
    *reinterpret_cast<uint2 *>(of_warp + lane % 8 * 8 + lane / 8 * 2) = make_uint2(of_columns[0], of_columns[1]);
}

/// Finds and writes the scale of one column of the tile, and returns its factor.
SMM_DEVICE float scale_column(const smm_convert_job &job, const smm_place &place, uint32_t column,
                              const uint32_t (*of_warps)[tile_columns / 2]) {
    uint32_t pair = 0;
#pragma unroll 8
    for (uint32_t warp = 0; warp < blockDim.x / 32; warp++) {
        pair = __vmaxu2(pair, of_warps[warp][column / 2]);
    }
    const float amax = smm_decode(source_type, column % 2 ? pair >> 16 : pair & 0xFFFF);
    const smm_block_scale scale = smm_find_scale(&job.conversion.scaling, smm_f32_bits(amax), 1.0F);
    const uint32_t k = place.k / tile_columns * tile_columns + column;
    if (k < uint32_t(job.conversion.k)) {
        smm_write_scale(&job.conversion, place.group, smm_divide(place.row, job.block_rows), k, scale.code);
    }
    return scale.factor;
}

/// Goes four columns at a time, so that few factors are in registers at once.
template <smm_type Type>
SMM_DEVICE void encode_columns(const source_chunk (&chunks)[2], const float4 (*factors)[SMM_COLUMN_TILE_CHUNKS],
                               smm_chunk<8, elements> (&results)[2]) {
#pragma unroll
    for (int w = 0; w < elements / 4; w++) {
        const float4 factor = factors[w][threadIdx.x % SMM_COLUMN_TILE_CHUNKS];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float values[elements];
            smm_decode_chunk<source_type>(chunks[r], values);
            const float *v = values + 4 * w;
            const float scaled[4] = {v[0] * factor.x, v[1] * factor.y, v[2] * factor.z, v[3] * factor.w};
            results[r].words[w] = smm_encode_fp8_word<Type>(scaled);
        }
    }
}

SMM_DEVICE void quantize_columns(const smm_convert_job &job) {
    __shared__ alignas(8) uint32_t of_warps[SMM_CONVERT_MAX_THREADS / 32][tile_columns / 2];
    __shared__ float4 factors[elements / 4][SMM_COLUMN_TILE_CHUNKS];
    smm_for_each_tile<elements>(job, [&](const smm_place &place) {
        source_chunk chunks[2];
        smm_look_ahead(job, place);
        load_source(job, place, chunks);
        share_warp_amax(chunks, of_warps[threadIdx.x / 32]);
        __syncthreads();
#pragma unroll 1
        for (uint32_t column = threadIdx.x; column < tile_columns; column += blockDim.x) {
            (&factors[column % elements / 4][column / elements].x)[column % 4] =
                scale_column(job, place, column, of_warps);
        }
        __syncthreads();
        smm_chunk<8, elements> results[2];
        if (job.conversion.to.layout.type == SMM_TYPE_E4M3) {
            encode_columns<SMM_TYPE_E4M3>(chunks, factors, results);
        } else {
            encode_columns<SMM_TYPE_E5M2>(chunks, factors, results);
        }
        smm_store_chunks(job, place, results);
    });
}

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_MAX_THREADS, 1)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    smm_start_block(params);
    quantize_columns(with_f32_scales(with_simple_reads(params.jobs[0])));
}
