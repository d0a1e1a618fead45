// SMM_PREPASS_EXPAND (cuda/plan/prepass.h) as a sweep.
//
// Eight neighbouring threads hold a run, thread 2q + w its elements 16q + 8w onwards. Elements i and i + 4 of those
// make word q of the output's vector 4w + i. So the four threads of each w transpose their words, and write a vector
// each. Interleaved, that thread is number 4w + q.
#include "cuda/convert/device/expand.cuh"
#include "cuda/convert/device/pieces.cuh"

constexpr int terms = source_type == SMM_TYPE_F16 ? 2 : 1;

template <class Piece>
SMM_DEVICE void make_pairs(const Piece &piece, uint32_t (&pairs)[terms][4]) {
    if constexpr (has_scales) {
        const float e4m3_scale = smm_decode_e4m3_scale(piece.scale);
        const uint32_t scale =
            scale_type == SMM_TYPE_E4M3 ? smm_cut_to_bf16x2(e4m3_scale, e4m3_scale) : smm_e8m0_pair(piece.scale);
        smm_decode_piece(piece, pairs[0]);
#pragma unroll
        for (uint32_t &pair : pairs[0]) {
            pair = smm_mul_bf16x2(pair, scale);
        }
    } else if constexpr (source_bits < 16) {
        smm_decode_piece(piece, pairs[0]);
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[0][i] = __byte_perm(piece.codes.words[i / 2], piece.codes.words[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
            if constexpr (terms == 2) {
                float2 values = __half22float2(smm_bit_cast<__half2>(pairs[0][i]));
                pairs[0][i] = smm_cut_to_bf16x2(smm_cut_off(values.x), smm_cut_off(values.y));
                pairs[terms - 1][i] = smm_cut_to_bf16x2(values.x, values.y);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    constexpr int run_bytes = 2 * SMM_EXPAND_RUN;
    const int spacing = sweep.decode.interleaves ? 1 : 2;
    const uint32_t vector = sweep.decode.interleaves ? threadIdx.x % 8 : threadIdx.x % 2 * 4 + threadIdx.x / 2 % 4;
    const uint32_t target_offset = smm_lane() / 8 * (terms * run_bytes) + 16 * vector;
    smm_for_each_task(sweep.tasks, [&](uint32_t index) {
        const auto write = [spacing](const smm_piece &piece, char *target, bool is_written) {
            uint32_t pairs[terms][4];
            make_pairs(piece, pairs);
#pragma unroll
            for (int term = 0; term < terms; term++) {
                smm_transpose_quad(pairs[term], spacing);
                if (is_written) {
                    smm_store_vectors(target + term * run_bytes, pairs[term]);
                }
            }
        };
        smm_for_each_piece<2 * terms * piece_stride>(
            sweep, smm_task_at(sweep, index), target_offset, [] {}, write);
    });
}
