// The cost model: predicts the time of each way to launch a kernel, from what limits an SM and what limits the card.
#include <math.h>

#include "cuda/hopper/hopper.h"

enum { MOST_STAGES = 16, DRAWS = 16, SHORT_LAUNCH_NS = 5000 };

// What one step of a main loop costs an SM, in nanoseconds.
typedef struct loop_costs {
    float product;        // For each 64 x 64 x 64 multiplied.
    float weights;        // For each 64 x 64 on the 64-row side, on top of that: decoding, or reading it.
    float chain;          // The least that one consumer takes, if nothing else holds it up,
    float chain_product;  // and what each of its own 64 x 64 x 64 adds to that.
    float tile;           // At the end of a tile, for each 64 x 64 of it that a consumer holds.
    float split;          // For blocks that split K to meet,
    float exchange;       // and for each 64 x 64 that one receives.
    float multicast;      // For two blocks that multicast to meet at the start and the end.
    float crowded;        // If too few SMs are left for the next launch to set up on meanwhile.
} loop_costs;

// Written by tools/tune/fit.py, from the timings beside it.
static const struct {
    loop_costs loops[SMM_HOPPER_LOOPS];
    loop_costs promoted;    // SMM_LOOP_DECODE with an f32 total.
    float unscaled;         // The share of the FP8 loop's time that remains with no scales to apply.
    float b_scale;          // What each of B's scales in a step adds to an unswapped FP8 consumer's time.
    float lone_part;        // The share of a part's time that an FP8 tile loses if one consumer has a part more.
    float decode_fp8;       // How many times as long FP8 weights take to decode as FP4 ones.
    float scale_word;       // For the scale warp to copy four one-byte scales, where TMA cannot,
    float wide_scale_word;  // and the same in tiles of over 128 columns.
    float l2_kib;           // For L2 to hand out 1 KiB, to any SM.
    float feed_kib;         // For an SM to take in 1 KiB.
    float straddling_l2;    // What rows that straddle L2's lines add to the first of those,
    float straddling_feed;  // and to the second.
    float memory_latency;
    float memory_share;   // Of the peak rate, which streaming reaches.
    float sm_memory_kib;  // The least in which one SM fetches 1 KiB from memory.
    float contended;      // What memory loses on bytes that many blocks ask for at once.
    float awaited_a;      // The share of their time in memory that such bytes of A add to a short launch,
    float awaited_b;      // and those of B.
    float fixed;          // A launch, its first load and its last store.
    float first_scales;   // What scales add to the first load.
    float tile_fixed;
    float last_store;               // For each 64 x 64 of the last tile, which nothing overlaps.
    float staged;                   // For each 64 x 64 that a consumer takes through the general epilogue,
    float activation;               // and what an activation adds.
    float activation_in_registers;  // The same where sums are finished in registers.
    float gate;                     // There a gate takes this,
    float inputs;                   // scales and a bias this,
    float element_stores;           // and rows that are not whole vectors this.
    float lockstep;         // The share of a step that two blocks lose in waiting for each other, if they multicast.
    float memory_lockstep;  // The same where memory sets the time.
    float team_fixed;
    float ragged_rounds;  // What the last of many rounds adds to the average, where only the device knows the tiles.
    float ragged_parts;   // In a few rounds, how much taller than the average the busiest block's later tiles are.
    float shares;         // What equal shares of parts lose, since blocks that run together share less in L2.
    float balancing;      // For the scheduler to try either.
    float fold_fp8;       // How many times as long FP8 weights take to fold as FP4 ones.
    float fold_prepass;   // What folding A takes beyond expanding it.
    float cast;           // For one warpgroup to cast a step's rows,
    float cast_pass;      // and what each four rows add.
    float cast_loads;     // For the operand warp to start such a step's loads.
    // The timings have no launch to which the rest apply, so a fit keeps them.
    float routed_crowding;  // What a layer's second product loses if the first leaves it no SM to start on.
    float routed_cast;      // The least that a casting step takes where the router's choices are read.
    float gathered_kib;     // What each KiB of A adds to a step where warps gather it.
} costs = {
    .loops = {[SMM_LOOP_FP8] = {31.2F, 9.09F, 88.1F, 1.87F, 282, 676, 400, 326, 687},
              [SMM_LOOP_FP8_SWAPPED] = {47.1F, 24, 6.54F, 108, 196, 185, 1160, 389, 724},
              [SMM_LOOP_16BIT] = {66.1F, 9.64F, 6.04F, 91, 221, 1190, 384, 439, 589},
              [SMM_LOOP_DECODE] = {55.7F, 66.8F, 194, 47.6F, 484, 171, 751, 590, 572},
              [SMM_LOOP_FOLD] = {24.4F, 72.3F, 409, 67.3F, 859, 271, 564, 287, 1230},
              [SMM_LOOP_GROUPS] = {48.9F, 83.8F, 393, 22.3F, 1100, 391, 1090, 719, 540},
              [SMM_LOOP_SHORT_GROUPS] = {49.7F, 168, 687, 151, 365, 913, 1420, 761, 298},
              [SMM_LOOP_GROUPS_OF_16] = {226, 204, 698, 199, 123, 524, 1100, 596, 325},
              [SMM_LOOP_I8] = {32.7F, 6.55F, 15.1F, 16.8F, 274, 584, 728, 546, 999},
              [SMM_LOOP_16BIT_A128] = {70, 20, 200, 70, 842, 137, 766, 543, 583},
              [SMM_LOOP_TF32] = {140, 30, 145, 180, 485, 475, 711, 647, 623},
              [SMM_LOOP_PACKED_NVFP4] = {42.8F, 52.8F, 187, 55.5F, 338, 73.7F, 616, 425, 503},
              [SMM_LOOP_PACKED_MXFP4] = {49.1F, 47, 158, 69.3F, 150, 52.7F, 648, 349, 613},
              [SMM_LOOP_PACKED_FP8] = {32, 38.5F, 239, 22.5F, 430, 49.9F, 590, 266, 848},
              [SMM_LOOP_PACKED_INT4] = {57.6F, 34.8F, 234, 21.5F, 292, 88.6F, 595, 347, 670},
              [SMM_LOOP_PACKED_G32] = {87.8F, 40.6F, 273, 139, 59.8F, 244, 603, 299, 722},
              [SMM_LOOP_PACKED_RELATIVE] = {47.3F, 49.8F, 160, 81.5F, 123, 58.3F, 687, 301, 554}},
    .promoted = {58.7F, 59.7F, 372, 52.1F, 886, 126, 795, 564, 601},
    .unscaled = 0.968F,
    .b_scale = 8.68F,
    .lone_part = 0.5F,
    .decode_fp8 = 1.25F,
    .scale_word = 1.18F,
    .wide_scale_word = 1.42F,
    .l2_kib = 0.0561F,
    .feed_kib = 4.59F,
    .straddling_l2 = 0.549F,
    .straddling_feed = 0.103F,
    .memory_latency = 1090,
    .memory_share = 0.925F,
    .sm_memory_kib = 12.3F,
    .contended = 0.437F,
    .awaited_a = 0.772F,
    .awaited_b = 0.102F,
    .fixed = 1620,
    .first_scales = 635,
    .tile_fixed = 393,
    .last_store = 64.9F,
    .staged = 3000,
    .activation = 294,
    .activation_in_registers = 194,
    .gate = 178,
    .inputs = 77,
    .element_stores = 236,
    .lockstep = 0.0208F,
    .memory_lockstep = 0.0263F,
    .team_fixed = 9.63F,
    .ragged_rounds = 0.777F,
    .ragged_parts = 0.103F,
    .shares = 1.02F,
    .balancing = 528,
    .fold_fp8 = 1.3F,
    .fold_prepass = 1490,
    .cast = 211,
    .cast_pass = 48.5F,
    .cast_loads = 86.3F,
    .routed_crowding = 1500,
    .routed_cast = 170,
    .gathered_kib = 2.7F,
};

// A cluster must fit within one of the card's groups of SMs, which leaves some over. This is the share that it can use.
static const float cluster_reach[SMM_MOST_SPLIT + 1] = {0, 1, 1, 0.89F, 0.91F, 0.8F, 0.775F, 0.75F, 0.8F};

static const loop_costs *costs_of(const smm_hopper_kernel *kernel) {
    const bool promotes = smm_hopper_promotes(kernel->loop, kernel->a_type, kernel->a_scale_type, kernel->b_scale_type);
    return kernel->loop == SMM_LOOP_DECODE && promotes ? &costs.promoted : &costs.loops[kernel->loop];
}

// What is known of a kernel on a product before its launch is chosen.
typedef struct workload {
    const smm_hopper_kernel *kernel;
    const smm_gemm_desc *desc;
    int32_t sms;
    bool is_static;
    bool starts_layer;
    bool rounds_in_registers;
    bool has_inputs;
    bool stores_vectors;
    float row_tiles;    // In all groups; an average where only the device knows.
    float tile_rows;    // That exist, in the typical tile,
    float padded_rows;  // and with its last part filled.
    int32_t steps;
    float feeding_ns;  // What producer warps take to cast a step, or to copy its scales.
    float memory_ns;
    bool a_straddles;
    bool b_straddles;
    float cold_a;             // The share of a tile's A that it is the first to ask for,
    float cold_b;             // and of its B.
    float a_share;            // Of the bytes moved.
    float contended_b_share;  // B's share, less that of the first block to ask for it.
} workload;

// Limits that are close to each other get in each other's way, so this is a little more than the larger.
static float soft_max(float a, float b) {
    return sqrtf(sqrtf(a * a * a * a + b * b * b * b));
}

// The rows that a group is expected to have.
static float typical_rows(const smm_gemm_desc *desc) {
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

static bool straddles_lines(const smm_operand *operand) {
    return smm_type_bytes(operand->type, smm_max(operand->row_stride, operand->k_stride)) % SMM_HOPPER_BOX_BYTES != 0;
}

static float feeding_ns(const smm_hopper_kernel *kernel, const smm_product *product, float rows) {
    const smm_gemm_desc *desc = &product->desc;
    if (smm_hopper_casts(kernel)) {
        const int32_t feeders = smm_hopper_feeders(kernel->loop, kernel->tile_n, kernel->a_type, kernel->extras);
        const float least = smm_reads_choices(product->routing) ? costs.routed_cast : costs.cast_loads;
        return fmaxf((costs.cast + costs.cast_pass * ceilf(rows / 4)) / (float)feeders, least);
    }
    if (!smm_type_is_in(kernel->b_scale_type, SMM_TYPES_BYTE_SCALES) || smm_hopper_has_scale_units(desc, &desc->b)) {
        return 0;
    }
    const int64_t words = kernel->tile_n * smm_ceil_div(kernel->tile_k, 4 * desc->b.scales.block_k);
    return (float)words * (kernel->tile_n > 128 ? costs.wide_scale_word : costs.scale_word);
}

// `spread` is the count of a group's tiles along its rows, or 0 for as few as can be.
static workload describe_workload(const smm_hopper_kernel *kernel, const smm_product *product, int64_t spread) {
    const smm_gemm_desc *desc = &product->desc;
    const smm_device *device = product->device;
    const bool is_static = smm_grouping_is_static(desc->grouping);
    const bool exact = is_static || smm_groups_along_k(desc->grouping);
    const int32_t part_rows = smm_hopper_rows_in_part(kernel);
    const float rows = fmaxf(typical_rows(desc), 0.01F);
    const float row_tiles = spread > 0 ? (float)spread : pieces(rows, kernel->tile_m, exact);
    const float groups = (float)smm_max(desc->groups, 1) * fminf(rows, 1);
    const int64_t k = smm_likely_k(desc);
    const float a_bytes = groups * rows * (float)smm_type_bytes(desc->a.type, k);
    const float b_bytes = groups * (float)desc->n * (float)smm_type_bytes(desc->b.type, k);
    const float bytes = fmaxf(a_bytes + b_bytes + groups * rows * (float)smm_type_bytes(desc->d.type, desc->n), 1);
    const float bytes_per_ns = device->memory_bytes_per_s > 0 ? (float)device->memory_bytes_per_s * 1e-9F : 3350;
    const float parts = pieces(rows, part_rows, exact) / row_tiles;
    const smm_epilogue_needs needs = smm_epilogue_needs_of(desc, &product->deferred);
    return (workload){
        .kernel = kernel,
        .desc = desc,
        .sms = product->sms,
        .is_static = is_static,
        .starts_layer = product->routing == SMM_ROUTING_FROM_TOKENS,
        .rounds_in_registers = smm_hopper_rounds_in_registers(kernel, product),
        .has_inputs = needs.row_scales || needs.column_inputs,
        .stores_vectors = smm_hopper_stores_vectors(desc) && !smm_hopper_quantizes(kernel),
        .row_tiles = groups * row_tiles,
        .tile_rows = rows / row_tiles,
        .padded_rows = (exact && (row_tiles < 8 || spread > 0) ? ceilf(parts) : parts) * (float)part_rows,
        .steps = (int32_t)smm_ceil_div(k, kernel->tile_k),
        .feeding_ns = feeding_ns(kernel, product, rows),
        .cold_a = 1 / (float)smm_max(smm_ceil_div(desc->n, kernel->tile_n), 1),
        .cold_b = 1 / row_tiles,
        .memory_ns = bytes / (bytes_per_ns * costs.memory_share),
        .a_straddles = straddles_lines(&desc->a),
        .b_straddles = desc->b_packing == 0 && straddles_lines(&desc->b),
        .a_share = a_bytes / bytes,
        .contended_b_share = b_bytes / bytes * (1 - 1 / row_tiles),
    };
}

// The 64 x 64 pieces of a tile of `rows` that the busiest consumer holds.
static float consumer_squares(const smm_hopper_kernel *kernel, float rows) {
    const float team_size = (float)smm_hopper_team_size(kernel->loop, kernel->tile_m, kernel->tile_n);
    return smm_hopper_is_swapped(kernel->loop) ? rows / 64
                                               : ceilf(rows / 64 / team_size - 0.1F) * (float)kernel->tile_n / 64;
}

// Two FP8 consumers keep the tensor cores busy by taking turns, so these idle while one scales a part that has no
// match.
static float lone_parts(const smm_hopper_kernel *kernel, float rows) {
    const bool takes_turns = kernel->loop == SMM_LOOP_FP8 && kernel->b_scale_type != SMM_TYPE_NONE &&
                             smm_hopper_team_size(kernel->loop, kernel->tile_m, kernel->tile_n) == 2;
    return takes_turns ? fabsf(rows / 64 - 2 * floorf(rows / 128 + 0.5F)) : 0;
}

// What the SM's arithmetic takes for a step of a tile whose parts have `rows`.
static float compute_ns(const smm_hopper_kernel *kernel, float rows) {
    const loop_costs *loop = costs_of(kernel);
    const float columns = (float)kernel->tile_n / 64;
    const float left_squares = smm_hopper_is_swapped(kernel->loop) ? columns : rows / 64;
    const bool converts_fp8 =
        smm_hopper_converts_b(kernel->loop) && kernel->b_type == SMM_TYPE_E4M3 && kernel->a_type != SMM_TYPE_F16;
    const float of_fp8 = kernel->loop == SMM_LOOP_FOLD ? costs.fold_fp8 : costs.decode_fp8;
    const float weights = loop->weights * (converts_fp8 ? of_fp8 : 1);
    const float busy_parts = rows / 64 + costs.lone_part * lone_parts(kernel, rows);
    return (loop->product * columns * busy_parts + weights * left_squares) * (float)kernel->tile_k / 64;
}

// `sharing` is the number of blocks on the busiest SM.
static float step_ns(const workload *load, const smm_candidate *launch, float rows, float sharing) {
    const smm_hopper_kernel *kernel = load->kernel;
    const loop_costs *loop = costs_of(kernel);
    const float a_row_kib = (float)smm_type_bytes(load->desc->a.type, kernel->tile_k) / 1024;
    const float b_kib = (float)(kernel->tile_n * smm_type_bytes(load->desc->b.type, kernel->tile_k)) / 1024;
    const float a_kib = fminf(rows, (float)load->desc->m) * a_row_kib;
    const float chain = loop->chain + loop->chain_product * (float)kernel->tile_k / 64 * consumer_squares(kernel, rows);
    const int32_t room = smm_hopper_shared_bytes(kernel->residents) -
                         smm_hopper_staging_bytes(kernel->tile_m, kernel->tile_n, kernel->teams, kernel->extras);
    const float stage_rows = smm_hopper_converts_b(kernel->loop) ? rows : (float)kernel->tile_m;
    const float stages = floorf(((float)room / 1024 - 4) / (stage_rows * a_row_kib + b_kib));
    const float latency = fmaxf(costs.memory_latency / fminf(stages, MOST_STAGES),
                                sharing * costs.sm_memory_kib * (a_kib * load->cold_a + b_kib * load->cold_b));
    const float fetched_a_kib = a_kib / (float)launch->settings.multicast;
    const float straddling_kib = (load->a_straddles ? fetched_a_kib : 0) + (load->b_straddles ? b_kib : 0);
    const float l2_kib = (float)launch->blocks * (fetched_a_kib + b_kib + costs.straddling_l2 * straddling_kib);
    const float feed = costs.feed_kib * (a_kib + b_kib + costs.straddling_feed * straddling_kib);
    const float work = sharing * soft_max(compute_ns(kernel, rows), feed);
    const float serial = fmaxf(chain / (float)kernel->teams, load->feeding_ns);
    const float time = soft_max(soft_max(work, costs.l2_kib * l2_kib), soft_max(serial, latency)) *
                           (launch->settings.multicast > 1 ? 1 + costs.lockstep : 1) +
                       (smm_hopper_gathers(kernel) ? costs.gathered_kib * a_kib : 0);
    if (kernel->loop != SMM_LOOP_FP8) {
        return time;
    }
    const int32_t b_scales = kernel->tile_n / smm_hopper_scale_columns(kernel->tile_n);
    return kernel->b_scale_type == SMM_TYPE_NONE ? costs.unscaled * time : time + costs.b_scale * (float)b_scales;
}

// From the end of a tile's main loop to the start of the next.
static float finish_ns(const workload *load, float rows) {
    const smm_activation activation = load->desc->activation;
    float epilogue = costs.staged + (activation != SMM_ACTIVATION_NONE ? costs.activation : 0);
    if (load->rounds_in_registers) {
        const float activating = smm_is_gated(activation)            ? costs.gate
                                 : activation != SMM_ACTIVATION_NONE ? costs.activation_in_registers
                                                                     : 0;
        // These keep the schedulers or the stores busy, so more consumers do not speed them up.
        epilogue =
            (float)smm_hopper_team_size(load->kernel->loop, load->kernel->tile_m, load->kernel->tile_n) *
            (activating + (load->has_inputs ? costs.inputs : 0) + (load->stores_vectors ? 0 : costs.element_stores));
    }
    return costs.tile_fixed + (costs_of(load->kernel)->tile + epilogue) * consumer_squares(load->kernel, rows);
}

// What a launch takes besides its main loops and their epilogues.
static float overhead_ns(const workload *load, const smm_candidate *launch) {
    const smm_settings *settings = &launch->settings;
    const smm_hopper_kernel *kernel = load->kernel;
    const loop_costs *loop = costs_of(kernel);
    const float split = (float)settings->cluster_split;
    const float squares_in_a_row = (float)kernel->tile_n / (64 * 64) / split;
    const float sent_rows = smm_hopper_is_swapped(kernel->loop) ? (float)kernel->tile_m : load->tile_rows;
    const float received = sent_rows * squares_in_a_row * (split - 1) * (float)kernel->teams;
    return costs.fixed + (kernel->b_scale_type != SMM_TYPE_NONE ? costs.first_scales : 0) +
           costs.last_store * load->tile_rows * squares_in_a_row + (settings->multicast > 1 ? loop->multicast : 0) +
           (settings->cluster_split > 1 ? loop->split + loop->exchange * received : 0) +
           (kernel->teams > 1 ? costs.team_fixed : 0) +
           (load->starts_layer ? costs.routed_crowding * (float)launch->blocks / (float)load->sms : 0) +
           (settings->dealing != SMM_DEAL_WHOLE_TILES ? costs.balancing : 0) +
           (kernel->loop == SMM_LOOP_FOLD ? costs.fold_prepass : 0);
}

// The time of a tile of `rows`, up to the start of the next.
static float tile_ns(const workload *load, const smm_candidate *launch, float rows) {
    const smm_settings *settings = &launch->settings;
    const bool may_double = settings->per_sm > 1 && (launch->blocks != load->sms || settings->cluster_split > 1);
    const float sharing = !may_double                  ? 1
                          : launch->blocks > load->sms ? 2
                                                       : 1 + (float)launch->blocks / (float)load->sms;
    const float steps = (float)smm_ceil_div(load->steps, settings->cluster_split);
    return steps * step_ns(load, launch, rows, sharing) + finish_ns(load, rows);
}

// The slowest of the shares of `length` parts, cut as TileScheduler::find_in_share() does. A column has `parts`.
static float slowest_share_ns(const workload *load, const smm_candidate *launch, uint32_t length, uint32_t parts) {
    const int32_t part_rows = smm_hopper_rows_in_part(load->kernel);
    const uint32_t tile_parts = (uint32_t)smm_max(load->kernel->tile_m / part_rows, 1);
    float of_height[SMM_HOPPER_MOST_PARTS + 1] = {0};
    for (uint32_t height = 1; height <= tile_parts; height++) {
        of_height[height] = tile_ns(load, launch, (float)height * (float)part_rows);
    }
    float slowest = 0;
    uint32_t start = 0;
    for (int32_t share = 0; share < launch->blocks / launch->settings.multicast && (share == 0 || start != 0);
         share++) {
        float time = 0;
        for (uint32_t left = length; left > 0;) {
            const uint32_t in_column = (uint32_t)smm_min(parts - start, left);
            const uint32_t height = smm_share_start(in_column, (in_column + tile_parts - 1) / tile_parts, 1);
            time += of_height[height];
            left -= height;
            start = start + height == parts ? 0 : start + height;
        }
        slowest = fmaxf(slowest, time);
    }
    return slowest;
}

// The time of the busiest block's tiles, of which there are `waves` on average.
static float busiest_ns(const workload *load, const smm_candidate *launch, float waves) {
    const smm_dealing dealing = launch->settings.dealing;
    const int64_t parts = smm_ceil_div(load->desc->m, smm_hopper_rows_in_part(load->kernel));
    const int64_t row_tiles = smm_max(smm_ceil_div(load->desc->m, load->kernel->tile_m), 1);
    const uint32_t length =
        (uint32_t)ceilf(fminf(waves, SMM_MOST_SHARED_ROUNDS) * (float)parts / (float)row_tiles - 0.001F);
    if (dealing != SMM_DEAL_EQUAL_SHARES || waves > SMM_MOST_SHARED_ROUNDS || parts <= 2 ||
        !smm_equal_shares_pay(length, (uint32_t)ceilf(waves), (uint32_t)smm_ceil_div(parts, row_tiles), (uint32_t)parts,
                              (uint32_t)row_tiles)) {
        return ceilf(waves) * tile_ns(load, launch, load->padded_rows);
    }
    return costs.shares * slowest_share_ns(load, launch, length, (uint32_t)parts);
}

// The time of the busiest block for one draw of the groups' parts. Sorting cuts tiles until the last round is full.
static float drawn_ns(const workload *load, const smm_candidate *launch, const int32_t *parts, float at_once) {
    const int32_t part_rows = smm_hopper_rows_in_part(load->kernel);
    const int32_t tile_parts = (int32_t)smm_max(load->kernel->tile_m / part_rows, 1);
    const int32_t least = launch->settings.dealing == SMM_DEAL_TALLEST_FIRST ? (tile_parts + 1) / 2 : tile_parts;
    float rounds = 0;
    float tallest = 0;
    float mean = 0;
    for (int32_t height = tile_parts; height >= least; height--) {
        int64_t tiles = 0;
        int64_t total = 0;
        int64_t most = 0;
        for (int64_t group = 0; group < load->desc->groups; group++) {
            const int64_t row_tiles = smm_ceil_div(parts[group], height);
            tiles += row_tiles;
            total += parts[group];
            most = smm_max(most, smm_ceil_div(parts[group], row_tiles));
        }
        if (height < tile_parts && (float)tiles > rounds * at_once) {
            break;
        }
        rounds = ceilf((float)tiles / at_once);
        tallest = (float)(most * part_rows);
        mean = fminf(((float)total / (float)tiles + costs.ragged_parts) * (float)part_rows, tallest);
    }
    return tile_ns(load, launch, tallest) + (rounds > 1 ? (rounds - 1) * tile_ns(load, launch, mean) : 0);
}

// The same where only the device knows the rows, and `at_once` rows of tiles run together. The sizes of a few groups
// do not average out, so their rounds are counted for several even draws.
static float busiest_ragged_ns(const workload *load, const smm_candidate *launch, float at_once) {
    const smm_gemm_desc *desc = load->desc;
    const float waves = load->row_tiles / at_once;
    if (waves > SMM_MOST_SORTED_ROUNDS || desc->groups > SMM_MOST_SORTED_GROUPS || desc->groups == 0 ||
        typical_rows(desc) < 1 || smm_groups_along_k(desc->grouping)) {
        return fmaxf(waves + costs.ragged_rounds, 1) * tile_ns(load, launch, load->padded_rows);
    }
    const float part_rows = (float)smm_hopper_rows_in_part(load->kernel);
    float total = 0;
    for (int draw = 0; draw < DRAWS; draw++) {
        int32_t parts[SMM_MOST_SORTED_GROUPS];
        for (int group = 0; group < desc->groups; group++) {
            const float place = ((float)draw + 0.5F) / DRAWS + (float)(group * (draw + 1)) * 0.618F;
            const float rows = fminf((0.5F + place - floorf(place)) * typical_rows(desc), (float)desc->m);
            parts[group] = (int32_t)ceilf(rows / part_rows);
        }
        total += drawn_ns(load, launch, parts, at_once);
    }
    return total / DRAWS;
}

// Sets the launch's `blocks` and `nanoseconds`, or returns false if it cannot be made.
static bool predict(const workload *load, smm_candidate *launch) {
    const smm_settings *settings = &launch->settings;
    const bool spreads = smm_hopper_spreads_rows(load->desc, settings);
    const int32_t cluster = settings->cluster_split * settings->multicast;
    const int32_t room = load->sms * settings->per_sm / cluster;
    const int64_t columns = smm_ceil_div(load->desc->n, (int64_t)load->kernel->tile_n * settings->multicast);
    const int64_t most_tiles = smm_max(smm_most_tiles(load->desc, load->kernel->tile_m, columns), 1);
    if (room == 0 || most_tiles > INT32_MAX ||
        (settings->cluster_split * load->kernel->teams > 1 && most_tiles > room)) {
        return false;
    }
    // Where the tiles are known, no more blocks are launched than finish in as few rounds.
    const int64_t clusters = spreads                                     ? (int64_t)load->row_tiles * columns
                             : settings->dealing != SMM_DEAL_WHOLE_TILES ? room
                             : load->is_static ? smm_ceil_div(most_tiles, smm_ceil_div(most_tiles, room))
                                               : smm_min(most_tiles, room);
    launch->blocks = (int32_t)clusters * cluster;
    const float at_once = fmaxf(fminf((float)clusters, floorf((float)room * cluster_reach[cluster])), 1);
    const float finish = finish_ns(load, load->padded_rows);
    const float waves = load->row_tiles * (float)columns / at_once;
    const bool has_one_round = load->desc->grouping == SMM_GROUPING_OFFSETS && (float)most_tiles <= at_once;
    const float busiest = load->is_static ? busiest_ns(load, launch, waves)
                          : has_one_round ? tile_ns(load, launch, load->padded_rows)
                                          : busiest_ragged_ns(load, launch, at_once / (float)smm_max(columns, 1));
    // Blocks that set up late hold up the end, but memory is busy with the others meanwhile.
    const float late = 2 * launch->blocks > load->sms ? costs_of(load->kernel)->crowded : 0;
    const float busy = fmaxf(busiest - finish, 0) + late;
    const float contended_a_share = load->a_share * (1 - 1 / (float)smm_max(columns, 1));
    const float memory = load->memory_ns * (1 + costs.contended * (contended_a_share + load->contended_b_share)) *
                         (settings->multicast > 1 ? 1 + costs.memory_lockstep : 1);
    const float awaited = fminf(load->memory_ns, SHORT_LAUNCH_NS) *
                          (costs.awaited_a * contended_a_share + costs.awaited_b * load->contended_b_share);
    launch->nanoseconds = overhead_ns(load, launch) + awaited + 1000 * soft_max(busy / 1000, memory / 1000) + finish;
    return true;
}

// The fewest tiles along the rows whose tallest is as short as one round allows, or 0 if whole tiles are no taller.
static int64_t spread_of(const workload *load, const smm_settings *settings) {
    const smm_gemm_desc *desc = load->desc;
    const smm_hopper_kernel *kernel = load->kernel;
    const int64_t columns = smm_ceil_div(desc->n, (int64_t)kernel->tile_n * settings->multicast) * desc->groups;
    const int64_t parts = smm_ceil_div(desc->m, smm_hopper_rows_in_part(kernel));
    const int64_t most = load->sms / settings->multicast / smm_max(columns, 1);
    if (most == 0 || parts == 0 || columns == 0) {
        return 0;
    }
    const int64_t height = smm_ceil_div(parts, most);
    return height < smm_ceil_div(parts, smm_ceil_div(desc->m, kernel->tile_m)) ? smm_ceil_div(parts, height) : 0;
}

static bool predict_spread(const workload *whole, const smm_product *product, smm_candidate *launch) {
    const int64_t spread = spread_of(whole, &launch->settings);
    if (spread == 0) {
        return false;
    }
    const workload load = describe_workload(whole->kernel, product, spread);
    return predict(&load, launch);
}

int smm_hopper_predict(const smm_hopper_kernel *kernel, const smm_product *product, smm_candidate *candidates,
                       int count) {
    const workload load = describe_workload(kernel, product, 0);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        const bool spreads = smm_hopper_spreads_rows(&product->desc, &candidates[i].settings);
        if (spreads ? predict_spread(&load, product, &candidates[i]) : predict(&load, &candidates[i])) {
            candidates[kept++] = candidates[i];
        }
    }
    return kept;
}
