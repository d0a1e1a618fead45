// Seeded descriptors, drawn from every axis. Most are of the formats that users bring, and a few are not valid.
#ifndef SMM_PLANS_DESCRIPTORS_H
#define SMM_PLANS_DESCRIPTORS_H

#include "scalemm.h"

/// Steps `*state`, and returns a number below `count`.
int64_t draw_below(uint64_t *state, int64_t count);

smm_gemm_desc draw_descriptor(uint64_t *state);

#endif
