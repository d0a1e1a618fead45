// The portable GEMM for 16-bit A: cp.async brings packed bytes into a ring of stages, and each warp decodes its own
// fragments of B to 16 bits for mma.sync. The build sets SMM_KIND and SMM_TILE_M.
//
// Numerics: tensor cores truncate, so each step starts from zero and joins the total in ordinary registers, times its
//   f32 scales. The order of a row's sums does not depend on the tile's height.
// Assumes (checked by the plan): A and B are K-major, with rows aligned to 16 bytes.

#include "cuda/portable/device/fragments.cuh"
#include "cuda/portable/device/ring.cuh"

template <typename Reader, typename Refill>
static __device__ __forceinline__ void multiply_step(const Reader &reader, uint32_t stage, int rows, Sums &sums,
                                                     Refill refill) {
    constexpr bool kBScaled = kBScaleBytes != 0 && !Reader::kByteScales;
    BFragments b;
    reader.b(stage, b);
    float b_scales[kFragmentsN][2];
#pragma unroll
    for (int i = 0; i < 2 * kFragmentsN; i++) {
        const uint32_t offset = stage + kStageBScales + smm_lane_b_row(i / 2, i % 2) * kBScaleBytes;
        b_scales[i / 2][i % 2] = kBScaled ? smm_shared_at<float>(offset) : Reader::kFactor;
    }
    // Two fragments at a time make four independent chains of mma, which hides their latency.
#pragma unroll
    for (int first = 0; first < kFragmentsM; first += 2) {
        if (first == kFragmentsM / 2 && smm_warp_a_row() + 8 * first >= rows) {
            break;
        }
        AFragments a[2];
        reader.a(stage, first, a[0]);
        reader.a(stage, first + 1, a[1]);
        float partial[2][kFragmentsN][4] = {};
#pragma unroll
        for (int slice = 0; slice < kSlices; slice++) {
#pragma unroll
            for (int i = 0; i < 2 * kFragmentsN; i++) {
                smm_mma<Reader::kMultiplied>(partial[i % 2][i / 2], b[i / 2][slice], a[i % 2][slice]);
            }
        }
        if (first == 0) {
            refill();
        }
#pragma unroll
        for (int m = 0; m < 2; m++) {
#pragma unroll
            for (int i = 0; i < 4 * kFragmentsN; i++) {
                float &sum = sums[first + m][i / 4][i % 4];
                sum = fmaf(partial[m][i / 4][i % 4], b_scales[i / 4][i / 2 % 2], sum);
            }
        }
    }
}

template <typename Reader>
static __device__ __forceinline__ void multiply_with(const smm_portable_params &params, const Work &work, Sums &sums) {
    const Loader<Reader::kByteScales> loader(params, work.tile);
    const Reader reader(loader.byte_scales());
    if (params.prefetches_b) {
        loader.prefetch_b(work);
    }
    smm_grid_dependency_wait();
    smm_for_each_turn(loader, work, [&](uint32_t stage, uint32_t, auto refill) {
        multiply_step(reader, stage, work.tile.rows, sums, refill);
    });
}

template <smm_portable_kind kOperands>
static __device__ __forceinline__ void multiply(const smm_portable_params &params, const Work &work, Sums &sums) {
    const smm_operand &b = params.b.layout;
    if constexpr (kOperands == SMM_PORTABLE_16_BIT) {
        smm_with_type<SMM_TYPES_16_BIT>(
            b.type, [&]<smm_type kType>() { multiply_with<Reader16Bit<kType>>(params, work, sums); });
    } else if constexpr (kOperands == SMM_PORTABLE_DECODE_FP4) {
        smm_with_type<SMM_TYPES_BYTE_SCALES>(b.scales.type, [&]<smm_type kScale>() {
            multiply_with<ReaderDecoding<SMM_TYPE_E2M1, kScale>>(params, work, sums);
        });
    } else {
        smm_with_type<SMM_TYPES_FP8>(b.type, [&]<smm_type kB>() {
            smm_with_type<SMM_TYPE_BIT(SMM_TYPE_E8M0) | SMM_TYPE_BIT(SMM_TYPE_F32)>(
                b.scales.type == SMM_TYPE_NONE ? SMM_TYPE_F32 : b.scales.type,
                [&]<smm_type kScale>() { multiply_with<ReaderDecoding<kB, kScale>>(params, work, sums); });
        });
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kGeometry.blocks_by_registers)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    smm_for_each_tile(params, [&](Work &work, Sums &sums) {
        work.take_share((work.tile.k_size + kStepK - 1) / kStepK, params.splits);
        multiply<kKind>(params, work, sums);
    });
}
