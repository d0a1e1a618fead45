// Sweeps over an aligned K-major source of SMM_SOURCE_TYPE, with scales of SMM_SCALE_TYPE, for those that decode it.
//
// Neighbouring threads take neighbouring pieces of eight elements, so that 16-bit results are whole lines.
// Assumes (checked by the host): K is a multiple of eight, and a scale block is 16 or 32 elements of one row.
#pragma once

#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/scales.cuh"
#include "cuda/convert/device/sweep.cuh"
#include "cuda/device/decode/weights.cuh"

constexpr smm_type source_type = SMM_SOURCE_TYPE;
constexpr smm_type scale_type = SMM_SCALE_TYPE;
constexpr bool has_scales = scale_type != SMM_TYPE_NONE;
constexpr int source_bits = smm_width_of(source_type);
constexpr int piece_stride = 32 * SMM_SWEEP_PIECE;
constexpr int pieces = SMM_SWEEP_SPAN / piece_stride;

/// Zeros past K.
struct smm_piece {
    static constexpr smm_type type = source_type;
    smm_chunk<source_bits, SMM_SWEEP_PIECE> codes;
    uint32_t scale;
};

/// Pair i is elements i and i + 4, in bf16 and without their scale.
template <class Piece>
SMM_DEVICE void smm_decode_piece(const Piece &piece, uint32_t (&pairs)[4]) {
    const uint32_t *words = piece.codes.words;
    if constexpr (source_type == SMM_TYPE_E2M1) {
        constexpr uint32_t two_to_126 = 0x7E807E80;
        smm_place_e2m1(words[0], pairs);
#pragma unroll
        for (uint32_t &pair : pairs) {
            pair = smm_mul_bf16x2(pair, two_to_126);
        }
    } else {
        smm_decode_fp8<Piece::type>(words[0], words[1], pairs);
    }
}

/// Waits for earlier kernels, calls `start()`, and then `work(piece, target, is_written)` with the whole warp for each
/// of a task's pieces. The warp's pieces become `TargetBytes`, of which the thread's are at `target_offset`.
template <int TargetBytes, class Start, class Work>
SMM_DEVICE void smm_for_each_piece(const smm_sweep &sweep, const smm_task &task, uint32_t target_offset, Start start,
                                   Work work) {
    constexpr int stride_bytes = piece_stride * source_bits / 8;
    const smm_sweep_scales &scales = sweep.decode.scales;
    const uint32_t k = task.span * SMM_SWEEP_SPAN + smm_lane() * SMM_SWEEP_PIECE;
    const auto is_read = [&](int p) { return k + p * piece_stride < sweep.k; };
    const auto prefetch = [&](const void *address, int64_t stride) {
#pragma unroll
        for (int p = 0; p < pieces; p++) {
            if (is_read(p)) {
                smm_prefetch_l2(static_cast<const char *>(address) + p * stride);
            }
        }
    };
    const uint8_t *column =
        scales.codes + (task.group * scales.group + smm_scale_column(scales.map, k >> scales.block_shift));
    const uint8_t *scale = smm_settled(column + smm_scale_row(scales.map, task.row));
    smm_cursor cursor = smm_start_task(sweep, task, k / 8 * source_bits,
                                       task.span * (pieces * TargetBytes) + target_offset, [&](const char *source) {
                                           prefetch(source, stride_bytes);
                                           if constexpr (has_scales) {
                                               prefetch(scale, scales.piece);
                                           }
                                       });
    start();
#pragma unroll 1
    while (cursor.exists()) {
        smm_piece loaded[pieces] = {};
#pragma unroll
        for (int p = 0; p < pieces; p++) {
            if (is_read(p)) {
                smm_load_vectors(cursor.source + p * stride_bytes, loaded[p].codes.words);
                loaded[p].scale = has_scales ? __ldca(scale + p * scales.piece) : 0;
            }
        }
        if (cursor.has_next(sweep)) {
            prefetch(cursor.source + sweep.source.step, stride_bytes);
        }
#pragma unroll
        for (int p = 0; p < pieces; p++) {
            work(loaded[p], cursor.target + p * TargetBytes, k + p * piece_stride < sweep.written_k);
        }
        cursor.advance(sweep);
        scale = column + smm_scale_row(scales.map, cursor.row);
    }
}
