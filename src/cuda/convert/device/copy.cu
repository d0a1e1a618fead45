// Copies elements between layouts. A chunk is 32 bytes of any type.
#include "cuda/convert/device/chunk.cuh"

template <int Bits>
SMM_DEVICE void copy(const smm_convert_job &job) {
    constexpr int elements = SMM_COPY_CHUNK_BITS / Bits;
    smm_for_each_tile<elements>(job, [&](const smm_place &place) {
        smm_chunk<Bits, elements> chunks[2];
        smm_load_chunks(job, place, chunks);
        smm_store_chunks(job, place, chunks);
    });
}

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    smm_run_either_job(params, [](const smm_convert_job &job) {
        const smm_type type = job.conversion.from.layout.type;
        if (type == SMM_TYPE_F16 || type == SMM_TYPE_BF16) {
            copy<16>(job);
        } else if (smm_type_is_4_bit(type)) {
            copy<4>(job);
        } else {
            copy<8>(job);
        }
    });
}
