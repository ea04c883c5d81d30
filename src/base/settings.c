#include "base/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/quantities.h"

const struct setting_description settings[SETTING_COUNT] = {
    [SETTING_SERVER] =
        {"CULVERT_SERVER", "ADDR",
         "unix:PATH, tls://HOST:PORT, tcp://HOST:PORT or vsock:CID:PORT, or a list with commas"},
    [SETTING_TOKEN] = {"CULVERT_TOKEN", "TOKEN",
                       "what `culvert token create` printed at the server, or a list"},
    [SETTING_TOKEN_FILE] = {"CULVERT_TOKEN_FILE", "FILE",
                            "a file that holds the token, or one on each line"},
    [SETTING_INSECURE] = {"CULVERT_INSECURE", "0|1",
                          "let a client use a network or vsock without encryption (default 0)"},
    [SETTING_CONNECT_TIMEOUT] = {"CULVERT_CONNECT_TIMEOUT", "100ms..5m",
                                 "how long a connection may take to start (default 10s)"},
    [SETTING_GRACE] = {"CULVERT_GRACE", "0s..24h",
                       "how long an outage may last (default: the server's, which is 60s)"},
    [SETTING_STRANDS] = {"CULVERT_STRANDS", "1..16",
                         "connections for bulk copies (default: one a core, from 2 to 8)"},
    [SETTING_STATE] = {"CULVERT_STATE", "DIR", "where a server keeps its key, tokens and caches"},
    [SETTING_MEMORY] = {"CULVERT_MEMORY", "SIZE", "the most GPU memory that each process may hold"},
    [SETTING_JOB] = {"CULVERT_JOB", "NAME",
                     "processes with one name share a server and an order of GPUs"},
    [SETTING_LOG] = {LOG_VARIABLE, LOG_LEVELS, "how much to log (default warn)"},
    [SETTING_SYNC] = {"CULVERT_SYNC", "0|1", "send every call and wait for it (default 0)"},
    [SETTING_SPIN] = {"CULVERT_SPIN", "0|1",
                      "poll before sleeping (default 1 with three cores or more)"},
    [SETTING_MIRROR] = {"CULVERT_MIRROR", "auto|strict",
                        "strict: a remote GPU may use all host memory (default auto)"},
    [SETTING_WEIGHT_CACHE] = {"CULVERT_WEIGHT_CACHE", "on|off|empty",
                              "whether a remote server keeps large uploads (default on)"},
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

static void report(enum setting setting, const char *value)
{
    log_warn("%s=%s is ignored: set it to %s", settings[setting].name, value,
             settings[setting].values);
}

static int index_among(const char *const *choices, const char *value)
{
    for (int i = 0; choices[i]; i++)
        if (strcasecmp(value, choices[i]) == 0)
            return i;
    return -1;
}

int setting_choice(enum setting setting, const char *const *choices, int fallback)
{
    char value[64];
    if (!setting_text(setting, value, sizeof value))
        return fallback;
    int index = index_among(choices, value);
    if (index < 0)
        report(setting, value);
    return index < 0 ? fallback : index;
}

static const char *const flag_words[] = {"0", "1", "no", "yes", "off", "on", "false", "true", NULL};

int flag_parse(const char *text)
{
    int index = index_among(flag_words, text);
    return index < 0 ? -1 : index % 2;
}

bool setting_flag(enum setting setting, bool fallback)
{
    return setting_choice(setting, flag_words, fallback) % 2;
}

unsigned setting_number(enum setting setting, unsigned least, unsigned most, unsigned fallback)
{
    char value[64];
    if (!setting_text(setting, value, sizeof value))
        return fallback;
    char *end;
    unsigned long number = strtoul(value, &end, 10);
    if (isdigit((unsigned char)*value) && !*end && number >= least && number <= most)
        return (unsigned)number;
    report(setting, value);
    return fallback;
}

int64_t setting_duration(enum setting setting, int64_t least_ns, int64_t most_ns,
                         int64_t fallback_ns)
{
    char value[64];
    int64_t ns;
    if (!setting_text(setting, value, sizeof value))
        return fallback_ns;
    if (duration_parse(value, &ns) && ns >= least_ns && ns <= most_ns)
        return ns;
    report(setting, value);
    return fallback_ns;
}
