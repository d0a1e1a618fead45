// The cost model: predicts the time of each way to launch a kernel, from what limits an SM and what limits the card.
#include <math.h>

#include "core/formats.h"
#include "cuda/hopper/hopper.h"

enum { MOST_SPLIT = 8, MOST_STAGES = 16 };

// What one step of a main loop costs an SM, in nanoseconds.
typedef struct loop_costs {
    float product;        // For each 64 x 64 x 64 multiplied.
    float weights;        // For each 64 x 64 of B, on top of that: decoding, or re-reading from shared memory.
    float chain;          // The least that one consumer takes, if nothing else holds it up,
    float chain_product;  // and what each of its own 64 x 64 x 64 adds to that.
    float tile;           // At the end of a tile, for each 64 x 64 of it that a consumer holds.
} loop_costs;

// Fitted to timings of every launch over more than a hundred shapes on an H200; see docs/architecture.md.
static const struct {
    loop_costs loops[4];
    float unscaled;  // The share of the FP8 loop's time that remains with no scales to apply.
    float b_scale;   // What each of B's scales in a step adds to an unswapped FP8 consumer's time.
    float l2_kib;    // For L2 to hand out 1 KiB, to any SM.
    float feed_kib;  // For an SM to take in 1 KiB.
    float memory_latency;
    float memory_share;  // Of the peak rate, which streaming reaches.
    float fixed;         // A launch, its first load and its last store.
    float tile_fixed;
    float staged;                   // For each 64 x 64 that goes through the general epilogue, shared among consumers,
    float activation;               // and what an activation adds.
    float activation_in_registers;  // The same ahead of a TMA store.
    float split_fixed;
    float split_exchange;  // For each 64 x 64 read from another block.
    float cluster_fixed;   // For two blocks that multicast to meet at the start and the end.
} costs = {
    .loops = {[SMM_LOOP_FP8] = {32, 26.6F, 1.55F, 64.7F, 86.1F},
              [SMM_LOOP_FP8_SWAPPED] = {54.2F, 35.1F, 64.8F, 26.6F, 253},
              [SMM_LOOP_16BIT] = {78.5F, 15.2F, 13.3F, 41.7F, 76.2F},
              [SMM_LOOP_DECODE] = {47.7F, 60.9F, 393, 3.44F, 2810}},
    .unscaled = 0.846F,
    .b_scale = 18.1F,
    .l2_kib = 0.0852F,
    .feed_kib = 1.7F,
    .memory_latency = 543,
    .memory_share = 0.87F,
    .fixed = 2260,
    .tile_fixed = 249,
    .staged = 68,
    .activation = 690,
    .activation_in_registers = 68.2F,
    .split_fixed = 556,
    .split_exchange = 674,
    .cluster_fixed = 452,
};

// A cluster must fit within one of the card's groups of SMs, which leaves some over. This is the share that it can use.
static const float cluster_reach[MOST_SPLIT + 1] = {0, 1, 1, 0.89F, 0.91F, 0.8F, 0.775F, 0.75F, 0.8F};

// What is known of a kernel on a product before its launch is chosen.
typedef struct workload {
    const smm_hopper_kernel *kernel;
    const smm_gemm_desc *desc;
    int32_t sms;
    bool is_static;
    bool stores_by_tma;
    float row_tiles;    // In all groups; an average where only the device knows.
    float tile_rows;    // That exist, in the typical tile,
    float padded_rows;  // and with its last part filled.
    int32_t steps;
    float memory_ns;
} workload;

// Limits that are close to each other get in each other's way, so this is a little more than the larger.
static float soft_max(float a, float b) {
    return sqrtf(sqrtf(a * a * a * a + b * b * b * b));
}

float smm_hopper_typical_rows(const smm_gemm_desc *desc) {
    if (desc->expected_rows > 0 && !smm_grouping_is_static(desc->grouping) && !smm_groups_along_k(desc->grouping)) {
        return (float)smm_min(desc->expected_rows, desc->m);
    }
    if (desc->grouping == SMM_GROUPING_MASKED) {
        return 0.7F * (float)desc->m;  // Capacity is chosen to be rarely reached.
    }
    const bool shares_rows = !smm_d_has_group_axis(desc->grouping);
    return (float)desc->m / (float)(shares_rows ? smm_max(desc->groups, 1) : 1);
}

// The pieces of `size` that `rows` take. Where groups differ, on average over sizes from a half to one and a half
// times.
static float pieces(float rows, int32_t size, bool exact) {
    const float ratio = rows / (float)size;
    if (exact) {
        return fmaxf(ceilf(ratio), 1);
    }
    return (fmaxf(ceilf(0.6F * ratio), 1) + ceilf(0.87F * ratio) + ceilf(1.13F * ratio) + ceilf(1.4F * ratio)) / 4;
}

static workload describe_workload(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc,
                                  const smm_device *device) {
    const bool is_static = smm_grouping_is_static(desc->grouping);
    const bool along_k = smm_groups_along_k(desc->grouping);
    const bool exact = is_static || along_k;
    const int32_t part_rows = smm_hopper_part_rows(kernel->loop, kernel->tile_m);
    const float rows = fmaxf(smm_hopper_typical_rows(desc), 0.01F);
    const float row_tiles = pieces(rows, kernel->tile_m, exact);
    const float groups = (float)smm_max(desc->groups, 1) * fminf(rows, 1);
    const int64_t k = along_k ? desc->k / smm_max(desc->groups, 1) : desc->k;
    const float bytes =
        groups * (rows * (float)(smm_type_bytes(desc->a.type, k) + smm_type_bytes(desc->d.type, desc->n)) +
                  (float)desc->n * (float)smm_type_bytes(desc->b.type, k));
    const float bytes_per_ns = device->memory_bytes_per_s > 0 ? (float)device->memory_bytes_per_s * 1e-9F : 3350;
    const float parts = pieces(rows, part_rows, exact) / row_tiles;
    return (workload){
        .kernel = kernel,
        .desc = desc,
        .sms = smm_usable_sms(desc, device),
        .is_static = is_static,
        .stores_by_tma = smm_hopper_can_store_by_tma(kernel, desc),
        .row_tiles = groups * row_tiles,
        .tile_rows = rows / row_tiles,
        .padded_rows = (exact && row_tiles < 8 ? ceilf(parts) : parts) * (float)part_rows,
        .steps = (int32_t)smm_ceil_div(k, kernel->tile_k),
        .memory_ns = bytes / (bytes_per_ns * costs.memory_share),
    };
}

// The 64 x 64 pieces of a tile that the busiest consumer holds.
static float consumer_squares(const workload *load) {
    const smm_hopper_kernel *kernel = load->kernel;
    const float consumers = (float)smm_hopper_consumers(kernel->loop, kernel->tile_m, kernel->tile_n);
    return smm_hopper_is_swapped(kernel->loop)
               ? load->padded_rows / 64
               : ceilf(load->padded_rows / 64 / consumers - 0.1F) * (float)kernel->tile_n / 64;
}

// `sharing` is the number of blocks on the busiest SM.
static float step_ns(const workload *load, const smm_hopper_launch *launch, float sharing) {
    const smm_hopper_kernel *kernel = load->kernel;
    const loop_costs *loop = &costs.loops[kernel->loop];
    const float depth = (float)kernel->tile_k / 64;
    const float columns = (float)kernel->tile_n / 64;
    const float a_row_kib = (float)smm_type_bytes(load->desc->a.type, kernel->tile_k) / 1024;
    const float b_kib = (float)(kernel->tile_n * smm_type_bytes(load->desc->b.type, kernel->tile_k)) / 1024;
    const float left_squares = smm_hopper_is_swapped(kernel->loop) ? columns : load->padded_rows / 64;
    const float compute = depth * (loop->product * columns * load->padded_rows / 64 + loop->weights * left_squares);
    const float loaded_rows = fminf(load->padded_rows, (float)load->desc->m);
    const float feed = costs.feed_kib * (loaded_rows * a_row_kib + b_kib);
    const float chain = loop->chain + loop->chain_product * depth * consumer_squares(load);
    const float staging_kib = kernel->tma_store ? (float)(kernel->tile_m * kernel->tile_n) / 512 : 8;
    const float stages = floorf(((float)smm_hopper_shared_bytes(kernel->residents) / 1024 - staging_kib - 4) /
                                ((float)kernel->tile_m * a_row_kib + b_kib));
    const float latency = costs.memory_latency / fminf(stages, MOST_STAGES);
    const float l2 =
        costs.l2_kib * (float)launch->blocks * (loaded_rows * a_row_kib / (float)launch->multicast + b_kib);
    const float time = soft_max(soft_max(sharing * soft_max(compute, feed), l2), soft_max(chain, latency));
    if (kernel->loop != SMM_LOOP_FP8) {
        return time;
    }
    const int32_t b_scales = kernel->tile_n / smm_hopper_scale_columns(kernel->tile_n);
    return kernel->b_scale_type == SMM_TYPE_NONE ? costs.unscaled * time : time + costs.b_scale * (float)b_scales;
}

static float finish_ns(const workload *load, int32_t split) {
    const smm_hopper_kernel *kernel = load->kernel;
    float time = costs.tile_fixed + costs.loops[kernel->loop].tile * consumer_squares(load);
    if (split > 1 || !load->stores_by_tma) {
        const float squares = load->tile_rows * (float)kernel->tile_n / (64 * 64) / (float)split;
        const float each = costs.staged + (load->desc->activation != SMM_ACTIVATION_NONE ? costs.activation : 0);
        time += each * squares / (float)smm_hopper_consumers(kernel->loop, kernel->tile_m, kernel->tile_n);
        time += split > 1 ? costs.split_fixed + costs.split_exchange * squares * (float)(split - 1) : 0;
    } else if (load->desc->activation != SMM_ACTIVATION_NONE) {
        time += costs.activation_in_registers * load->padded_rows * (float)kernel->tile_n / (64 * 64);
    }
    return time;
}

// Sets the launch's `blocks` and `nanoseconds`, or returns false if it cannot be made.
static bool predict(const workload *load, smm_hopper_launch *launch) {
    const int32_t cluster = launch->split * launch->multicast;
    const int32_t room = load->sms * launch->per_sm / cluster;
    const int64_t columns = smm_ceil_div(load->desc->n, (int64_t)load->kernel->tile_n * launch->multicast);
    const int64_t most_tiles = smm_max(smm_most_tiles(load->desc, load->kernel->tile_m, columns), 1);
    if (room == 0 || most_tiles > INT32_MAX || (launch->split > 1 && most_tiles > room)) {
        return false;
    }
    // Where the tiles are known, no more blocks are launched than finish in as few rounds.
    const int64_t clusters =
        load->is_static ? smm_ceil_div(most_tiles, smm_ceil_div(most_tiles, room)) : smm_min(most_tiles, room);
    launch->blocks = (int32_t)clusters * cluster;
    const float at_once = fmaxf(fminf((float)clusters, floorf((float)room * cluster_reach[cluster])), 1);
    const float waves = load->row_tiles * (float)columns / at_once;
    const float rounds = load->is_static ? ceilf(waves) : fmaxf(waves + 0.5F, 1);
    const bool may_double = launch->per_sm > 1 && launch->blocks != load->sms;
    const float sharing = !may_double                  ? 1
                          : launch->blocks > load->sms ? 2
                                                       : 1 + (float)launch->blocks / (float)load->sms;
    const float steps = (float)smm_ceil_div(load->steps, launch->split);
    const float finish = finish_ns(load, launch->split);
    const float busy = rounds * steps * step_ns(load, launch, sharing) + (rounds - 1) * finish;
    launch->nanoseconds = costs.fixed + (launch->multicast > 1 ? costs.cluster_fixed : 0) +
                          1000 * soft_max(busy / 1000, load->memory_ns / 1000) + finish;
    return true;
}

static bool is_allowed(const workload *load, const smm_forcing *forcing, const smm_hopper_launch *launch) {
    const smm_hopper_kernel *kernel = load->kernel;
    const bool has_parts = kernel->tile_m > smm_hopper_part_rows(kernel->loop, kernel->tile_m);
    return smm_forcing_allows(forcing, SMM_SETTING_SPLIT, launch->split) &&
           smm_forcing_allows(forcing, SMM_SETTING_MULTICAST, launch->multicast) &&
           smm_forcing_allows(forcing, SMM_SETTING_PER_SM, launch->per_sm) &&
           (launch->per_sm == 1 || load->desc->sm_limit == 0) && (launch->multicast == 1 || has_parts) &&
           (launch->split == 1 || (load->is_static && !load->desc->batch_invariant));
}

bool smm_hopper_improve_launch(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const smm_device *device,
                               const smm_forcing *forcing, smm_hopper_launch *best) {
    const workload load = describe_workload(kernel, desc, device);
    bool improved = false;
    for (int32_t per_sm = 1; per_sm <= kernel->residents; per_sm++) {
        for (int32_t split = 0; split <= MOST_SPLIT; split++) {  // 0 stands for multicast, which excludes a split.
            smm_hopper_launch launch = {
                .split = split == 0 ? 1 : split, .multicast = split == 0 ? 2 : 1, .per_sm = per_sm};
            if (is_allowed(&load, forcing, &launch) && predict(&load, &launch) &&
                (best->blocks == 0 || launch.nanoseconds < best->nanoseconds)) {
                *best = launch;
                improved = true;
            }
        }
    }
    return improved;
}
