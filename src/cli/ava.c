#include "cli/ava.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "base/log.h"
#include "cli/ava_config.h"
#include "net/auth/credentials.h"

#define ANY_HOST "0.0.0.0:" // to a client, this machine

static bool find_scheme(const struct target *target, const char **scheme)
{
    struct credentials credentials;
    struct problem problem;
    if (!credentials_export(target->token_file, target->insecure))
        return false;
    if (!credentials_read(&credentials, &problem)) {
        log_error("%s", problem.text);
        return false;
    }
    *scheme = credentials.token_count ? "tls" : "tcp";
    return true;
}

static bool find_server(const struct command *command, const char *path,
                        const struct ava_config *config, const struct target *target,
                        struct address *server)
{
    const char *manager = config->manager_address;
    const char *port = strchrnul(manager, ':');
    const char *scheme;
    char text[sizeof config->manager_address + 32];
    // Both are for a guest and its host, and AvA's SHM starts over vsock too.
    if (strcasecmp(config->channel, "VSOCK") == 0 || strcasecmp(config->channel, "SHM") == 0)
        snprintf(text, sizeof text, "vsock:host%s", port);
    else if (strcasecmp(config->channel, "TCP") != 0)
        usage_error(command, "%.300s: the channel '%s' is unknown; write \"TCP\" or \"VSOCK\"",
                    path, without_secret(config->channel));
    else if (!find_scheme(target, &scheme))
        return false;
    else if (strncmp(manager, ANY_HOST, strlen(ANY_HOST)) == 0)
        snprintf(text, sizeof text, "%s://127.0.0.1%s", scheme, port);
    else
        snprintf(text, sizeof text, "%s://%s", scheme, manager);
    if (address_parse(text, TO_CONNECT, server))
        usage_error(command,
                    "%.300s: cannot use the manager_address '%s'; write it as \"HOST:PORT\"", path,
                    without_secret(manager));
    return true;
}

bool ava_apply(const struct command *command, const char *path, struct target *target,
               const char **memory)
{
    static struct address server;
    static char limit[32];
    struct ava_config config;
    struct problem problem;
    if (!ava_config_read(path, &config, &problem))
        usage_error(command, "%s", problem.text);
    snprintf(limit, sizeof limit, "%" PRIu64 "MiB", config.gpu_memory / MIB);
    if (config.gpu_memory && !*memory)
        *memory = limit;
    if (target->server || target->sim)
        return true;
    target->server = server.text;
    return find_server(command, path, &config, target, &server);
}
