#include "cuda/plan/planner.h"

#include <string.h>

#include "core/backend.h"
#include "core/error.h"
#include "core/pack.h"
#include "cuda/plan/postpass.h"

// The first that has a launch gets the product.
static const smm_family *const families[] = {&smm_stream_family, &smm_hopper_family, &smm_portable_family};
enum { FAMILY_COUNT = sizeof families / sizeof families[0], MOST_OFFERS = 4 };

int32_t smm_planner_kernel_count(void) {
    int32_t count = 0;
    for (int i = 0; i < FAMILY_COUNT; i++) {
        count += families[i]->kernel_count;
    }
    return count;
}

smm_kernel_row smm_planner_kernel(int32_t index) {
    int family = 0;
    while (family + 1 < FAMILY_COUNT && index >= families[family]->kernel_count) {
        index -= families[family++]->kernel_count;
    }
    return families[family]->row(index);
}

// ---- Offers and routes ----

static void find_facts(smm_product *product) {
    product->a = smm_operand_facts_of(&product->desc.a, product->desc.k);
    product->b = smm_operand_facts_of(&product->desc.b, product->desc.k);
}

// A rough time for launches that only move memory.
static double passes_ns(int32_t launches, size_t bytes, const smm_device *device) {
    const double bytes_per_ns = device->memory_bytes_per_s > 0 ? 1e-9 * (double)device->memory_bytes_per_s : 3350;
    return 1500.0 * launches + (double)bytes / bytes_per_ns;
}

static smm_prepass_kind cast_of(const smm_operand *operand) {
    return operand->cast_type != SMM_TYPE_NONE ? SMM_PREPASS_CAST : SMM_PREPASS_NONE;
}

// Returns their count. The last asks the least of a kernel.
static int list_offers(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                       smm_offer offers[MOST_OFFERS]) {
    const smm_features of_passes =
        SMM_FEATURES_OF_CASTS | SMM_A_TYPES(SMM_TYPES_16_BIT) | SMM_B_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURE_B_SHUFFLED |
        SMM_GROUPING(SMM_GROUPING_K_PACKED) | SMM_FEATURE_D_SCALES | SMM_D_TYPES(SMM_TYPES_FP8);
    const int32_t sms = desc->sm_limit != 0 ? desc->sm_limit : device->processors;
    int count = 1;
    offers[0] = (smm_offer){.product = {.desc = *desc, .routing = routing, .device = device, .sms = sms}};
    if (cast_of(&desc->a) != SMM_PREPASS_NONE || cast_of(&desc->b) != SMM_PREPASS_NONE) {
        smm_offer *cast = &offers[count++];
        *cast = offers[0];
        cast->casts = smm_prepasses_plan(desc, cast_of(&desc->a), cast_of(&desc->b), &cast->product.desc);
        // They read about twice what they write.
        cast->nanoseconds = passes_ns(cast->casts.launches, 3 * cast->casts.workspace_bytes, device);
    }
    for (int i = 0, fused = count; i < fused; i++) {
        smm_offer *staged = &offers[count];
        *staged = offers[i];
        staged->result_bytes = smm_postpass_plan(&staged->product.desc);
        staged->nanoseconds += passes_ns(1, staged->result_bytes, device);
        count += staged->result_bytes > 0;
    }
    for (int i = 0; i < count; i++) {
        offers[i].product.desc.kernel = NULL;
        offers[i].features = smm_features_of(&offers[i].product.desc);
        offers[i].features |= offers[0].features & ~of_passes;  // What the passes do not know must not vanish in them.
        find_facts(&offers[i].product);
    }
    return count;
}

static void follow_route(const smm_product *given, smm_route route, smm_routed *routed) {
    routed->route = route;
    routed->product = *given;
    routed->prepasses = smm_prepasses_plan(&given->desc, route.a, route.b, &routed->product.desc);
    if (route.defers_scales) {
        routed->product.deferred = smm_defer_scales(&routed->product.desc);
    }
    find_facts(&routed->product);
}

static bool are_same_route(const smm_route *one, const smm_route *other) {
    return one->a == other->a && one->b == other->b && one->defers_scales == other->defers_scales &&
           one->rank == other->rank;
}

// ---- Ranking ----

// Whether the streaming kernels come before the others. They decode B afresh for each tile of rows, and Hopper's own
// are as quick where neither operand needs decoding, or where A has more rows than one mma takes. With 4-bit weights,
// whose bytes are few beside A's, that holds from half as many rows.
static bool streams_first(const smm_gemm_desc *desc, const smm_device *device, const smm_forcing *forcing) {
    // Groups differ in size, so some must be expected to have half as many rows again.
    const int64_t typical = smm_likely_rows(desc);
    const int64_t rows = smm_grouping_is_static(desc->grouping) ? typical : smm_min(typical + typical / 2, desc->m);
    if (device->capability != SMM_HOPPER_CAPABILITY || forcing->prefix_length > 0) {
        return rows <= 16 || forcing->prefix_length > strlen("portable_");
    }
    if (desc->a.cast_type != SMM_TYPE_NONE) {
        // They save two launches where B must be decoded. For FP8, Hopper's own are quicker even after one more.
        // Every block finds A's scales anew, which pays only for short blocks of K and a small B.
        const bool finds_scales_quickly = rows <= 8 && desc->a.scales.block_k < desc->k && desc->n * desc->k <= 1 << 25;
        return desc->b.scales.type != SMM_TYPE_F32 &&
               (desc->a.cast_rule == SMM_SCALE_GIVEN ? rows <= 16 : finds_scales_quickly);
    }
    return rows <= (desc->b.type == SMM_TYPE_E2M1 ? 4 : 8) &&
           !(desc->a.scales.type == SMM_TYPE_F32 && desc->b.scales.type == SMM_TYPE_F32);
}

// Takes the fastest launch of a kernel that `forcing` allows, if it beats `choice`.
static void consider_launches(const smm_family *family, int32_t kernel, const smm_offer *offer,
                              const smm_routed *routed, const smm_forcing *forcing, smm_choice *choice) {
    smm_candidate candidates[SMM_MOST_CANDIDATES];
    const int count = family->list(kernel, &routed->product, candidates);
    const bool outranks = choice->family == NULL || routed->route.rank < choice->routed.route.rank;
    const smm_candidate *best = outranks ? NULL : &choice->launch;
    for (int i = 0; i < count; i++) {
        candidates[i].nanoseconds += offer->nanoseconds;
        if (smm_forcing_allows_settings(forcing, &candidates[i].settings) &&
            (best == NULL || candidates[i].nanoseconds < best->nanoseconds)) {
            best = &candidates[i];
        }
    }
    if (best != NULL && best != &choice->launch) {
        *choice = (smm_choice){.family = family, .kernel = kernel, .offer = *offer, .routed = *routed, .launch = *best};
    }
}

// A whole name means that kernel alone, even if longer names start with it.
static int32_t find_named_kernel(const smm_family *family, const smm_forcing *forcing) {
    for (int32_t i = 0; i < family->kernel_count && forcing->prefix_length > 0; i++) {
        const char *name = family->row(i).name;
        if (smm_forcing_allows_kernel(forcing, name) && name[forcing->prefix_length] == '\0') {
            return i;
        }
    }
    return -1;
}

static bool takes_routing(const smm_kernel_row *row, smm_routing routing) {
    return row->gathers == (routing == SMM_ROUTING_GATHERED) && (row->can_route || !smm_reads_choices(routing));
}

static void consider_offer(const smm_family *family, const smm_offer *offer, const smm_forcing *forcing,
                           smm_choice *choice) {
    const int32_t named = find_named_kernel(family, forcing);
    smm_routed routed = {.route.rank = INT32_MIN};
    for (int32_t i = 0; i < family->kernel_count; i++) {
        const smm_kernel_row row = family->row(i);
        if (row.is_for_routing && !smm_reads_choices(offer->product.routing) && i != named) {
            continue;
        }
        smm_route route = {0};
        if ((offer->features & ~row.features) != 0 || !takes_routing(&row, offer->product.routing) ||
            (named >= 0 && i != named) || !smm_forcing_allows_kernel(forcing, row.name) ||
            !family->route(i, &offer->product, &route) ||
            (choice->family != NULL && route.rank > choice->routed.route.rank)) {
            continue;
        }
        if (!are_same_route(&route, &routed.route)) {
            follow_route(&offer->product, route, &routed);
        }
        consider_launches(family, i, offer, &routed, forcing, choice);
    }
}

static smm_status refuse(const char *forced, const smm_forcing *forcing, smm_features features) {
    bool exists = false;
    for (int32_t i = 0; i < smm_planner_kernel_count(); i++) {
        const smm_kernel_row row = smm_planner_kernel(i);
        if (smm_forcing_allows_kernel(forcing, row.name)) {
            exists = true;
            features &= ~row.features;
        }
    }
    if (!exists) {
        return smm_fail(SMM_ERROR_UNSUPPORTED, "kernel is \"%s\" but the name of no GPU kernel starts so", forced);
    }
    if (forced == NULL) {
        return smm_fail(SMM_ERROR_UNSUPPORTED, "no GPU kernel supports %s; pass CPU buffers instead",
                        features != 0 ? smm_feature_name(features).chars : "this product");
    }
    return smm_fail(SMM_ERROR_UNSUPPORTED, "kernel is \"%s\", which does not support %s; leave the choice to the plan",
                    forced, features != 0 ? smm_feature_name(features).chars : "this product on this card");
}

// ---- The workspace ----

static void lay_out_workspace(const smm_gemm_desc *desc, smm_choice *choice) {
    const smm_prepasses *prepasses = &choice->routed.prepasses;
    const size_t schedule_bytes = smm_schedule_workspace_bytes(&choice->routed.product.desc);
    choice->result_offset = choice->offer.casts.workspace_bytes;
    choice->prepasses_offset = choice->result_offset + choice->offer.result_bytes;
    choice->schedule_offset = choice->prepasses_offset + prepasses->workspace_bytes;
    choice->unpacked_offset = choice->schedule_offset + schedule_bytes;
    choice->family_offset = choice->unpacked_offset + (choice->unpacks ? smm_unpacked_bytes(desc) : 0);
    const size_t end = choice->family_offset + choice->launch.workspace_bytes;
    choice->workspace_bytes = end == 0 ? 0 : end + SMM_WORKSPACE_ALIGNMENT;
    choice->launches = choice->unpacks + choice->offer.casts.launches + prepasses->launches + (schedule_bytes > 0) + 1 +
                       choice->launch.helpers + (choice->offer.result_bytes > 0);
}

// With FP4 weights, instructions limit both families, and Hopper's widest tiles need fewer if they fill the card. The
// streaming model only ranks its own launches: dense ones take about 1.4 times its figure, and a microsecond more. That
// is left out here, so that a small gain does not cost the host a second launch.
static void yield_to_hopper(const smm_forcing *forcing, smm_choice *choice) {
    const smm_gemm_desc *desc = &choice->offer.product.desc;
    if (choice->family != &smm_stream_family || forcing->prefix_length > 0 || desc->grouping != SMM_GROUPING_DENSE ||
        desc->b.type != SMM_TYPE_E2M1 || smm_type_is_fp8(desc->a.type) || desc->a.cast_type != SMM_TYPE_NONE) {
        return;
    }
    smm_choice rival = {0};
    consider_offer(&smm_hopper_family, &choice->offer, forcing, &rival);
    const bool reads_b_in_place = rival.family != NULL && rival.routed.route.b == SMM_PREPASS_NONE;
    if (reads_b_in_place && rival.launch.nanoseconds < 1.4 * choice->launch.nanoseconds) {
        *choice = rival;
    }
}

// Returns the features of the offer that asks the least.
static smm_features search(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                           const smm_forcing *forcing, smm_choice *choice) {
    smm_offer offers[MOST_OFFERS];
    const int count = list_offers(desc, routing, device, offers);
    choice->family = NULL;
    for (int i = 0; i < FAMILY_COUNT && choice->family == NULL; i++) {
        for (int offer = 0; offer < count; offer++) {
            const smm_product *product = &offers[offer].product;
            if (families[i] != &smm_stream_family || smm_reads_choices(product->routing) ||
                streams_first(&product->desc, device, forcing)) {
                consider_offer(families[i], &offers[offer], forcing, choice);
            }
        }
    }
    yield_to_hopper(forcing, choice);
    return offers[count - 1].features;
}

smm_status smm_planner_choose(const smm_gemm_desc *desc, smm_routing routing, const smm_device *device,
                              smm_choice *choice) {
    smm_forcing forcing;
    SMM_TRY(smm_forcing_parse(desc->kernel, &forcing));
    if (desc->b_packing != 0 && device->capability != SMM_HOPPER_CAPABILITY) {
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "b_packing was made for a card of compute capability 9.0, but this one has %d.%d; unpack b",
                        device->capability / 10, device->capability % 10);
    }
    smm_features features = search(desc, routing, device, &forcing, choice);
    if (choice->family == NULL && desc->b_packing != 0) {
        smm_gemm_desc plain = *desc;
        plain.b_packing = 0;
        plain.b_is_constant = false;
        features = search(&plain, routing, device, &forcing, choice);
        choice->unpacks = true;
    }
    if (choice->family == NULL) {
        return refuse(desc->kernel, &forcing, features);
    }
    lay_out_workspace(desc, choice);
    return SMM_OK;
}

smm_expansion smm_planner_drop_expansion(const smm_gemm_desc *desc, smm_choice *choice) {
    smm_prepasses *prepasses = &choice->routed.prepasses;
    const smm_expansion expansion =
        smm_prepass_expansion(&desc->a, prepasses->a.kind, choice->routed.product.desc.a.type);
    if (expansion == SMM_EXPANSION_NONE || prepasses->b.kind != SMM_PREPASS_NONE || choice->offer.casts.launches > 0) {
        return SMM_EXPANSION_NONE;
    }
    *prepasses = (smm_prepasses){0};
    lay_out_workspace(desc, choice);
    return expansion;
}
