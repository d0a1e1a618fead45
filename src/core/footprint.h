// The bytes that a strided buffer touches, and checks of the addresses given for it.
#ifndef SMM_CORE_FOOTPRINT_H
#define SMM_CORE_FOOTPRINT_H

#include "scalemm.h"

enum { SMM_AXES = 3 };

/// Strides and spans stay below this many elements, so that no offset in bytes can overflow.
#define SMM_SPAN_LIMIT (INT64_C(1) << 58)

typedef struct smm_axis {
    int64_t count;
    int64_t stride;  ///< In items.
} smm_axis;

/// All zero for a buffer that is absent.
typedef struct smm_footprint {
    smm_axis axes[SMM_AXES];
    int32_t item_bytes;
    int32_t alignment;
    size_t bytes;  ///< From the first item to the end of the last; 0 if there are none.
} smm_footprint;

/// The footprint of `count` packed items, aligned to their size.
smm_footprint smm_footprint_of_array(int64_t count, int32_t item_bytes);

/// Sets `bytes` from the other fields, or fails if it would overflow. The name is `owner` followed by `field`.
smm_status smm_footprint_measure(const char *owner, const char *field, smm_footprint *footprint);

/// Whether the axes nest, which proves that no two items share an address.
bool smm_footprint_is_nested(const smm_footprint *footprint);

typedef struct smm_buffer {
    const char *name;
    const void *address;
    const smm_footprint *footprint;
} smm_buffer;

/// Checks that every buffer with any bytes is present and aligned, and that none of the first `outputs` buffers
/// overlaps another. Disjoint slices of one allocation pass if they share a stride.
smm_status smm_check_buffers(const smm_buffer *buffers, int count, int outputs);

#endif
