// What a launch of a portable kernel costs, in SM clocks. The figures for two FP8 operands are fitted to Hopper cards.
#include <math.h>

#include "cuda/portable/portable.h"

static const double memory_latency = 1200;

static double tiles_of(const smm_portable_launch *launch, const smm_gemm_desc *desc) {
    return (double)desc->groups * (double)smm_ceil_div(smm_likely_rows(desc), launch->tile_m) *
           (double)smm_portable_column_tiles(desc);
}

static double steps_of(const smm_portable_launch *launch, const smm_gemm_desc *desc) {
    const int64_t k = smm_groups_along_k(desc->grouping) ? desc->k / smm_max(desc->groups, 1) : desc->k;
    const int32_t step_k = smm_portable_geometry_of(launch->kind, launch->tile_m).step_k;
    return (double)smm_ceil_div(smm_ceil_div(k, step_k), launch->splits);
}

// ---- Tiled kernels ----

typedef struct tiled_costs {
    double flops_per_clock;
    double decoding;  // For each step.
    double storing;   // For each row.
    double overlap;   // The share of both bounds that is added to the greater.
    double reducing;  // The second launch, apart from its bytes.
    double reduced_bytes_per_clock;
} tiled_costs;

static const tiled_costs tiled[] = {
    [SMM_PORTABLE_FP8] = {1970, 250, 49, 0.015, 7000, 8.8},
    [SMM_PORTABLE_16_BIT] = {1600, 0, 12, 0.1, 5000, 6},
    [SMM_PORTABLE_DECODE_FP4] = {1600, 450, 12, 0.1, 5000, 6},
    [SMM_PORTABLE_DECODE_FP8] = {1600, 600, 12, 0.1, 5000, 6},
    [SMM_PORTABLE_GENERAL] = {1600, 3000, 12, 0.1, 5000, 6},
};

// A step is bound by an SM's throughput, or, where too few warps share the SM, by latency.
static double tiled_clocks(const smm_portable_launch *launch, const smm_gemm_desc *desc, const smm_device *device) {
    const double copied_bytes_per_clock = 24;
    const double starting = 3300;
    const tiled_costs *costs = &tiled[launch->kind];
    const smm_portable_geometry geometry = smm_portable_geometry_of(launch->kind, launch->tile_m);

    const double flops = 2.0 * launch->tile_m * SMM_PORTABLE_TILE_N * geometry.step_k;
    const double computing = flops / costs->flops_per_clock + costs->decoding;
    const double step = fmax(computing, geometry.stage_bytes / copied_bytes_per_clock);
    const double lone_factor = geometry.threads > SMM_PORTABLE_TILE_N ? 1 : 1.3;
    const double lone_step = fmax(computing * lone_factor, memory_latency / fmax(geometry.stages - 1, 1));
    const double steps = steps_of(launch, desc);
    const double pieces = tiles_of(launch, desc) * launch->splits;
    const double storing = costs->storing * launch->tile_m;
    const double rounds = smm_rounds(pieces, smm_portable_slots(launch, desc, device));
    const double turns = rounds * smm_rounds(ceil(pieces / rounds), smm_usable_sms(desc, device));
    const double by_throughput = turns * (steps * step + storing);
    const double by_latency = rounds * (steps * lone_step + storing + memory_latency);
    return starting + fmax(by_throughput, by_latency) + costs->overlap * (by_throughput + by_latency);
}

// ---- Kernels of strips ----

// How much slower a block is with no other on its SM to fill its waits.
static const double lone_strips = 1.34;

// The time that an SM gives to `tiles` that have `bands` between them.
static double strip_work(const smm_portable_launch *launch, const smm_gemm_desc *desc, double tiles, double bands) {
    const double band_step = 268;
    const double tile_step = 267;
    const double band_storing = launch->splits == 1 ? 232 : 350;
    return steps_of(launch, desc) * (tiles * tile_step + bands * band_step) + bands * band_storing;
}

// An SM's blocks take its tiles in pairs, and one that is left over runs alone.
static double turns_of_whole_tiles(double pieces, int32_t processors) {
    const int64_t most = (int64_t)smm_rounds(pieces, processors);
    // Blocks go wherever there is room. While the kernel before still runs, some meet on one SM and leave others idle.
    return most == 1 && pieces > 0.75 * processors ? 1.45 : (double)most + (double)(most % 2) * (lone_strips - 1);
}

static double strips_clocks(const smm_portable_launch *launch, const smm_gemm_desc *desc, const smm_device *device) {
    const double starting = 7700;
    const int32_t processors = smm_usable_sms(desc, device);
    const int32_t tile_bands = launch->tile_m / SMM_PORTABLE_BAND_ROWS;
    const double bands = (double)smm_min(tile_bands, smm_ceil_div(smm_likely_rows(desc), SMM_PORTABLE_BAND_ROWS));
    const double tile = strip_work(launch, desc, 1, bands);
    if (launch->shared_rounds == 0) {
        return starting + turns_of_whole_tiles(tiles_of(launch, desc) * launch->splits, processors) * tile;
    }
    const smm_shares shares = smm_portable_shares(launch, desc, device);
    const double residents = smm_portable_residents(launch, desc, device);
    const double length = smm_rounds(shares.places, smm_portable_slots(launch, desc, device));
    const double tiles = ceil(length / tile_bands);
    // Two of the longer shares may meet on an SM, or not.
    const double places = (smm_rounds(shares.places, processors) + residents * length) / 2;
    const double by_throughput = strip_work(launch, desc, residents * (tiles + 1), places);
    // However short a tile is, each step waits for its copies. A share that runs into the next column has one more.
    const double by_latency = (tiles + (length > 2)) * steps_of(launch, desc) * 1.5 * memory_latency;
    return starting + shares.whole_rounds * residents * tile + fmax(by_throughput, by_latency);
}

double smm_portable_estimate(const smm_portable_launch *launch, const smm_gemm_desc *desc, const smm_device *device) {
    const bool strips = smm_portable_has_strips(launch->kind);
    const tiled_costs *costs = &tiled[strips ? SMM_PORTABLE_FP8 : launch->kind];
    const int32_t processors = smm_usable_sms(desc, device);
    const double partial = smm_portable_partial_bytes(desc, launch->splits);
    return (strips ? strips_clocks(launch, desc, device) : tiled_clocks(launch, desc, device)) +
           (launch->splits == 1 ? 0 : costs->reducing + partial / (costs->reduced_bytes_per_clock * processors));
}
