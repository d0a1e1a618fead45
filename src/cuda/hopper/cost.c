// The cost model: predicts the time of each way to launch a kernel.
#include <math.h>

#include "core/formats.h"
#include "cuda/hopper/hopper.h"

bool smm_hopper_improve_launch(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const smm_device *device,
                               const smm_forcing *forcing, smm_hopper_launch *best) {
    const bool is_static = desc->grouping == SMM_GROUPING_DENSE || desc->grouping == SMM_GROUPING_BATCHED;
    const int64_t sms = desc->sm_limit != 0 ? desc->sm_limit : device->processors;
    const int64_t groups = smm_max(desc->groups, 1);
    int64_t rows = smm_d_has_group_axis(desc->grouping) ? desc->m : smm_ceil_div(desc->m, groups);
    if (desc->expected_rows > 0 && !is_static) {
        rows = smm_min(desc->expected_rows, desc->m);
    }
    const int64_t steps = smm_ceil_div(desc->k, kernel->tile_k);
    bool improved = false;
    for (int32_t per_sm = 1; per_sm <= (desc->sm_limit != 0 ? 1 : kernel->residents); per_sm++) {
        for (int32_t multicast = 1; multicast <= (kernel->tile_m > 64 ? 2 : 1); multicast++) {
            for (int32_t split = 1; split <= (multicast == 1 && is_static && !desc->batch_invariant ? 8 : 1); split++) {
                if (!smm_forcing_allows(forcing, SMM_SETTING_SPLIT, split) ||
                    !smm_forcing_allows(forcing, SMM_SETTING_MULTICAST, multicast) ||
                    !smm_forcing_allows(forcing, SMM_SETTING_PER_SM, per_sm)) {
                    continue;
                }
                const int64_t columns = smm_ceil_div(desc->n, (int64_t)kernel->tile_n * multicast);
                const int64_t most = smm_max(smm_most_tiles(desc, kernel->tile_m, columns), 1);
                const int64_t room = sms * per_sm / (split * multicast);
                if (room == 0 || most > INT32_MAX || (split > 1 && most > room)) {
                    continue;
                }
                const int64_t tiles = smm_max(groups * smm_ceil_div(rows, kernel->tile_m) * columns, 1);
                const int64_t rounds = smm_ceil_div(tiles, room);
                const int64_t clusters = is_static ? smm_ceil_div(tiles, rounds) : smm_min(room, most);
                const float area = (float)(kernel->tile_m * kernel->tile_n);
                const float step = fmaxf(area / 32, 2.5F * (float)(kernel->tile_m + kernel->tile_n)) * (float)per_sm;
                const float time = (float)rounds * ((float)smm_ceil_div(steps, split) * step + area / 20) +
                                   500.0F * (float)(split - 1);
                if (time < best->microseconds) {
                    *best = (smm_hopper_launch){split, multicast, per_sm, (int32_t)clusters * split * multicast, time};
                    improved = true;
                }
            }
        }
    }
    return improved;
}
