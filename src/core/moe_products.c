// Planning the products of a mixture-of-experts layer, and who gathers and quantises their inputs.
#include <string.h>

#include "core/checks.h"
#include "core/conversion.h"
#include "core/moe.h"
#include "core/packing.h"

// Up to this many routes, a launch costs more than a kernel loses by quantising its own input.
enum { FEW_ROUTES = 32 };

// ---- The inputs of the products ----

// A 16-bit row has room to be expanded in place.
static smm_moe_buffer buffer_of(smm_type type, int64_t columns) {
    const int64_t pitch =
        smm_type_is_in(type, SMM_TYPES_16_BIT) ? smm_type_bytes(type, SMM_EXPAND_RUN) : SMM_MOE_ROW_PITCH;
    return (smm_moe_buffer){.row_bytes = smm_round_up(smm_max(smm_type_bytes(type, columns), 1), pitch), .type = type};
}

static int64_t row_stride(const smm_moe_buffer *buffer) {
    return smm_type_count(buffer->type, buffer->row_bytes);
}

// Whether the steps can make this cast themselves. It takes a resolved descriptor, as do the next two.
static bool steps_can_cast(const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    const bool by_rows = a->scales.type == SMM_TYPE_F32 && a->scales.block_rows == 1 &&
                         (a->scales.block_k == SMM_D_SCALE_BLOCK || a->scales.block_k >= desc->k);
    return smm_type_is_fp8(a->cast_type) && a->global_scale == SMM_GLOBAL_SCALE_NONE &&
           (a->cast_rule == SMM_SCALE_GIVEN || by_rows);
}

// `is_cast` says that the cast, if there is one, is made before the product.
static smm_moe_input input_of(const smm_gemm_desc *desc, bool is_cast) {
    const smm_operand *a = &desc->a;
    const bool has_cast = a->cast_type != SMM_TYPE_NONE;
    smm_moe_input input = {.data = buffer_of(has_cast && is_cast ? a->cast_type : a->type, desc->k),
                           .rule = a->cast_rule};
    if ((is_cast || !has_cast) && !smm_moe_has_one_scale(desc)) {
        input.scale_count = (int32_t)smm_ceil_div(desc->k, a->scales.block_k);
        const int64_t bytes = smm_type_bytes(a->scales.type, input.scale_count);
        input.scales = (smm_moe_buffer){.row_bytes = smm_round_up(bytes, sizeof(float)), .type = a->scales.type};
    }
    // A cast may find one scale for several rows, and a kernel that folds one-byte scales decides for a whole tile.
    input.needs_zeros = has_cast ? !steps_can_cast(desc) : smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES);
    return input;
}

// Relative scales go into f16 weights, so bf16 rows can gain by becoming f16 too, each under a power of two.
static bool can_narrow(const smm_gemm_desc *desc) {
    return smm_has_relative_scales(desc) && desc->a.type == SMM_TYPE_BF16 && desc->a.scales.type == SMM_TYPE_NONE &&
           desc->a.cast_type == SMM_TYPE_NONE && !desc->batch_invariant;
}

static smm_moe_input narrowed_input(const smm_gemm_desc *desc) {
    return (smm_moe_input){.data = buffer_of(SMM_TYPE_F16, desc->k),
                           .scales = {.row_bytes = sizeof(float), .type = SMM_TYPE_F32},
                           .scale_count = 1,
                           .rule = SMM_SCALE_POW2};
}

static smm_operand operand_of(const smm_gemm_desc *desc, const smm_moe_input *input) {
    smm_operand a = desc->a;
    if (input->data.type != a.type) {
        a.cast_type = SMM_TYPE_NONE;
        a.cast_rule = SMM_SCALE_GIVEN;
    }
    a.type = input->data.type;
    a.row_stride = row_stride(&input->data);
    a.k_stride = 1;
    a.alignment = SMM_MOE_ROW_PITCH;
    a.scales = (smm_scales){.type = a.scales.type,
                            .block_rows = a.scales.block_rows == SMM_WHOLE_AXIS ? 0 : a.scales.block_rows,
                            .block_k = a.scales.block_k == SMM_WHOLE_AXIS ? 0 : a.scales.block_k};
    if (input->scales.type != SMM_TYPE_NONE) {
        a.scales.type = input->scales.type;
        a.scales.block_rows = 1;
        a.scales.row_stride = row_stride(&input->scales);
        a.scales.k_stride = 1;
        a.scales_alignment = SMM_MOE_ROW_PITCH;
    }
    return a;
}

// ---- The products ----

// Without a hint a plan shares the rows evenly among the experts, which is too many where a map leaves some out.
static int64_t expected_rows(const smm_moe_layer *layer, const smm_gemm_desc *desc) {
    const int64_t all_experts = layer->desc.mapped_experts;
    if (desc->expected_rows > 0 || all_experts <= desc->groups || desc->m < desc->groups) {
        return desc->expected_rows;
    }
    return smm_ceil_div(desc->m, all_experts);
}

static smm_gemm_desc product_of(const smm_moe_layer *layer, smm_moe_part part, int32_t rows, const smm_moe_input *input,
                                const smm_moe_buffer *result) {
    const smm_moe_product *product = &layer->products[part];
    smm_gemm_desc desc = product->given;
    desc.m = rows;
    desc.a = operand_of(&product->resolved, input);
    desc.d = (smm_matrix){result->type, row_stride(result), 1, 0};
    desc.activation = product->resolved.activation;
    desc.gate_limit = product->resolved.gate_limit;
    desc.expected_rows = expected_rows(layer, &desc);
    if (part != SMM_MOE_DOWN && layer->desc.weights_on_input) {
        desc.alpha = (smm_broadcast){.type = SMM_TYPE_F32, .row_stride = 1};
    }
    return desc;
}

static smm_status plan_product(smm_moe_part part, const smm_gemm_desc *desc, const smm_device *device,
                               smm_moe_schedule *schedule) {
    return smm_moe_blame(part, smm_plan_create(desc, device, &schedule->plans[part]));
}

// ---- Ways to share the work between the steps and the products ----

// A way is a set of these. Any but the first rounds otherwise, and so is not for batch-invariant mode.
enum { GATHERS = 1, NARROWS = 2, FUSES = 4, WAYS = 8 };

// What the steps take on Hopper, the one card whose products have predicted times.
enum { STEP_NS = 2500, STEP_BYTES_PER_NS = 3000 };

static double moving_ns(int64_t rows, int64_t row_bytes) {
    return (double)rows * (double)row_bytes / STEP_BYTES_PER_NS;
}

static double quantizing_hidden_ns(const smm_moe_schedule *schedule) {
    return STEP_NS + moving_ns(schedule->rows, schedule->activated.row_bytes + schedule->hidden.data.row_bytes);
}

// Keeps `other` in place of `*best` if it has a plan that is quicker, and has no more launches.
static void keep_better(smm_moe_part part, const smm_moe_schedule *other, double ns, smm_moe_schedule *best,
                        double *best_ns) {
    smm_plan *plan = other->plans[part];
    smm_plan *rival = best->plans[part];
    const bool is_better = plan && (!rival || (plan->info.launches <= rival->info.launches && ns < *best_ns));
    smm_plan_destroy(is_better ? rival : plan);
    if (is_better) {
        *best = *other;
        *best_ns = ns;
    }
}

static bool has_aligned_tokens(const smm_gemm_desc *first) {
    // The products check the alignment of only one slice, which may be a single token.
    return first->m <= 1 || smm_type_bytes(first->a.type, first->a.row_stride) % 16 == 0;
}

static void read_tokens_in_place(const smm_gemm_desc *first, smm_operand *a) {
    a->row_stride = first->m > 1 ? first->a.row_stride : a->row_stride;
    a->alignment = first->a.alignment;
}

// With FUSES, the first product's epilogue quantises the hidden values.
static bool first_has_way(const smm_moe_layer *layer, const smm_moe_schedule *plain, int way) {
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    const bool can_fuse = plain->quantizes_hidden && !down->batch_invariant && down->a.cast_rule != SMM_SCALE_GIVEN &&
                          down->a.scales.block_k == SMM_D_SCALE_BLOCK;
    const int possible = (plain->tokens.needs_zeros ? 0 : GATHERS) | (can_fuse ? FUSES : 0) |
                         (can_narrow(&layer->products[SMM_MOE_GATE_UP].resolved) ? NARROWS : 0);
    // Narrowing a token for each of its rows takes longer than it saves.
    return (way & ~(layer->has_up ? 0 : possible)) == 0 && (way & (NARROWS | GATHERS)) != NARROWS;
}

// Returns the time of the product, and of what its way leaves to the steps. A way that fails leaves no plan.
static double plan_first_way(const smm_moe_layer *layer, const smm_device *device, int way,
                             smm_moe_schedule *schedule) {
    const smm_gemm_desc *first = &layer->products[SMM_MOE_GATE_UP].resolved;
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    smm_moe_input *tokens = &schedule->tokens;
    *tokens = way & NARROWS ? narrowed_input(first) : *tokens;
    tokens->is_gathered = way & GATHERS;
    smm_gemm_desc desc = product_of(layer, SMM_MOE_GATE_UP, schedule->rows, tokens,
                                    way & FUSES ? &schedule->hidden.data : &schedule->activated);
    desc.zero_unused_rows = schedule->hidden.needs_zeros;
    if (way & FUSES) {
        desc.d_scales = operand_of(down, &schedule->hidden).scales;
        desc.d_rule = down->a.cast_rule;
        schedule->quantizes_hidden = false;
    }
    if (tokens->is_gathered && tokens->data.type == first->a.type) {
        if (!schedule->may_read_tokens || !has_aligned_tokens(first)) {
            return 0;
        }
        read_tokens_in_place(first, &desc.a);
        tokens->data.row_bytes = 0;
    }
    smm_plan **plan = &schedule->plans[SMM_MOE_GATE_UP];
    if (smm_plan_create_routed(&desc, tokens->is_gathered ? SMM_ROUTING_GATHERED : SMM_ROUTING_NONE, device, plan) !=
        SMM_OK) {
        return 0;
    }
    return (*plan)->nanoseconds + (schedule->quantizes_hidden ? quantizing_hidden_ns(schedule) : 0) +
           ((*plan)->nanoseconds > 0 ? moving_ns(smm_moe_token_rows(layer, schedule), tokens->data.row_bytes) : 0);
}

static smm_status plan_first(const smm_moe_layer *layer, const smm_device *device, smm_moe_schedule *schedule) {
    const smm_moe_schedule plain = *schedule;
    double best_ns = 0;
    for (int way = 0; way < WAYS; way++) {
        if (first_has_way(layer, &plain, way)) {
            smm_moe_schedule other = plain;
            const double ns = plan_first_way(layer, device, way, &other);
            keep_better(SMM_MOE_GATE_UP, &other, ns, schedule, &best_ns);
        }
    }
    if (schedule->plans[SMM_MOE_GATE_UP]) {
        return SMM_OK;
    }
    // The plain way has the reason that a user would expect.
    const smm_gemm_desc desc = product_of(layer, SMM_MOE_GATE_UP, plain.rows, &plain.tokens, &plain.activated);
    return plan_product(SMM_MOE_GATE_UP, &desc, device, schedule);
}

static smm_status plan_second_way(const smm_moe_layer *layer, const smm_device *device, smm_moe_schedule *schedule) {
    smm_gemm_desc desc = product_of(layer, SMM_MOE_DOWN, schedule->rows, &schedule->hidden, &schedule->results);
    if (schedule->sum_scales_rows) {
        desc.a.scales = (smm_scales){0};
    }
    // One name may be forced on a whole layer, but that of a kernel which gathers is for the first product alone.
    const char *of_first = layer->products[SMM_MOE_GATE_UP].given.kernel;
    if (schedule->tokens.is_gathered && desc.kernel && of_first && strcmp(desc.kernel, of_first) == 0 &&
        plan_product(SMM_MOE_DOWN, &desc, device, schedule) != SMM_OK) {
        desc.kernel = NULL;
    }
    return schedule->plans[SMM_MOE_DOWN] ? SMM_OK : plan_product(SMM_MOE_DOWN, &desc, device, schedule);
}

// A step may narrow the hidden values. Or where they are few, the product may quantise them as it reads them.
static smm_status plan_second(const smm_moe_layer *layer, const smm_device *device, smm_moe_schedule *schedule) {
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    smm_moe_schedule other = *schedule;
    const smm_status status = plan_second_way(layer, device, schedule);
    double best_ns = status == SMM_OK ? schedule->plans[SMM_MOE_DOWN]->nanoseconds : 0;
    if (can_narrow(down)) {
        other.hidden = narrowed_input(down);
        other.quantizes_hidden = true;
        other.sum_scales_rows = down->bias.type == SMM_TYPE_NONE;  // A power of two passes through rounding to bf16.
        if (plan_second_way(layer, device, &other) == SMM_OK) {
            const double ns = other.plans[SMM_MOE_DOWN]->nanoseconds + quantizing_hidden_ns(&other);
            keep_better(SMM_MOE_DOWN, &other, ns, schedule, &best_ns);
        }
    } else if (other.quantizes_hidden && other.rows <= FEW_ROUTES && !down->batch_invariant) {
        other.hidden = input_of(down, false);
        other.quantizes_hidden = false;
        if (plan_second_way(layer, device, &other) == SMM_OK) {
            keep_better(SMM_MOE_DOWN, &other, -1, schedule, &best_ns);
        }
    }
    return schedule->plans[SMM_MOE_DOWN] ? SMM_OK : status;
}

// ---- Whole schedules ----

static bool plan_in_one_launch(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                               smm_plan **plan) {
    return smm_plan_create_routed(desc, routing, device, plan) == SMM_OK && (*plan)->info.launches == 1;
}

void smm_moe_release_schedule(smm_moe_schedule *schedule) {
    for (int part = 0; part < SMM_MOE_PARTS; part++) {
        smm_plan_destroy(schedule->plans[part]);
    }
}

// A token that chose an expert twice has one row there, so its weight can go on its input only if it has no other.
static bool weights_suit_routing(const smm_moe_desc *desc) {
    return !desc->weights_on_input || (desc->top_k == 1 && desc->weights_type == SMM_TYPE_F32);
}

// Tokens that come quantised are read with the caller's scales. A row's stride of 0 would mean packed ones.
static bool scales_suit_routing(const smm_gemm_desc *first) {
    const smm_scales *scales = &first->a.scales;
    if (scales->type == SMM_TYPE_NONE || first->a.cast_type != SMM_TYPE_NONE) {
        return true;
    }
    return smm_type_is_fp8(first->a.type) && scales->type == SMM_TYPE_F32 &&
           (scales->block_rows == 1 ? first->m <= 1 || scales->row_stride > 0 : smm_moe_has_one_scale(first));
}

// Returns false, and leaves `schedule` as it was, if no kernel can find its own rows and quantise them.
static bool plan_routed_products(const smm_moe_layer *layer, const smm_device *device, smm_moe_schedule *schedule) {
    const smm_gemm_desc *first = &layer->products[SMM_MOE_GATE_UP].resolved;
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    if (schedule->rows > SMM_MOST_ROUTED_TOKENS * layer->desc.top_k || first->groups == 0 || layer->has_up ||
        !weights_suit_routing(&layer->desc) || !has_aligned_tokens(first) || !scales_suit_routing(first)) {
        return false;
    }
    smm_moe_schedule routed = {.rows = schedule->rows,
                               .is_routed = true,
                               .hidden = input_of(down, false),
                               .results = buffer_of(down->a.type, down->n)};
    const smm_moe_input tokens = input_of(first, false);
    smm_gemm_desc gate_up = product_of(layer, SMM_MOE_GATE_UP, routed.rows, &tokens, &routed.hidden.data);
    read_tokens_in_place(first, &gate_up.a);
    if (tokens.scales.type != SMM_TYPE_NONE) {
        gate_up.a.scales.row_stride = first->a.scales.row_stride;
        gate_up.a.scales.k_stride = first->a.scales.k_stride;
        gate_up.a.scales_alignment = sizeof(float);
    }
    const smm_gemm_desc second = product_of(layer, SMM_MOE_DOWN, routed.rows, &routed.hidden, &routed.results);
    if (plan_in_one_launch(&gate_up, SMM_ROUTING_FROM_TOKENS, device, &routed.plans[SMM_MOE_GATE_UP]) &&
        plan_in_one_launch(&second, SMM_ROUTING_OF_ROWS, device, &routed.plans[SMM_MOE_DOWN])) {
        *schedule = routed;
    } else {
        smm_moe_release_schedule(&routed);
    }
    return schedule->is_routed;
}

static smm_status plan_sorted_products(const smm_moe_layer *layer, const smm_device *device,
                                       smm_moe_schedule *schedule) {
    const smm_gemm_desc *first = &layer->products[SMM_MOE_GATE_UP].resolved;
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    schedule->quantizes_hidden = steps_can_cast(down);
    schedule->tokens = input_of(first, steps_can_cast(first));
    schedule->hidden = input_of(down, schedule->quantizes_hidden);
    schedule->activated = buffer_of(down->a.type, down->k);
    schedule->results = buffer_of(down->a.type, down->n);
    // Such hidden values would not fit where the results will be, and so are quantised in place.
    if (schedule->quantizes_hidden && down->k > down->n) {
        schedule->hidden.data.row_bytes = schedule->activated.row_bytes;
    }

    SMM_TRY(plan_first(layer, device, schedule));
    if (layer->has_up) {
        schedule->partners = schedule->activated;
        const smm_gemm_desc desc =
            product_of(layer, SMM_MOE_UP, schedule->rows, &schedule->tokens, &schedule->partners);
        SMM_TRY(plan_product(SMM_MOE_UP, &desc, device, schedule));
    }
    return plan_second(layer, device, schedule);
}

smm_status smm_moe_plan_products(const smm_moe_layer *layer, const smm_device *device, smm_moe_schedule *schedule) {
    const bool is_routed = schedule->may_read_tokens && plan_routed_products(layer, device, schedule);
    const smm_status status = is_routed ? SMM_OK : plan_sorted_products(layer, device, schedule);
    if (status == SMM_OK) {
        smm_moe_take_over_expansions(layer, schedule);
    } else {
        smm_moe_release_schedule(schedule);
    }
    return status;
}
