#include "base/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"

const struct setting_description settings[SETTING_COUNT] = {
    [SETTING_SERVER] = {"CULVERT_SERVER", "unix:PATH", "the server to use"},
    [SETTING_LOG] = {"CULVERT_LOG", "error|warn|info|debug|trace",
                     "how much to log (default warn)"},
    [SETTING_SYNC] = {"CULVERT_SYNC", "0|1", "send every call and wait for it (default 0)"},
    [SETTING_SPIN] = {"CULVERT_SPIN", "0|1",
                      "poll before sleeping (default 1 with three cores or more)"},
    [SETTING_MIRROR] = {"CULVERT_MIRROR", "auto|strict",
                        "strict: assume that kernels use all registered memory (default auto)"},
    [SETTING_STATS] = {"CULVERT_STATS", "0|1", "print call statistics at exit (default 0)"},
    [SETTING_TRACE] = {"CULVERT_TRACE", "FILE", "append a timeline of calls to FILE"},
};

bool setting_text(enum setting setting, char *text, size_t capacity)
{
    const char *value = getenv(settings[setting].name);
    if (!value)
        return false;
    while (isspace((unsigned char)*value))
        value++;
    size_t length = strlen(value);
    while (length && isspace((unsigned char)value[length - 1]))
        length--;
    if (length >= capacity) {
        log_warn("%s is ignored: it has %zu characters, and the limit is %zu",
                 settings[setting].name, length, capacity - 1);
        return false;
    }
    memcpy(text, value, length);
    text[length] = '\0';
    return length > 0;
}

int setting_choice(enum setting setting, const char *const *choices, int fallback)
{
    char value[64];
    if (!setting_text(setting, value, sizeof value))
        return fallback;
    for (int i = 0; choices[i]; i++)
        if (strcasecmp(value, choices[i]) == 0)
            return i;
    log_warn("%s=%s is ignored: set it to %s", settings[setting].name, value,
             settings[setting].values);
    return fallback;
}

bool setting_flag(enum setting setting, bool fallback)
{
    static const char *const words[] = {"0", "1", "no", "yes", "off", "on", "false", "true", NULL};
    return setting_choice(setting, words, fallback) % 2;
}
