// The launches of a mixture-of-experts layer that stand around its products.
#include "core/error.h"
#include "cuda/driver.h"
#include "cuda/moe/device/params.h"

// Declares a step's kernel for each type of source, and a function that chooses among them.
#define IMAGES_OF(step)                                                                                        \
    extern smm_cuda_image smm_image_moe_##step##_f32, smm_image_moe_##step##_f16, smm_image_moe_##step##_bf16; \
    static smm_cuda_image *step##_image(smm_type type) {                                                       \
        return type == SMM_TYPE_F32   ? &smm_image_moe_##step##_f32                                            \
               : type == SMM_TYPE_F16 ? &smm_image_moe_##step##_f16                                            \
                                      : &smm_image_moe_##step##_bf16;                                          \
    }
IMAGES_OF(gather)
IMAGES_OF(gate)
IMAGES_OF(quantize)
IMAGES_OF(sum)
extern smm_cuda_image smm_image_moe_gather_bytes, smm_image_moe_gather_expanding_fp8;

// The same for a step that makes a move, and so may expand its target.
#define MOVING_IMAGES_OF(step)                                                                         \
    extern smm_cuda_image smm_image_moe_##step##_expanding_f16, smm_image_moe_##step##_expanding_bf16; \
    static smm_cuda_image *step##_image_for(const smm_moe_move *move) {                                \
        return move->target.expansion == SMM_EXPANSION_NONE ? step##_image(move->source.type)          \
               : move->source.type == SMM_TYPE_F16          ? &smm_image_moe_##step##_expanding_f16    \
                                                            : &smm_image_moe_##step##_expanding_bf16;           \
    }
MOVING_IMAGES_OF(gather)
MOVING_IMAGES_OF(quantize)

enum { WARP = 32, FEWEST_THREADS = 128, BLOCKS_ON_SM = 24, MOST_TURNS = 4 };

static int64_t sms_of(const smm_moe_place *place) {
    return place->sm_limit != 0 ? place->sm_limit : place->device->processors;
}

// Under an SM limit, only one block to an SM is sure to keep to it.
static uint32_t blocks_for(const smm_moe_place *place, int64_t wanted) {
    return (uint32_t)smm_max(smm_min(wanted, sms_of(place) * (place->sm_limit != 0 ? 1 : BLOCKS_ON_SM)), 1);
}

static smm_status run(const smm_moe_place *place, smm_cuda_image *image, uint32_t blocks, int64_t threads,
                      const void *params) {
    const smm_cuda_launch launch = {.image = image, .blocks = blocks, .threads = (uint32_t)threads, .params = params};
    bool pushed = false;
    SMM_TRY(smm_cuda_enter(place->device, &pushed));
    const smm_status status = smm_cuda_run(place->device, &launch, place->stream);
    smm_cuda_leave(pushed);
    return status;
}

// With more than a block for each SM, most blocks start too late to gain by it.
static bool should_rehearse(const smm_moe_place *place, int64_t vectors) {
    return vectors <= sms_of(place) * SMM_MOE_THREADS;
}

// For a kernel whose threads each take one vector at a time. Small blocks spread a few vectors over more SMs.
static smm_status run_on_vectors(const smm_moe_place *place, smm_cuda_image *image, int64_t vectors,
                                 const void *params) {
    const int64_t threads = vectors > sms_of(place) * FEWEST_THREADS ? SMM_MOE_THREADS : FEWEST_THREADS;
    return run(place, image, blocks_for(place, smm_ceil_div(vectors, threads)), threads, params);
}

// Every block reads all the ids, so there is at most one to an SM. Few tokens are shared among several blocks each.
static smm_status gather_tokens(const smm_moe_gather *gather, const smm_moe_place *place) {
    const smm_moe_move *move = &gather->move;
    const bool copies = smm_moe_copies(move);
    const int64_t share = smm_ceil_div(gather->choices.route_count, sms_of(place));
    const int64_t routes = share > gather->choices.top_k / 2 ? smm_round_up(share, gather->choices.top_k) : share;
    const smm_moe_gather_params params = {
        .gather = *gather,
        .row_vectors = smm_moe_moved_vectors(move),
        .row_units = (uint32_t)(copies ? smm_type_bytes(move->source.type, move->k) : move->k),
        .block_routes = (uint32_t)routes};
    const int64_t vectors = smm_ceil_div(routes, gather->choices.top_k) * params.row_vectors;
    const int64_t wanted =
        smm_max(smm_max(vectors, gather->choices.route_count / 4), smm_max(gather->choices.experts, FEWEST_THREADS));
    smm_cuda_image *image = copies                               ? &smm_image_moe_gather_bytes
                            : smm_type_is_fp8(move->source.type) ? &smm_image_moe_gather_expanding_fp8
                                                                 : gather_image_for(move);
    return run(place, image, (uint32_t)smm_ceil_div(gather->choices.route_count, routes),
               smm_min(smm_round_up(wanted, WARP), SMM_MOE_GATHER_THREADS), &params);
}

static smm_status apply_gate(const smm_moe_gate *gate, const smm_moe_place *place) {
    const smm_moe_gate_params params = {*gate, (uint32_t)smm_ceil_div(gate->columns, SMM_MOE_SUMMED_COLUMNS)};
    return run_on_vectors(place, gate_image(gate->gates.type), (int64_t)gate->most_rows * params.row_vectors, &params);
}

// A block makes several turns only once there are enough blocks to fill the card.
static smm_status quantize_hidden(const smm_moe_quantize *quantize, const smm_moe_place *place) {
    const int64_t row_vectors = smm_moe_moved_vectors(&quantize->move);
    const int64_t filling = sms_of(place) * SMM_MOE_THREADS * MOST_TURNS;
    const int64_t turns = smm_min(smm_ceil_div(quantize->most_rows * row_vectors, filling), MOST_TURNS);
    const int64_t rows = smm_min(smm_max(turns * SMM_MOE_THREADS / row_vectors, 1), SMM_MOE_THREADS);
    const smm_moe_quantize_params params = {*quantize, (uint32_t)row_vectors, (uint32_t)rows,
                                            should_rehearse(place, quantize->most_rows * row_vectors)};
    return run(place, quantize_image_for(&quantize->move), blocks_for(place, smm_ceil_div(quantize->most_rows, rows)),
               SMM_MOE_THREADS, &params);
}

static smm_status sum_results(const smm_moe_sum *sum, const smm_moe_place *place) {
    const uint64_t row_starts = (uintptr_t)sum->target.data | (uint64_t)(sum->tokens > 1 ? sum->target.row_bytes : 0);
    const int64_t row_vectors = smm_ceil_div(sum->columns, SMM_MOE_SUMMED_COLUMNS);
    const smm_moe_sum_params params = {
        .sum = *sum,
        .row_vectors = (uint32_t)row_vectors,
        .rehearses = should_rehearse(place, sum->tokens * row_vectors),
        .whole_vectors = row_starts % 16 == 0 ? (uint32_t)sum->columns / SMM_MOE_SUMMED_COLUMNS : 0};
    return run_on_vectors(place, sum_image(sum->source.type), sum->tokens * row_vectors, &params);
}

const smm_moe_steps smm_cuda_moe_steps = {gather_tokens, apply_gate, quantize_hidden, sum_results};
