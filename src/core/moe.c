// Running a mixture-of-experts layer: checks of its buffers, then its steps for each slice of tokens.
#include "core/moe.h"

#include "core/checks.h"

enum { WORKSPACE_ALIGNMENT = 16 };

static const smm_moe_steps *const steps_on[] = {
    [SMM_DEVICE_CPU] = &smm_cpu_moe_steps,
#ifdef SMM_WITH_CUDA
    [SMM_DEVICE_CUDA] = &smm_cuda_moe_steps,
#endif
};

typedef struct call {
    const smm_moe_plan *moe;
    smm_moe_args args;
    smm_gemm_args products[SMM_MOE_PARTS];
    char *workspace;
    const smm_moe_steps *steps;
    smm_moe_place place;
} call;

static int32_t id_bytes(const smm_moe_desc *desc) {
    return desc->ids_are_64_bit ? sizeof(int64_t) : sizeof(int32_t);
}

static smm_status read_args(const smm_moe_args *given, call *c) {
    SMM_TRY(smm_read_struct("args", given, SMM_FIRST_SIZE(smm_moe_args, workspace_bytes), &c->args, sizeof c->args));
    const smm_gemm_args *products[SMM_MOE_PARTS] = {c->args.gate_up, c->args.up, c->args.down};
    for (int part = 0; part < SMM_MOE_PARTS; part++) {
        if (c->moe->schedule.plans[part]) {
            SMM_TRY(smm_read_struct(smm_moe_part_names[part], products[part],
                                    SMM_FIRST_SIZE(smm_gemm_args, workspace_bytes), &c->products[part],
                                    sizeof c->products[part]));
        }
    }
    return SMM_OK;
}

#define WEIGHTS_OF(part, name)                                                                       \
    {name ".b.data", given[part].b.data, &of[part].footprints.b.data},                               \
        {name ".b_zero_points", given[part].b_zero_points, &of[part].footprints.b.zero_points},      \
        {name ".b.scales", given[part].b.scales, &of[part].footprints.b.scales},                     \
        {name ".b.global_scale", given[part].b.global_scale, &of[part].footprints.b.global_scale}, { \
        name ".bias", given[part].bias, &of[part].footprints.bias                                    \
    }

// A slice's tokens have all been read before its rows of D are written.
static bool works_in_place(const call *c) {
    const smm_gemm_desc *first = &c->moe->plan.desc;
    const smm_gemm_desc *down = &c->moe->layer.products[SMM_MOE_DOWN].resolved;
    return c->products[SMM_MOE_GATE_UP].a.data == c->products[SMM_MOE_DOWN].d && first->a.type == down->d.type &&
           first->k == down->n && (first->m == 1 || first->a.row_stride == down->d.row_stride);
}

static smm_status check_args(const call *c) {
    const smm_moe_desc *desc = &c->moe->layer.desc;
    const size_t needed = c->moe->plan.info.workspace_bytes;
    if (c->args.workspace_bytes < needed) {
        return smm_fail(SMM_ERROR_INVALID, "workspace_bytes is %zu but this plan needs %zu", c->args.workspace_bytes,
                        needed);
    }
    const int64_t routes = c->moe->plan.desc.m * desc->top_k;
    const smm_footprint ids = smm_footprint_of_array(routes, id_bytes(desc));
    const smm_footprint weights = smm_footprint_of_array(routes, smm_type_bits(desc->weights_type) / 8);
    const smm_footprint map = smm_footprint_of_array(desc->mapped_experts, sizeof(int32_t));
    smm_footprint workspace = smm_footprint_of_array((int64_t)needed, 1);
    workspace.alignment = WORKSPACE_ALIGNMENT;
    const smm_moe_product *of = c->moe->layer.products;
    const smm_gemm_args *given = c->products;
    const smm_operand_args *tokens = &given[SMM_MOE_GATE_UP].a;
    const smm_operand_args *hidden = &given[SMM_MOE_DOWN].a;
    const smm_buffer buffers[] = {
        {"down.d", given[SMM_MOE_DOWN].d, &of[SMM_MOE_DOWN].footprints.d},
        {"workspace", c->args.workspace, &workspace},
        {"ids", c->args.ids, &ids},
        {"weights", c->args.weights, &weights},
        {"expert_map", c->args.expert_map, &map},
        {"gate_up.a.scales", tokens->scales, &of[SMM_MOE_GATE_UP].footprints.a.scales},
        {"gate_up.a.global_scale", tokens->global_scale, &of[SMM_MOE_GATE_UP].footprints.a.global_scale},
        {"down.a.scales", hidden->scales, &of[SMM_MOE_DOWN].footprints.a.scales},
        {"down.a.global_scale", hidden->global_scale, &of[SMM_MOE_DOWN].footprints.a.global_scale},
        WEIGHTS_OF(SMM_MOE_GATE_UP, "gate_up"),
        WEIGHTS_OF(SMM_MOE_UP, "up"),
        WEIGHTS_OF(SMM_MOE_DOWN, "down"),
        {"gate_up.a.data", tokens->data, &of[SMM_MOE_GATE_UP].footprints.a.data},  // Last, so that it can be left out.
    };
    const int count = (int)(sizeof buffers / sizeof buffers[0]);
    return smm_check_buffers(buffers, works_in_place(c) ? count - 1 : count, 2);
}

static smm_moe_rows rows_of(const call *c, const smm_moe_buffer *buffer) {
    return (smm_moe_rows){c->workspace + buffer->offset, buffer->row_bytes, buffer->type, buffer->expansion};
}

static smm_moe_rows rows_from(const void *data, smm_type type, int64_t row_stride, int64_t first_row) {
    const int64_t row_bytes = smm_type_bytes(type, row_stride);
    return (smm_moe_rows){data ? (char *)data + first_row * row_bytes : NULL, row_bytes, type, SMM_EXPANSION_NONE};
}

static int32_t *offsets_of(const call *c) {
    return (int32_t *)(c->workspace + c->moe->schedule.offsets);
}

static smm_moe_move move_to(const call *c, smm_moe_part part, const smm_moe_input *input, smm_moe_rows source) {
    const smm_gemm_desc *desc = &c->moe->layer.products[part].resolved;
    const bool has_scales = desc->a.scales.type != SMM_TYPE_NONE && desc->k > 0;
    return (smm_moe_move){.source = source,
                          .target = rows_of(c, &input->data),
                          .scales = rows_of(c, &input->scales),
                          .k = (int32_t)desc->k,
                          .scale_count = input->scale_count,
                          .rule = input->rule,
                          .source_scales = has_scales ? c->products[part].a.scales : NULL,
                          .source_layout = desc->a.scales};
}

static smm_moe_choices choices_of(const call *c, int32_t first_token, int32_t tokens) {
    const smm_moe_desc *desc = &c->moe->layer.desc;
    const int64_t first_route = (int64_t)first_token * desc->top_k;
    const int32_t experts = (int32_t)c->moe->plan.desc.groups;
    return (smm_moe_choices){.ids = (const char *)c->args.ids + first_route * id_bytes(desc),
                             .expert_map = desc->mapped_experts ? c->args.expert_map : NULL,
                             .weights = (const char *)c->args.weights + smm_type_bytes(desc->weights_type, first_route),
                             .routes = (smm_moe_route *)(c->workspace + c->moe->schedule.routes),
                             .row_tokens = c->moe->schedule.tokens.is_gathered
                                               ? (int32_t *)(c->workspace + c->moe->schedule.row_tokens)
                                               : NULL,
                             .route_count = tokens * desc->top_k,
                             .top_k = desc->top_k,
                             .experts = experts,
                             .id_count = desc->mapped_experts ? desc->mapped_experts : experts,
                             .weights_type = desc->weights_type,
                             .ids_are_64_bit = desc->ids_are_64_bit,
                             .weights_on_input = desc->weights_on_input};
}

static smm_moe_rows tokens_from(const call *c, int32_t first_token) {
    const smm_operand *a = &c->moe->plan.desc.a;
    return rows_from(c->products[SMM_MOE_GATE_UP].a.data, a->type, a->row_stride, first_token);
}

static smm_status gather_tokens(const call *c, int32_t first_token, int32_t tokens) {
    const smm_moe_schedule *schedule = &c->moe->schedule;
    smm_moe_gather gather = {
        .move = move_to(c, SMM_MOE_GATE_UP, &schedule->tokens, tokens_from(c, first_token)),
        .choices = choices_of(c, first_token, tokens),
        .offsets = offsets_of(c),
        .row_weights = c->moe->layer.desc.weights_on_input ? (float *)(c->workspace + schedule->row_weights) : NULL,
        .zeroed_rows = schedule->tokens.needs_zeros ? schedule->rows : 0};
    gather.move.first_token = first_token;
    return c->steps->gather(&gather, &c->place);
}

static smm_gemm_args args_of(const call *c, smm_moe_part part, const smm_moe_input *input,
                             const smm_moe_buffer *result) {
    const smm_moe_schedule *schedule = &c->moe->schedule;
    smm_gemm_args args = c->products[part];
    args.a = c->products[part == SMM_MOE_UP ? SMM_MOE_GATE_UP : part].a;
    args.a.data = c->workspace + input->data.offset;
    if (input->scales.type != SMM_TYPE_NONE) {
        args.a.scales = c->workspace + input->scales.offset;
    }
    args.counts = offsets_of(c);
    args.alpha = c->workspace + schedule->row_weights;
    args.d = c->workspace + result->offset;
    args.d_scales = c->workspace + schedule->hidden.scales.offset;
    args.workspace = c->workspace + schedule->scratch[part];
    args.workspace_bytes = schedule->plans[part]->info.workspace_bytes;
    return args;
}

static smm_status multiply(const call *c, smm_moe_part part, const smm_moe_input *input, const smm_moe_buffer *result) {
    const smm_gemm_args args = args_of(c, part, input, result);
    return smm_moe_blame(part, smm_gemm(c->moe->schedule.plans[part], &args, c->place.stream));
}

static smm_status multiply_gathered(const call *c, int32_t first_token, int32_t tokens) {
    const smm_moe_schedule *schedule = &c->moe->schedule;
    const smm_plan *plan = schedule->plans[SMM_MOE_GATE_UP];
    const smm_moe_choices choices = choices_of(c, first_token, tokens);
    smm_gemm_args args = args_of(c, SMM_MOE_GATE_UP, &schedule->tokens, &schedule->activated);
    if (schedule->tokens.data.row_bytes == 0) {
        args.a.data = tokens_from(c, first_token).data;
    }
    return plan->backend->routed_gemm(plan, &args, &choices, c->place.stream);
}

static smm_status run_routed_experts(const call *c, int32_t first_token, int32_t tokens) {
    const smm_moe_schedule *schedule = &c->moe->schedule;
    const smm_plan *first = schedule->plans[SMM_MOE_GATE_UP];
    const smm_moe_choices choices = choices_of(c, first_token, tokens);
    smm_gemm_args args = args_of(c, SMM_MOE_GATE_UP, &schedule->tokens, &schedule->activated);
    args.a.data = tokens_from(c, first_token).data;
    const smm_operand *a = &c->moe->plan.desc.a;
    if (a->cast_type == SMM_TYPE_NONE) {
        args.a.scales = rows_from(args.a.scales, SMM_TYPE_F32, a->scales.row_stride, first_token).data;
    }
    args.alpha = choices.weights;
    SMM_TRY(first->backend->routed_gemm(first, &args, &choices, c->place.stream));
    args = args_of(c, SMM_MOE_DOWN, &schedule->hidden, &schedule->results);
    return first->backend->routed_gemm(schedule->plans[SMM_MOE_DOWN], &args, &choices, c->place.stream);
}

static smm_status run_experts(const call *c, int32_t first_token, int32_t tokens) {
    const smm_moe_layer *layer = &c->moe->layer;
    const smm_moe_schedule *schedule = &c->moe->schedule;
    const smm_gemm_desc *first = &layer->products[SMM_MOE_GATE_UP].given;
    const int32_t *row_count = offsets_of(c) + first->groups;
    const int32_t most_rows = tokens * layer->desc.top_k;
    SMM_TRY(gather_tokens(c, first_token, tokens));
    if (first->groups == 0) {
        return SMM_OK;
    }
    SMM_TRY(schedule->tokens.is_gathered ? multiply_gathered(c, first_token, tokens)
                                         : multiply(c, SMM_MOE_GATE_UP, &schedule->tokens, &schedule->activated));
    if (layer->has_up) {
        const smm_moe_gate gate = {.gates = rows_of(c, &schedule->activated),
                                   .partners = c->workspace + schedule->partners.offset,
                                   .row_count = row_count,
                                   .most_rows = most_rows,
                                   .columns = (int32_t)first->n,
                                   .activation = first->activation,
                                   .gate_limit = first->gate_limit};
        SMM_TRY(multiply(c, SMM_MOE_UP, &schedule->tokens, &schedule->partners));
        SMM_TRY(c->steps->gate(&gate, &c->place));
    }
    if (schedule->quantizes_hidden) {
        const smm_moe_quantize quantize = {
            move_to(c, SMM_MOE_DOWN, &schedule->hidden, rows_of(c, &schedule->activated)), row_count, most_rows};
        SMM_TRY(c->steps->quantize(&quantize, &c->place));
    }
    return multiply(c, SMM_MOE_DOWN, &schedule->hidden, &schedule->results);
}

static smm_status sum_results(const call *c, int32_t first_token, int32_t tokens) {
    const smm_moe_schedule *schedule = &c->moe->schedule;
    const smm_gemm_desc *down = &c->moe->layer.products[SMM_MOE_DOWN].resolved;
    const smm_moe_sum sum = {
        .source = rows_of(c, &schedule->results),
        .target = rows_from(c->products[SMM_MOE_DOWN].d, down->d.type, down->d.row_stride, first_token),
        .routes = (const smm_moe_route *)(c->workspace + schedule->routes),
        .row_scales = schedule->sum_scales_rows ? (const float *)(c->workspace + schedule->hidden.scales.offset) : NULL,
        .tokens = tokens,
        .top_k = c->moe->layer.desc.top_k,
        .columns = (int32_t)down->n};
    return c->steps->sum(&sum, &c->place);
}

smm_status smm_moe(const smm_plan *plan, const smm_moe_args *args, void *stream) {
    if (!plan || !plan->release_layer) {
        return smm_fail(SMM_ERROR_INVALID, "plan is %s but must come from smm_moe_plan_create()",
                        plan ? "that of one product" : "NULL");
    }
    const smm_moe_plan *moe = (const smm_moe_plan *)plan;
    call c = {.moe = moe,
              .steps = steps_on[plan->device.kind],
              .place = {&plan->device, moe->schedule.plans[SMM_MOE_GATE_UP]->desc.sm_limit, stream}};
    SMM_TRY(read_args(args, &c));
    if (plan->info.d_bytes == 0) {
        return SMM_OK;
    }
    SMM_TRY(check_args(&c));
    c.workspace = (char *)c.args.workspace + -(uintptr_t)c.args.workspace % SMM_MOE_ALIGNMENT;
    for (int32_t first_token = 0; first_token < plan->desc.m; first_token += moe->slice_tokens) {
        const int32_t tokens = (int32_t)smm_min(moe->slice_tokens, plan->desc.m - first_token);
        SMM_TRY((moe->schedule.is_routed ? run_routed_experts : run_experts)(&c, first_token, tokens));
        SMM_TRY(sum_results(&c, first_token, tokens));
    }
    return SMM_OK;
}
