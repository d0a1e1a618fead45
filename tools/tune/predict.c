// What fit.py needs beyond the public API. It links this, and a cost.c whose constants can change, into the library.
#include <string.h>

#include "core/backend.h"
#include "cuda/plan/planner.h"

/// Predicts each plan's launch afresh, and gives its rank. Neighbours of one `run` differ in their settings alone.
SMM_API void smm_tune_predict(int count, smm_plan *const *plans, const int32_t *run, double *nanoseconds,
                              int32_t *ranks) {
    smm_candidate candidates[SMM_MOST_CANDIDATES];
    int listed = 0;
    for (int i = 0; i < count; i++) {
        const smm_choice *choice = (const smm_choice *)plans[i]->state;
        if (i == 0 || run[i] != run[i - 1]) {
            listed = choice->family->list(choice->kernel, &choice->routed.product, candidates);
        }
        for (int j = 0; j < listed; j++) {
            if (memcmp(&candidates[j].settings, &choice->launch.settings, sizeof(smm_settings)) == 0) {
                nanoseconds[i] = candidates[j].nanoseconds;
            }
        }
        ranks[i] = choice->routed.route.rank;
    }
}
