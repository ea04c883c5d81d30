#include "worker/core/environment.h"

#include <stdio.h>
#include <stdlib.h>

#define VISIBLE "CUDA_VISIBLE_DEVICES"
#define DEVICE_ORDER "CUDA_DEVICE_ORDER"
#define LIST_LIMIT 64

static size_t split_list(char *text, const char *entries[LIST_LIMIT])
{
    size_t count = 0;
    for (char *entry; count < LIST_LIMIT && (entry = strsep(&text, ","));)
        entries[count++] = entry + strspn(entry, " ");
    return count;
}

// The server's entry that a client's means: by position, or by a prefix of its UUID.
static const char *entry_meant(const char *wanted, const char *const *offered, size_t count)
{
    char *end;
    unsigned long position = strtoul(wanted, &end, 10);
    if (end != wanted)
        return position < count ? offered[position] : NULL;
    for (size_t i = 0; *wanted && i < count; i++)
        if (strncmp(offered[i], wanted, strlen(wanted)) == 0)
            return offered[i];
    return NULL;
}

// A client chooses among the server's devices only. As in the driver, a bad entry ends the list.
static void narrow_devices(const char *client_list, const char *server_list)
{
    static char wanted_text[HELLO_ENVIRONMENT_BYTES];
    static char offered_text[HELLO_ENVIRONMENT_BYTES];
    static char chosen[HELLO_ENVIRONMENT_BYTES];
    const char *wanted[LIST_LIMIT];
    const char *offered[LIST_LIMIT];
    snprintf(wanted_text, sizeof wanted_text, "%s", client_list);
    snprintf(offered_text, sizeof offered_text, "%s", server_list);
    size_t wanted_count = split_list(wanted_text, wanted);
    size_t offered_count = split_list(offered_text, offered);
    size_t length = 0;
    chosen[0] = '\0';
    for (size_t i = 0; i < wanted_count; i++) {
        const char *entry = entry_meant(wanted[i], offered, offered_count);
        if (!entry || length + strlen(entry) + 2 > sizeof chosen)
            break;
        length +=
            (size_t)snprintf(chosen + length, sizeof chosen - length, "%s%s", i ? "," : "", entry);
    }
    setenv(VISIBLE, chosen, 1);
}

void environment_adopt(const struct hello *hello)
{
    bool restricted = getenv(VISIBLE);
    for (const char *at = hello->environment; *at; at += strlen(at) + 1) {
        if (!variable_is_forwarded(at))
            continue;
        char name[64];
        const char *value = strchr(at, '=') + 1;
        snprintf(name, sizeof name, "%.*s", (int)(value - 1 - at), at);
        if (restricted && strcmp(name, VISIBLE) == 0)
            narrow_devices(value, getenv(VISIBLE));
        else if (!restricted || strcmp(name, DEVICE_ORDER) != 0) // it renumbers the server's list
            setenv(name, value, 1);
    }
}
