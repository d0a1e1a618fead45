// SMM_PREPASS_WIDEN (cuda/plan/prepass.h), for the layouts that no sweep takes.
#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/scales.cuh"
#include "cuda/convert/device/widen.cuh"

static_assert(widened_elements == SMM_DEQUANTIZE_CHUNK, "the host plans this job as one that dequantises");

template <int Bits>
SMM_DEVICE void widen(const smm_convert_job &job) {
    smm_scale_rows scale_rows = {};
    smm_for_each_tile<widened_elements>(job, [&](const smm_place &place) {
        smm_chunk<Bits, widened_elements> chunks[2];
        float scales[2];
        smm_load_chunks(job, place, chunks);
        smm_read_scales(job, job.conversion.from, place, scale_rows, scales);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float values[widened_elements];
            smm_decode_chunk(job.conversion.from.layout.type, chunks[r], values);
            if (r < place.rows) {
                smm_store_widened(place.target + r * job.target.pair, values, scales[r]);
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_WIDE_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    smm_run_only_job(params, [](const smm_convert_job &job) {
        const smm_type type = job.conversion.from.layout.type;
        if (smm_type_is_in(type, SMM_TYPES_16_BIT)) {
            widen<16>(job);
        } else if (smm_type_is_4_bit(type)) {
            widen<4>(job);
        } else {
            widen<8>(job);
        }
    });
}
