#include "core/checks.h"

#include <stdio.h>

#include "core/formats.h"

// No struct will grow this far, so a larger size was never set.
enum { LARGEST_STRUCT_BYTES = 4096 };

static smm_status refuse_type(const char *owner, const char *field, smm_type type, unsigned allowed) {
    char choices[64] = "";
    size_t length = 0;
    for (smm_type choice = SMM_TYPE_NONE; choice <= SMM_TYPE_E8M0; choice++) {
        if (allowed & SMM_TYPE_BIT(choice)) {
            length += (size_t)snprintf(choices + length, sizeof choices - length, "%s%s", length ? ", " : "",
                                       smm_type_name(choice));
        }
    }
    if ((unsigned)type > SMM_TYPE_E8M0) {
        return smm_fail(SMM_ERROR_INVALID, "%s%s is %d but must be one of: %s", owner, field, (int)type, choices);
    }
    return smm_fail(SMM_ERROR_INVALID, "%s%s is %s but must be one of: %s", owner, field, smm_type_name(type), choices);
}

smm_status smm_check_type(const char *owner, const char *field, smm_type type, unsigned allowed) {
    if ((unsigned)type <= SMM_TYPE_E8M0 && (allowed & SMM_TYPE_BIT(type))) {
        return SMM_OK;
    }
    return refuse_type(owner, field, type, allowed);
}

smm_status smm_check_output_struct(const char *name, const void *value, size_t known_size) {
    if (!value) {
        return smm_fail(SMM_ERROR_INVALID, "%s is NULL but must point to a struct", name);
    }
    const size_t size = *(const size_t *)value;
    if (size < known_size || size > LARGEST_STRUCT_BYTES) {
        return smm_fail(SMM_ERROR_INVALID, "%s.size is %zu but must be the struct's sizeof (%zu)", name, size,
                        known_size);
    }
    return SMM_OK;
}

smm_status smm_check_input_struct(const char *name, const void *value, size_t known_size) {
    SMM_TRY(smm_check_output_struct(name, value, known_size));
    const size_t size = *(const size_t *)value;
    for (size_t offset = known_size; offset < size; offset++) {
        if (((const unsigned char *)value)[offset]) {
            return smm_fail(SMM_ERROR_UNSUPPORTED,
                            "%s.size is %zu and byte %zu is set, but scalemm %s knows only the first %zu; upgrade it",
                            name, size, offset, smm_version(), known_size);
        }
    }
    return SMM_OK;
}
