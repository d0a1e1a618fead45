// The steps of a mixture-of-experts layer on the CPU.
#include "core/moe_steps.h"
#include "cpu/activation.h"
#include "cpu/threads.h"

// Columns that are worked on at a time, and the least work that is worth a thread.
enum { RUN = SMM_D_SCALE_BLOCK, ELEMENTS_FOR_A_THREAD = 1 << 16 };

static int threads_for(const smm_moe_place *place, int64_t elements) {
    const int most = smm_cpu_threads(place->sm_limit ? place->sm_limit : place->device->processors);
    return (int)smm_min(most, elements / ELEMENTS_FOR_A_THREAD + 1);
}

static char *row_at(const smm_moe_rows *rows, int64_t row) {
    return rows->data + row * rows->row_bytes;
}

static inline void load_typed(smm_type type, const char *row, int32_t first, int32_t count, float *values) {
    for (int32_t i = 0; i < count; i++) {
        values[i] = smm_load(type, row, first + i);
    }
}

// Loads up to RUN of a row's `columns`, from `first` on, and returns their count.
static int32_t load_run(smm_type type, const char *row, int32_t first, int32_t columns, float values[RUN]) {
    const int32_t count = (int32_t)smm_min(RUN, columns - first);
    if (type == SMM_TYPE_BF16) {
        load_typed(SMM_TYPE_BF16, row, first, count, values);
    } else if (type == SMM_TYPE_F16) {
        load_typed(SMM_TYPE_F16, row, first, count, values);
    } else {
        load_typed(SMM_TYPE_F32, row, first, count, values);
    }
    return count;
}

static uint32_t find_amax(const smm_moe_move *move, const char *source, int32_t begin, int32_t end) {
    uint32_t amax = 0;
    for (int32_t first = begin; first < end; first += RUN) {
        float values[RUN];
        const int32_t count = load_run(move->source.type, source, first, end, values);
        for (int32_t i = 0; i < count; i++) {
            amax = smm_amax_with(amax, values[i], false);
        }
    }
    return amax;
}

static void quantize_row(const smm_moe_move *move, int32_t source_row, int32_t row) {
    const smm_scaling scaling = smm_moe_scaling(move);
    const char *source = row_at(&move->source, source_row);
    const bool is_given = move->rule == SMM_SCALE_GIVEN;
    smm_block_scale scale =
        smm_given_scale(&scaling, is_given && move->source_scales ? *(const float *)move->source_scales : 1, 1);
    for (int32_t first = 0; first < move->k; first += RUN) {
        float values[RUN];
        const int32_t count = load_run(move->source.type, source, first, move->k, values);
        if (first / RUN < move->scale_count) {
            const int32_t end = move->scale_count == 1 ? move->k : first + count;
            scale = smm_find_scale(&scaling, find_amax(move, source, first, end), 1);
            smm_store_code(SMM_TYPE_F32, row_at(&move->scales, row), first / RUN, scale.code);
        }
        for (int32_t i = 0; i < count; i++) {
            smm_store(move->target.type, row_at(&move->target, row), first + i, values[i] * scale.factor);
        }
    }
}

static void copy_row(const smm_moe_move *move, int32_t token, int32_t row) {
    const smm_type type = move->scales.type;
    memcpy(row_at(&move->target, row), row_at(&move->source, token),
           (size_t)smm_type_bytes(move->source.type, move->k));
    for (int32_t i = 0; i < move->scale_count; i++) {
        const uint32_t code = smm_load_code(type, move->source_scales, smm_moe_source_scale(move, token, i));
        smm_store_code(type, row_at(&move->scales, row), i, code);
    }
}

static void move_token(const smm_moe_gather *gather, int32_t token) {
    const smm_moe_move *move = &gather->move;
    int32_t first_row = -1;
    for (int32_t slot = 0; slot < gather->choices.top_k; slot++) {
        const int32_t row = gather->choices.routes[token * gather->choices.top_k + slot].row;
        if (row >= 0 && first_row >= 0) {
            memcpy(row_at(&move->target, row), row_at(&move->target, first_row), (size_t)move->target.row_bytes);
            memcpy(row_at(&move->scales, row), row_at(&move->scales, first_row), (size_t)move->scales.row_bytes);
        } else if (row >= 0) {
            (move->source.type == move->target.type ? copy_row : quantize_row)(move, token, row);
            first_row = row;
        }
    }
}

static int32_t expert_of(const smm_moe_gather *gather, int32_t route) {
    const int64_t id = gather->choices.ids_are_64_bit ? ((const int64_t *)gather->choices.ids)[route]
                                                      : ((const int32_t *)gather->choices.ids)[route];
    if (id < 0 || id >= gather->choices.id_count) {
        return -1;
    }
    const int32_t expert = gather->choices.expert_map ? gather->choices.expert_map[id] : (int32_t)id;
    return expert >= 0 && expert < gather->choices.experts ? expert : -1;
}

static void sort_routes(const smm_moe_gather *gather) {
    int32_t next_row[SMM_MOE_MAX_EXPERTS] = {0};
    for (int32_t route = 0; route < gather->choices.route_count; route++) {
        const int32_t expert = expert_of(gather, route);
        gather->choices.routes[route].row = expert;
        if (expert >= 0) {
            next_row[expert]++;
        }
    }
    gather->offsets[0] = 0;
    for (int32_t expert = 0; expert < gather->choices.experts; expert++) {
        gather->offsets[expert + 1] = gather->offsets[expert] + next_row[expert];
        next_row[expert] = gather->offsets[expert];
    }
    for (int32_t index = 0; index < gather->choices.route_count; index++) {
        smm_moe_route *route = &gather->choices.routes[index];
        route->row = route->row < 0 ? -1 : next_row[route->row]++;
        route->weight = smm_load(gather->choices.weights_type, gather->choices.weights, index);
        if (gather->choices.weights_on_input && route->row >= 0) {
            gather->row_weights[route->row] = route->weight;
            route->weight = 1;
        }
    }
}

static smm_status gather_tokens(const smm_moe_gather *gather, const smm_moe_place *place) {
    const smm_moe_move *move = &gather->move;
    const int32_t tokens = move->k > 0 ? gather->choices.route_count / gather->choices.top_k : 0;
    sort_routes(gather);
#pragma omp parallel for num_threads(threads_for(place, (int64_t)gather->choices.route_count * move->k))
    for (int32_t token = 0; token < tokens; token++) {
        move_token(gather, token);
    }
    const int32_t used = gather->offsets[gather->choices.experts];
    const int64_t unused = smm_max(gather->zeroed_rows - used, 0);
    memset(row_at(&move->target, used), 0, (size_t)(unused * move->target.row_bytes));
    memset(row_at(&move->scales, used), 0, (size_t)(unused * move->scales.row_bytes));
    return SMM_OK;
}

static smm_status apply_gate(const smm_moe_gate *gate, const smm_moe_place *place) {
    const smm_type type = gate->gates.type;
#pragma omp parallel for num_threads(threads_for(place, (int64_t)gate->most_rows * gate->columns))
    for (int32_t row = 0; row < *gate->row_count; row++) {
        char *gates = row_at(&gate->gates, row);
        const char *partners = gate->partners + row * gate->gates.row_bytes;
        for (int32_t i = 0; i < gate->columns; i++) {
            const double value =
                smm_gated(gate->activation, gate->gate_limit, smm_load(type, gates, i), smm_load(type, partners, i));
            smm_store_double(type, gates, i, value);
        }
    }
    return SMM_OK;
}

static smm_status quantize_hidden(const smm_moe_quantize *quantize, const smm_moe_place *place) {
#pragma omp parallel for num_threads(threads_for(place, (int64_t)quantize->most_rows * quantize->move.k))
    for (int32_t row = 0; row < *quantize->row_count; row++) {
        quantize_row(&quantize->move, row, row);
    }
    return SMM_OK;
}

static void sum_run(const smm_moe_sum *sum, int32_t token, int32_t first) {
    float totals[RUN] = {0};
    for (int32_t slot = 0; slot < sum->top_k; slot++) {
        const smm_moe_route route = sum->routes[token * sum->top_k + slot];
        float values[RUN];
        const int32_t count =
            route.row < 0 ? 0
                          : load_run(sum->source.type, row_at(&sum->source, route.row), first, sum->columns, values);
        for (int32_t i = 0; i < count; i++) {
            totals[i] = fmaf(route.weight, values[i], totals[i]);
        }
    }
    for (int32_t i = 0; i < smm_min(RUN, sum->columns - first); i++) {
        smm_store(sum->target.type, row_at(&sum->target, token), first + i, totals[i]);
    }
}

static smm_status sum_results(const smm_moe_sum *sum, const smm_moe_place *place) {
#pragma omp parallel for num_threads(threads_for(place, (int64_t)sum->tokens * sum->top_k * sum->columns))
    for (int32_t token = 0; token < sum->tokens; token++) {
        for (int32_t first = 0; first < sum->columns; first += RUN) {
            sum_run(sum, token, first);
        }
    }
    return SMM_OK;
}

const smm_moe_steps smm_cpu_moe_steps = {gather_tokens, apply_gate, quantize_hidden, sum_results};
