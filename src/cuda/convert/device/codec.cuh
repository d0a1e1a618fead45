// Whole chunks to and from f32.
#pragma once

#include "cuda/convert/device/chunk.cuh"
#include "cuda/device/decode/e2m1.cuh"
#include "cuda/device/decode/fp8.cuh"
#include "cuda/device/decode/integer.cuh"
#include "cuda/device/encode.cuh"
#include "cuda/device/with_type.cuh"

template <smm_type Type, int Bits, int Elements>
SMM_DEVICE void smm_decode_chunk(const smm_chunk<Bits, Elements> &chunk, float (&values)[Elements]) {
#pragma unroll
    for (int i = 0; i < Elements; i += 2) {
        const uint32_t word = chunk.words[i * Bits / 32];
        float2 pair;
        if constexpr (Type == SMM_TYPE_F32) {
            pair = make_float2(__uint_as_float(word), __uint_as_float(chunk.words[i + 1]));
        } else if constexpr (Type == SMM_TYPE_BF16) {
            pair = make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U));
        } else if constexpr (Type == SMM_TYPE_F16) {
            pair = __half22float2(smm_bit_cast<__half2>(word));
        } else if constexpr (Type == SMM_TYPE_E2M1) {
            pair = make_float2(smm_decode_e2m1_in(word, i % 8), smm_decode_e2m1_in(word, i % 8 + 1));
        } else if constexpr (Type == SMM_TYPE_I8 || Type == SMM_TYPE_I4) {
            const int index = i % (32 / Bits);
            pair = make_float2(smm_decode_integer_in<Type>(word, index), smm_decode_integer_in<Type>(word, index + 1));
        } else {
            pair = smm_decode_fp8_pair<Type>(smm_field<16>(chunk.words, i / 2));
        }
        values[i] = pair.x, values[i + 1] = pair.y;
    }
}

/// Decodes a chunk of any type that has its width.
template <int Bits, int Elements>
SMM_DEVICE void smm_decode_chunk(smm_type type, const smm_chunk<Bits, Elements> &chunk, float (&values)[Elements]) {
    smm_with_type<kElementsOfWidth<Bits>>(type, [&]<smm_type Type>() { smm_decode_chunk<Type>(chunk, values); });
}

template <smm_type Type, int Bits, int Elements>
SMM_DEVICE void smm_encode_chunk(const float (&values)[Elements], smm_chunk<Bits, Elements> &chunk) {
#pragma unroll
    for (int w = 0; w < chunk.word_count; w++) {
        chunk.words[w] = smm_encode_word<Type>(values + w * (32 / Bits));
    }
}

/// Encodes a chunk of any float type that has its width.
template <int Bits, int Elements>
SMM_DEVICE void smm_encode_chunk(smm_type type, const float (&values)[Elements], smm_chunk<Bits, Elements> &chunk) {
    smm_with_type<kTypesOfWidth<Bits>>(type, [&]<smm_type Type>() { smm_encode_chunk<Type>(values, chunk); });
}
