// One step of f16 or bf16 weights on their way from a stage to the left operands of its wgmmas. It stands in for
// decode_step.cuh, so that the loops of loop_decode.cuh take the inputs that no other loop does.
//
// Beside an A of their own type the weights stay as they are. Beside an f32 one they become tf32, which holds every f16
// and bf16. A thread's two neighbours along K then lie 4 apart, and A has been reordered to match (SMM_PREPASS_WIDEN).
#pragma once

#include "cuda/device/ptx/convert.cuh"
#include "cuda/hopper/device/consumer.cuh"

/// Where in a stage a lane points ldmatrix, for each 16 of K. A consumer's weights are 64 swizzled lines: one for each
/// of its rows, or in an N-major B for each element along K.
struct SixteenBitPlaces {
    bool is_n_major;
    uint32_t lines[4];

    __device__ __forceinline__ SixteenBitPlaces(const smm_hopper_params &params, const Consumer &consumer, int)
        : is_n_major(params.b_n_major) {
        const uint32_t lane = smm_lane();
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t row = 16 * consumer.warp + lane / 8 % 2 * 8;
            const uint32_t k = 16 * i + lane / 16 * 8;
            const uint32_t line = 64 * consumer.index + (is_n_major ? k : row) + lane % 8;
            const uint32_t chunk = (is_n_major ? row : k) / 8;
            lines[i] = smm_kept(line * kBoxBytes + 16 * (chunk ^ lane % 8));
        }
    }
};

static_assert(kBBits != 16 || kTileK == 64);

class SixteenBitStep {
  public:
    float row_scales[2] = {1.0F, 1.0F};

    /// Reads nothing yet, since the registers that the weights go to may still be in use.
    __device__ __forceinline__ void load(const SixteenBitPlaces &places, const Consumer &consumer, uint32_t) {
        places_ = &places;
        stage_ = smm_shared_address(smm_shared().stages) + consumer.stage_start();
    }

    __device__ __forceinline__ void start_pass() {}

    __device__ __forceinline__ bool needs_pass(const Consumer &) const {
        return false;
    }

    /// Makes the left operands of half a step, from wgmma `first` on.
    template <int kCount>
    __device__ __forceinline__ void decode(int first, uint32_t (&fragments)[kCount][4]) const {
        constexpr int kWgmmasInLoad = kLoop == SMM_LOOP_TF32 ? 2 : 1;
        const uint32_t *lines = places_->lines + first / kWgmmasInLoad;
        uint32_t pairs[2][4];
        if (places_->is_n_major) {
            smm_ldmatrix_x4_transposed(stage_ + lines[0], pairs[0]);
            smm_ldmatrix_x4_transposed(stage_ + lines[1], pairs[1]);
        } else {
            smm_ldmatrix_x4(stage_ + lines[0], pairs[0]);
            smm_ldmatrix_x4(stage_ + lines[1], pairs[1]);
        }
#pragma unroll
        for (int i = 0; i < kCount; i++) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                fragments[i][j] = kWgmmasInLoad == 1 ? pairs[i][j] : widen(pairs[i / 2][i % 2 * 2 + j % 2], j / 2);
            }
        }
        smm_pin_fragments(fragments);
    }

  private:
    static __device__ __forceinline__ uint32_t widen(uint32_t pair, int half) {
        if constexpr (kBType == SMM_TYPE_F16) {
            return __float_as_uint(smm_cvt_f32_f16(smm_half_of(pair, half)));
        }
        return half == 0 ? pair << 16 : pair & 0xFFFF0000;
    }

    const SixteenBitPlaces *places_;
    uint32_t stage_;
};
