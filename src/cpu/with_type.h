// Turns a type known at run time into a constant, so that each type gets its own copy of an inlined loop.
#ifndef SMM_CPU_WITH_TYPE_H
#define SMM_CPU_WITH_TYPE_H

#include "scalemm.h"

// Calls `function` with `type` as a constant first argument. Validation has kept out the types that are no
// elements, and with no default the compiler asks where a new type belongs.
#define WITH_ELEMENT_TYPE(type, function, ...)    \
    switch (type) {                               \
        case SMM_TYPE_E4M3:                       \
            function(SMM_TYPE_E4M3, __VA_ARGS__); \
            break;                                \
        case SMM_TYPE_E5M2:                       \
            function(SMM_TYPE_E5M2, __VA_ARGS__); \
            break;                                \
        case SMM_TYPE_E2M1:                       \
            function(SMM_TYPE_E2M1, __VA_ARGS__); \
            break;                                \
        case SMM_TYPE_I8:                         \
            function(SMM_TYPE_I8, __VA_ARGS__);   \
            break;                                \
        case SMM_TYPE_I4:                         \
            function(SMM_TYPE_I4, __VA_ARGS__);   \
            break;                                \
        case SMM_TYPE_F16:                        \
            function(SMM_TYPE_F16, __VA_ARGS__);  \
            break;                                \
        case SMM_TYPE_BF16:                       \
            function(SMM_TYPE_BF16, __VA_ARGS__); \
            break;                                \
        case SMM_TYPE_F32:                        \
        case SMM_TYPE_E8M0:                       \
        case SMM_TYPE_NONE:                       \
            __builtin_unreachable();              \
    }

// The same where `type` may also be f32.
#define WITH_TYPE(type, function, ...)                 \
    if ((type) == SMM_TYPE_F32) {                      \
        function(SMM_TYPE_F32, __VA_ARGS__);           \
    } else {                                           \
        WITH_ELEMENT_TYPE(type, function, __VA_ARGS__) \
    }

#endif
