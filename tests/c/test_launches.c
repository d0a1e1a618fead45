// The host's side of GPU calls, on seeded descriptors: every plan must launch, as often as it says that it does.
#include <string.h>

#include "descriptors.h"
#include "stand_in_driver.h"
#include "support.h"

static const smm_device cards[] = {
    {sizeof(smm_device), SMM_DEVICE_CUDA, 0, 90, 132, 227 << 10, 50 << 20, .name = "H200"},
    {sizeof(smm_device), SMM_DEVICE_CUDA, 0, 89, 142, 99 << 10, 96 << 20, .name = "L40S"}};

#define LARGEST_BUFFER ((size_t)1 << 38)  // More than a card has.
#define SMALL_BUFFER ((size_t)1 << 40)    // Stands for a size that no plan reports.

static long count_of_seeds(long usual) {
    const char *asked = getenv("SCALEMM_RANDOM_CASES");
    return asked != NULL ? strtol(asked, NULL, 10) : usual;
}

static smm_operand_args operand_args(const smm_operand *operand, size_t bytes, size_t scales_bytes) {
    const int32_t alignment = operand->alignment != 0 ? operand->alignment : 16;
    const int32_t scales_alignment = operand->scales_alignment != 0 ? operand->scales_alignment : 4;
    return (smm_operand_args){new_buffer(bytes, alignment), new_buffer(scales_bytes, scales_alignment),
                              new_buffer(SMALL_BUFFER, 4)};
}

static smm_gemm_args product_args(const smm_gemm_desc *desc, const smm_plan_info *info, int32_t d_alignment) {
    smm_gemm_args args = {.size = sizeof args, .workspace_bytes = info->workspace_bytes};
    args.a = operand_args(&desc->a, info->a_bytes, info->a_scales_bytes);
    args.b = operand_args(&desc->b, info->b_bytes, info->b_scales_bytes);
    args.b_zero_points = new_buffer(info->b_zero_points_bytes, 1);
    args.counts = args.alpha = args.bias = args.c = args.output_scale = new_buffer(SMALL_BUFFER, 4);
    args.d = new_buffer(info->d_bytes, d_alignment);
    args.d_scales = new_buffer(info->d_scales_bytes, 4);
    args.workspace = new_buffer(info->workspace_bytes, 16);
    return args;
}

static bool fits_regions(const smm_plan_info *info) {
    return (info->a_bytes | info->b_bytes | info->d_bytes | info->workspace_bytes) < LARGEST_BUFFER;
}

static void check_run(smm_status status, const smm_plan *plan, const smm_plan_info *info, long seed) {
    char steps[1024];
    if (status != SMM_OK || stand_in.launches != info->launches) {
        (void)smm_plan_describe(plan, steps, sizeof steps);
        fail_at(__FILE__, __LINE__, "seed %ld made %d of %d launches: %s\n%s", seed, stand_in.launches, info->launches,
                status != SMM_OK ? smm_last_error() : "", steps);
    }
}

// Returns whether there is a plan.
static bool launch_product(const smm_gemm_desc *desc, const smm_device *card, long seed) {
    smm_plan *plan = NULL;
    smm_plan_info info = {.size = sizeof info};
    const bool runs =
        smm_plan_create(desc, card, &plan) == SMM_OK && smm_plan_query(plan, &info) == SMM_OK && fits_regions(&info);
    if (runs) {
        stand_in.regions = stand_in.launches = 0;
        const smm_gemm_args args = product_args(desc, &info, seed % 4 == 0 ? 4 : 16);
        check_run(smm_gemm(plan, &args, NULL), plan, &info, seed);
    }
    smm_plan_destroy(plan);
    return runs;
}

TEST(the_plan_of_any_product_launches) {
    const long seeds = count_of_seeds(20000);
    long launched = 0;
    for (long seed = 0; seed < seeds; seed++) {
        uint64_t state = (uint64_t)seed;
        const smm_gemm_desc desc = draw_descriptor(&state);
        launched += launch_product(&desc, &cards[0], seed) && launch_product(&desc, &cards[1], seed);
    }
    assert_true(launched > seeds / 2);
}

// A kernel that takes few of the products may take long to launch once, and is left at that.
static long launches_when_forced(const char *kernel) {
    enum { ENOUGH_LAUNCHES = 20, USUAL_SEEDS = 10000, MOST_SEEDS = 400000 };
    static const char *const settings[] = {"", "", "", ":split=2", ":balance=2", ":balance=3", ":multicast=2"};
    long launched = 0;
    for (long seed = 0; launched < ENOUGH_LAUNCHES && seed < (launched > 0 ? USUAL_SEEDS : MOST_SEEDS); seed++) {
        char forced[128];
        uint64_t state = (uint64_t)seed;
        smm_gemm_desc desc = draw_descriptor(&state);
        (void)snprintf(forced, sizeof forced, "%s%s", kernel, settings[draw_below(&state, LENGTH(settings))]);
        desc.kernel = forced;
        launched += launch_product(&desc, &cards[0], seed);
    }
    return launched;
}

TEST(each_kernel_launches) {
    for (int32_t index = 0; index < smm_kernel_count(); index++) {
        smm_kernel_info kernel = {.size = sizeof kernel};
        assert_ok(smm_kernel_query(index, &kernel));
        // A gathering kernel finds its rows from a layer's routes, which no product has by itself.
        if (kernel.device_kind == SMM_DEVICE_CUDA && strstr(kernel.name, "gathering") == NULL) {
            require(launches_when_forced(kernel.name) > 0, "%s takes nothing that tools/plans/descriptors.c draws",
                    kernel.name);
        }
    }
}

// No card has the memory to test these.
TEST(products_near_the_limits_launch) {
    const long seeds = count_of_seeds(20000);
    long launched = 0;
    for (long seed = 0; seed < seeds; seed++) {
        uint64_t state = (uint64_t)seed;
        smm_gemm_desc desc = draw_descriptor(&state);
        int64_t *const extents[] = {&desc.m, &desc.n, &desc.k, &desc.groups};
        for (int grown = 0; grown < 1 + seed % 2; grown++) {
            const int64_t bits = 20 + draw_below(&state, 12);
            *extents[draw_below(&state, LENGTH(extents))] = (INT64_C(1) << bits) - 128 * (1 + draw_below(&state, 16));
        }
        launched += launch_product(&desc, &cards[seed % 5 == 0], seed);
    }
    assert_true(launched > seeds / 4);
}

static smm_operand without_strides(smm_operand operand) {
    operand.row_stride = operand.k_stride = operand.group_stride = 0;
    operand.scales.row_stride = operand.scales.k_stride = operand.scales.group_stride = 0;
    return operand;
}

// One product of a layer, in the formats of `like`.
static smm_gemm_desc part_of(const smm_gemm_desc *like, int64_t experts, int64_t n, int64_t k) {
    smm_gemm_desc part = {sizeof part, like->m, n, k, experts, .b_zero_points = like->b_zero_points};
    part.a = without_strides(like->a);
    part.b = without_strides(like->b);
    part.batch_invariant = like->batch_invariant;
    part.b_is_constant = like->b_is_constant;
    part.sm_limit = like->sm_limit;
    return part;
}

// A layer's plan does not report the spans of its weights, so they come from a plan of the part alone.
static smm_gemm_args part_args(const smm_gemm_desc *part, const smm_device *card, const smm_plan_info *of_layer) {
    smm_gemm_desc grouped = *part;
    grouped.grouping = SMM_GROUPING_OFFSETS;
    grouped.a = (smm_operand){.type = SMM_TYPE_BF16};
    grouped.d.type = SMM_TYPE_BF16;
    grouped.activation = SMM_ACTIVATION_NONE;
    smm_plan *plan = NULL;
    smm_plan_info info = {.size = sizeof info};
    assert_ok(smm_plan_create(&grouped, card, &plan));
    assert_ok(smm_plan_query(plan, &info));
    smm_plan_destroy(plan);
    info.a_bytes = of_layer->a_bytes;
    info.a_scales_bytes = of_layer->a_scales_bytes;
    info.d_bytes = of_layer->d_bytes;
    return product_args(part, &info, 16);
}

enum { GATE_UP, DOWN, UP, PARTS };

// Most formats and shapes have no packed layout, and stay plain.
static void pack_weights(smm_gemm_desc *part, const smm_device *card) {
    smm_gemm_desc grouped = *part;
    grouped.grouping = SMM_GROUPING_OFFSETS;
    smm_pack_info packing = {.size = sizeof packing};
    part->b_packing = smm_pack_query(&grouped, card, &packing) == SMM_OK ? packing.packing : 0;
}

// The result points into `parts`.
static smm_moe_desc draw_layer(long seed, const smm_device *card, smm_gemm_desc parts[PARTS]) {
    uint64_t state = (uint64_t)seed;
    smm_gemm_desc like = draw_descriptor(&state);
    like.m = seed % 2 == 0 ? like.m % 24 : like.m;
    const int64_t experts = 1 + draw_below(&state, seed % 3 == 0 ? SMM_MOE_MAX_EXPERTS : 16);
    const bool has_up = draw_below(&state, 8) == 0;
    parts[GATE_UP] = part_of(&like, experts, has_up ? like.n : 2 * like.n, like.k);
    parts[DOWN] = part_of(&like, experts, like.k, like.n);
    parts[UP] = part_of(&like, experts, like.n, like.k);
    parts[GATE_UP].activation = SMM_ACTIVATION_SWIGLU;
    parts[DOWN].d.type = SMM_TYPE_BF16;
    if (like.b_is_constant) {
        pack_weights(&parts[GATE_UP], card);
        pack_weights(&parts[DOWN], card);
    }
    if (like.a.cast_type == SMM_TYPE_NONE && like.a.type != SMM_TYPE_F16) {
        parts[DOWN].a = (smm_operand){.type = SMM_TYPE_BF16};
    }
    parts[UP].a = (smm_operand){0};
    smm_moe_desc desc = {sizeof desc, &parts[GATE_UP], has_up ? &parts[UP] : NULL, &parts[DOWN], .top_k = 1};
    desc.top_k += (int32_t)draw_below(&state, seed % 7 == 0 ? SMM_MOE_MAX_TOP_K : 8);
    desc.weights_on_input = draw_below(&state, 8) == 0;
    desc.slice_tokens = draw_below(&state, 8) == 0 ? 1 + like.m / 3 : 0;
    return desc;
}

// Returns whether there is a plan.
static bool launch_layer(const smm_moe_desc *desc, const smm_device *card, long seed) {
    smm_plan *plan = NULL;
    if (smm_moe_plan_create(desc, card, &plan) != SMM_OK) {
        return false;
    }
    smm_plan_info info = {.size = sizeof info};
    size_t bound = 0;
    assert_ok(smm_plan_query(plan, &info));
    assert_ok(smm_moe_workspace_bound(desc, card, &bound));
    require(info.workspace_bytes <= bound, "seed %ld needs more than its bound", seed);
    stand_in.regions = stand_in.launches = 0;
    const smm_gemm_args gate_up = part_args(desc->gate_up, card, &info);
    const smm_gemm_args down = part_args(desc->down, card, &info);
    smm_gemm_args up;
    smm_moe_args args = {sizeof args, &gate_up, NULL, &down, .workspace_bytes = info.workspace_bytes};
    if (desc->up != NULL) {
        up = part_args(desc->up, card, &info);
        args.up = &up;
    }
    args.ids = args.weights = new_buffer(SMALL_BUFFER, 4);
    args.workspace = new_buffer(info.workspace_bytes, 16);
    check_run(smm_moe(plan, &args, NULL), plan, &info, seed);
    smm_plan_destroy(plan);
    return true;
}

TEST(the_plan_of_any_layer_launches_within_its_bound) {
    const long seeds = count_of_seeds(4000);
    long launched = 0;
    for (long seed = 0; seed < seeds; seed++) {
        const smm_device *card = &cards[seed % 5 == 0];
        smm_gemm_desc parts[PARTS];
        const smm_moe_desc desc = draw_layer(seed, card, parts);
        launched += launch_layer(&desc, card, seed);
    }
    assert_true(launched > seeds / 4);
}
