// Elements times their scales. Chunks are short, so that a warp's 16-bit results are one contiguous store.
#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/scales.cuh"

constexpr int elements = SMM_DEQUANTIZE_CHUNK;

SMM_DEVICE float read_zero_point(const smm_convert_job &job, const smm_place &place, int r) {
    if (!smm_has_zero_points(&job.conversion) || r >= place.rows || place.elements == 0) {
        return 0;
    }
    return __ldca(smm_zero_point_at(&job.conversion, place.group, place.row + r, smm_divide(place.k, job.block_k)));
}

template <int Bits>
SMM_DEVICE void read_values(const smm_convert_job &job, const smm_place &place, smm_scale_rows &scale_rows,
                            float (&values)[2][elements]) {
    const smm_side &from = job.conversion.from;
    smm_chunk<Bits, elements> chunks[2];
    float scales[2];
    const float global = smm_read_global_scale(&from, place.group);
    smm_load_chunks(job, place, chunks);
    smm_read_scales(job, from, place, scale_rows, scales);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float factor = smm_dequantizing_factor(from.layout.global_scale, scales[r], global);
        const float zero_point = read_zero_point(job, place, r);
        smm_decode_chunk(from.layout.type, chunks[r], values[r]);
#pragma unroll
        for (int i = 0; i < elements; i++) {
            values[r][i] = (values[r][i] - zero_point) * factor;
        }
    }
}

template <int Bits>
SMM_DEVICE void write_values(const smm_convert_job &job, const smm_place &place, const float (&values)[2][elements]) {
    smm_chunk<Bits, elements> chunks[2];
    smm_encode_chunk(job.conversion.to.layout.type, values[0], chunks[0]);
    smm_encode_chunk(job.conversion.to.layout.type, values[1], chunks[1]);
    smm_store_chunks(job, place, chunks);
}

SMM_DEVICE void dequantize(const smm_convert_job &job) {
    smm_scale_rows scale_rows = {};
    smm_for_each_tile<elements>(job, [&](const smm_place &place) {
        float values[2][elements];
        if (smm_type_is_4_bit(job.conversion.from.layout.type)) {
            read_values<4>(job, place, scale_rows, values);
        } else {
            read_values<8>(job, place, scale_rows, values);
        }
        const smm_type type = job.conversion.to.layout.type;
        if (type == SMM_TYPE_BF16 || type == SMM_TYPE_F16) {
            write_values<16>(job, place, values);
        } else if (type == SMM_TYPE_F32) {
            write_values<32>(job, place, values);
        } else {
            write_values<8>(job, place, values);
        }
    });
}

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    smm_run_only_job(params, [](const smm_convert_job &job) { dequantize(job); });
}
