#include "cli/ava_config.h"

#ifdef HAVE_LIBCONFIG
#include <errno.h>
#include <libconfig.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/numbers.h"
#include "base/text_file.h"

#define FILE_LIMIT (64 * KIB)
#define MOST_MIB (16LL << 20) // more must be a count of bytes

// These return NULL, or what is wrong and how to mend it.
static const char *read_text(const config_setting_t *setting, char *text, size_t capacity)
{
    const char *value = config_setting_get_string(setting);
    if (!value)
        return "is no string; put it in double quotes";
    if ((size_t)snprintf(text, capacity, "%s", value) >= capacity)
        return "is too long; check it";
    const char *trimmed = text_trim(text);
    memmove(text, trimmed, strlen(trimmed) + 1);
    return NULL;
}

static const char *read_sizes(const config_setting_t *setting, uint64_t *sum)
{
    bool is_list = config_setting_is_array(setting) || config_setting_is_list(setting);
    for (int i = 0; i < (is_list ? config_setting_length(setting) : 1); i++) {
        long long mib = config_setting_get_int64(
            is_list ? config_setting_get_elem(setting, (unsigned)i) : setting);
        if (mib < 1 || mib > MOST_MIB)
            return "needs whole megabytes, up to 16 TiB for each GPU; write it as [1024L]";
        *sum += (uint64_t)mib * MIB;
    }
    return NULL;
}

static const char *read_setting(const config_setting_t *setting, struct ava_config *config)
{
    const char *name = config_setting_name(setting);
    if (strcasecmp(name, "channel") == 0)
        return read_text(setting, config->channel, sizeof config->channel);
    if (strcasecmp(name, "manager_address") == 0)
        return read_text(setting, config->manager_address, sizeof config->manager_address);
    if (strcasecmp(name, "gpu_memory") != 0)
        return NULL;
    config->gpu_memory = 0;
    return read_sizes(setting, &config->gpu_memory);
}

static bool read_settings(const config_setting_t *root, const char *path, struct ava_config *config,
                          struct problem *problem)
{
    if (!config_setting_length(root)) // a failed export must not mean the default server
        return problem_set(
            problem, "%.300s has no settings; write manager_address = \"HOST:PORT\"; in it", path);
    for (int i = 0; i < config_setting_length(root); i++) {
        const config_setting_t *setting = config_setting_get_elem(root, (unsigned)i);
        const char *flaw = read_setting(setting, config);
        if (flaw)
            return problem_set(problem, "%.300s, line %u: %s %s", path,
                               config_setting_source_line(setting), config_setting_name(setting),
                               flaw);
    }
    return true;
}

bool ava_config_read(const char *path, struct ava_config *config, struct problem *problem)
{
    *config = (struct ava_config){.channel = "TCP", .manager_address = "0.0.0.0:3334"};
    char *text = text_file_read(path, FILE_LIMIT);
    if (!text)
        return problem_set(problem, "cannot read %.300s: %s; check its path", path,
                           text_file_error(errno));
    char *ended; // libconfig takes a comment only with its line's end
    if (asprintf(&ended, "%s\n", text) < 0)
        ended = NULL;
    config_t parsed;
    config_init(&parsed);
    bool read =
        config_read_string(&parsed, ended ? ended : text)
            ? read_settings(config_root_setting(&parsed), path, config, problem)
            : problem_set(problem,
                          "%.300s, line %d: %s; write it as AvA does, such as channel = \"TCP\";",
                          path, config_error_line(&parsed), config_error_text(&parsed));
    config_destroy(&parsed);
    free(ended);
    free(text);
    return read;
}
#else
bool ava_config_read(const char *path, struct ava_config *config, struct problem *problem)
{
    (void)config;
    return problem_set(problem,
                       "cannot read %.300s: culvert was built without libconfig; install "
                       "libconfig-dev and build it again, or use --server and --memory",
                       path);
}
#endif
