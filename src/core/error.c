#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];

smm_status smm_fail(smm_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
    return status;
}

const char *smm_last_error(void) {
    return last_error;
}
