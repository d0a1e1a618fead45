// SMM_PREPASS_EXPAND (cuda/plan/prepass.h), for the layouts that no sweep takes.
//
// Four neighbouring threads hold a run, thread q its chunk q. Elements 8w + i and 8w + 4 + i of that chunk make word q
// of the output's vector 4w + i. So the four transpose their words, and thread i writes vectors i and 4 + i.
#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/expand.cuh"
#include "cuda/convert/device/scales.cuh"

constexpr int elements = SMM_QUANTIZE_CHUNK;

/// For the interleaved order, gives thread q the run's eights number q and 4 + q, in place of 2q and 2q + 1.
SMM_DEVICE void interleave(float (&values)[elements]) {
    const int q = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float own[2] = {values[i], values[8 + i]};
#pragma unroll
        for (int w = 0; w < 2; w++) {
            const float even = __shfl_sync(smm_all_lanes, own[0], 2 * w + q / 2, 4);
            const float odd = __shfl_sync(smm_all_lanes, own[1], 2 * w + q / 2, 4);
            values[8 * w + i] = q % 2 == 0 ? even : odd;
        }
    }
}

SMM_DEVICE void write_run(const float (&values)[elements], char *run, bool exists) {
#pragma unroll
    for (int w = 0; w < 2; w++) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            words[i] = smm_encode_pair<SMM_TYPE_BF16>(values[8 * w + i], values[8 * w + 4 + i]);
        }
        smm_transpose_quad(words, 1);
        if (exists) {
            smm_store_vectors(run + 64 * w + 16 * (threadIdx.x % 4), words);
        }
    }
}

/// Writes two runs: the values cut to bf16, then what was cut off.
SMM_DEVICE void write_split_runs(float (&values)[elements], char *run, bool exists) {
    float cut[elements];
#pragma unroll
    for (int i = 0; i < elements; i++) {
        cut[i] = smm_cut_off(values[i]);
    }
    write_run(cut, run, exists);
    write_run(values, run + 2 * SMM_EXPAND_RUN, exists);
}

template <int Bits>
SMM_DEVICE void expand(const smm_convert_job &job) {
    const smm_side &from = job.conversion.from;

    const bool splits = Bits == 16 && from.layout.type == SMM_TYPE_F16;
    smm_scale_rows scale_rows = {};
    smm_for_each_tile<elements>(job, [&](const smm_place &place) {
        smm_chunk<Bits, elements> chunks[2];
        float scales[2];
        smm_load_chunks(job, place, chunks);
        smm_read_scales(job, from, place, scale_rows, scales);
        char *run = place.target - threadIdx.x % 4 * job.target.chunk;
#pragma unroll
        for (int r = 0; r < 2; r++, run += job.target.pair) {
            if (!__any_sync(smm_all_lanes, r < place.rows)) {
                break;
            }
            float values[elements];
            smm_decode_chunk(from.layout.type, chunks[r], values);
#pragma unroll
            for (int i = 0; i < elements; i++) {
                values[i] = i < place.elements ? __fmul_rn(values[i], scales[r]) : 0.0F;
            }
            if (job.conversion.interleaves) {
                interleave(values);
            }
            if (splits) {
                write_split_runs(values, run, r < place.rows);
            } else {
                write_run(values, run, r < place.rows);
            }
        }
    });
}

// Few enough for the next kernel to start beside this one. Before sm_90 none does, and FP8 is decoded in software.
#if __CUDA_ARCH__ >= 900
constexpr int most_registers = 96;
#else
constexpr int most_registers = 128;
#endif

extern "C" __global__ void __maxnreg__(most_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    smm_run_only_job(params, [](const smm_convert_job &job) {
        const smm_type type = job.conversion.from.layout.type;
        if (smm_type_is_4_bit(type)) {
            expand<4>(job);
        } else if (smm_type_is_in(type, kElementsOfWidth<8>)) {
            expand<8>(job);
        } else {
            expand<16>(job);
        }
    });
}
