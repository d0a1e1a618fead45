#include "cuda/plan/forcing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"

static const struct {
    const char *name;
    long most;
} named[SMM_NAMED_SETTINGS] = {{"split", SMM_MOST_SPLIT}, {"multicast", 2}, {"per_sm", 2}, {"balance", 3}};

static int32_t named_value(const smm_settings *settings, int index) {
    const int32_t split = settings->cluster_split + settings->workspace_split + settings->warps;  // It has only one.
    const int32_t balance = settings->shared_rounds > 0 ? 1 + settings->shared_rounds : (int32_t)settings->dealing;
    return (int32_t[SMM_NAMED_SETTINGS]){split, settings->multicast, settings->per_sm, balance}[index];
}

// Reads one NAME=VALUE and moves `*text` past it.
static smm_status parse_setting(const char **text, smm_forcing *forcing) {
    const size_t length = strcspn(*text, "=,");
    for (int i = 0; i < SMM_NAMED_SETTINGS; i++) {
        if (strlen(named[i].name) != length || strncmp(*text, named[i].name, length) != 0) {
            continue;
        }
        char *end = NULL;
        const long value = (*text)[length] == '=' ? strtol(*text + length + 1, &end, 10) : 0;
        if (value < 1 || value > named[i].most || (*end != ',' && *end != '\0')) {
            return smm_fail(SMM_ERROR_INVALID, "kernel has the setting \"%.*s\" but %s must be from 1 to %ld",
                            (int)strcspn(*text, ","), *text, named[i].name, named[i].most);
        }
        forcing->values[i] = (int32_t)value;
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

bool smm_forcing_allows_kernel(const smm_forcing *forcing, const char *name) {
    return forcing->prefix_length == 0 || strncmp(name, forcing->prefix, forcing->prefix_length) == 0;
}

bool smm_forcing_allows_settings(const smm_forcing *forcing, const smm_settings *settings) {
    for (int i = 0; i < SMM_NAMED_SETTINGS; i++) {
        if (forcing->values[i] != 0 && forcing->values[i] != named_value(settings, i)) {
            return false;
        }
    }
    return true;
}

void smm_settings_print(const smm_settings *settings, char text[SMM_SETTINGS_TEXT_BYTES]) {
    size_t length = 0;
    text[0] = '\0';
    for (int i = 0; i < SMM_NAMED_SETTINGS; i++) {
        if (named_value(settings, i) != 0) {
            length += (size_t)snprintf(text + length, SMM_SETTINGS_TEXT_BYTES - length, "%c%s=%d",
                                       length == 0 ? ':' : ',', named[i].name, named_value(settings, i));
        }
    }
}
