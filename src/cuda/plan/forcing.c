#include "cuda/plan/forcing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

static const struct {
    const char *name;
    long most;
} settings[SMM_SETTING_COUNT] = {
    [SMM_SETTING_SPLIT] = {"split", 8},
    [SMM_SETTING_MULTICAST] = {"multicast", 2},
    [SMM_SETTING_PER_SM] = {"per_sm", 2},
    [SMM_SETTING_BALANCE] = {"balance", 3},
};

// Reads one NAME=VALUE and moves `*text` past it.
static smm_status parse_setting(const char **text, smm_forcing *forcing) {
    const size_t length = strcspn(*text, "=,");
    for (int i = 0; i < SMM_SETTING_COUNT; i++) {
        if (strlen(settings[i].name) != length || strncmp(*text, settings[i].name, length) != 0) {
            continue;
        }
        char *end = NULL;
        const long value = (*text)[length] == '=' ? strtol(*text + length + 1, &end, 10) : 0;
        if (value < 1 || value > settings[i].most || (*end != ',' && *end != '\0')) {
            return smm_fail(SMM_ERROR_INVALID, "kernel has the setting \"%.*s\" but %s must be from 1 to %ld",
                            (int)strcspn(*text, ","), *text, settings[i].name, settings[i].most);
        }
        forcing->settings[i] = (int32_t)value;
        *text = end;
        return SMM_OK;
    }
    return smm_fail(SMM_ERROR_INVALID,
                    "kernel has the setting \"%.*s\" but the known ones are split, multicast, per_sm and balance",
                    (int)length, *text);
}

smm_status smm_forcing_parse(const char *text, smm_forcing *forcing) {
    text = text != NULL ? text : "";
    *forcing = (smm_forcing){.prefix = text, .prefix_length = strcspn(text, ":")};
    text += forcing->prefix_length;
    while (*text != '\0') {
        text++;
        SMM_TRY(parse_setting(&text, forcing));
    }
    return SMM_OK;
}

void smm_settings_print(const int32_t values[SMM_SETTING_COUNT], char text[SMM_SETTINGS_TEXT_BYTES]) {
    size_t length = 0;
    text[0] = '\0';
    for (int i = 0; i < SMM_SETTING_COUNT; i++) {
        if (values[i] != 0) {
            length += (size_t)snprintf(text + length, SMM_SETTINGS_TEXT_BYTES - length, "%c%s=%d",
                                       length == 0 ? ':' : ',', settings[i].name, values[i]);
        }
    }
}

bool smm_forcing_allows_kernel(const smm_forcing *forcing, const char *name) {
    return forcing->prefix_length == 0 || strncmp(name, forcing->prefix, forcing->prefix_length) == 0;
}
