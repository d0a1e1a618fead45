// The thread's error text, behind smm_last_error().
#ifndef SMM_CORE_ERROR_H
#define SMM_CORE_ERROR_H

#include "scalemm.h"

void smm_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline smm_status smm_failed(smm_status status) {
    return status;
}

/// Records why the call failed, in the manner of printf, and returns `status`. Name the field, its value and the rule.
/// It is a macro because static analysis cannot follow a status through a variadic function.
#define smm_fail(status, ...) smm_failed((smm_set_error(__VA_ARGS__), (status)))

/// Returns from the calling function if `call` fails.
#define SMM_TRY(call)                        \
    do {                                     \
        const smm_status smm_tried = (call); \
        if (smm_tried != SMM_OK) {           \
            return smm_tried;                \
        }                                    \
    } while (0)

#endif
