#include "core/error.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char last_error[512];

void smm_set_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(last_error, sizeof last_error, format, values);
    va_end(values);
}

const char *smm_last_error(void) {
    return last_error;
}
