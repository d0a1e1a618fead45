// Checks of single fields and of size-versioned structs. A field's name is `owner` followed by `field`, so `owner`
// is empty or ends with a dot.
#ifndef SMM_CORE_CHECKS_H
#define SMM_CORE_CHECKS_H

#include <inttypes.h>

#include "core/error.h"
#include "core/formats.h"

static inline smm_status smm_check_range(const char *owner, const char *field, int64_t value, int64_t least,
                                         int64_t most) {
    if (value < least || value > most) {
        return smm_fail(SMM_ERROR_INVALID, "%s%s is %" PRId64 " but must be from %" PRId64 " to %" PRId64, owner, field,
                        value, least, most);
    }
    return SMM_OK;
}

smm_status smm_check_type(const char *owner, const char *field, smm_type type, unsigned allowed);

/// The least `size` of a struct: its sizeof in version 0.1, where `last` was its last field.
#define SMM_FIRST_SIZE(type, last)                                                                          \
    ((offsetof(type, last) + sizeof(__typeof__(((type *)0)->last)) + sizeof(size_t) - 1) / sizeof(size_t) * \
     sizeof(size_t))

/// Checks a size-versioned struct that the library is to fill.
smm_status smm_check_struct(const char *name, const void *given, size_t first_size);

/// Copies as much of `full` as the caller's checked struct has room for, but not the `size`.
void smm_write_struct(void *given, const void *full, size_t full_size);

/// Checks one that the library reads, and copies it to `full`. Fields that the caller's header lacks become zero, and
/// those that a later header added must be zero.
smm_status smm_read_struct(const char *name, const void *given, size_t first_size, void *full, size_t full_size);

#endif
