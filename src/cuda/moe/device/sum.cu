// Sums each token's weighted rows, which are in SMM_SOURCE_TYPE, in f32 and in the order of its routes.
#include "cuda/convert/device/sweep.cuh"
#include "cuda/moe/device/vectors.cuh"

constexpr int kColumns = SMM_MOE_SUMMED_COLUMNS;
constexpr bool kMayLackScales = kSourceType == SMM_TYPE_BF16;
constexpr int kRowsInFlight = 128 / kSourceBits;

SMM_DEVICE smm_moe_route load_route(const smm_moe_route *route) {
    const int2 words = __ldca(reinterpret_cast<const int2 *>(route));
    return {words.x, __int_as_float(words.y)};
}

SMM_DEVICE void sum_vector(const smm_moe_sum &sum, const smm_moe_route *routes, const char *source, char *target,
                           bool is_real) {
    float totals[kColumns] = {};
#pragma unroll 1
    for (int first = 0; first < sum.top_k; first += kRowsInFlight) {
        smm_moe_route chosen[kRowsInFlight];
        smm_chunk<kSourceBits, kColumns> chunks[kRowsInFlight] = {};
        float scales[kRowsInFlight];
#pragma unroll
        for (int i = 0; i < kRowsInFlight; i++) {
            chosen[i] = is_real && first + i < sum.top_k ? load_route(routes + first + i) : smm_moe_route{-1, 0.0F};
        }
#pragma unroll
        for (int i = 0; i < kRowsInFlight; i++) {
            scales[i] = 1.0F;
            if (chosen[i].row >= 0) {
                smm_load_vectors(source + chosen[i].row * sum.source.row_bytes, chunks[i].words);
                if (kMayLackScales && sum.row_scales != nullptr) {
                    scales[i] = __ldca(sum.row_scales + chosen[i].row);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < kRowsInFlight; i++) {
            // A route with no row adds -0, which changes nothing, whatever its weight.
            const float weight = chosen[i].row >= 0 ? chosen[i].weight * scales[i] : -0.0F;
            float values[kColumns];
            smm_decode_chunk<kSourceType>(chunks[i], values);
#pragma unroll
            for (int column = 0; column < kColumns; column++) {
                totals[column] = fmaf(weight, values[column], totals[column]);
            }
        }
    }
    smm_with_type<SMM_TYPES_WIDE>(sum.target.type, [&]<smm_type kType>() {
        smm_chunk<smm_width_of(kType), kColumns> result;
        smm_encode_chunk<kType>(totals, result);
#pragma unroll
        for (int i = 0; i < result.word_count; i += 4) {
            const uint32_t *words = result.words + i;
            smm_store_global_if(is_real, target + 4 * i, uint4{words[0], words[1], words[2], words[3]});
        }
    });
}

/// For the end of a row, and for a result whose rows are not aligned.
SMM_DEVICE void sum_elements(const smm_moe_sum &sum, const smm_moe_route *routes, const char *source, char *target,
                             int columns) {
#pragma unroll 1
    for (int column = 0; column < columns; column++) {
        float total = 0.0F;
#pragma unroll 1
        for (int slot = 0; slot < sum.top_k; slot++) {
            const smm_moe_route route = load_route(routes + slot);
            if (route.row >= 0) {
                const float scale = kMayLackScales && sum.row_scales != nullptr ? sum.row_scales[route.row] : 1.0F;
                total = fmaf(route.weight * scale,
                             smm_load(kSourceType, source + route.row * sum.source.row_bytes, column), total);
            }
        }
        smm_with_type<SMM_TYPES_WIDE>(sum.target.type,
                                      [&]<smm_type kType>() { smm_store(kType, target, column, total); });
    }
}

extern "C" __global__ void __launch_bounds__(SMM_MOE_THREADS, 3)
    SMM_KERNEL_NAME(const __grid_constant__ smm_moe_sum_params params) {
    const smm_moe_sum &sum = params.sum;
    const uint32_t vectors = sum.tokens * params.row_vectors;
    smm_grid_launch_dependents();
#pragma unroll 1
    for (uint32_t vector = blockIdx.x * blockDim.x + threadIdx.x; vector < vectors; vector += gridDim.x * blockDim.x) {
        const uint32_t token = vector / params.row_vectors;
        const uint32_t in_row = vector - token * params.row_vectors;
        const uint32_t column = in_row * kColumns;
        const smm_moe_route *routes = smm_settled(sum.routes + token * sum.top_k);
        const char *source = smm_settled(sum.source.data + column * (kSourceBits / 8));
        char *target = smm_settled(sum.target.data + token * sum.target.row_bytes +
                                   column * (sum.target.type == SMM_TYPE_F32 ? 4 : 2));
        // The products' weights have passed through L2 since the routes were written.
        smm_prefetch_l2_if(in_row == 0, routes);
        if (in_row < params.whole_vectors) {
#pragma unroll 1
            for (int lap = params.rehearses ? -1 : 0; lap <= 0; lap++) {
                if (lap == 0) {
                    smm_grid_dependency_wait();
                }
                sum_vector(sum, routes, source, target, lap == 0);
            }
        } else {
            smm_grid_dependency_wait();
            sum_elements(sum, routes, source, target, min(kColumns, sum.columns - static_cast<int>(column)));
        }
    }
}
