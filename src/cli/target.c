#include "cli/target.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/config.h"
#include "base/log.h"
#include "base/settings.h"
#include "cli/private_server.h"
#include "manager/install.h"

bool target_option(struct options *options, struct target *target)
{
    return option_text(options, "--server", &target->server) ||
           option_text(options, "--token-file", &target->token_file) ||
           option_flag(options, "--insecure", &target->insecure) ||
           option_flag(options, "--sim", &target->sim);
}

void address_or_usage_error(const struct command *command, const char *text, enum address_use use,
                            struct address *address)
{
    const char *flaw = address_parse(text, use, address);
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
    char configured[PATH_MAX] = "";
    struct problem problem;
    if (target->server && target->sim)
        usage_error(command, "--sim starts a private server, so it cannot go with --server; give "
                             "--sim to `culvert serve` instead");
    if (!target->server && !target->sim && !config_server(configured, sizeof configured, &problem))
        usage_error(command, "%s", problem.text);
    const char *text = target->server ? target->server : configured;
    target->is_private = !*text;
    if (*text)
        address_or_usage_error(command, text, TO_CONNECT, &target->address);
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
           setenv(settings[SETTING_SERVER].name, target->address.text, true) == 0;
}
