// Validation of one operand or plain matrix, which also spells out its defaults as core/backend.h describes.
#ifndef SMM_CORE_OPERAND_H
#define SMM_CORE_OPERAND_H

#include "core/footprint.h"

/// A matrix's extents, each already known to be from 0 to 2^31 - 1.
typedef struct smm_shape {
    int64_t rows;
    int64_t columns;  ///< K, for an operand.
    int64_t groups;   ///< Counts global scales and per-group tiles even where there is no group axis.
    bool has_group_axis;
    bool allows_unit_block_k;  ///< `scales.block_k` may be 1, as in quantising.
    bool zero_strides_repeat;  ///< The descriptor's field.
    bool may_repeat_row;       ///< Even without that, `row_stride` may be 0 where columns are contiguous.
} smm_shape;

typedef struct smm_operand_footprints {
    smm_footprint data;
    smm_footprint scales;  ///< Absent if a cast computes them.
    smm_footprint global_scale;
    smm_footprint zero_points;  ///< Set by smm_zero_points_resolve().
} smm_operand_footprints;

/// Checks the rules that hold wherever an operand is used. Which operands may be shuffled, or tiled for each group, is
/// left to the caller. Scales that a cast computes become strided and packed.
/// @param owner  The operand's name in messages, with its dot: "a.".
smm_status smm_operand_resolve(const char *owner, smm_shape shape, smm_operand *operand,
                               smm_operand_footprints *footprints);

/// The same for the checked type, blocks and layout of scales, which may be absent.
smm_status smm_scales_resolve(const char *owner, smm_shape shape, smm_scales *scales, smm_footprint *footprint);

/// The same for the zero points, which may be absent, of a resolved operand of that shape.
smm_status smm_zero_points_resolve(const char *owner, smm_shape shape, const smm_operand *operand,
                                   smm_matrix *zero_points, smm_footprint *footprint);

/// The same for a matrix whose type must be in `types`, a union of SMM_TYPE_BIT().
smm_status smm_matrix_resolve(const char *owner, smm_shape shape, unsigned types, smm_matrix *matrix,
                              smm_footprint *footprint);

/// The same for broadcast values, whose strides have no default.
smm_status smm_broadcast_resolve(const char *owner, smm_shape shape, smm_broadcast *values, smm_footprint *footprint);

#endif
