// Copies K-major elements at any alignment to aligned rows, as a sweep over bytes.
#include "cuda/convert/device/sweep.cuh"

constexpr int piece_bytes = 16;
constexpr int piece_stride = 32 * piece_bytes;
constexpr int pieces = SMM_REALIGN_SPAN_BYTES / piece_stride;

SMM_DEVICE void realign(const smm_sweep &sweep, const smm_task &task) {
    const uint32_t k = task.span * SMM_REALIGN_SPAN_BYTES + smm_lane() * piece_bytes;
    const int32_t bytes_left = sweep.k - k;
    const auto prefetch = [&](const char *source) {
#pragma unroll
        for (int p = 0; p < pieces; p++) {
            if (bytes_left > p * piece_stride) {
                smm_prefetch_l2(source + p * piece_stride);
            }
        }
    };
    const auto offset_in = [&](const smm_sweep_side &side, smm_row_order order) {
        return k + (smm_stored_row(order, task.row) - int32_t(task.row)) * side.row;
    };
    smm_cursor cursor = smm_start_task(sweep, task, offset_in(sweep.source, sweep.realign.source_order),
                                       offset_in(sweep.target, sweep.realign.target_order), prefetch);
#pragma unroll 1
    for (; cursor.exists(); cursor.advance(sweep)) {
        smm_chunk<8, piece_bytes> chunks[pieces];
        if (cursor.has_next(sweep)) {
            prefetch(cursor.source + sweep.source.step);
        }
        smm_load_unaligned(sweep, cursor.source, bytes_left, chunks);
#pragma unroll
        for (int p = 0; p < pieces; p++) {
            smm_zero_tail(chunks[p], smm_clamp_count(bytes_left - p * piece_stride, piece_bytes));
            if (k + p * piece_stride < sweep.written_k) {
                smm_store_vectors(cursor.target + p * piece_stride, chunks[p].words);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep_pair pair) {
    smm_for_each_task(pair, [](const smm_sweep &sweep, uint32_t index) { realign(sweep, smm_task_at(sweep, index)); });
}
