// What the command says: tagged lines on standard output, and the reason for the latest failure.
#ifndef BENCH_MESSAGES_H
#define BENCH_MESSAGES_H

#include <stdbool.h>
#include <stddef.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/// Prints "[tag] text" as one line.
PRINTF_LIKE(2) void say(const char *tag, const char *format, ...);

/// Records a reason, which may quote failure().
PRINTF_LIKE(1) void set_failure(const char *format, ...);
const char *failure(void);

/// Records a reason and gives false. A macro, so that static analysis sees the value.
#define FAIL(...) (set_failure(__VA_ARGS__), false)

/// Adds to the string in `text`, cutting it short at `capacity`.
PRINTF_LIKE(3) void append(char *text, size_t capacity, const char *format, ...);

#endif
