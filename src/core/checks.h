// Checks of single fields and of size-versioned structs. A field's name is `owner` followed by `field`, so `owner`
// is empty or ends with a dot.
#ifndef SMM_CORE_CHECKS_H
#define SMM_CORE_CHECKS_H

#include <inttypes.h>

#include "core/error.h"

/// A set of smm_type values is a union of these.
#define SMM_TYPE_BIT(type) (1U << (unsigned)(type))
#define SMM_TYPES_16_BIT (SMM_TYPE_BIT(SMM_TYPE_F16) | SMM_TYPE_BIT(SMM_TYPE_BF16))
#define SMM_TYPES_WIDE (SMM_TYPE_BIT(SMM_TYPE_F32) | SMM_TYPES_16_BIT)
#define SMM_TYPES_FP8 (SMM_TYPE_BIT(SMM_TYPE_E4M3) | SMM_TYPE_BIT(SMM_TYPE_E5M2))
#define SMM_TYPES_QUANTIZED (SMM_TYPES_FP8 | SMM_TYPE_BIT(SMM_TYPE_E2M1))

static inline smm_status smm_check_range(const char *owner, const char *field, int64_t value, int64_t least,
                                         int64_t most) {
    if (value < least || value > most) {
        return smm_fail(SMM_ERROR_INVALID, "%s%s is %" PRId64 " but must be from %" PRId64 " to %" PRId64, owner, field,
                        value, least, most);
    }
    return SMM_OK;
}

smm_status smm_check_type(const char *owner, const char *field, smm_type type, unsigned allowed);

/// Checks a size-versioned struct that the library is to fill. `known_size` is its sizeof in this build.
smm_status smm_check_output_struct(const char *name, const void *value, size_t known_size);

/// The same for one that the library reads. Fields that a later header added must be zero.
smm_status smm_check_input_struct(const char *name, const void *value, size_t known_size);

#endif
