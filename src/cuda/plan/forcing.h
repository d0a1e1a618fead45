// Launch settings, and the descriptor's `kernel` text, "PREFIX[:NAME=VALUE,...]", which narrows the plan's choice.
#ifndef SMM_CUDA_PLAN_FORCING_H
#define SMM_CUDA_PLAN_FORCING_H

#include "cuda/device/problem.h"

/// Each is 0 for a kernel that has no such setting. Users know the first three as `split`, and the last two as
/// `balance`.
typedef struct smm_settings {
    int32_t cluster_split;    ///< Blocks of a cluster that share a tile's K.
    int32_t workspace_split;  ///< Blocks that share a tile's K, and leave their partials to a second launch.
    int32_t warps;            ///< Of a block, which take turns along K.
    int32_t multicast;        ///< Blocks of a cluster that share a tile's rows of A.
    int32_t per_sm;           ///< The most blocks on an SM.
    smm_dealing dealing;
    int32_t shared_rounds;  ///< How many of the last rounds become equal shares, where the host decides that.
} smm_settings;

enum { SMM_MOST_SPLIT = 8, SMM_NAMED_SETTINGS = 4, SMM_SETTINGS_TEXT_BYTES = 128 };

typedef struct smm_forcing {
    const char *prefix;
    size_t prefix_length;
    int32_t values[SMM_NAMED_SETTINGS];  ///< 0 where the plan is free.
} smm_forcing;

/// `text` may be NULL, and must outlive `forcing`.
smm_status smm_forcing_parse(const char *text, smm_forcing *forcing);

bool smm_forcing_allows_kernel(const smm_forcing *forcing, const char *name);

bool smm_forcing_allows_settings(const smm_forcing *forcing, const smm_settings *settings);

/// Writes the settings as they would follow a kernel's name.
void smm_settings_print(const smm_settings *settings, char text[SMM_SETTINGS_TEXT_BYTES]);

#endif
