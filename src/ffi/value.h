// Exports, errors and scalar arguments in TVM FFI's calling convention.
//
// Every function of this folder that returns int returns 0, or raises an error and returns -1.
#ifndef SMM_FFI_VALUE_H
#define SMM_FFI_VALUE_H

#include <tvm/ffi/c_api.h>

#include "scalemm.h"

#define FFI_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/// Returns from the calling function if `call` fails.
#define FFI_TRY(call)      \
    do {                   \
        if ((call) != 0) { \
            return -1;     \
        }                  \
    } while (0)

/// Raises ValueError. Name the caller's argument, its value and the rule.
#define FFI_INVALID(...) (ffi_raise("ValueError", __VA_ARGS__), -1)

/// Exports `int name(ffi_args, TVMFFIAny *result)` as the module's function `name`.
#define FFI_EXPORT(name)                                                                                 \
    SMM_API int __tvm_ffi_##name(void *handle, const TVMFFIAny *args, int32_t count, TVMFFIAny *result); \
    int __tvm_ffi_##name(void *handle, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {        \
        (void)handle;                                                                                    \
        return name((ffi_args){args, count}, result);                                                    \
    }

typedef struct ffi_args {
    const TVMFFIAny *values;
    int32_t count;
} ffi_args;

/// A piece of an error message, returned by value so that it can be written inside a call.
typedef struct ffi_text {
    char chars[192];
} ffi_text;

void ffi_raise(const char *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));

/// Appends to `text`, dropping what does not fit.
void ffi_append(ffi_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

/// Turns a failure of the library into the matching exception.
int ffi_check(smm_status status);

/// Argument `index`, or None past the end.
const TVMFFIAny *ffi_arg(ffi_args args, int32_t index);

int ffi_read_int(const TVMFFIAny *value, const char *name, int64_t *result);

/// Copies a string, with its terminator.
int ffi_read_string(const TVMFFIAny *value, const char *name, char *result, size_t capacity);

static inline TVMFFIAny ffi_int(int64_t value) {
    return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value};
}

/// A borrowed string, for use as an argument.
static inline TVMFFIAny ffi_string(const char *value) {
    return (TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = value};
}

/// Drops the reference that an owned value holds, if it holds one.
void ffi_release(TVMFFIAny *value);

#endif
