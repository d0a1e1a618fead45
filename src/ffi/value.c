#include "value.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void ffi_raise(const char *kind, const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
    TVMFFIErrorSetRaisedFromCStr(kind, message);
}

void ffi_append(ffi_text *text, const char *format, ...) {
    const size_t used = strlen(text->chars);
    va_list values;
    va_start(values, format);
    (void)vsnprintf(text->chars + used, sizeof text->chars - used, format, values);
    va_end(values);
}

int ffi_check(smm_status status) {
    static const char *const kinds[] = {
        [SMM_ERROR_INVALID] = "ValueError",
        [SMM_ERROR_UNSUPPORTED] = "NotImplementedError",
        [SMM_ERROR_DEVICE] = "RuntimeError",
        [SMM_ERROR_MEMORY] = "MemoryError",
    };
    if (status == SMM_OK) {
        return 0;
    }
    ffi_raise((size_t)status < FFI_COUNT(kinds) ? kinds[status] : "RuntimeError", "%s", smm_last_error());
    return -1;
}

const TVMFFIAny *ffi_arg(ffi_args args, int32_t index) {
    static const TVMFFIAny none = {.type_index = kTVMFFINone};
    return index < args.count ? &args.values[index] : &none;
}

int ffi_read_int(const TVMFFIAny *value, const char *name, int64_t *result) {
    if (value->type_index != kTVMFFIInt && value->type_index != kTVMFFIBool) {
        return FFI_INVALID("%s must be an integer of at most 64 bits", name);
    }
    *result = value->v_int64;
    return 0;
}

int ffi_read_string(const TVMFFIAny *value, const char *name, char *result, size_t capacity) {
    TVMFFIByteArray bytes;
    switch (value->type_index) {
        case kTVMFFIRawStr:
            bytes = (TVMFFIByteArray){value->v_c_str, strlen(value->v_c_str)};
            break;
        case kTVMFFISmallStr:
            bytes = (TVMFFIByteArray){value->v_bytes, value->small_str_len};
            break;
        case kTVMFFIStr:
            bytes = *(const TVMFFIByteArray *)(value->v_obj + 1);
            break;
        default:
            return FFI_INVALID("%s must be a string", name);
    }
    if (bytes.size >= capacity) {
        return FFI_INVALID("%s has %zu characters but may have at most %zu", name, bytes.size, capacity - 1);
    }
    memcpy(result, bytes.data, bytes.size);
    result[bytes.size] = '\0';
    return 0;
}

void ffi_release(TVMFFIAny *value) {
    if (value->type_index >= kTVMFFIStaticObjectBegin) {
        (void)TVMFFIObjectDecRef(value->v_obj);
    }
    *value = (TVMFFIAny){.type_index = kTVMFFINone};
}
