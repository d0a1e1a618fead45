// What every GEMM kernel is told about its tiles and its epilogue. Plain C, shared by host and device code.
#ifndef SMM_CUDA_DEVICE_PROBLEM_H
#define SMM_CUDA_DEVICE_PROBLEM_H

#include "core/formats.h"
#include "scalemm.h"

/// Whether the tiles follow from the sizes alone. A kernel can then find them before the preceding one has ended.
SMM_INLINE bool smm_grouping_is_static(smm_grouping grouping) {
    return grouping == SMM_GROUPING_DENSE || grouping == SMM_GROUPING_BATCHED;
}

/// Neighbouring rows of one group, under SMM_GROUPING_ROW_INDEX.
typedef struct smm_row_run {
    int32_t first;
    int32_t end;
} smm_row_run;

/// The runs that a pre-pass finds in a row index. It lives in the workspace.
typedef struct smm_row_runs {
    int32_t count;
    smm_row_run runs[1];  ///< Room for one to a row.
} smm_row_runs;

typedef struct smm_schedule {
    const int32_t *counts;
    const smm_row_runs *row_runs;
    smm_grouping grouping;
    int32_t group_alignment;
    int32_t groups;
    int32_t m;
    int32_t k;
    int32_t column_tiles;
    int32_t band;  ///< Row tiles walked together, so that tiles which run at the same time share their operands in L2.
} smm_schedule;

/// One piece of work.
typedef struct smm_tile {
    int32_t group;
    int32_t row;   ///< The first, counted as in A and D.
    int32_t rows;  ///< How many exist.
    int32_t column_tile;
    int32_t k_begin;
    int32_t k_size;
    int32_t group_row;  ///< The group's first row.
} smm_tile;

/// Where a group's tile lies among its row and column tiles.
typedef struct smm_tile_place {
    uint32_t row_tile;
    uint32_t column_tile;
} smm_tile_place;

/// A GPU takes a hundred clocks to divide, on the way to a block's first load, and most of these quotients are trivial.
SMM_INLINE uint32_t smm_quotient(uint32_t dividend, uint32_t divisor) {
    return dividend < divisor ? 0 : divisor == 1 ? dividend : dividend / divisor;
}

/// Walks down each column of a band, and turns round at the band's end so as to meet columns that are still in L2.
SMM_INLINE smm_tile_place smm_place_tile(uint32_t index, uint32_t row_tiles, uint32_t column_tiles, uint32_t band) {
    const uint32_t band_index = smm_quotient(index, band * column_tiles);
    const uint32_t in_band = index - band_index * band * column_tiles;
    const uint32_t left = row_tiles - band_index * band;
    const uint32_t height = left < band ? left : band;
    const uint32_t column = smm_quotient(in_band, height);
    const smm_tile_place place = {band_index * band + in_band - column * height,
                                  (band_index & 1) != 0 ? column_tiles - 1 - column : column};
    return place;
}

/// Where share `index` starts when `total` is split as evenly as can be into `shares`.
SMM_INLINE uint32_t smm_share_start(uint32_t total, uint32_t shares, uint32_t index) {
    const uint32_t each = smm_quotient(total, shares);
    const uint32_t over = total - each * shares;
    return index * each + (index < over ? index : over);
}

/// The tile that a worker takes in a round. Odd rounds run backwards, which evens out tiles of unequal cost.
SMM_INLINE uint32_t smm_tile_of_round(uint32_t worker, uint32_t workers, uint32_t round) {
    return round * workers + ((round & 1) != 0 ? workers - 1 - worker : worker);
}

/// How blocks get their work.
typedef enum smm_dealing {
    SMM_DEAL_WHOLE_TILES = 1,
    SMM_DEAL_EQUAL_SHARES,   ///< Of the tiles' parts, where the last round would be mostly empty.
    SMM_DEAL_TALLEST_FIRST,  ///< After cutting more and shorter tiles than the groups need.
} smm_dealing;

enum { SMM_MOST_SHARED_GROUPS = 32, SMM_MOST_SHARED_ROUNDS = 6 };
enum { SMM_MOST_SORTED_GROUPS = 16, SMM_MOST_SORTED_ROUNDS = 3 };

/// Whether `length` parts for each worker beat `rounds` of whole tiles, which have `parts` for every `tiles` and at
/// most `tallest`. A share that spans two columns is cut into shorter tiles, which costs about two parts, and many
/// rounds need the order that suits L2.
SMM_INLINE bool smm_equal_shares_pay(uint32_t length, uint32_t rounds, uint32_t tallest, uint32_t parts,
                                     uint32_t tiles) {
    return rounds > 1 && rounds <= SMM_MOST_SHARED_ROUNDS &&
           (length + 2) * tiles <= tallest * tiles + (rounds - 1) * parts;
}

/// For SMM_GATING_HALVES kernels work on B's two halves interleaved, so that each gate lies beside its partner.
/// This is the true column of such a tile column; `half_n` is 0 for every other activation.
SMM_INLINE int32_t smm_true_column(int32_t half_n, int32_t column) {
    return half_n == 0 ? column : (column & 1) * half_n + (column >> 1);
}

/// An optional matrix that the epilogue reads.
typedef struct smm_epilogue_input {
    const void *data;  ///< NULL if absent.
    int64_t row_stride;
    int64_t column_stride;
    int64_t group_stride;
    smm_type type;
} smm_epilogue_input;

/// An optional f32 for each group.
typedef struct smm_group_factor {
    const float *data;  ///< NULL if absent.
    int64_t group_stride;
    bool divides;
} smm_group_factor;

enum { SMM_GROUP_FACTORS = 5 };

/// The constants of a gated activation. They let one unrolled body serve every form of SwiGLU, which is
/// gate / (1 + 2^(exponent * gate)) * (partner + offset) after the clamp.
typedef struct smm_gate {
    float limit;
    float exponent;
    float offset;
} smm_gate;

SMM_INLINE smm_gate smm_gate_of(smm_activation activation, float gate_limit) {
    const float log2_e = 1.4426950409F;
    const bool is_oss = activation == SMM_ACTIVATION_SWIGLU_OSS;
    const smm_gate gate = {smm_gate_limit(activation, gate_limit), is_oss ? -1.702F * log2_e : -log2_e,
                           is_oss ? 1.0F : -0.0F};
    return gate;
}

typedef struct smm_epilogue {
    void *d;
    smm_matrix d_layout;
    int32_t n;
    int32_t half_n;  ///< See smm_true_column().
    smm_activation activation;
    bool vector_stores;  ///< D's rows are contiguous and start on 16 bytes.
    bool only_factors;   ///< Nothing stands between the sums and D but `factors`.
    bool has_factors;
    bool is_plain;  ///< `only_factors`, and D is 16-bit and takes vector stores of whole runs.
    bool zero_unused_rows;
    /// The two global scales, an alpha that is one f32 a group, and each operand's scale if it has just one.
    smm_group_factor factors[SMM_GROUP_FACTORS];
    /// One f32 for each row, and one for each column: scales that span K, or an alpha of that shape.
    smm_epilogue_input row_scale;
    smm_epilogue_input column_scale;
    smm_epilogue_input alpha;  ///< Any other alpha.
    smm_epilogue_input bias;
    smm_epilogue_input c;
    const float *output_scale;
    smm_gate gate;
} smm_epilogue;

#ifndef __CUDACC__

/// The most tiles that any counts could give.
int64_t smm_most_tiles(const smm_gemm_desc *desc, int64_t tile_m, int64_t column_tiles);

/// The workspace that smm_schedule_prepare() needs.
size_t smm_schedule_workspace_bytes(const smm_gemm_desc *desc);

/// Fills all of `schedule` but `column_tiles` and `band`, and queues the pre-pass that a row index needs.
smm_status smm_schedule_prepare(const smm_gemm_desc *desc, const int32_t *counts, void *workspace,
                                const smm_device *device, void *stream, smm_schedule *schedule);

#endif

#endif
