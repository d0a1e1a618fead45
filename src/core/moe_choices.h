// A router's choices, as the steps of a layer of experts read them. Plain C, shared by host and device code.
//
// A route is one choice of one token: route r is choice r % top_k of token r / top_k.
#ifndef SMM_CORE_MOE_CHOICES_H
#define SMM_CORE_MOE_CHOICES_H

#include "core/formats.h"

/// Where a route's result lies, and what it is multiplied by.
typedef struct smm_moe_route {
    int32_t row;  ///< -1 for none.
    float weight;
} smm_moe_route;

typedef struct smm_moe_choices {
    const void *ids;
    const int32_t *expert_map;  ///< NULL if there is none.
    const void *weights;
    smm_moe_route *routes;  ///< Written by whoever gives the routes their rows.
    int32_t *row_tokens;    ///< Likewise, unless it is NULL: the token of each row.
    int32_t route_count;
    int32_t top_k;
    int32_t experts;
    int32_t id_count;  ///< Ids from 0 up to this name an entry of the map, or an expert.
    smm_type weights_type;
    bool ids_are_64_bit;
    bool weights_on_input;  ///< The routes then get a weight of 1.
} smm_moe_choices;

enum { SMM_MOST_ROUTED_TOKENS = 16 };

/// With that few tokens, a product can read the choices itself, in place of counts that a launch must first make. An
/// expert then has one row for each token that chose it, however often. Rows are sorted by expert, and then by token.
typedef enum smm_routing {
    SMM_ROUTING_NONE,
    /// A is the tokens, and D the rows. An expert fetches its own tokens, or multiplies them all and keeps its own.
    /// A's scales and `alpha` go by the tokens. This product also writes `routes`.
    SMM_ROUTING_FROM_TOKENS,
    SMM_ROUTING_OF_ROWS,  ///< Both are the rows. It directly follows such a product.
    /// For any count of tokens, once they are sorted. A's elements are the tokens, found by `row_tokens`. Its scales
    /// and D are the rows.
    SMM_ROUTING_GATHERED,
} smm_routing;

SMM_INLINE bool smm_reads_choices(smm_routing routing) {
    return routing == SMM_ROUTING_FROM_TOKENS || routing == SMM_ROUTING_OF_ROWS;
}

#endif
