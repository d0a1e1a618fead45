// Adds up a tile whose K was shared among the blocks of a cluster, or among the teams of a block.
//
// Each strip has an owner. The other warps that hold it write theirs into the staging buffer of the
// owner's block, and the owner adds them in a fixed order. That needs no workspace and gives the same bits every time.
#pragma once

#include "cuda/hopper/device/consumer.cuh"

/// Returns whether this warp owns its strip, and so now has the total. All consumers call it, for a block's only tile.
static __device__ __forceinline__ bool smm_add_shares(const smm_hopper_params &params, const Consumer &consumer,
                                                      int rows, Sums &sums) {
    constexpr int kQuadBytes = 32 * sizeof(float4);
    constexpr int kStripBytes = kStripQuads * kQuadBytes;
    const auto sum = [&](int quad, int i) -> float & {
        return sums[quad / kSlabQuads][quad % kSlabQuads * 4 + (i ^ kPairSwap)];
    };
    const auto quad_of = [&](int quad) { return float4{sum(quad, 0), sum(quad, 1), sum(quad, 2), sum(quad, 3)}; };
    const bool holds_rows = kSwapped || consumer.index * kPartRows + 16 * consumer.warp < rows;
    const uint32_t strip = 4 * consumer.index + consumer.warp;
    const uint32_t turn = strip * params.split_reciprocal >> 16;
    const uint32_t owner_rank = strip - turn * params.split;
    const uint32_t owner = owner_rank * kTeams;
    const uint32_t rank = params.split > 1 ? smm_cluster_rank() : 0;
    const uint32_t share = rank * kTeams + consumer.team;
    const uint32_t others = params.split * kTeams - 1;
    unsigned char *inbox = smm_shared().staging + turn * others * kStripBytes + smm_lane() * sizeof(float4);
    unsigned char *place = inbox + (share - (share > owner)) * kStripBytes;
    const uint32_t full = smm_shared_address(&smm_shared().inbox_full[strip]);
    if (params.split > 1) {
        smm_cluster_wait();
    }
    if (holds_rows && rank != owner_rank) {
        const uint32_t target = smm_mapa(smm_shared_address(place), owner_rank);
        const uint32_t barrier = smm_mapa(full, owner_rank);
#pragma unroll
        for (int quad = 0; quad < kStripQuads; quad++) {
            smm_send_f32x4(target + quad * kQuadBytes, quad_of(quad), barrier);
        }
    } else if (kTeams > 1 && holds_rows && share != owner) {  // A launch with no cluster cannot send, even to itself.
#pragma unroll
        for (int quad = 0; quad < kStripQuads; quad++) {
            *reinterpret_cast<float4 *>(place + quad * kQuadBytes) = quad_of(quad);
        }
        __syncwarp();
        if (smm_lane() < kArrivingLanes) {
            smm_mbarrier_arrive(full);
        }
    } else if (holds_rows) {
        if (smm_lane() == 0) {
            smm_mbarrier_arrive_expect_tx(full, (params.split - 1) * kTeams * kStripBytes);
        }
        smm_mbarrier_wait<true>(full, 0);
#pragma unroll 1
        for (uint32_t other = 0; other < others; other++, inbox += kStripBytes) {
#pragma unroll
            for (int quad = 0; quad < kStripQuads; quad++) {
                const float4 received = *reinterpret_cast<const float4 *>(inbox + quad * kQuadBytes);
                sum(quad, 0) += received.x;
                sum(quad, 1) += received.y;
                sum(quad, 2) += received.z;
                sum(quad, 3) += received.w;
            }
        }
    }
    smm_bar_sync(kConsumersBarrier, kConsumerThreads);  // The staging buffer is free for the way out.
    return share == owner;
}
