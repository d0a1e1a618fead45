#include "core/features.h"

#include <assert.h>
#include <stdio.h>

#include "core/error.h"

static_assert(SMM_AT_UNKNOWN < 8 * sizeof(smm_features), "the features need a wider mask");

// This lists every field, so a new one is a missing initialiser. Give it a feature before adding it here.
__attribute__((unused)) static const smm_gemm_desc fields_with_features = {
    0, 0, 0, 0, 0, 0, 0, {0}, {0}, {0}, {0}, {0}, {0}, 0, 0, 0, 0, 0, 0, 0, NULL, {0}, 0, 0, 0, 0, {0}, 0};

static const char *const layouts[] = {"strided", "128x4", "8x4", "128x4 per group"};
static const char *const global_scales[] = {"none", "multiplies", "divides"};
static const char *const rules[] = {"given", "amax", "pow2"};
static const char *const groupings[] = {"dense",  "batched",   "offsets", "aligned_ends",
                                        "masked", "row_index", "k_sizes", "k_packed"};
static const char *const activations[] = {"none",   "relu",       "gelu",  "gelu_tanh", "silu",
                                          "swiglu", "swiglu_oss", "relu2", "geglu",     "geglu_tanh"};
static const char *const set[] = {"", ""};

#define LAST(names) ((int)(sizeof(names) / sizeof(names)[0]) - 1)
static_assert(LAST(layouts) == SMM_LAST_LAYOUT && LAST(global_scales) == SMM_LAST_GLOBAL_SCALE &&
                  LAST(rules) == SMM_LAST_RULE && LAST(groupings) == SMM_LAST_GROUPING &&
                  LAST(activations) == SMM_LAST_ACTIVATION,
              "each value needs a name");

// ROW(first bit, last value, names of the values or NULL for types, name of the field, its value in `desc`)
// clang-format off
#define FIELDS(ROW) \
    ROW(SMM_AT_A_TYPE, SMM_LAST_TYPE, NULL, "a.type ", desc->a.type) \
    ROW(SMM_AT_B_TYPE, SMM_LAST_TYPE, NULL, "b.type ", desc->b.type) \
    ROW(SMM_AT_A_SCALE_TYPE, SMM_LAST_TYPE, NULL, "a.scales.type ", desc->a.scales.type) \
    ROW(SMM_AT_B_SCALE_TYPE, SMM_LAST_TYPE, NULL, "b.scales.type ", desc->b.scales.type) \
    ROW(SMM_AT_A_CAST_TYPE, SMM_LAST_TYPE, NULL, "a.cast_type ", desc->a.cast_type) \
    ROW(SMM_AT_B_CAST_TYPE, SMM_LAST_TYPE, NULL, "b.cast_type ", desc->b.cast_type) \
    ROW(SMM_AT_D_TYPE, SMM_LAST_TYPE, NULL, "d.type ", desc->d.type) \
    ROW(SMM_AT_A_LAYOUT, SMM_LAST_LAYOUT, layouts, "a.scales.layout ", desc->a.scales.layout) \
    ROW(SMM_AT_B_LAYOUT, SMM_LAST_LAYOUT, layouts, "b.scales.layout ", desc->b.scales.layout) \
    ROW(SMM_AT_A_GLOBAL_SCALE, SMM_LAST_GLOBAL_SCALE, global_scales, "a.global_scale ", desc->a.global_scale) \
    ROW(SMM_AT_B_GLOBAL_SCALE, SMM_LAST_GLOBAL_SCALE, global_scales, "b.global_scale ", desc->b.global_scale) \
    ROW(SMM_AT_A_CAST_RULE, SMM_LAST_RULE, rules, "a.cast_rule ", desc->a.cast_rule) \
    ROW(SMM_AT_B_CAST_RULE, SMM_LAST_RULE, rules, "b.cast_rule ", desc->b.cast_rule) \
    ROW(SMM_AT_GROUPING, SMM_LAST_GROUPING, groupings, "grouping ", desc->grouping) \
    ROW(SMM_AT_ACTIVATION, SMM_LAST_ACTIVATION, activations, "activation ", desc->activation) \
    ROW(SMM_AT_B_SHUFFLED, 1, set, "b.row_order shuffled", desc->b.row_order) \
    ROW(SMM_AT_GLOBAL_SCALE_PER_GROUP, 1, set, "global_scale_per_group", \
        desc->a.global_scale_per_group || desc->b.global_scale_per_group) \
    ROW(SMM_AT_COMPUTED_GLOBAL_SCALE, 1, set, "a_computes_global_scale", \
        desc->a_computes_global_scale && desc->a.cast_type != SMM_TYPE_NONE) \
    ROW(SMM_AT_ALPHA, 1, set, "alpha", presence(desc->alpha.type, SMM_TYPES_WIDE)) \
    ROW(SMM_AT_BIAS, 1, set, "bias", presence(desc->bias.type, SMM_TYPES_WIDE)) \
    ROW(SMM_AT_C, 1, set, "c", presence(desc->c.type, SMM_TYPES_WIDE)) \
    ROW(SMM_AT_OUTPUT_SCALE, 1, set, "has_output_scale", desc->has_output_scale) \
    ROW(SMM_AT_D_SCALES, 1, set, "d_scales", desc->d_scales.type) \
    ROW(SMM_AT_ZERO_UNUSED_ROWS, 1, set, "zero_unused_rows", \
        desc->zero_unused_rows && desc->grouping != SMM_GROUPING_ROW_INDEX) \
    ROW(SMM_AT_ZERO_ROWS_AFTER_RUNS, 1, set, "zero_unused_rows with a row index", \
        desc->zero_unused_rows && desc->grouping == SMM_GROUPING_ROW_INDEX) \
    ROW(SMM_AT_BATCH_INVARIANT, 1, set, "batch_invariant", desc->batch_invariant) \
    ROW(SMM_AT_GATE_LIMIT, 1, set, "gate_limit", desc->gate_limit != 0) \
    ROW(SMM_AT_B_PACKED, 1, set, "b_packing", desc->b_packing != 0) \
    ROW(SMM_AT_B_ZERO_POINTS, 1, set, "b_zero_points", presence(desc->b_zero_points.type, SMM_TYPE_BIT(SMM_TYPE_I8)))
// clang-format on

static_assert(SMM_TYPE_F32 == 1, "d_scales has a bit for f32 alone");

// One bit stands for an optional input in any of `types`. Another type is past that bit.
static unsigned presence(smm_type type, unsigned types) {
    if (type == SMM_TYPE_NONE) {
        return 0;
    }
    return smm_type_is_in(type, types) ? 1 : 2;
}

static smm_features feature_of(int start, unsigned last, unsigned value) {
    return value > last ? SMM_FEATURE_UNKNOWN : SMM_FEATURES_AT(start, 1U << value);
}

smm_features smm_features_of(const smm_gemm_desc *desc) {
#define FEATURE(start, last, names, field, value) | feature_of(start, last, value)
    return (desc->a.row_order == SMM_ROWS_IN_ORDER ? 0 : SMM_FEATURE_UNKNOWN) FIELDS(FEATURE);
#undef FEATURE
}

smm_feature_text smm_feature_name(smm_features features) {
#define NAMES(start, last, names, field, value) {start, last, names, field},
    static const struct {
        int start;
        int last;
        const char *const *names;
        const char *field;
    } fields[] = {FIELDS(NAMES)};
#undef NAMES
    smm_feature_text text = {"a value that is newer than its kernels"};
    for (int i = 0; i <= LAST(fields); i++) {
        for (int value = 1; value <= fields[i].last; value++) {
            if (features & SMM_FEATURES_AT(fields[i].start, 1U << value)) {
                (void)snprintf(text.chars, sizeof text.chars, "%s%s", fields[i].field,
                               fields[i].names ? fields[i].names[value] : smm_type_name((smm_type)value));
                return text;
            }
        }
    }
    return text;
}

smm_status smm_check_features(const char *kernel, smm_features features, smm_features supported) {
    if (features & ~supported) {
        return smm_fail(SMM_ERROR_UNSUPPORTED, "kernel %s does not support %s", kernel,
                        smm_feature_name(features & ~supported).chars);
    }
    return SMM_OK;
}
