#include "core/checks.h"

#include <stdio.h>

// No struct will grow this far, so a larger size was never set.
enum { LARGEST_STRUCT_BYTES = 4096 };

smm_status smm_check_type(const char *owner, const char *field, smm_type type, unsigned allowed) {
    if (smm_type_is_in(type, allowed)) {
        return SMM_OK;
    }
    char choices[256] = "";
    size_t length = 0;
    for (unsigned left = allowed; left; left &= left - 1) {
        length += (size_t)snprintf(choices + length, sizeof choices - length, "%s%s", length ? ", " : "",
                                   smm_type_name((smm_type)__builtin_ctz(left)));
    }
    if (type != SMM_TYPE_NONE && smm_format_of(type).kind == SMM_NUMBER_NONE) {
        return smm_fail(SMM_ERROR_INVALID, "%s%s is %d but must be one of: %s", owner, field, (int)type, choices);
    }
    return smm_fail(SMM_ERROR_INVALID, "%s%s is %s but must be one of: %s", owner, field, smm_type_name(type), choices);
}

smm_status smm_check_struct(const char *name, const void *given, size_t first_size) {
    if (!given) {
        return smm_fail(SMM_ERROR_INVALID, "%s is NULL but must point to a struct", name);
    }
    const size_t size = *(const size_t *)given;
    if (size < first_size || size > LARGEST_STRUCT_BYTES) {
        return smm_fail(SMM_ERROR_INVALID, "%s.size is %zu but must be the struct's sizeof, which is at least %zu",
                        name, size, first_size);
    }
    return SMM_OK;
}

static size_t shared_bytes(const void *given, size_t full_size) {
    const size_t size = *(const size_t *)given;
    return size < full_size ? size : full_size;
}

void smm_write_struct(void *given, const void *full, size_t full_size) {
    memcpy((size_t *)given + 1, (const size_t *)full + 1, shared_bytes(given, full_size) - sizeof(size_t));
}

smm_status smm_read_struct(const char *name, const void *given, size_t first_size, void *full, size_t full_size) {
    SMM_TRY(smm_check_struct(name, given, first_size));
    const size_t size = *(const size_t *)given;
    for (size_t offset = full_size; offset < size; offset++) {
        if (((const unsigned char *)given)[offset]) {
            return smm_fail(SMM_ERROR_UNSUPPORTED,
                            "%s.size is %zu and byte %zu is set, but scalemm %s knows only the first %zu; upgrade it",
                            name, size, offset, smm_version(), full_size);
        }
    }
    const size_t shared = shared_bytes(given, full_size);
    memcpy(full, given, shared);
    memset((char *)full + shared, 0, full_size - shared);
    *(size_t *)full = full_size;
    return SMM_OK;
}
