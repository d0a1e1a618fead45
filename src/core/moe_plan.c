// Planning a mixture-of-experts layer: its slices of tokens and its workspace.
#include <stdio.h>
#include <stdlib.h>

#include "core/checks.h"
#include "core/device.h"
#include "core/moe.h"

#define DEFAULT_SLICE_BYTES (INT64_C(1) << 30)
#define MOST_SLICE_ELEMENTS (INT64_C(1) << 33)

// ---- The workspace ----

static size_t take(size_t *end, size_t bytes) {
    const size_t offset = *end;
    *end += (size_t)smm_round_up((int64_t)bytes, SMM_MOE_ALIGNMENT);
    return offset;
}

static void place(size_t *end, int32_t rows, smm_moe_buffer *buffer) {
    buffer->offset = take(end, (size_t)(rows * buffer->row_bytes));
}

// All that the first products read or make on the way is dead when the second writes its rows over it.
static void lay_out_workspace(const smm_moe_layer *layer, smm_moe_schedule *schedule) {
    const int32_t rows = schedule->rows;
    size_t end = 0;
    schedule->offsets = take(&end, (size_t)(layer->products[SMM_MOE_DOWN].given.groups + 1) * sizeof(int32_t));
    schedule->routes = take(&end, (size_t)rows * sizeof(smm_moe_route));
    place(&end, rows, &schedule->hidden.data);
    place(&end, rows, &schedule->hidden.scales);

    size_t first_end = end;
    schedule->row_weights = take(&first_end, layer->desc.weights_on_input ? (size_t)rows * sizeof(float) : 0);
    schedule->row_tokens = take(&first_end, schedule->tokens.is_gathered ? (size_t)rows * sizeof(int32_t) : 0);
    place(&first_end, smm_moe_token_rows(layer, schedule), &schedule->tokens.data);
    place(&first_end, rows, &schedule->tokens.scales);
    place(&first_end, rows, &schedule->partners);
    if (schedule->quantizes_hidden && schedule->hidden.data.row_bytes != schedule->activated.row_bytes) {
        place(&first_end, rows, &schedule->activated);
    } else {
        schedule->activated.offset = schedule->hidden.data.offset;
    }
    schedule->scratch[SMM_MOE_GATE_UP] = schedule->scratch[SMM_MOE_UP] = first_end;

    place(&end, rows, &schedule->results);
    schedule->scratch[SMM_MOE_DOWN] = end;
    for (int part = 0; part < SMM_MOE_PARTS; part++) {
        const size_t reach = schedule->scratch[part] + smm_plan_workspace_bytes(schedule->plans[part]);
        end = reach > end ? reach : end;
    }
    schedule->workspace_bytes = end + SMM_MOE_ALIGNMENT;
}

// Slices have room for a count of tokens with at most five significant bits. A product's workspace does not always
// grow with its rows, and this leaves few enough sizes for smm_moe_workspace_bound() to plan them all.
static int64_t capacity_for(int64_t tokens) {
    const int bits = 64 - __builtin_clzll((uint64_t)tokens | 1);
    return smm_round_up(smm_max(tokens, 1), INT64_C(1) << smm_max(bits - 5, 0));
}

static smm_status make_schedule(const smm_moe_layer *layer, const smm_device *device, int64_t tokens,
                                bool may_read_tokens, smm_moe_schedule *schedule) {
    *schedule = (smm_moe_schedule){.rows = (int32_t)capacity_for(tokens) * layer->desc.top_k,
                                   .may_read_tokens = may_read_tokens};
    SMM_TRY(smm_moe_plan_products(layer, device, schedule));
    lay_out_workspace(layer, schedule);
    return SMM_OK;
}

// It does not depend on the count of tokens, which the bound on the workspace relies on.
static int64_t longest_slice(const smm_moe_layer *layer) {
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    const int64_t columns = smm_max(smm_max(layer->products[SMM_MOE_GATE_UP].resolved.k, down->n) + down->k, 1);
    const int64_t elements = columns * layer->desc.top_k;
    if (layer->desc.slice_tokens > 0) {
        return smm_min(layer->desc.slice_tokens, MOST_SLICE_ELEMENTS / elements);
    }
    return smm_max(DEFAULT_SLICE_BYTES / (elements * (down->a.type == SMM_TYPE_F32 ? 4 : 2)), 1);
}

smm_status smm_moe_workspace_bound(const smm_moe_desc *desc, const smm_device *device, size_t *bytes) {
    if (!bytes) {
        return smm_fail(SMM_ERROR_INVALID, "bytes is NULL but must point to a size_t");
    }
    *bytes = 0;
    smm_moe_layer layer;
    SMM_TRY(smm_moe_resolve(desc, &layer));
    const int64_t most = smm_min(layer.products[SMM_MOE_GATE_UP].given.m, longest_slice(&layer));
    size_t bound = 0;
    for (int64_t tokens = 1; tokens <= most; tokens = capacity_for(tokens) + 1) {
        // Whether a product can read the tokens in place depends on their strides, and either way may need more.
        for (bool reads_tokens = true, again = true; again; reads_tokens = false) {
            smm_moe_schedule schedule;
            SMM_TRY(make_schedule(&layer, device, tokens, reads_tokens, &schedule));
            smm_moe_release_schedule(&schedule);
            bound = schedule.workspace_bytes > bound ? schedule.workspace_bytes : bound;
            again = reads_tokens && schedule.tokens.data.row_bytes == 0;
        }
    }
    *bytes = bound;
    return SMM_OK;
}

// ---- The plan ----

typedef struct text_buffer {
    char *chars;
    size_t capacity;
    size_t length;  ///< That of the whole text, even if it does not fit.
} text_buffer;

static text_buffer room_in(const text_buffer *text) {
    const bool has_room = text->length < text->capacity;
    return (text_buffer){has_room ? text->chars + text->length : NULL, has_room ? text->capacity - text->length : 0, 0};
}

static void add_line(text_buffer *text, const char *line) {
    const text_buffer room = room_in(text);
    text->length += (size_t)snprintf(room.chars, room.capacity, "%s\n", line);
}

static void add_product(text_buffer *text, const smm_plan *plan) {
    const text_buffer room = room_in(text);
    text->length += smm_plan_describe(plan, room.chars, room.capacity);
}

static int64_t slice_count(const smm_moe_plan *moe) {
    return smm_ceil_div(moe->plan.desc.m, moe->slice_tokens);
}

static size_t describe(const smm_plan *plan, char *chars, size_t capacity) {
    const smm_moe_plan *moe = (const smm_moe_plan *)plan;
    const smm_moe_schedule *schedule = &moe->schedule;
    text_buffer text = {chars, capacity, 0};
    if (slice_count(moe) > 1) {
        text.length = (size_t)snprintf(chars, capacity, "for each of %" PRId64 " slices of up to %d tokens:\n",
                                       slice_count(moe), moe->slice_tokens);
    }
    if (!schedule->is_routed) {
        static const char *const lines[2][2] = {
            {"sort routes and gather tokens", "sort routes, quantise and gather tokens"},
            {"sort routes", "sort routes and quantise tokens"}};
        add_line(&text, lines[schedule->tokens.is_gathered][schedule->tokens.data.type != plan->desc.a.type]);
    }
    add_product(&text, schedule->plans[SMM_MOE_GATE_UP]);
    if (moe->layer.has_up) {
        add_product(&text, schedule->plans[SMM_MOE_UP]);
        add_line(&text, "apply the gate");
    }
    if (schedule->quantizes_hidden) {
        add_line(&text, schedule->hidden.data.type == schedule->activated.type ? "reorder hidden values"
                                                                               : "quantise hidden values");
    }
    add_product(&text, schedule->plans[SMM_MOE_DOWN]);
    add_line(&text, "sum each token's rows");
    return text.length;
}

static const smm_backend describer = {.describe = describe};

static void release_layer(smm_plan *plan) {
    smm_moe_release_schedule(&((smm_moe_plan *)plan)->schedule);
}

static void fill_info(smm_moe_plan *moe) {
    const smm_moe_schedule *schedule = &moe->schedule;
    const smm_gemm_footprints *first = &moe->layer.products[SMM_MOE_GATE_UP].footprints;
    smm_plan_info *info = &moe->plan.info;
    smm_plan_info of_first = {.size = sizeof of_first};
    (void)smm_plan_query(schedule->plans[SMM_MOE_GATE_UP], &of_first);
    *info = (smm_plan_info){.size = sizeof *info,
                            .kernel = of_first.kernel,
                            .a_bytes = first->a.data.bytes,
                            .a_scales_bytes = first->a.scales.bytes,
                            .b_bytes = first->b.data.bytes,
                            .b_scales_bytes = first->b.scales.bytes,
                            .d_bytes = moe->layer.products[SMM_MOE_DOWN].footprints.d.bytes};
    if (info->d_bytes == 0) {
        return;
    }
    info->workspace_bytes = schedule->workspace_bytes;
    if (moe->plan.device.kind != SMM_DEVICE_CPU) {
        int32_t launches = (schedule->is_routed ? 1 : 2) + moe->layer.has_up + schedule->quantizes_hidden;
        for (int part = 0; part < SMM_MOE_PARTS; part++) {
            launches += schedule->plans[part] ? schedule->plans[part]->info.launches : 0;
        }
        info->launches = launches * (int32_t)slice_count(moe);
    }
}

static smm_status fill_plan(const smm_moe_desc *desc, const smm_device *device, smm_moe_plan *moe) {
    smm_plan *plan = &moe->plan;
    SMM_TRY(smm_moe_resolve(desc, &moe->layer));
    SMM_TRY(smm_device_resolve(device, &plan->device, &plan->backend));
    plan->desc = moe->layer.products[SMM_MOE_GATE_UP].resolved;
    plan->desc.kernel = NULL;
    plan->backend = &describer;
    plan->release_layer = release_layer;
    // Slices are of equal length, so that the last does not read all the weights for a few tokens.
    const int64_t tokens = smm_max(plan->desc.m, 1);
    moe->slice_tokens = (int32_t)smm_ceil_div(tokens, smm_ceil_div(tokens, longest_slice(&moe->layer)));
    SMM_TRY(make_schedule(&moe->layer, device, moe->slice_tokens, true, &moe->schedule));
    fill_info(moe);
    return SMM_OK;
}

smm_status smm_moe_plan_create(const smm_moe_desc *desc, const smm_device *device, smm_plan **plan) {
    if (!plan) {
        return smm_fail(SMM_ERROR_INVALID, "plan is NULL but must point to where the new plan goes");
    }
    *plan = NULL;
    smm_moe_plan *moe = malloc(sizeof *moe);
    if (!moe) {
        return smm_fail(SMM_ERROR_MEMORY, "no memory for a plan of %zu bytes", sizeof *moe);
    }
    const smm_status status = fill_plan(desc, device, moe);
    if (status != SMM_OK) {
        free(moe);
        return status;
    }
    *plan = &moe->plan;
    return SMM_OK;
}
