#include "base/config.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/settings.h"
#include "base/text_file.h"

#define CONFIG_LIMIT (64 * KIB)

static bool locate(char path[PATH_MAX])
{
    const char *folder = getenv("XDG_CONFIG_HOME");
    const char *home = getenv("HOME");
    if (folder && folder[0] == '/')
        return snprintf(path, PATH_MAX, "%s/culvert/config", folder) < PATH_MAX;
    return home && home[0] == '/' &&
           snprintf(path, PATH_MAX, "%s/.config/culvert/config", home) < PATH_MAX;
}

// Drops the quotes around a value and the comment after it. NULL if the quotes are amiss.
static char *bare_value(char *value)
{
    if (*value == '"' || *value == '\'') {
        char *end = strchr(value + 1, *value);
        if (!end)
            return NULL;
        *end = '\0';
        const char *rest = text_trim(end + 1);
        return !*rest || *rest == '#' || *rest == ';' ? text_trim(value + 1) : NULL;
    }
    for (char *at = value; *at; at++)
        if ((*at == '#' || *at == ';') && (at == value || isspace((unsigned char)at[-1])))
            *at = '\0';
    return text_trim(value);
}

static char *field_for(struct config *config, const char *key, size_t *capacity)
{
    const struct {
        const char *key;
        char *field;
        size_t capacity;
    } fields[] = {{"server", config->server, sizeof config->server},
                  {"token", config->token, sizeof config->token},
                  {"token_file", config->token_file, sizeof config->token_file},
                  {"token-file", config->token_file, sizeof config->token_file},
                  {"insecure", config->insecure, sizeof config->insecure}};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        *capacity = fields[i].capacity;
        if (strcasecmp(key, fields[i].key) == 0)
            return fields[i].field;
    }
    return NULL;
}

// A path starts from the home folder after "~/", else from the config file's folder.
static int store_path(struct config *config, const char *path)
{
    const char *home = getenv("HOME");
    if (home && strncmp(path, "~/", 2) == 0)
        return snprintf(config->token_file, PATH_MAX, "%s%s", home, path + 1);
    int folder = *path == '/' ? 0 : (int)(strrchr(config->path, '/') + 1 - config->path);
    return snprintf(config->token_file, PATH_MAX, "%.*s%s", folder, config->path, path);
}

const char *config_split(char *line, char **key, char **value)
{
    *key = *value = NULL;
    if (!*line || *line == '#' || *line == ';')
        return NULL;
    char *separator = strpbrk(line, "=:");
    if (!separator)
        return "it has no '='; write KEY = VALUE, or start a comment with '#'";
    *separator = '\0';
    *key = text_trim(line);
    *value = bare_value(text_trim(separator + 1));
    return *value ? NULL : "its quotes do not enclose the value; close them at its end";
}

// Returns NULL, or what is wrong and how to mend it.
static const char *read_line(struct config *config, char *line)
{
    char *key;
    char *value;
    const char *flaw = config_split(line, &key, &value);
    if (flaw || !key)
        return flaw;
    size_t capacity;
    char *field = field_for(config, key, &capacity);
    if (!field)
        return "its key is unknown; use server, token, token_file or insecure";
    if (!*value)
        return NULL;
    if (*field)
        return "its key was given before; keep one of the two lines";
    if (field == config->insecure && flag_parse(value) < 0)
        return "its value is neither yes nor no; write one of them";
    int length = field == config->token_file ? store_path(config, value)
                                             : snprintf(field, capacity, "%s", value);
    if ((size_t)length >= capacity)
        return "its value is too long; check that it was pasted once";
    if (*config->token && *config->token_file)
        return "both token and token_file are given; keep one of them";
    return NULL;
}

bool config_load(struct config *config, struct problem *problem)
{
    memset(config, 0, sizeof *config);
    // A service often inherits a HOME that it may not enter.
    if (!locate(config->path) || access(config->path, F_OK) != 0)
        return true;
    char *text = text_file_read(config->path, CONFIG_LIMIT);
    if (!text)
        return problem_set(problem, "cannot read %.300s: %s; mend or remove it", config->path,
                           text_file_error(errno));
    const char *flaw = NULL;
    unsigned number = 0;
    for (char *rest = text; rest && !flaw; number++)
        flaw = read_line(config, text_trim(strsep(&rest, "\n")));
    free(text);
    return !flaw || problem_set(problem, "%.300s, line %u: %s", config->path, number, flaw);
}

bool config_server(char *address, size_t capacity, struct problem *problem)
{
    if (setting_text(SETTING_SERVER, address, capacity))
        return true;
    struct config *config = malloc(sizeof *config); // the caller's stack may be small
    if (!config)
        return problem_set(problem, "there is no memory to read the config file; free some");
    bool read = config_load(config, problem);
    snprintf(address, capacity, "%s", config->server);
    free(config);
    return read;
}
