// Turns a type that is known only at run time into a constant.
#pragma once

#include "core/formats.h"

/// Calls `function.operator()<type>()`. `kTypes` is a union of SMM_TYPE_BIT() that the plan has checked `type` against.
/// The function is compiled for each, so a type that joins one of core's sets fails the build until it has a decoder.
template <unsigned kTypes, int kFirst = 0, typename Function>
static __device__ __forceinline__ void smm_with_type(smm_type type, Function function) {
    constexpr unsigned kOthers = kTypes & ~SMM_TYPE_BIT(kFirst);
    if constexpr (kOthers == kTypes) {
        smm_with_type<kTypes, kFirst + 1>(type, function);
    } else if (kOthers == 0 || type == kFirst) {
        function.template operator()<static_cast<smm_type>(kFirst)>();
    } else if constexpr (kOthers != 0) {
        smm_with_type<kOthers, kFirst + 1>(type, function);
    }
}

/// The float types of each width. A kernel moves them alike, and tells them apart where it decodes or encodes.
template <int kBits>
constexpr unsigned kTypesOfWidth = kBits == 32   ? SMM_TYPE_BIT(SMM_TYPE_F32)
                                   : kBits == 16 ? SMM_TYPES_16_BIT
                                   : kBits == 8  ? SMM_TYPES_FP8
                                                 : SMM_TYPE_BIT(SMM_TYPE_E2M1);
static_assert((kTypesOfWidth<32> | kTypesOfWidth<16> | kTypesOfWidth<8> | kTypesOfWidth<4>) ==
                  (SMM_TYPES_WIDE | SMM_TYPES_QUANTIZED),
              "a new element type needs its width here, and then a decoder and an encoder");

/// The same, with the integers.
template <int kBits>
constexpr unsigned kElementsOfWidth = kTypesOfWidth<kBits> | (kBits == 8   ? SMM_TYPE_BIT(SMM_TYPE_I8)
                                                              : kBits == 4 ? SMM_TYPE_BIT(SMM_TYPE_I4)
                                                                           : 0);

static __host__ __device__ constexpr int smm_width_of(smm_type type) {
    const unsigned bit = SMM_TYPE_BIT(type);
    return (bit & kTypesOfWidth<32>) != 0     ? 32
           : (bit & kTypesOfWidth<16>) != 0   ? 16
           : (bit & kElementsOfWidth<8>) != 0 ? 8
                                              : 4;
}
