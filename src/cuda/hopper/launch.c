// From a choice and its buffers to the argument of a Hopper kernel.
#include "core/error.h"
#include "cuda/hopper/hopper.h"

// initcheck does not see TMA's stores, and would report each read of what they wrote.
#ifdef SMM_FOR_INITCHECK
enum { TMA_MAY_STORE = false };
#else
enum { TMA_MAY_STORE = true };
#endif

extern smm_cuda_image smm_image_group_maps;

enum { EARLY_LOAD_BYTES = 32768 };  // The first step of A would queue behind more.
enum { FIRST_WAVE_STEPS = 4 };      // Later ones have time to arrive while these are taken in.

// A matrix, or one for each group, as TMA walks it: `lines` of `length` neighbouring elements.
typedef struct tma_matrix {
    const void *data;
    int64_t length;
    int64_t lines;
    int64_t line_bytes;   // From one line to the next.
    int64_t group_bytes;  // 0 if the groups share it.
} tma_matrix;

static smm_cuda_tensor tensor_of(tma_matrix matrix, int64_t groups, uint32_t element_bytes, int32_t box_length,
                                 int32_t box_lines) {
    // An axis of one element has no use for its stride, but TMA still checks it.
    const int64_t unused_stride = smm_round_up(matrix.length * element_bytes, 16);
    const uint32_t box_bytes = (uint32_t)box_length * element_bytes;
    return (smm_cuda_tensor){
        .data = matrix.data,
        .element_bytes = element_bytes,
        .rank = 3,
        .extents = {matrix.length, matrix.lines, matrix.group_bytes != 0 ? groups : 1},
        .stride_bytes = {matrix.lines > 1 ? matrix.line_bytes : unused_stride,
                         matrix.group_bytes != 0 ? matrix.group_bytes : unused_stride},
        .box = {box_length, box_lines, 1},
        .swizzle_bytes = box_bytes,
    };
}

static tma_matrix k_major_bytes(const smm_operand *operand, const void *data, int64_t rows, int64_t k) {
    return (tma_matrix){data, smm_type_bytes(operand->type, k), rows,
                        smm_type_bytes(operand->type, operand->row_stride),
                        smm_type_bytes(operand->type, operand->group_stride)};
}

static smm_status encode(const smm_cuda_tensor *tensor, smm_tensor_map *map) {
    return smm_cuda_encode_map(tensor, (CUtensorMap *)map);
}

// The tiles along the rows of a dense or batched product.
static int64_t row_tiles_of(const smm_hopper_kernel *kernel, const smm_call *call) {
    const smm_gemm_desc *desc = &call->product->desc;
    const int32_t multicast = call->launch->settings.multicast;
    const int64_t columns = smm_ceil_div(desc->n, (int64_t)kernel->tile_n * multicast) * multicast * desc->groups;
    return smm_hopper_spreads_rows(desc, &call->launch->settings) ? call->launch->blocks / columns
                                                                  : smm_ceil_div(desc->m, kernel->tile_m);
}

// A bit for each number of parts, less one, that a tile may have.
static uint32_t part_counts(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, int64_t tiles,
                            bool may_deal_parts) {
    const int32_t part_rows = smm_hopper_rows_in_part(kernel);
    const int32_t most = kernel->tile_m / part_rows;
    const int64_t parts = smm_ceil_div(desc->m, part_rows);
    if (smm_hopper_needs_group_maps(desc)) {
        return 1U << (most - 1);
    }
    if (smm_grouping_is_static(desc->grouping) && !may_deal_parts) {
        return (1U << parts / tiles | 1U << smm_ceil_div(parts, tiles)) >> 1;
    }
    return (1U << smm_min(parts, most)) - 1;
}

// A load takes a warp about a hundred clocks to start, so there is a map for each height, and a step takes one load.
static smm_status map_a(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const smm_call *call,
                        smm_hopper_params *params) {
    params->a_maps = part_counts(kernel, desc, row_tiles_of(kernel, call), params->may_deal_parts);
    const int64_t k = smm_round_up(desc->k, smm_hopper_traits_of(kernel->loop).a_run);
    const uint32_t boxes =
        smm_hopper_casts(kernel) ? 1 : (uint32_t)smm_type_bytes(desc->a.type, kernel->tile_k) / SMM_HOPPER_BOX_BYTES;
    smm_cuda_tensor tensor =
        tensor_of(k_major_bytes(&desc->a, call->args.a.data, desc->m, k), desc->groups, 1, SMM_HOPPER_BOX_BYTES, 0);
    if (smm_hopper_casts(kernel)) {  // Plain rows of 16-bit elements.
        tensor.element_bytes = 2;
        tensor.extents[0] = (uint64_t)k;
        tensor.swizzle_bytes = 0;
    } else if (boxes > 1) {
        tensor.rank = 4;
        tensor.extents[3] = tensor.extents[2];
        tensor.extents[2] = tensor.extents[0] / SMM_HOPPER_BOX_BYTES;
        tensor.extents[0] = SMM_HOPPER_BOX_BYTES;
        tensor.stride_bytes[2] = tensor.stride_bytes[1];
        tensor.stride_bytes[1] = SMM_HOPPER_BOX_BYTES;
        tensor.box[2] = boxes;
        tensor.box[3] = 1;
    }
    for (int32_t i = 0; i < SMM_HOPPER_MOST_PARTS; i++) {
        // TMA is slow to fill rows that do not exist, but boxes that lie side by side must be whole parts.
        const int64_t rows = (i + 1) * (int64_t)smm_hopper_rows_in_part(kernel);
        tensor.box[1] = (uint32_t)(boxes > 1 ? rows : smm_min(rows, desc->m));
        if ((params->a_maps >> i & 1) != 0) {
            SMM_TRY(encode(&tensor, &params->a[i]));
        }
    }
    return SMM_OK;
}

// Splits the row axis so that a box gathers its rows in the order that the kernel wants. Within each set of
// `inner` x `middle` rows, row i + inner * j comes from i * `inner_rows` + j; the sets lie `set_rows` apart.
static int32_t reorder_rows(smm_cuda_tensor *tensor, uint32_t inner, uint32_t middle, uint64_t inner_rows,
                            uint64_t set_rows) {
    const smm_cuda_tensor plain = *tensor;
    const uint64_t row_bytes = plain.stride_bytes[0];
    const uint32_t set = inner * middle;
    *tensor = (smm_cuda_tensor){
        .data = plain.data,
        .element_bytes = plain.element_bytes,
        .rank = 5,
        .extents = {plain.extents[0], inner, middle, plain.extents[1] / set, plain.extents[2]},
        .stride_bytes = {inner_rows * row_bytes, row_bytes, set_rows * row_bytes, plain.stride_bytes[1]},
        .box = {plain.box[0], inner, middle, plain.box[1] / set, 1},
        .swizzle_bytes = plain.swizzle_bytes,
    };
    return __builtin_ctz(set);
}

// A box is a step's slabs in each of a tile's bands. Past the end of K or N it has zeros, which add nothing.
static smm_status map_packed_b(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const void *data,
                               smm_hopper_params *params) {
    const bool starts_early = smm_grouping_is_static(desc->grouping) || params->routing == SMM_ROUTING_OF_ROWS;
    const smm_packed_layout layout = smm_packed_layout_of(desc);
    const uint32_t lines =
        (uint32_t)(kernel->tile_k / smm_slab_k(layout.kind) * layout.slab_bytes / SMM_HOPPER_BOX_BYTES);
    const smm_cuda_tensor tensor = {
        .data = data,
        .element_bytes = 1,
        .rank = 4,
        .extents = {SMM_HOPPER_BOX_BYTES, layout.band_bytes / SMM_HOPPER_BOX_BYTES, layout.bands, desc->groups},
        .stride_bytes = {SMM_HOPPER_BOX_BYTES, layout.band_bytes, layout.group_bytes},
        .box = {SMM_HOPPER_BOX_BYTES, lines, kernel->tile_n / SMM_BAND_ROWS, 1},
    };
    const int64_t step_bytes = (int64_t)tensor.box[0] * tensor.box[1] * tensor.box[2];
    params->packed = (smm_packed_weights){
        .row_scales =
            layout.has_row_scales ? (const uint32_t *)((const char *)data + layout.bands * layout.band_bytes) : NULL,
        .group_stride = layout.group_bytes / (int64_t)sizeof(uint32_t),
        .bands = layout.bands,
        .slab_bytes = layout.slab_bytes,
        .early_loads = desc->b_is_constant && starts_early ? (int32_t)smm_ceil_div(EARLY_LOAD_BYTES, step_bytes) : 0,
        .has_zero_points = desc->b_zero_points.type != SMM_TYPE_NONE,
        .has_f16_scales = desc->b.scales.type == SMM_TYPE_F16 || smm_has_relative_scales(desc),
    };
    return encode(&tensor, &params->b);
}

static smm_status map_b(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const void *data,
                        smm_hopper_params *params) {
    if (desc->b_packing != 0) {
        return map_packed_b(kernel, desc, data, params);
    }
    const smm_operand *b = &desc->b;
    smm_cuda_tensor tensor;
    params->b_n_major = smm_hopper_b_is_n_major(desc);
    if (params->b_n_major) {
        const tma_matrix matrix = {data, desc->n, desc->k, 2 * b->k_stride, 2 * b->group_stride};
        tensor = tensor_of(matrix, desc->groups, 2, SMM_HOPPER_BOX_BYTES / 2, kernel->tile_k);
    } else {
        tensor = tensor_of(k_major_bytes(b, data, desc->n, desc->k), desc->groups, 1,
                           (int32_t)smm_type_bytes(b->type, kernel->tile_k), kernel->tile_n);
    }
    if (b->row_order == SMM_ROWS_SHUFFLED) {
        params->b_reorder_shift = reorder_rows(&tensor, 4, 8, 8, 32);
    } else if (smm_gating_of(desc->activation) == SMM_GATING_HALVES) {
        params->b_reorder_shift = reorder_rows(&tensor, 2, 1, (uint64_t)desc->n / 2, 1);
    }
    return encode(&tensor, &params->b);
}

static smm_status map_d(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, void *data,
                        smm_hopper_params *params) {
    const tma_matrix matrix = {data, smm_output_columns(desc), desc->m, 2 * desc->d.row_stride,
                               2 * desc->d.group_stride};
    const int32_t held = smm_hopper_is_swapped(kernel->loop) ? 64 : kernel->tile_n;
    const int32_t columns = smm_hopper_store_columns(smm_is_gated(desc->activation) ? held / 2 : held);
    smm_cuda_tensor tensor = tensor_of(matrix, desc->groups, 2, columns, smm_hopper_rows_in_part(kernel));
    if (columns != 64 && columns != 32) {
        tensor.swizzle_bytes = 0;
    }
    return encode(&tensor, &params->d);
}

static smm_scale_words scale_words(const smm_gemm_desc *desc, const smm_operand *operand, const void *data) {
    const smm_scales *scales = &operand->scales;
    if (scales->type == SMM_TYPE_NONE || operand->cast_type != SMM_TYPE_NONE ||
        (operand == &desc->b && desc->b_packing != 0)) {
        return (smm_scale_words){0};
    }
    if (smm_type_is_in(scales->type, SMM_TYPES_WIDE)) {
        return (smm_scale_words){
            .data = data,
            .row_stride = (uint32_t)smm_type_bytes(scales->type, scales->row_stride),
            .word_stride = (uint32_t)smm_type_bytes(scales->type, scales->k_stride),
            .group_stride = smm_type_bytes(scales->type, scales->group_stride),
            .row_shift = __builtin_ctzll((unsigned long long)scales->block_rows),  // The stride is 0 for all rows.
            .row_order = operand->row_order,
        };
    }
    const bool tiled = scales->layout == SMM_SCALES_TILED_128X4;
    const int64_t k_blocks = smm_ceil_div(desc->k, scales->block_k);
    return (smm_scale_words){
        .data = data,
        .row_stride = (uint32_t)(tiled ? 512 * smm_ceil_div(k_blocks, 4) : scales->row_stride),
        .word_stride = tiled ? 512 : 4,
        .group_stride = scales->group_stride,
        .row_bytes = (int32_t)k_blocks,
        .k_shift = scales->block_k == 32 ? 1 : 0,
        .tiled = tiled,
        .in_bulk = smm_hopper_has_scale_units(desc, operand) && (uintptr_t)data % 16 == 0,
        .row_order = operand->row_order,
    };
}

static smm_integer_groups integer_groups(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc,
                                         const int8_t *zero_points) {
    const smm_scales *scales = &desc->b.scales;
    const smm_matrix *layout = &desc->b_zero_points;
    const int64_t units = scales->block_k / smm_hopper_traits_of(kernel->loop).unit_k;
    return (smm_integer_groups){
        .zero_points = layout->type == SMM_TYPE_NONE ? NULL : zero_points,
        .group_stride = layout->group_stride,
        .row_stride = (uint32_t)layout->row_stride,
        .block_stride = (uint32_t)layout->column_stride,
        .units_reciprocal = scales->block_k >= desc->k ? 0 : (uint32_t)smm_ceil_div(INT64_C(1) << 31, units),
        .scale_type = scales->type == SMM_TYPE_NONE ? SMM_TYPE_F32 : scales->type,
    };
}

// Chooses how the unswapped FP8 loop gets A's scales, if they are one for each row.
static smm_status route_a_scales(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc,
                                 smm_hopper_params *params) {
    const smm_scale_words *scales = &params->a_scales;
    const int64_t words = smm_ceil_div(desc->k, SMM_HOPPER_SCALE_K);
    if (kernel->loop != SMM_LOOP_FP8 || kernel->teams > 1 || scales->data == NULL || scales->row_shift != 0 ||
        (uintptr_t)scales->data % 16 != 0 || desc->groups == 0 || words == 0) {
        return SMM_OK;
    }
    if (scales->row_stride == 4 && scales->word_stride >= 16) {
        const int64_t bytes =
            (desc->groups - 1) * scales->group_stride + (words - 1) * scales->word_stride + 4 * desc->m;
        params->a_scale_route = SMM_SCALES_BY_STEPS;
        params->a_scales_end = scales->data + bytes / 16 * 16;
    } else if (scales->word_stride == 4 && scales->row_stride >= 4 * words &&
               (scales->row_stride | scales->group_stride) % 16 == 0 && words % 4 == 0 &&
               !smm_groups_along_k(desc->grouping)) {
        const tma_matrix matrix = {scales->data, 4 * words, desc->m, scales->row_stride, scales->group_stride};
        smm_cuda_tensor tensor = tensor_of(matrix, desc->groups, 1, 16, (int32_t)smm_min(kernel->tile_m, desc->m));
        tensor.swizzle_bytes = 0;
        params->a_scale_route = SMM_SCALES_BY_CHUNKS;
        return encode(&tensor, &params->a_scale_map);
    }
    return SMM_OK;
}

// With no tile to follow, it is quicker for the warps to write their own sums than to hand them over.
static bool has_one_round(const smm_hopper_kernel *kernel, const smm_call *call) {
    const smm_gemm_desc *desc = &call->product->desc;
    const int32_t multicast = call->launch->settings.multicast;
    const int64_t tiles =
        smm_most_tiles(desc, kernel->tile_m, smm_ceil_div(desc->n, (int64_t)kernel->tile_n * multicast));
    return (call->launch->settings.dealing == SMM_DEAL_WHOLE_TILES ||
            smm_hopper_spreads_rows(desc, &call->launch->settings)) &&
           tiles * multicast * call->launch->settings.cluster_split <= call->launch->blocks;
}

// The rows of D that are finished, column after column, before the next are begun.
static int64_t band_rows(const smm_gemm_desc *desc, const smm_device *device) {
    const int64_t row_bytes = smm_max(smm_type_bytes(desc->a.type, desc->k), 1);
    if (row_bytes < 512) {
        // The time is that of writing D, which is quickest in long runs. Reading B for each band adds a sixteenth.
        return smm_min(8 * row_bytes, 2048);
    }
    // A wave of tiles touches the fewest bytes when it is about square. But rows of A that stay in L2 cost nothing.
    return smm_min(smm_max(device->l2_bytes / 6 / row_bytes, 2048), 8192);
}

static smm_shares shares_of(int64_t total, int64_t count) {
    return (smm_shares){(uint32_t)(total / count), (uint32_t)(total % count)};
}

static smm_only_tiles only_tiles(const smm_hopper_kernel *kernel, const smm_call *call,
                                 const smm_hopper_params *params) {
    const smm_gemm_desc *desc = &call->product->desc;
    const int64_t row_tiles = row_tiles_of(kernel, call);
    const int64_t blocks = desc->groups * row_tiles * params->schedule.column_tiles * params->multicast * params->split;
    if (!smm_grouping_is_static(desc->grouping) || params->a_maps == 0 || params->may_deal_parts ||
        blocks != call->launch->blocks) {
        return (smm_only_tiles){0};
    }
    const int64_t steps = smm_ceil_div(desc->k, (int64_t)kernel->tile_k * params->split);
    return (smm_only_tiles){
        .row_tiles = (int32_t)row_tiles,
        .row_tiles_reciprocal = (uint32_t)smm_ceil_div(1 << 20, row_tiles),
        .column_tiles_reciprocal = (uint32_t)smm_ceil_div(1 << 20, params->schedule.column_tiles),
        .parts = shares_of(smm_ceil_div(desc->m, smm_hopper_rows_in_part(kernel)), row_tiles),
        .prefetched_steps = smm_hopper_reads_given_a(kernel->loop) ? (int32_t)smm_min(steps, FIRST_WAVE_STEPS) : 0,
    };
}

// Sets the order of tiles and what is fetched into L2 when.
static void plan_traffic(const smm_hopper_kernel *kernel, const smm_call *call, smm_hopper_params *params) {
    const smm_device *device = call->product->device;
    const smm_gemm_desc *desc = &call->product->desc;
    const bool is_static = smm_grouping_is_static(desc->grouping);
    const int64_t column_tiles = smm_ceil_div(desc->n, (int64_t)kernel->tile_n * params->multicast);
    const int64_t b_step_bytes = kernel->tile_n * smm_type_bytes(desc->b.type, kernel->tile_k);
    params->schedule.column_tiles = (int32_t)column_tiles;
    params->schedule.band = (int32_t)smm_ceil_div(band_rows(desc, device), smm_max(kernel->tile_m, 128));
    // A pre-pass that expands A is short, and deeper prefetching would hold up its loads.
    const int64_t early_bytes = device->l2_bytes / (smm_hopper_converts_b(kernel->loop) ? 16 : 4);
    const int64_t early_steps = early_bytes / smm_max(call->launch->blocks * b_step_bytes, 1);
    const bool can_guess = desc->grouping != SMM_GROUPING_ROW_INDEX && !smm_groups_along_k(desc->grouping) &&
                           call->product->routing != SMM_ROUTING_FROM_TOKENS;
    params->early_steps = can_guess ? (int32_t)early_steps : 0;
    params->only_tiles = only_tiles(kernel, call, params);
    // Such weights would push a model's code and activations out of L2. A group may have twice its likely rows.
    params->b_is_read_once = (is_static ? desc->m : 2 * smm_likely_rows(desc)) <= 2 * kernel->tile_m;
}

static void plan_way_out(const smm_hopper_kernel *kernel, const smm_call *call, smm_hopper_params *params) {
    const smm_gemm_desc *desc = &call->product->desc;
    const smm_epilogue *epilogue = &params->epilogue;
    const smm_epilogue_needs needs = smm_epilogue_needs_of(desc, &call->product->deferred);
    const bool in_registers = smm_hopper_rounds_in_registers(kernel, call->product);
    const bool is_last = has_one_round(kernel, call);
    for (int i = 0; i < SMM_GROUP_FACTORS; i++) {
        params->factors_vary = params->factors_vary || epilogue->factors[i].group_stride != 0;
    }
    // Both tiles may write the rows that they share, so they must agree on them. Folding depends on a tile's other
    // rows.
    params->overlaps_last_tile = smm_grouping_is_static(desc->grouping) && kernel->loop != SMM_LOOP_FOLD;
    params->rounds_in_registers = in_registers;
    params->has_inputs = in_registers && (needs.row_scales || needs.column_inputs);
    params->stores_vectors = in_registers && !smm_hopper_quantizes(kernel) && (uintptr_t)call->args.d % 16 == 0 &&
                             smm_hopper_stores_vectors(desc);
    params->is_plain = params->stores_vectors && epilogue->only_factors;
    params->tma_store = TMA_MAY_STORE && params->stores_vectors && !is_last &&
                        !smm_reads_choices(call->product->routing) &&
                        !(params->is_plain && smm_hopper_stores_directly(kernel->loop, kernel->tile_m));
    params->only_rounds =
        params->tma_store && epilogue->only_factors && !epilogue->has_factors && kernel->b_scale_type != SMM_TYPE_E4M3;
    // A block that starts late, and has a large tile's epilogue to go through, would keep its first loads waiting.
    params->rehearses = in_registers && is_last && !smm_hopper_quantizes(kernel) &&
                        (2 * call->launch->blocks <= call->product->sms || kernel->tile_m * kernel->tile_n < 128 * 128);
}

// Queues the pre-pass that adapts the maps in `params` to each group.
static smm_status make_group_maps(const smm_call *call, smm_hopper_params *params) {
    const smm_gemm_desc *desc = &call->product->desc;
    const smm_gemm_args *args = &call->args;
    smm_group_maps_params maps = {
        .operands = {{params->a[__builtin_ctz(params->a_maps)], args->a.data, desc->m},
                     {params->b, args->b.data, desc->n}},
        .schedule = params->schedule,
        .result = args->workspace,
        .element_bytes = smm_type_bits(desc->a.type) / 8,
    };
    maps.schedule.m = maps.schedule.column_tiles = maps.schedule.band = 1;  // So that a tile is a group.
    params->group_maps = maps.result;
    const int64_t sms = call->product->sms;
    const smm_cuda_launch launch = {
        .image = &smm_image_group_maps, .blocks = (uint32_t)smm_min(desc->groups, sms), .threads = 32, .params = &maps};
    return smm_cuda_run(call->product->device, &launch, call->stream);
}

// Blocks go wherever there is room, so two that could share an SM often would, leaving another idle. To keep them
// apart, each asks for more than half of the shared memory.
static uint32_t shared_bytes(const smm_hopper_kernel *kernel, int32_t per_sm) {
    return (uint32_t)smm_hopper_shared_bytes(kernel->residents) + (per_sm < kernel->residents ? 1024 : 0);
}

smm_status smm_hopper_run(const smm_hopper_kernel *kernel, const smm_call *call) {
    const smm_gemm_desc *desc = &call->product->desc;
    const smm_gemm_args *args = &call->args;
    const smm_settings *settings = &call->launch->settings;
    smm_hopper_params params = {
        .schedule = call->schedule,
        .epilogue = call->epilogue,
        .a_scales = scale_words(desc, &desc->a, args->a.scales),
        .b_scales = scale_words(desc, &desc->b, args->b.scales),
        .a_type = desc->a.type,
        .b_type = desc->b.type,
        .a_group_step = desc->a.group_stride != 0,
        .b_group_step = desc->b.group_stride != 0,
        .d_group_step = desc->d.group_stride != 0,
        .routing = call->product->routing,
        .split = settings->cluster_split,
        .split_units = shares_of(smm_ceil_div(call->schedule.k, smm_hopper_split_unit(kernel->loop, kernel->tile_k)),
                                 settings->cluster_split),
        .multicast = settings->multicast,
    };
    const int32_t scales_in_entry = smm_hopper_scales_in_entry(kernel, desc);
    params.b_scales.entry_shift = scales_in_entry > 0 ? __builtin_ctz(smm_hopper_scale_columns(kernel->tile_n)) : 0;
    params.b_scales.pair_shift = scales_in_entry == 2;
    params.split_reciprocal = (uint32_t)smm_ceil_div(1 << 16, params.split);
    params.may_deal_parts = settings->dealing == SMM_DEAL_EQUAL_SHARES;
    params.may_sort_tiles = settings->dealing == SMM_DEAL_TALLEST_FIRST && !smm_hopper_spreads_rows(desc, settings);
    if (kernel->loop == SMM_LOOP_FOLD) {
        const unsigned char *codes =
            (const unsigned char *)args->a.data + smm_round_up(desc->k, smm_hopper_traits_of(kernel->loop).a_run);
        params.a_codes = (smm_row_codes){codes, desc->a.group_stride, desc->a.row_stride};
    }
    if (smm_hopper_casts(kernel)) {
        params.cast =
            (smm_cast_source){args->a.data,
                              2 * desc->a.group_stride,
                              2 * desc->a.row_stride,
                              smm_epilogue_input_of(&call->product->deferred.a, args->a.scales),
                              desc->a.cast_rule,
                              desc->a.cast_rule != SMM_SCALE_GIVEN && desc->a.scales.block_k != SMM_HOPPER_SCALE_K};
    }
    smm_gemm_desc of_a = *desc;
    if (smm_reads_choices(call->product->routing)) {
        params.routed = smm_routed_rows_of(call->choices);
    }
    if (smm_hopper_gathers(kernel)) {
        params.gathered = (smm_gathered_rows){args->a.data, call->choices->row_tokens,
                                              (uint32_t)smm_type_bytes(desc->a.type, desc->a.row_stride),
                                              (int32_t)smm_type_bytes(desc->a.type, desc->k)};
    }
    if (smm_hopper_quantizes(kernel)) {
        params.d_scales = (smm_result_scales){args->d_scales, desc->d_scales.group_stride, desc->d_scales.row_stride,
                                              desc->d_scales.k_stride, desc->d_rule};
    }
    if (call->product->routing == SMM_ROUTING_FROM_TOKENS) {
        of_a.m = params.schedule.m = call->choices->route_count / call->choices->top_k;
    }
    if (smm_hopper_is_in_groups(kernel->loop)) {
        params.groups = integer_groups(kernel, desc, args->b_zero_points);
    }
    plan_way_out(kernel, call, &params);
    if (desc->k > 0 && desc->groups > 0) {
        SMM_TRY(smm_hopper_gathers(kernel) ? SMM_OK : map_a(kernel, &of_a, call, &params));
        SMM_TRY(map_b(kernel, desc, args->b.data, &params));
    }
    if (params.tma_store) {
        SMM_TRY(map_d(kernel, desc, args->d, &params));
    }
    SMM_TRY(route_a_scales(kernel, desc, &params));
    plan_traffic(kernel, call, &params);
    params.only_input_is_factor = params.epilogue.has_factors && !params.has_inputs && params.only_tiles.row_tiles != 0;
    if (smm_hopper_needs_group_maps(desc)) {
        SMM_TRY(make_group_maps(call, &params));
    }
    const smm_cuda_launch launch = {
        .image = kernel->image,
        .blocks = (uint32_t)call->launch->blocks,
        .threads = 128 * (uint32_t)(smm_hopper_consumers(kernel) + 1 +
                                    smm_hopper_feeders(kernel->loop, kernel->tile_n, kernel->a_type, kernel->extras)),
        .shared_bytes = shared_bytes(kernel, settings->per_sm),
        .cluster = (uint32_t)(params.split * params.multicast),
        .params = &params,
    };
    return smm_cuda_run(call->product->device, &launch, call->stream);
}
