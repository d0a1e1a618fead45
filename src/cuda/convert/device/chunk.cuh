// Moves chunks between memory and registers, at any strides and alignment, and never outside the caller's buffers.
#pragma once

#include <type_traits>

#include "cuda/convert/device/tiles.cuh"

/// Consecutive codes, packed as in memory.
template <int Bits, int Elements>
struct smm_chunk {
    static constexpr int bytes = Bits * Elements / 8;
    static constexpr int word_count = bytes / 4;
    static constexpr int vector_bytes = bytes < 16 ? bytes : 16;
    /// A unit is the least that has an address: an element, or a pair of 4-bit ones.
    static constexpr int unit_bits = Bits < 8 ? 8 : Bits;
    static constexpr int per_unit = unit_bits / Bits;
    static constexpr int units = Elements / per_unit;
    using unit = std::conditional_t<Bits == 32, uint32_t, std::conditional_t<Bits == 16, uint16_t, uint8_t>>;

    uint32_t words[word_count];
};

/// Field `index` of `Bits` bits.
template <int Bits>
SMM_DEVICE uint32_t smm_field(const uint32_t *words, int index) {
    return words[index * Bits / 32] >> (index * Bits % 32) & (0xFFFFFFFFU >> (32 - Bits));
}

/// Sets a field that was zero.
template <int Bits>
SMM_DEVICE void smm_add_field(uint32_t *words, int index, uint32_t value) {
    words[index * Bits / 32] += value << (index * Bits % 32);
}

template <int Bits>
SMM_DEVICE char *smm_address(const smm_side &side, int64_t offset) {
    return static_cast<char *>(side.data) + (Bits == 4 ? offset >> 1 : offset * (Bits / 8));
}

template <int Bits, int Elements>
SMM_DEVICE void smm_zero_tail(smm_chunk<Bits, Elements> &chunk, int32_t elements) {
#pragma unroll
    for (int w = 0; w < chunk.word_count; w++) {
        chunk.words[w] &= __funnelshift_lc(0xFFFFFFFFU, 0, max(elements * Bits - 32 * w, 0));
    }
}

/// Drops the first unit and appends one, so that a loop can pass over the units without indexing registers.
template <int Bits, int Elements>
SMM_DEVICE void smm_shift_in(smm_chunk<Bits, Elements> &chunk, uint32_t unit) {
#pragma unroll
    for (int w = 0; w < chunk.word_count; w++) {
        const uint32_t above = w + 1 < chunk.word_count ? chunk.words[(w + 1) % chunk.word_count] : unit;
        chunk.words[w] = __funnelshift_rc(chunk.words[w], above, chunk.unit_bits);
    }
}

// The loads below name their cache policy because that makes them volatile: the compiler cannot take the data for
// constant and read it before smm_grid_dependency_wait().
template <int Words>
SMM_DEVICE void smm_load_vectors(const char *address, uint32_t (&words)[Words]) {
    if constexpr (Words == 1) {
        words[0] = __ldca(reinterpret_cast<const uint32_t *>(address));
    } else if constexpr (Words == 2) {
        const uint2 vector = __ldca(reinterpret_cast<const uint2 *>(address));
        words[0] = vector.x, words[1] = vector.y;
    } else {
#pragma unroll
        for (int w = 0; w < Words; w += 4) {
            const uint4 vector = __ldca(reinterpret_cast<const uint4 *>(address + 4 * w));
            words[w] = vector.x, words[w + 1] = vector.y, words[w + 2] = vector.z, words[w + 3] = vector.w;
        }
    }
}

template <int Words>
SMM_DEVICE void smm_store_vectors(char *address, const uint32_t (&words)[Words]) {
    if constexpr (Words == 1) {
        __stwb(reinterpret_cast<uint32_t *>(address), words[0]);
    } else if constexpr (Words == 2) {
        __stwb(reinterpret_cast<uint2 *>(address), make_uint2(words[0], words[1]));
    } else {
#pragma unroll
        for (int w = 0; w < Words; w += 4) {
            __stwb(reinterpret_cast<uint4 *>(address + 4 * w),
                   make_uint4(words[w], words[w + 1], words[w + 2], words[w + 3]));
        }
    }
}

/// Takes the words that start `offset` bytes, below 16, into a window. Selects stand in for indexing registers.
template <int Words>
SMM_DEVICE void smm_shift_window(uint32_t (&window)[Words + 4], uint32_t offset, uint32_t (&words)[Words]) {
#pragma unroll
    for (int w = 0; w < Words + 2; w++) {
        window[w] = offset & 8 ? window[w + 2] : window[w];
    }
#pragma unroll
    for (int w = 0; w < Words + 1; w++) {
        window[w] = offset & 4 ? window[w + 1] : window[w];
    }
#pragma unroll
    for (int w = 0; w < Words; w++) {
        words[w] = __funnelshift_r(window[w], window[w + 1], 8 * offset);
    }
}

/// Reads by vectors, unless they would pass an end of the buffer. `second` is not below `first`.
template <int Bits, int Elements>
SMM_DEVICE bool smm_try_vectors(const smm_convert_job &job, const char *first, const char *second,
                                smm_chunk<Bits, Elements> (&chunks)[2]) {
    using chunk = smm_chunk<Bits, Elements>;
    const char *begin = static_cast<const char *>(job.conversion.from.data);
    const char *end = job.source_end;
    if (job.access == SMM_ACCESS_ALIGNED && second <= end - chunk::bytes) {
        smm_load_vectors(first, chunks[0].words);
        smm_load_vectors(second, chunks[1].words);
        return true;
    }
    if constexpr (chunk::bytes == 16 || chunk::bytes == 32) {
        const uint32_t offsets[2] = {uint32_t(reinterpret_cast<uintptr_t>(first) % 16),
                                     uint32_t(reinterpret_cast<uintptr_t>(second) % 16)};
        if (job.access == SMM_ACCESS_SHIFTED && first - offsets[0] >= begin &&
            second - offsets[1] <= end - (chunk::bytes + 16)) {
            uint32_t windows[2][chunk::word_count + 4];
            smm_load_vectors(first - offsets[0], windows[0]);
            smm_load_vectors(second - offsets[1], windows[1]);
            smm_shift_window(windows[0], offsets[0], chunks[0].words);
            smm_shift_window(windows[1], offsets[1], chunks[1].words);
            return true;
        }
    }
    return false;
}

/// Reads a transposed matrix, in which each pair of rows interleaves.
template <int Bits, int Elements>
SMM_DEVICE void smm_load_row_pairs(const char *first, int64_t pair_stride, int32_t elements,
                                   smm_chunk<Bits, Elements> (&chunks)[2]) {
    using pair = std::conditional_t<Bits == 16, uint32_t, uint16_t>;
    const pair *address = reinterpret_cast<const pair *>(first);
    uint32_t pairs[Elements];
#pragma unroll
    for (int i = 0; i < Elements; i++, address += pair_stride) {
        pairs[i] = i < elements ? __ldca(address) : 0;
    }
#pragma unroll
    for (int w = 0; w < chunks[0].word_count; w++) {
        if constexpr (Bits == 16) {
            chunks[0].words[w] = __byte_perm(pairs[2 * w], pairs[2 * w + 1], 0x5410);
            chunks[1].words[w] = __byte_perm(pairs[2 * w], pairs[2 * w + 1], 0x7632);
        } else {
            const uint32_t low = __byte_perm(pairs[4 * w], pairs[4 * w + 1], 0x5410);
            const uint32_t high = __byte_perm(pairs[4 * w + 2], pairs[4 * w + 3], 0x5410);
            chunks[0].words[w] = __byte_perm(low, high, 0x6420);
            chunks[1].words[w] = __byte_perm(low, high, 0x7531);
        }
    }
}

/// Reads unit by unit, a quarter of each chunk at a time: all at once would set the whole kernel's count of registers.
template <int Bits, int Elements>
SMM_DEVICE void smm_gather(const char *first, const char *second, int64_t k_stride, int32_t elements,
                           smm_chunk<Bits, Elements> (&chunks)[2]) {
    using chunk = smm_chunk<Bits, Elements>;
    constexpr int round_words = (chunk::word_count + 3) / 4;
    const int64_t distance = second - first;
#pragma unroll 1
    for (int round = 0; round < chunk::word_count / round_words; round++) {
        uint32_t words[2][round_words] = {};
#pragma unroll
        for (int i = 0; i < round_words * 32 / chunk::unit_bits; i++) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const auto *address = reinterpret_cast<const typename chunk::unit *>(first + r * distance);
                smm_add_field<chunk::unit_bits>(words[r], i, elements > 0 ? __ldca(address) : 0);
            }
            first += k_stride * (chunk::unit_bits / 8);
            elements -= chunk::per_unit;
        }
#pragma unroll
        for (int w = 0; w < chunk::word_count; w++) {
            const int source = (w + round_words) % chunk::word_count;
#pragma unroll
            for (int r = 0; r < 2; r++) {
                chunks[r].words[w] = source > w ? chunks[r].words[source] : words[r][source % round_words];
            }
        }
    }
}

/// Looks for each unit's group in turn.
template <int Bits, int Elements>
SMM_DEVICE void smm_gather_across_k_groups(const smm_conversion &conversion, int32_t row, const smm_place &place,
                                           smm_chunk<Bits, Elements> &chunk) {
    using unit = typename smm_chunk<Bits, Elements>::unit;
#pragma unroll 1
    for (int i = 0; i < Elements; i += chunk.per_unit) {
        const smm_k_span span = i < place.elements ? smm_k_span_of(&conversion, place.k + i) : smm_k_span{0, 0};
        const char *address =
            smm_address<Bits>(conversion.from, smm_packed_offset(&conversion, span, row, place.k + i));
        const uint32_t value = span.size ? __ldca(reinterpret_cast<const unit *>(address)) : 0;
        smm_shift_in(chunk, value);
    }
}

/// Reads a place's chunks, with zeros past K. If it has one row, both chunks are that row's.
template <int Bits, int Elements>
SMM_DEVICE void smm_load_chunks(const smm_convert_job &job, const smm_place &place,
                                smm_chunk<Bits, Elements> (&chunks)[2]) {
    const smm_conversion &conversion = job.conversion;
    const smm_side &from = conversion.from;
    const char *first = place.source;
    const char *second = first + (place.rows == 2 ? job.source.pair : 0);
    int32_t elements = place.elements;
    if (conversion.grouping == SMM_GROUPING_K_PACKED && elements) {
        const int32_t rows[2] = {smm_stored_row(from.layout.row_order, place.row),
                                 smm_stored_row(from.layout.row_order, place.row + place.rows - 1)};
        if (job.access == SMM_ACCESS_ACROSS_K_GROUPS) {
            chunks[0] = chunks[1] = {};
            smm_gather_across_k_groups(conversion, rows[0], place, chunks[0]);
            smm_gather_across_k_groups(conversion, rows[1], place, chunks[1]);
            return;
        }
        const smm_k_span span = smm_k_span_of(&conversion, place.k);
        first = smm_address<Bits>(from, smm_packed_offset(&conversion, span, rows[0], place.k));
        second = smm_address<Bits>(from, smm_packed_offset(&conversion, span, rows[1], place.k));
        elements = span.size ? elements : 0;
    }
    if (elements == 0) {
        chunks[0] = chunks[1] = {};
        return;
    }
    if constexpr (Bits == 8 || Bits == 16) {
        if (job.access == SMM_ACCESS_ROW_PAIRS && place.rows == 2) {
            smm_load_row_pairs(first, smm_opaque(from.layout.k_stride / 2), elements, chunks);
            return;
        }
    }
    if (!smm_try_vectors(job, first, second, chunks)) {
        chunks[0] = chunks[1] = {};
        smm_gather(first, second, smm_opaque(from.layout.k_stride), elements, chunks);
    }
    if (elements < Elements) {
        smm_zero_tail(chunks[0], elements);
        smm_zero_tail(chunks[1], elements);
    }
}

/// Writes a place's chunks, with zeros in any padding.
template <int Bits, int Elements>
SMM_DEVICE void smm_store_chunks(const smm_convert_job &job, const smm_place &place,
                                 smm_chunk<Bits, Elements> (&chunks)[2]) {
    using chunk = smm_chunk<Bits, Elements>;
    const smm_side &to = job.conversion.to;
    char *const addresses[2] = {place.target, place.target + job.target.pair};
    if (place.elements < Elements) {
        smm_zero_tail(chunks[0], place.elements);
        smm_zero_tail(chunks[1], place.elements);
    }
    if (job.stores_vectors && (place.elements == Elements || job.conversion.owns_padding)) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (r < place.rows) {
                smm_store_vectors(addresses[r], chunks[r].words);
            }
        }
        return;
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
        auto *address = reinterpret_cast<typename chunk::unit *>(addresses[r]);
#pragma unroll 1
        for (int32_t left = r < place.rows ? place.elements : 0; left > 0; left -= chunk::per_unit) {
            __stwb(address, typename chunk::unit(chunks[r].words[0]));
            address += to.layout.k_stride;
            smm_shift_in(chunks[r], 0);
        }
    }
}
