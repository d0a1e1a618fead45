// SMM_PREPASS_WIDEN (cuda/plan/prepass.h) as a sweep.
#include "cuda/convert/device/pieces.cuh"
#include "cuda/convert/device/widen.cuh"

static_assert(!has_scales || scale_type == SMM_TYPE_E8M0);

SMM_DEVICE void widen_piece(const smm_piece &piece, char *target, bool is_written) {
    float values[widened_elements];
    smm_decode_chunk<source_type>(piece.codes, values);
    if (is_written) {
        smm_store_widened(target, values, has_scales ? smm_decode_e8m0(piece.scale) : 1.0F);
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    smm_for_each_task(sweep.tasks, [&](uint32_t index) {
        smm_for_each_piece<4 * piece_stride>(
            sweep, smm_task_at(sweep, index), 4 * SMM_SWEEP_PIECE * smm_lane(), [] {}, widen_piece);
    });
}
