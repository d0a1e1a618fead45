// What a product asks of a kernel, as a mask. Each kernel lists what it supports, so that whatever is added to the
// descriptor is refused by every kernel that has not been taught it. For host code.
//
// A field has one bit for each value but zero, its default, which every kernel must support. Sizes, strides, blocks and
// alignments are not features, and nor are the hints that never change a result.
#ifndef SMM_CORE_FEATURES_H
#define SMM_CORE_FEATURES_H

#include "core/formats.h"

__extension__ typedef unsigned __int128 smm_features;

/// The largest value of each enum that has a bit. A larger one is SMM_FEATURE_UNKNOWN.
enum {
    SMM_LAST_TYPE = SMM_TYPE_I4,
    SMM_LAST_LAYOUT = SMM_SCALES_TILED_128X4_PER_GROUP,
    SMM_LAST_GLOBAL_SCALE = SMM_GLOBAL_SCALE_DIVIDES,
    SMM_LAST_RULE = SMM_SCALE_POW2,  ///< Of those that a product takes.
    SMM_LAST_GROUPING = SMM_GROUPING_K_PACKED,
    SMM_LAST_ACTIVATION = SMM_ACTIVATION_GEGLU_TANH,
};

/// Where each field's bits start.
enum {
    SMM_AT_A_TYPE = 0,
    SMM_AT_B_TYPE = SMM_AT_A_TYPE + SMM_LAST_TYPE,
    SMM_AT_A_SCALE_TYPE = SMM_AT_B_TYPE + SMM_LAST_TYPE,
    SMM_AT_B_SCALE_TYPE = SMM_AT_A_SCALE_TYPE + SMM_LAST_TYPE,
    SMM_AT_A_CAST_TYPE = SMM_AT_B_SCALE_TYPE + SMM_LAST_TYPE,
    SMM_AT_B_CAST_TYPE = SMM_AT_A_CAST_TYPE + SMM_LAST_TYPE,
    SMM_AT_D_TYPE = SMM_AT_B_CAST_TYPE + SMM_LAST_TYPE,
    SMM_AT_A_LAYOUT = SMM_AT_D_TYPE + SMM_LAST_TYPE,
    SMM_AT_B_LAYOUT = SMM_AT_A_LAYOUT + SMM_LAST_LAYOUT,
    SMM_AT_A_GLOBAL_SCALE = SMM_AT_B_LAYOUT + SMM_LAST_LAYOUT,
    SMM_AT_B_GLOBAL_SCALE = SMM_AT_A_GLOBAL_SCALE + SMM_LAST_GLOBAL_SCALE,
    SMM_AT_A_CAST_RULE = SMM_AT_B_GLOBAL_SCALE + SMM_LAST_GLOBAL_SCALE,
    SMM_AT_B_CAST_RULE = SMM_AT_A_CAST_RULE + SMM_LAST_RULE,
    SMM_AT_GROUPING = SMM_AT_B_CAST_RULE + SMM_LAST_RULE,
    SMM_AT_ACTIVATION = SMM_AT_GROUPING + SMM_LAST_GROUPING,
    SMM_AT_B_SHUFFLED = SMM_AT_ACTIVATION + SMM_LAST_ACTIVATION,
    SMM_AT_GLOBAL_SCALE_PER_GROUP,
    SMM_AT_COMPUTED_GLOBAL_SCALE,
    SMM_AT_ALPHA,
    SMM_AT_BIAS,
    SMM_AT_C,
    SMM_AT_OUTPUT_SCALE,
    SMM_AT_D_SCALES,
    SMM_AT_ZERO_UNUSED_ROWS,
    SMM_AT_ZERO_ROWS_AFTER_RUNS,
    SMM_AT_BATCH_INVARIANT,
    SMM_AT_GATE_LIMIT,
    SMM_AT_B_ZERO_POINTS,
    SMM_AT_B_PACKED,
    SMM_AT_UNKNOWN,
};

/// The features of a field that takes the values in `set`, which has bit v for value v.
#define SMM_FEATURES_AT(start, set) ((smm_features)((set) >> 1) << (start))

/// Each of these takes a union of SMM_TYPE_BIT(). The type of an operand is that of its data, before any cast.
#define SMM_A_TYPES(set) SMM_FEATURES_AT(SMM_AT_A_TYPE, set)
#define SMM_B_TYPES(set) SMM_FEATURES_AT(SMM_AT_B_TYPE, set)
#define SMM_A_SCALE_TYPES(set) SMM_FEATURES_AT(SMM_AT_A_SCALE_TYPE, set)
#define SMM_B_SCALE_TYPES(set) SMM_FEATURES_AT(SMM_AT_B_SCALE_TYPE, set)
#define SMM_A_CAST_TYPES(set) SMM_FEATURES_AT(SMM_AT_A_CAST_TYPE, set)
#define SMM_B_CAST_TYPES(set) SMM_FEATURES_AT(SMM_AT_B_CAST_TYPE, set)
#define SMM_D_TYPES(set) SMM_FEATURES_AT(SMM_AT_D_TYPE, set)

/// Each of these takes one value.
#define SMM_A_LAYOUT(value) SMM_FEATURES_AT(SMM_AT_A_LAYOUT, 1U << (value))
#define SMM_B_LAYOUT(value) SMM_FEATURES_AT(SMM_AT_B_LAYOUT, 1U << (value))
#define SMM_A_GLOBAL_SCALE(value) SMM_FEATURES_AT(SMM_AT_A_GLOBAL_SCALE, 1U << (value))
#define SMM_B_GLOBAL_SCALE(value) SMM_FEATURES_AT(SMM_AT_B_GLOBAL_SCALE, 1U << (value))
#define SMM_A_CAST_RULE(value) SMM_FEATURES_AT(SMM_AT_A_CAST_RULE, 1U << (value))
#define SMM_B_CAST_RULE(value) SMM_FEATURES_AT(SMM_AT_B_CAST_RULE, 1U << (value))
#define SMM_GROUPING(value) SMM_FEATURES_AT(SMM_AT_GROUPING, 1U << (value))
#define SMM_ACTIVATION(value) SMM_FEATURES_AT(SMM_AT_ACTIVATION, 1U << (value))

#define SMM_FEATURE_B_SHUFFLED ((smm_features)1 << SMM_AT_B_SHUFFLED)
#define SMM_FEATURE_GLOBAL_SCALE_PER_GROUP ((smm_features)1 << SMM_AT_GLOBAL_SCALE_PER_GROUP)
/// Part of the cast of A, and gone once that has been made.
#define SMM_FEATURE_COMPUTED_GLOBAL_SCALE ((smm_features)1 << SMM_AT_COMPUTED_GLOBAL_SCALE)
#define SMM_FEATURE_ALPHA ((smm_features)1 << SMM_AT_ALPHA)
#define SMM_FEATURE_BIAS ((smm_features)1 << SMM_AT_BIAS)
#define SMM_FEATURE_C ((smm_features)1 << SMM_AT_C)
#define SMM_FEATURE_OUTPUT_SCALE ((smm_features)1 << SMM_AT_OUTPUT_SCALE)
/// The quantising epilogue: f32 scales for each 1 x 128, by SMM_SCALE_AMAX or SMM_SCALE_POW2.
#define SMM_FEATURE_D_SCALES ((smm_features)1 << SMM_AT_D_SCALES)
/// `zero_unused_rows` under SMM_GROUPING_OFFSETS or SMM_GROUPING_ALIGNED_ENDS.
#define SMM_FEATURE_ZERO_UNUSED_ROWS ((smm_features)1 << SMM_AT_ZERO_UNUSED_ROWS)
/// `zero_unused_rows` under SMM_GROUPING_ROW_INDEX.
#define SMM_FEATURE_ZERO_ROWS_AFTER_RUNS ((smm_features)1 << SMM_AT_ZERO_ROWS_AFTER_RUNS)
#define SMM_FEATURE_BATCH_INVARIANT ((smm_features)1 << SMM_AT_BATCH_INVARIANT)
#define SMM_FEATURE_GATE_LIMIT ((smm_features)1 << SMM_AT_GATE_LIMIT)
/// An i8 for each block of an integer B's scales.
#define SMM_FEATURE_B_ZERO_POINTS ((smm_features)1 << SMM_AT_B_ZERO_POINTS)
/// Any `b_packing`. A back end unpacks B for kernels that do not list it.
#define SMM_FEATURE_B_PACKED ((smm_features)1 << SMM_AT_B_PACKED)
/// A value that has no bit of its own. No kernel lists it.
#define SMM_FEATURE_UNKNOWN ((smm_features)1 << SMM_AT_UNKNOWN)

// ---- Sets that several kernels list. A new feature joins none of them, or those kernels would gain it unseen. ----

#define SMM_FEATURES_OF_TILED_SCALES                                                         \
    (SMM_A_LAYOUT(SMM_SCALES_TILED_128X4) | SMM_A_LAYOUT(SMM_SCALES_TILED_8X4) |             \
     SMM_A_LAYOUT(SMM_SCALES_TILED_128X4_PER_GROUP) | SMM_B_LAYOUT(SMM_SCALES_TILED_128X4) | \
     SMM_B_LAYOUT(SMM_SCALES_TILED_8X4))

#define SMM_FEATURES_OF_FLOAT_OPERANDS                                                                           \
    (SMM_A_TYPES(SMM_TYPES_16_BIT | SMM_TYPES_QUANTIZED) | SMM_B_TYPES(SMM_TYPES_16_BIT | SMM_TYPES_QUANTIZED) | \
     SMM_A_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32) | SMM_TYPES_BYTE_SCALES) |                                     \
     SMM_B_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32) | SMM_TYPES_BYTE_SCALES) | SMM_FEATURES_OF_TILED_SCALES |      \
     SMM_FEATURE_B_SHUFFLED)

/// The rest of what an operand can be: integers, 16-bit scales and zero points.
#define SMM_FEATURES_OF_INTEGER_OPERANDS                                                                     \
    (SMM_A_TYPES(SMM_TYPES_INTEGER) | SMM_B_TYPES(SMM_TYPES_INTEGER) | SMM_A_SCALE_TYPES(SMM_TYPES_16_BIT) | \
     SMM_B_SCALE_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURE_B_ZERO_POINTS)

/// What the rewrites of core/rewrite.h take out of a product.
#define SMM_FEATURES_OF_CASTS                                                                                    \
    (SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)) | SMM_B_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)) |                         \
     SMM_A_CAST_TYPES(SMM_TYPES_NARROW) | SMM_B_CAST_TYPES(SMM_TYPES_NARROW) | SMM_A_CAST_RULE(SMM_SCALE_AMAX) | \
     SMM_A_CAST_RULE(SMM_SCALE_POW2) | SMM_B_CAST_RULE(SMM_SCALE_AMAX) | SMM_B_CAST_RULE(SMM_SCALE_POW2) |       \
     SMM_FEATURE_COMPUTED_GLOBAL_SCALE)

#define SMM_FEATURES_OF_ROW_GROUPS                                                 \
    (SMM_GROUPING(SMM_GROUPING_BATCHED) | SMM_GROUPING(SMM_GROUPING_OFFSETS) |     \
     SMM_GROUPING(SMM_GROUPING_ALIGNED_ENDS) | SMM_GROUPING(SMM_GROUPING_MASKED) | \
     SMM_GROUPING(SMM_GROUPING_ROW_INDEX))

#define SMM_FEATURES_OF_K_GROUPS (SMM_GROUPING(SMM_GROUPING_K_SIZES) | SMM_GROUPING(SMM_GROUPING_K_PACKED))

#define SMM_FEATURES_OF_GLOBAL_SCALES                                                                 \
    (SMM_A_GLOBAL_SCALE(SMM_GLOBAL_SCALE_MULTIPLIES) | SMM_A_GLOBAL_SCALE(SMM_GLOBAL_SCALE_DIVIDES) | \
     SMM_B_GLOBAL_SCALE(SMM_GLOBAL_SCALE_MULTIPLIES) | SMM_B_GLOBAL_SCALE(SMM_GLOBAL_SCALE_DIVIDES) | \
     SMM_FEATURE_GLOBAL_SCALE_PER_GROUP)

#define SMM_FEATURES_OF_PLAIN_ACTIVATIONS                                             \
    (SMM_ACTIVATION(SMM_ACTIVATION_RELU) | SMM_ACTIVATION(SMM_ACTIVATION_RELU2) |     \
     SMM_ACTIVATION(SMM_ACTIVATION_GELU) | SMM_ACTIVATION(SMM_ACTIVATION_GELU_TANH) | \
     SMM_ACTIVATION(SMM_ACTIVATION_SILU))

#define SMM_FEATURES_OF_GATES                                                            \
    (SMM_ACTIVATION(SMM_ACTIVATION_SWIGLU) | SMM_ACTIVATION(SMM_ACTIVATION_SWIGLU_OSS) | \
     SMM_ACTIVATION(SMM_ACTIVATION_GEGLU) | SMM_ACTIVATION(SMM_ACTIVATION_GEGLU_TANH) | SMM_FEATURE_GATE_LIMIT)

/// All between the sums and an unscaled D.
#define SMM_FEATURES_OF_EPILOGUE                                                            \
    (SMM_FEATURES_OF_GLOBAL_SCALES | SMM_FEATURE_ALPHA | SMM_FEATURE_BIAS | SMM_FEATURE_C | \
     SMM_FEATURES_OF_PLAIN_ACTIVATIONS | SMM_FEATURES_OF_GATES | SMM_FEATURE_OUTPUT_SCALE | \
     SMM_D_TYPES(SMM_TYPES_WIDE | SMM_TYPES_FP8))

/// The features of a plan's descriptor, or of one that pre-passes have rewritten.
smm_features smm_features_of(const smm_gemm_desc *desc);

typedef struct smm_feature_text {
    char chars[64];
} smm_feature_text;

/// Names the first of `features` as the caller wrote it, such as "b.type e2m1" or "bias".
smm_feature_text smm_feature_name(smm_features features);

/// Fails with SMM_ERROR_UNSUPPORTED, and names the first one, if any of `features` is not `supported`.
smm_status smm_check_features(const char *kernel, smm_features features, smm_features supported);

#endif
