// Sorts the routes by expert, and moves each token to its rows: as bytes, or quantised from SMM_SOURCE_TYPE.
//
// A block owns a run of routes. It counts all the routes for itself, and so learns where its own rows start without
// waiting for any other block. That costs about a hundredth of the layer's time, whatever the count of tokens, and
// saves a launch. The only atomic operations are on integers in shared memory, and their order changes nothing.
#include "cuda/device/choices.cuh"
#include "cuda/moe/device/vectors.cuh"

constexpr int kLoadsInFlight = 8;

struct Shared {
    /// Each expert's routes before the block's own, and from those on. The first becomes the row of its next route.
    uint32_t counts[2][SMM_MOE_MAX_EXPERTS];
    uint32_t warp_totals[32];
    // For the routes that are being moved, one to a thread, and for their tokens.
    uint32_t experts[SMM_MOE_GATHER_THREADS];
    int32_t rows[SMM_MOE_GATHER_THREADS];
    uint32_t amaxes[SMM_MOE_GATHER_THREADS];
};

SMM_DEVICE void count_routes(const smm_moe_gather &gather, uint32_t own_first, Shared &shared) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < gather.choices.route_count; first += kLoadsInFlight * blockDim.x) {
        uint32_t experts[kLoadsInFlight];
        smm_find_experts(gather.choices, first, blockDim.x, gather.choices.route_count, experts);
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            if (experts[i] != kNoExpert) {
                atomicAdd(&shared.counts[first + i * blockDim.x >= own_first][experts[i]], 1);
            }
        }
    }
}

/// Turns the counts into rows, a thread to an expert. Returns how many rows there are.
SMM_DEVICE uint32_t place_experts(const smm_moe_gather &gather, Shared &shared) {
    const uint32_t warp = threadIdx.x / 32;
    const uint32_t before = shared.counts[0][threadIdx.x];
    const uint32_t count = before + shared.counts[1][threadIdx.x];
    const uint32_t end_in_warp = smm_warp_scan_sum(count);
    if (smm_lane() == 31) {
        shared.warp_totals[warp] = end_in_warp;
    }
    __syncthreads();
    const uint32_t of_warp = smm_lane() < blockDim.x / 32 ? shared.warp_totals[smm_lane()] : 0;
    const uint32_t first = __reduce_add_sync(kAllLanes, smm_lane() < warp ? of_warp : 0) + end_in_warp - count;
    const uint32_t total = __reduce_add_sync(kAllLanes, of_warp);
    shared.counts[0][threadIdx.x] = first + before;
    if (blockIdx.x == 0 && threadIdx.x < gather.choices.experts) {
        gather.offsets[threadIdx.x] = first;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        gather.offsets[gather.choices.experts] = total;
    }
    __syncthreads();
    return total;
}

template <typename Word>
SMM_DEVICE void zero_rows(const smm_moe_rows &rows, uint32_t begin, uint32_t end) {
    Word *words = reinterpret_cast<Word *>(rows.data + begin * rows.row_bytes);
    const uint64_t count = (end - begin) * static_cast<uint64_t>(rows.row_bytes) / sizeof(Word);
#pragma unroll 1
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        words[i] = {};
    }
}

/// Gives this thread's route its row, which follows those of all earlier routes to the same expert.
SMM_DEVICE void place_route(const smm_moe_gather &gather, uint32_t route, uint32_t expert, uint32_t weight_code,
                            Shared &shared) {
    int32_t row = -1;
    if (expert != kNoExpert) {
        row = shared.counts[0][expert];
#pragma unroll 4
        for (uint32_t earlier = 0; earlier < threadIdx.x; earlier++) {
            row += shared.experts[earlier] == expert;
        }
    }
    shared.rows[threadIdx.x] = row;
    if (gather.choices.row_tokens != nullptr && row >= 0) {
        gather.choices.row_tokens[row] = static_cast<int32_t>(route / gather.choices.top_k);
    }
    float weight = smm_widen_weight(gather.choices, weight_code);
    if (gather.choices.weights_on_input && row >= 0) {
        gather.row_weights[row] = weight;
        weight = 1.0F;
    }
    reinterpret_cast<int2 *>(gather.choices.routes)[route] = {row, __float_as_int(weight)};
}

template <typename Code>
SMM_DEVICE void copy_scales(const smm_moe_gather &gather, uint32_t first_route, uint32_t routes, const Shared &shared) {
    const smm_moe_move &move = gather.move;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < routes * move.scale_count; i += blockDim.x) {
        const uint32_t route = i / move.scale_count;
        const uint32_t index = i - route * move.scale_count;
        const int64_t source = smm_moe_source_scale(&move, (first_route + route) / gather.choices.top_k, index);
        if (const int32_t row = shared.rows[route]; row >= 0) {
            reinterpret_cast<Code *>(move.scales.data + row * move.scales.row_bytes)[index] =
                __ldca(static_cast<const Code *>(move.source_scales) + source);
        }
    }
}

extern "C" __global__ void __launch_bounds__(SMM_MOE_GATHER_THREADS, 1)
    SMM_KERNEL_NAME(const __grid_constant__ smm_moe_gather_params params) {
    __shared__ Shared shared;
    const smm_moe_gather &gather = params.gather;
    const uint32_t top_k = gather.choices.top_k;
    const bool keeps_rows = gather.choices.row_tokens != nullptr;
    const uint32_t own_first = blockIdx.x * params.block_routes;
    const uint32_t own_end = min(own_first + params.block_routes, gather.choices.route_count);
    smm_grid_launch_dependents();
    shared.counts[0][threadIdx.x] = shared.counts[1][threadIdx.x] = 0;
#pragma unroll 1
    for (uint32_t first = own_first; first < own_end; first += blockDim.x) {
        const uint32_t routes = min(own_end - first, blockDim.x);
        const uint32_t route = first + threadIdx.x;
        const bool has_route = threadIdx.x < routes;
        const uint32_t first_token = first / top_k;
        const uint32_t skipped = first - first_token * top_k;  // Routes of the first token that another turn takes.
        RowMover<false> mover(gather.move, params.row_vectors, params.row_units, first_token,
                              kCopies && keeps_rows ? 0 : (skipped + routes - 1) / top_k + 1);
        smm_prefetch_l2_if(has_route, smm_id_address(gather.choices, route));
        smm_prefetch_l2_if(has_route, smm_weight_address(gather.choices, route));
        shared.amaxes[threadIdx.x] = 0;
        __syncthreads();
        smm_grid_dependency_wait();

        mover.start();
        const uint32_t weight_code = has_route ? smm_load_weight(gather.choices, route) : 0;
        if (first == own_first) {
            count_routes(gather, own_first, shared);
        }
        uint32_t expert[1];
        smm_find_experts(gather.choices, route, blockDim.x, first + routes, expert);
        shared.experts[threadIdx.x] = expert[0];
        mover.find_row_amaxes(shared.amaxes);
        __syncthreads();
        if (first == own_first) {
            const uint32_t used_rows = place_experts(gather, shared);
            if (kCopies && used_rows < gather.zeroed_rows) {
                zero_rows<uint4>(gather.move.target, used_rows, gather.zeroed_rows);
                zero_rows<uint32_t>(gather.move.scales, used_rows, gather.zeroed_rows);
            }
        }
        if (has_route) {
            place_route(gather, route, expert[0], weight_code, shared);
        }
        __syncthreads();
        if (expert[0] != kNoExpert) {
            atomicAdd(&shared.counts[0][expert[0]], 1);
        }

        mover.move(shared.amaxes, keeps_rows, [&](uint32_t token, uint32_t place, uint32_t stride, auto write) {
            const uint32_t end = min((token + 1) * top_k - skipped, routes);
#pragma unroll 1
            for (uint32_t own = max(token * top_k, skipped) - skipped + place; own < end; own += stride) {
                if (const int32_t row = shared.rows[own]; row >= 0) {
                    write(row);
                }
            }
        });
        if (kCopies && gather.move.scales.type == SMM_TYPE_F32) {
            copy_scales<uint32_t>(gather, first, routes, shared);
        } else if (kCopies && smm_type_is_in(gather.move.scales.type, SMM_TYPES_16_BIT)) {
            copy_scales<uint16_t>(gather, first, routes, shared);
        } else if (kCopies) {
            copy_scales<uint8_t>(gather, first, routes, shared);
        }
        __syncthreads();
    }
}
