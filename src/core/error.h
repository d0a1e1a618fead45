// The thread's error text, behind smm_last_error().
#ifndef SMM_CORE_ERROR_H
#define SMM_CORE_ERROR_H

#include "scalemm.h"

/// Records why the call failed and returns `status`. Name the field, its value and the rule.
smm_status smm_fail(smm_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/// Returns from the calling function if `call` fails.
#define SMM_TRY(call)                        \
    do {                                     \
        const smm_status smm_tried = (call); \
        if (smm_tried != SMM_OK) {           \
            return smm_tried;                \
        }                                    \
    } while (0)

#endif
