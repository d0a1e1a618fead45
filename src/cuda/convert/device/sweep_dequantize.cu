// Dequantises to f16 or bf16, as a sweep.
#include "cuda/convert/device/pieces.cuh"

SMM_DEVICE void dequantize_piece(const smm_sweep &sweep, const smm_piece &piece, float global,
                                 smm_chunk<16, SMM_SWEEP_PIECE> &result) {
    const float scale = scale_type == SMM_TYPE_E4M3 ? smm_decode_e4m3_scale(piece.scale) : smm_decode_e8m0(piece.scale);
    const float factor = smm_dequantizing_factor(sweep.decode.global_scale_kind, scale, global);
    uint32_t pairs[4];
    smm_decode_piece(piece, pairs);
    float values[SMM_SWEEP_PIECE];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = __uint_as_float(pairs[i] << 16) * factor;
        values[i + 4] = __uint_as_float(pairs[i] & 0xFFFF0000U) * factor;
    }
    smm_encode_chunk(sweep.decode.result_type, values, result);
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    smm_for_each_task(sweep.tasks, [&](uint32_t index) {
        const smm_task task = smm_task_at(sweep, index);
        float global = 1.0F;
        const auto read_global = [&] {
            if (sweep.decode.global_scale_kind != SMM_GLOBAL_SCALE_NONE) {
                global = __ldca(sweep.decode.global_scale + task.group * sweep.decode.global_scale_stride);
            }
        };
        const auto write = [&](const smm_piece &piece, char *target, bool is_written) {
            smm_chunk<16, SMM_SWEEP_PIECE> result;
            dequantize_piece(sweep, piece, global, result);
            if (is_written) {
                smm_store_vectors(target, result.words);
            }
        };
        smm_for_each_piece<2 * piece_stride>(sweep, task, 2 * SMM_SWEEP_PIECE * smm_lane(), read_global, write);
    });
}
