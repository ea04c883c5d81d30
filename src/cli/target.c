#include "cli/target.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "cli/private_server.h"
#include "manager/install.h"
#include "wire/socket.h"

bool target_option(struct options *options, struct target *target)
{
    return option_text(options, "--server", &target->server) ||
           option_flag(options, "--sim", &target->sim);
}

void address_or_usage_error(const struct command *command, const char *address,
                            struct sockaddr_un *place)
{
    const char *flaw = address_parse(address, place);
    if (!flaw && place->sun_path[0] != '/') {
        char folder[PATH_MAX];
        char absolute[PATH_MAX + sizeof *place + 8];
        if (!getcwd(folder, sizeof folder))
            usage_error(command, "cannot use the address '%s': %s; give an absolute path", address,
                        strerror(errno));
        snprintf(absolute, sizeof absolute, "unix:%s/%s", folder, place->sun_path);
        if (address_parse(absolute, place))
            flaw = "with the current folder, its path has over 107 bytes; choose a shorter one";
    }
    if (flaw)
        usage_error(command, "cannot use the address '%.200s': %s", address, flaw);
}

void target_choose(const struct command *command, struct target *target)
{
    char from_environment[PATH_MAX];
    const char *address = target->server;
    if (address && target->sim)
        usage_error(command, "--sim starts a private server, so it cannot go with --server; give "
                             "--sim to `culvert serve` instead");
    if (!address && !target->sim &&
        setting_text(SETTING_SERVER, from_environment, sizeof from_environment))
        address = from_environment;
    target->is_private = !address;
    if (address)
        address_or_usage_error(command, address, &target->place);
}

bool backend_choose(bool sim, struct backend *backend)
{
    if (sim)
        return install_find(SIM_FOLDER "/" DRIVER_SONAME, backend->driver) &&
               install_path(SIM_FOLDER "/" NVML_SONAME, backend->nvml);
    *backend = (struct backend){DRIVER_SONAME, NVML_SONAME};
    return true;
}

bool target_open(struct target *target)
{
    struct backend backend;
    if (target->is_private &&
        !(backend_choose(target->sim, &backend) && private_server_start(&backend, &target->place)))
        return false;
    char address[sizeof target->place + 8];
    snprintf(address, sizeof address, "unix:%s", target->place.sun_path);
    return setenv(settings[SETTING_SERVER].name, address, true) == 0;
}
