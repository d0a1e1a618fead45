// The descriptor's `kernel` text, "PREFIX[:NAME=VALUE,...]", which narrows the plan's choice.
#ifndef SMM_CUDA_PLAN_FORCING_H
#define SMM_CUDA_PLAN_FORCING_H

#include "scalemm.h"

typedef enum smm_setting {
    SMM_SETTING_SPLIT,      ///< Blocks that share a tile's K.
    SMM_SETTING_MULTICAST,  ///< Blocks that share a tile's rows of A.
    SMM_SETTING_PER_SM,     ///< The most blocks to launch for each SM.
    SMM_SETTING_BALANCE,    ///< 1 deals out whole tiles; 2 equal shares of their parts, where that pays.
    SMM_SETTING_COUNT,
} smm_setting;

typedef struct smm_forcing {
    const char *prefix;
    size_t prefix_length;
    int32_t settings[SMM_SETTING_COUNT];  ///< 0 where the plan is free.
} smm_forcing;

/// `text` may be NULL, and must outlive `forcing`.
smm_status smm_forcing_parse(const char *text, smm_forcing *forcing);

enum { SMM_SETTINGS_TEXT_BYTES = 128 };

/// Writes the settings that are not 0 as they would follow a kernel's name.
void smm_settings_print(const int32_t values[SMM_SETTING_COUNT], char text[SMM_SETTINGS_TEXT_BYTES]);

bool smm_forcing_allows_kernel(const smm_forcing *forcing, const char *name);

static inline bool smm_forcing_allows(const smm_forcing *forcing, smm_setting setting, int32_t value) {
    return forcing->settings[setting] == 0 || forcing->settings[setting] == value;
}

#endif
