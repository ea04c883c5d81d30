#include "cli/common/target.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/config.h"
#include "base/log.h"
#include "base/settings.h"
#include "cli/common/private_server.h"
#include "protocol/install.h"

bool target_option(struct options *options, struct target *target)
{
    return option_text(options, "--server", &target->server) ||
           option_text(options, "--token-file", &target->token_file) ||
           option_flag(options, "--insecure", &target->insecure) ||
           option_flag(options, "--sim", &target->sim);
}

static void settle(const struct command *command, const char *text, const char *flaw,
                   enum address_use use, struct address *address)
{
    if (!flaw && address->scheme == SCHEME_UNIX && address->place.sun_path[0] != '/') {
        char folder[PATH_MAX];
        char absolute[PATH_MAX + sizeof address->place + 8];
        if (!getcwd(folder, sizeof folder))
            usage_error(command, "cannot use the address '%s': %s; give an absolute path", text,
                        strerror(errno));
        snprintf(absolute, sizeof absolute, "unix:%s/%s", folder, address->place.sun_path);
        if (address_parse(absolute, use, address))
            flaw = "with the current folder, its path has over 107 bytes; choose a shorter one";
    }
    if (flaw)
        usage_error(command, "cannot use the address '%.200s': %s", without_secret(text), flaw);
}

void address_or_usage_error(const struct command *command, const char *text, enum address_use use,
                            struct address *address)
{
    settle(command, text, address_parse(text, use, address), use, address);
}

void servers_or_usage_error(const struct command *command, const char *text,
                            char servers[SERVER_LIST_BYTES])
{
    for (size_t used = 0; text;) {
        struct address address;
        const char *start = text;
        const char *flaw = address_list_next(&text, &address);
        char entry[512];
        snprintf(entry, sizeof entry, "%.*s", (int)(text ? text - start - 1 : INT_MAX), start);
        settle(command, entry, flaw, TO_CONNECT, &address);
        used += (size_t)snprintf(servers + used, SERVER_LIST_BYTES - used, "%s%s", used ? "," : "",
                                 address.text);
        if (used >= SERVER_LIST_BYTES)
            usage_error(
                command,
                "the list of servers has over %d bytes; give them one name with several addresses",
                SERVER_LIST_BYTES - 1);
    }
}

void default_socket(const struct command *command, char folder[PATH_MAX], struct address *place)
{
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    if (runtime && runtime[0] == '/')
        snprintf(folder, PATH_MAX, "%s/culvert", runtime);
    else if (geteuid() == 0)
        snprintf(folder, PATH_MAX, "/run/culvert");
    else
        snprintf(folder, PATH_MAX, "/tmp/culvert-%u", geteuid());
    char address[PATH_MAX + 32];
    snprintf(address, sizeof address, "unix:%s/socket", folder);
    address_or_usage_error(command, address, TO_LISTEN, place);
}

void target_choose(const struct command *command, struct target *target)
{
    char configured[SERVER_LIST_BYTES] = "";
    struct problem problem;
    if (target->server && target->sim)
        usage_error(command, "--sim starts a private server, so it cannot go with --server; give "
                             "--sim to `culvert serve` instead");
    if (!target->server && !target->sim && !config_server(configured, sizeof configured, &problem))
        usage_error(command, "%s", problem.text);
    const char *text = target->server ? target->server : configured;
    target->is_private = !*text;
    if (!*text)
        return;
    servers_or_usage_error(command, text, target->servers);
    address_list_parse(target->servers, &target->address, &target->has_several);
}

// Each process of the program reads the file for itself, from whatever folder it is in.
bool credentials_export(const char *token_file, bool insecure)
{
    char named[PATH_MAX];
    char absolute[PATH_MAX];
    const char *variable = settings[SETTING_TOKEN_FILE].name;
    if (insecure)
        setenv(settings[SETTING_INSECURE].name, "1", true);
    if (!token_file) {
        if (setting_text(SETTING_TOKEN_FILE, named, sizeof named) && *named != '/' &&
            realpath(named, absolute))
            setenv(variable, absolute, true);
        return true;
    }
    struct stat facts;
    bool found = stat(token_file, &facts) == 0;
    if (found && !S_ISREG(facts.st_mode)) {
        log_error("the token file %s is not a regular file; save the token in one, or set "
                  "CULVERT_TOKEN",
                  token_file);
        return false;
    }
    // Links stay as they are, since a mounted secret is renewed by changing one.
    bool relative = *token_file != '/';
    if (!found || (relative && !getcwd(named, sizeof named)) ||
        snprintf(absolute, sizeof absolute, "%s%s%s", relative ? named : "", relative ? "/" : "",
                 token_file) >= PATH_MAX) {
        log_error("cannot read the token file %s: %s; check its path", without_secret(token_file),
                  strerror(errno));
        return false;
    }
    return unsetenv(settings[SETTING_TOKEN].name) == 0 && setenv(variable, absolute, true) == 0;
}

bool backend_choose(bool sim, struct backend *backend)
{
    char worker[PATH_MAX];
    if (!install_find(CUDA_WORKER, worker))
        return false;
    if (sim)
        return install_find(SIM_FOLDER "/" DRIVER_SONAME, backend->driver) &&
               install_path(SIM_FOLDER "/" NVML_SONAME, backend->nvml);
    *backend = (struct backend){.driver = DRIVER_SONAME, .nvml = NVML_SONAME};
    return true;
}

bool target_open(struct target *target)
{
    if (target->is_private) {
        struct backend backend = {0};
        if (!backend_choose(target->sim, &backend) ||
            !private_server_start(&backend, &target->place))
            return false;
        target->address = (struct address){.scheme = SCHEME_UNIX, .place = target->place};
        address_spell(&target->address);
    }
    if (target->address.scheme == SCHEME_UNIX)
        target->place = target->address.place;
    return credentials_export(target->token_file, target->insecure) &&
           setenv(settings[SETTING_SERVER].name,
                  target->has_several ? target->servers : target->address.text, true) == 0;
}
