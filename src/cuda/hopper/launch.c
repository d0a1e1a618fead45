// From a choice and its buffers to the argument of a Hopper kernel.
#include "core/error.h"
#include "core/formats.h"
#include "cuda/hopper/hopper.h"

extern smm_cuda_image smm_image_group_maps;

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

// TMA is slow to start a box, and slow to fill rows that do not exist. So a box takes as many parts as it can where
// nearly all tiles are whole, and otherwise one.
static int32_t parts_in_a_box(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, int32_t parts,
                              int32_t multicast) {
    const bool is_one_box = multicast == 1 && desc->m <= kernel->tile_m;
    const bool are_whole = smm_grouping_is_static(desc->grouping)
                               ? is_one_box || desc->m % kernel->tile_m == 0 || desc->m >= 8 * (int64_t)kernel->tile_m
                               : smm_hopper_typical_rows(desc) >= 8.0F * (float)kernel->tile_m;
    return are_whole && parts % multicast == 0 ? parts / multicast : 1;
}

static smm_status map_a(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const void *data,
                        smm_hopper_params *params) {
    int64_t k = desc->k;
    if (kernel->loop == SMM_LOOP_DECODE) {  // As SMM_PREPASS_EXPAND wrote it.
        k = smm_round_up(k, 64) * (kernel->a_type == SMM_TYPE_F16 ? 2 : 1);
    }
    const int32_t part_rows = smm_hopper_part_rows(kernel->loop, kernel->tile_m);
    const int32_t parts = kernel->tile_m / part_rows;
    const int32_t box_parts = parts_in_a_box(kernel, desc, parts, params->multicast);
    for (int32_t box = 0; box < parts / box_parts; box++) {
        params->a_boxes[box % params->multicast] |= 1U << box * box_parts;
    }
    const int32_t box_rows = (int32_t)smm_min((int64_t)box_parts * part_rows, desc->m);
    const smm_cuda_tensor tensor =
        tensor_of(k_major_bytes(&desc->a, data, desc->m, k), desc->groups, 1, SMM_HOPPER_BOX_BYTES, box_rows);
    params->a_box_bytes = box_rows * SMM_HOPPER_BOX_BYTES;
    return encode(&tensor, &params->a);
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

static smm_status map_b(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const void *data,
                        smm_hopper_params *params) {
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
    } else if (desc->activation == SMM_ACTIVATION_SWIGLU) {
        params->b_reorder_shift = reorder_rows(&tensor, 2, 1, (uint64_t)desc->n / 2, 1);
    }
    return encode(&tensor, &params->b);
}

static smm_status map_d(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, void *data,
                        smm_hopper_params *params) {
    const tma_matrix matrix = {data, desc->n, desc->m, 2 * desc->d.row_stride, 2 * desc->d.group_stride};
    const int32_t columns = smm_hopper_store_columns(kernel->tile_n);
    smm_cuda_tensor tensor =
        tensor_of(matrix, desc->groups, 2, columns, smm_hopper_part_rows(kernel->loop, kernel->tile_m));
    if (tensor.swizzle_bytes != SMM_HOPPER_BOX_BYTES) {
        tensor.swizzle_bytes = 0;
    }
    return encode(&tensor, &params->d);
}

static smm_scale_words scale_words(const smm_gemm_desc *desc, const smm_operand *operand, const void *data,
                                   bool rows_in_order) {
    const smm_scales *scales = &operand->scales;
    if (!smm_hopper_scales_in_loop(desc, scales)) {
        return (smm_scale_words){0};
    }
    if (scales->type == SMM_TYPE_F32) {
        return (smm_scale_words){
            .data = data,
            .row_stride = 4 * scales->row_stride,
            .word_stride = 4 * scales->k_stride,
            .group_stride = 4 * scales->group_stride,
            .row_shift = __builtin_ctzll((unsigned long long)scales->block_rows),  // The stride is 0 for all rows.
            .k_fastest = rows_in_order && scales->block_rows == 1 && scales->k_stride == 1,
            .row_order = operand->row_order,
        };
    }
    const bool tiled = scales->layout == SMM_SCALES_TILED_128X4;
    const int64_t k_blocks = smm_ceil_div(desc->k, scales->block_k);
    return (smm_scale_words){
        .data = data,
        .row_stride = tiled ? 512 * smm_ceil_div(k_blocks, 4) : scales->row_stride,
        .word_stride = tiled ? 512 : 4,
        .group_stride = scales->group_stride,
        .row_bytes = (int32_t)k_blocks,
        .k_shift = scales->block_k == 32 ? 1 : 0,
        .tiled = tiled,
        .row_order = operand->row_order,
    };
}

// Sets the order of tiles and what is fetched into L2 when.
static void plan_traffic(const smm_hopper_kernel *kernel, const smm_cuda_choice *choice, const smm_device *device,
                         smm_hopper_params *params) {
    const smm_gemm_desc *desc = &choice->prepasses.rewritten;
    const bool is_static = smm_grouping_is_static(desc->grouping);
    const int64_t column_tiles = smm_ceil_div(desc->n, (int64_t)kernel->tile_n * params->multicast);
    const int64_t clusters = choice->blocks / (params->split * params->multicast);
    const int64_t b_step_bytes = kernel->tile_n * smm_type_bytes(desc->b.type, kernel->tile_k);
    params->schedule.column_tiles = (int32_t)column_tiles;
    // A wave of tiles touches the fewest bytes when it is about square.
    params->schedule.band = 2048 / (int32_t)smm_max(kernel->tile_m, 128);
    params->one_round = is_static && smm_most_tiles(desc, kernel->tile_m, column_tiles) <= clusters;
    params->early_steps = !is_static ? 0 : (int32_t)(device->l2_bytes / 4 / smm_max(choice->blocks * b_step_bytes, 1));
    params->b_is_read_once = is_static && desc->m <= kernel->tile_m;
}

// Queues the pre-pass that adapts the maps in `params` to each group.
static smm_status make_group_maps(const smm_gemm_desc *desc, const smm_device *device, const smm_gemm_args *args,
                                  void *stream, smm_hopper_params *params) {
    smm_group_maps_params maps = {
        .operands = {{params->a, args->a.data, desc->m}, {params->b, args->b.data, desc->n}},
        .schedule = params->schedule,
        .result = args->workspace,
        .element_bytes = smm_type_bits(desc->a.type) / 8,
    };
    maps.schedule.m = maps.schedule.column_tiles = maps.schedule.band = 1;  // So that a tile is a group.
    params->group_maps = maps.result;
    const int64_t sms = smm_usable_sms(desc, device);
    const smm_cuda_launch launch = {
        .image = &smm_image_group_maps, .blocks = (uint32_t)smm_min(desc->groups, sms), .threads = 32, .params = &maps};
    return smm_cuda_run(device, &launch, stream);
}

// Blocks go wherever there is room, so two that could share an SM often would, leaving another idle. To keep them
// apart, each asks for more than half of the shared memory.
static uint32_t shared_bytes(const smm_hopper_kernel *kernel, int32_t per_sm) {
    return (uint32_t)smm_hopper_shared_bytes(kernel->residents) + (per_sm < kernel->residents ? 1024 : 0);
}

smm_status smm_hopper_run(const smm_cuda_choice *choice, const smm_device *device, const smm_gemm_args *args,
                          void *stream) {
    const smm_hopper_kernel *kernel = &smm_hopper_kernels[choice->kernel];
    const smm_gemm_desc *desc = &choice->prepasses.rewritten;
    smm_hopper_params params = {
        .a_scales = scale_words(desc, &desc->a, args->a.scales, true),
        .b_scales = scale_words(desc, &desc->b, args->b.scales,
                                desc->b.row_order == SMM_ROWS_IN_ORDER && desc->activation != SMM_ACTIVATION_SWIGLU),
        .a_type = desc->a.type,
        .b_type = desc->b.type,
        .a_group_step = desc->a.group_stride != 0,
        .b_group_step = desc->b.group_stride != 0,
        .d_group_step = desc->d.group_stride != 0,
        .split = choice->settings[SMM_SETTING_SPLIT],
        .multicast = choice->settings[SMM_SETTING_MULTICAST],
    };
    params.tma_store = params.split == 1 && (uintptr_t)args->d % 16 == 0 && smm_hopper_can_store_by_tma(kernel, desc);
    if (desc->k > 0 && desc->groups > 0) {
        SMM_TRY(map_a(kernel, desc, args->a.data, &params));
        SMM_TRY(map_b(kernel, desc, args->b.data, &params));
    }
    if (params.tma_store) {
        SMM_TRY(map_d(kernel, desc, args->d, &params));
    }
    smm_epilogue_prepare(desc, args, &params.epilogue);
    if (smm_scales_are_a_factor(desc, &desc->a.scales)) {
        smm_epilogue_take_scales(&params.epilogue, 0, &desc->a.scales, args->a.scales);
    }
    if (smm_scales_are_a_factor(desc, &desc->b.scales)) {
        smm_epilogue_take_scales(&params.epilogue, 1, &desc->b.scales, args->b.scales);
    }
    SMM_TRY(smm_schedule_prepare(desc, args->counts, args->workspace, device, stream, &params.schedule));
    plan_traffic(kernel, choice, device, &params);
    if (smm_hopper_needs_group_maps(desc)) {
        SMM_TRY(make_group_maps(desc, device, args, stream, &params));
    }
    const smm_cuda_launch launch = {
        .image = kernel->image,
        .blocks = (uint32_t)choice->blocks,
        .threads = 128 * (uint32_t)(smm_hopper_consumers(kernel->loop, kernel->tile_m, kernel->tile_n) + 1),
        .shared_bytes = shared_bytes(kernel, choice->settings[SMM_SETTING_PER_SM]),
        .cluster = (uint32_t)(params.split * params.multicast),
        .params = &params,
    };
    return smm_cuda_run(device, &launch, stream);
}
