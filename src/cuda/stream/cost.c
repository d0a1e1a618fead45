// What a launch of a streaming kernel costs. An SM's four schedulers bound it, or else the chain of turns that one warp
// goes through.
#include <math.h>

#include "cuda/stream/stream.h"

enum { MMA_ROWS = 8 };

double smm_stream_clocks(const smm_stream_kernel *kernel, const smm_product *product, int32_t warps,
                         int32_t blocks_on_sm) {
    const smm_gemm_desc *desc = &product->desc;
    const double mma_clocks = 6;
    const double decode_clocks = 17;  // For the 256 values that an mma takes from B.
    const double turn_clocks = 130;
    const double tile_clocks = 350;
    const double lone_slowdown = 1.6;
    const double memory_latency = 1500;
    const double fragments_m = kernel->tile_m / (double)MMA_ROWS;
    const double cast_clocks = 36;
    const bool decodes_a = smm_stream_traits_of(kernel->a).element == SMM_TYPE_E2M1;
    const double a_clocks = (kernel->a == SMM_STREAM_CAST ? cast_clocks
                             : decodes_a                  ? decode_clocks
                                                          : 6) *
                            kernel->tile_m;
    const double b_clocks = (decode_clocks + mma_clocks * fragments_m) * kernel->tile_n;
    const double step = (a_clocks + b_clocks) * kernel->step_k / 256 + turn_clocks;
    const int64_t k_tiles = smm_ceil_div(desc->k, kernel->step_k);
    const int64_t groups = smm_reads_choices(product->routing) ? smm_min(desc->groups, desc->m) : desc->groups;
    const double tiles = (double)groups * (double)smm_ceil_div(smm_max(smm_likely_rows(desc), 1), kernel->tile_m) *
                         (double)smm_stream_column_tiles(kernel, desc);
    const int32_t processors = product->sms;
    // Some schedulers get fewer warps than others if a block has an SM to itself, or if blocks have an odd number.
    const double shared_schedulers = warps % 2 == 0 ? 4 : 3.7;
    const double schedulers = tiles > processors ? shared_schedulers : warps / (double)smm_ceil_div(warps, 4);
    const double by_schedulers =
        smm_rounds(tiles, processors) * ((double)k_tiles * step + warps * tile_clocks) / schedulers;
    const double lone_step = fmax(step * lone_slowdown, memory_latency / smm_stream_stages(kernel->tile_n));
    const double lone_tile = (double)smm_ceil_div(k_tiles, warps) * lone_step + tile_clocks * 4;
    const double by_latency = smm_rounds(tiles, processors * blocks_on_sm) * lone_tile;
    // The two bounds never overlap perfectly, and the tiles of unequal groups do not end together.
    return fmax(by_schedulers, by_latency) + 0.25 * fmin(by_schedulers, by_latency) +
           (smm_grouping_is_static(desc->grouping) ? 0 : lone_tile);
}
