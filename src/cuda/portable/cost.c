// What a launch of a portable kernel costs, in SM clocks. The figures for two FP8 operands are fitted to Hopper cards.
#include <math.h>

#include "cuda/portable/portable.h"

typedef struct tiled_costs {
    double flops_per_clock;
    double decoding;  // For each step.
    double storing;   // For each row.
    double overlap;   // The share of both bounds that is added to the greater.
    double reducing;  // The second launch, apart from its bytes.
    double reduced_bytes_per_clock;
} tiled_costs;

// tools/tune/fit.py rewrites these.
static const struct {
    tiled_costs tiled[SMM_PORTABLE_GENERAL + 1];
    double memory_latency;
    double copied_bytes_per_clock;
    double tiled_start;
    double lone_tiled;   // How much slower a block of four warps is with no other on its SM to fill its waits,
    double lone_strips;  // and the same for strips.
    double strips_start;
    double tile_step;
    double band_step;
    double band_storing;
    double band_storing_partials;
} costs = {
    .tiled = {[SMM_PORTABLE_FP8] = {1970, 250, 49, 0.015, 7000, 8.8},
              [SMM_PORTABLE_16_BIT] = {1600, 0, 12, 0.1, 5000, 6},
              [SMM_PORTABLE_DECODE_FP4] = {1600, 450, 12, 0.1, 5000, 6},
              [SMM_PORTABLE_DECODE_FP8] = {1600, 600, 12, 0.1, 5000, 6},
              [SMM_PORTABLE_INT8] = {3200, 0, 12, 0.1, 5000, 6},
              [SMM_PORTABLE_DECODE_INT4] = {1600, 450, 12, 0.1, 5000, 6},
              [SMM_PORTABLE_DECODE_INT8] = {1600, 450, 12, 0.1, 5000, 6},
              [SMM_PORTABLE_GENERAL] = {1600, 3000, 12, 0.1, 5000, 6}},
    .memory_latency = 1200,
    .copied_bytes_per_clock = 24,
    .tiled_start = 3300,
    .lone_tiled = 1.3,
    .lone_strips = 1.34,
    .strips_start = 7700,
    .tile_step = 267,
    .band_step = 268,
    .band_storing = 232,
    .band_storing_partials = 350,
};

// A launch of a kernel on a product.
typedef struct workload {
    const smm_portable_kernel *kernel;
    const smm_product *product;
    int32_t splits;
    int32_t residents;
    double pieces;  // Tiles, times their splits.
    double steps;   // Of each.
} workload;

// ---- Tiled kernels ----

// A step is bound by an SM's throughput, or, where too few warps share the SM, by latency.
static double tiled_clocks(const workload *load) {
    const smm_portable_kernel *kernel = load->kernel;
    const int32_t sms = load->product->sms;
    const tiled_costs *kind = &costs.tiled[kernel->kind];
    const smm_portable_geometry geometry = smm_portable_geometry_of(kernel->kind, kernel->tile_m);

    const double flops = 2.0 * kernel->tile_m * SMM_PORTABLE_TILE_N * geometry.step_k;
    const double computing = flops / kind->flops_per_clock + kind->decoding;
    const double step = fmax(computing, geometry.stage_bytes / costs.copied_bytes_per_clock);
    const double lone_factor = geometry.threads > SMM_PORTABLE_TILE_N ? 1 : costs.lone_tiled;
    const double lone_step = fmax(computing * lone_factor, costs.memory_latency / fmax(geometry.stages - 1, 1));
    const double storing = kind->storing * kernel->tile_m;
    const double rounds = smm_rounds(load->pieces, sms * load->residents);
    const double turns = rounds * smm_rounds(ceil(load->pieces / rounds), sms);
    const double by_throughput = turns * (load->steps * step + storing);
    const double by_latency = rounds * (load->steps * lone_step + storing + costs.memory_latency);
    return costs.tiled_start + fmax(by_throughput, by_latency) + kind->overlap * (by_throughput + by_latency);
}

// ---- Kernels of strips ----

// The time that an SM gives to `tiles` that have `bands` between them.
static double strip_work(const workload *load, double tiles, double bands) {
    const double band_storing = load->splits == 1 ? costs.band_storing : costs.band_storing_partials;
    return load->steps * (tiles * costs.tile_step + bands * costs.band_step) + bands * band_storing;
}

// An SM's blocks take its tiles in pairs, and one that is left over runs alone.
static double turns_of_whole_tiles(double pieces, int32_t processors) {
    const int64_t most = (int64_t)smm_rounds(pieces, processors);
    // Blocks go wherever there is room. While the kernel before still runs, some meet on one SM and leave others idle.
    return most == 1 && pieces > 0.75 * processors ? 1.45 : (double)most + (double)(most % 2) * (costs.lone_strips - 1);
}

static double strips_clocks(const workload *load, int32_t shared_rounds) {
    const int32_t processors = load->product->sms;
    const int32_t tile_bands = load->kernel->tile_m / SMM_PORTABLE_BAND_ROWS;
    const int64_t likely_bands = smm_ceil_div(smm_likely_rows(&load->product->desc), SMM_PORTABLE_BAND_ROWS);
    const double tile = strip_work(load, 1, (double)smm_min(tile_bands, likely_bands));
    if (shared_rounds == 0) {
        return costs.strips_start + turns_of_whole_tiles(load->pieces, processors) * tile;
    }
    const smm_shares shares = smm_portable_shares(load->kernel, load->product, shared_rounds);
    const double residents = load->residents;
    const double length = smm_rounds(shares.places, processors * load->residents);
    const double tiles = ceil(length / tile_bands);
    // Two of the longer shares may meet on an SM, or not.
    const double places = (smm_rounds(shares.places, processors) + residents * length) / 2;
    const double by_throughput = strip_work(load, residents * (tiles + 1), places);
    // However short a tile is, each step waits for its copies. A share that runs into the next column has one more.
    const double by_latency = (tiles + (length > 2)) * load->steps * 1.5 * costs.memory_latency;
    return costs.strips_start + shares.whole_rounds * residents * tile + fmax(by_throughput, by_latency);
}

double smm_portable_clocks(const smm_portable_kernel *kernel, const smm_product *product,
                           const smm_settings *settings) {
    const smm_gemm_desc *desc = &product->desc;
    const int32_t splits = settings->workspace_split;
    const int32_t step_k = smm_portable_geometry_of(kernel->kind, kernel->tile_m).step_k;
    const double row_tiles = (double)desc->groups * (double)smm_ceil_div(smm_likely_rows(desc), kernel->tile_m);
    const workload load = {.kernel = kernel,
                           .product = product,
                           .splits = splits,
                           .residents = smm_portable_residents(kernel, product),
                           .pieces = row_tiles * (double)smm_portable_column_tiles(desc) * splits,
                           .steps = (double)smm_ceil_div(smm_ceil_div(smm_likely_k(desc), step_k), splits)};
    const bool strips = smm_portable_has_strips(kernel->kind);
    const tiled_costs *kind = &costs.tiled[strips ? SMM_PORTABLE_FP8 : kernel->kind];
    const double partial = smm_portable_partial_bytes(desc, splits);
    return (strips ? strips_clocks(&load, settings->shared_rounds) : tiled_clocks(&load)) +
           (splits == 1 ? 0 : kind->reducing + partial / (kind->reduced_bytes_per_clock * product->sms));
}
