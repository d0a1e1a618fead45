#include "messages.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static char reason[2048];

void say(const char *tag, const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("[%s] ", tag);
    vprintf(format, values);
    putchar('\n');
    va_end(values);
}

void set_failure(const char *format, ...) {
    char text[sizeof reason];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    memcpy(reason, text, strlen(text) + 1);
}

const char *failure(void) {
    return reason;
}

void append(char *text, size_t capacity, const char *format, ...) {
    size_t used = strlen(text);
    va_list values;
    va_start(values, format);
    vsnprintf(text + used, capacity - used, format, values);
    va_end(values);
}
