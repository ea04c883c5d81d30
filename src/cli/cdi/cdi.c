#include "cli/cdi/cdi.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "cli/common/target.h"
#include "protocol/gateway_launch.h"
#include "server/state/tenants_file.h"

#define OWN_FOLDER "give each socket a folder of its own, as in /run/culvert/NAME/socket"

struct cdi_options {
    const char *server;
    const char *config;
    const char *nvidia_smi;
    const char *output;
};

static bool check_utf8(const char *path, struct problem *problem)
{
    return text_is_utf8(path) ||
           problem_set(problem, "a spec cannot name %.300s, which is not UTF-8; rename it", path);
}

static bool is_program(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && access(path, X_OK) == 0;
}

// Links stay as they are, since an upgrade of the driver changes where they lead.
static bool find_nvidia_smi(const char *given, char path[PATH_MAX], struct problem *problem)
{
    if (given && strcmp(given, "none") == 0)
        return true;
    if (given)
        return (is_program(given) && (*given == '/' ? snprintf(path, PATH_MAX, "%s", given) > 0
                                                    : realpath(given, path) != NULL)) ||
               problem_set(problem, "%.300s is not a program; give --nvidia-smi one, or 'none'",
                           given);
    for (const char *at = getenv("PATH"); at && *at; at += *at == ':') {
        int length = (int)strcspn(at, ":");
        if (*at == '/' && snprintf(path, PATH_MAX, "%.*s/nvidia-smi", length, at) < PATH_MAX &&
            is_program(path))
            return true;
        at += length;
    }
    *path = '\0';
    log_warn("containers get no nvidia-smi, as there is none on PATH; name one with --nvidia-smi");
    return true;
}

// A container can connect to every socket in the folder or below it, and so be that tenant.
static bool check_folder(const struct cdi_device *device, struct problem *problem)
{
    DIR *folder = opendir(device->folder);
    if (!folder) {
        log_warn("cannot look into %s: %m; start the server before any container", device->folder);
        return true;
    }
    struct stat facts;
    bool is_private =
        fstat(dirfd(folder), &facts) != 0 || !(facts.st_mode & S_ISVTX) ||
        problem_set(problem, "anyone can put files in %.300s; " OWN_FOLDER, device->folder);
    for (const struct dirent *entry; is_private && (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 &&
            strcmp(name, device->socket) != 0 &&
            fstatat(dirfd(folder), name, &facts, AT_SYMLINK_NOFOLLOW) == 0 &&
            (S_ISDIR(facts.st_mode) || S_ISSOCK(facts.st_mode)))
            is_private = problem_set(problem, "containers would also reach %.200s/%.100s; %s",
                                     device->folder, name, OWN_FOLDER);
    }
    closedir(folder);
    return is_private;
}

static bool is_within(const char *inner, const char *outer)
{
    size_t length = strlen(outer);
    return strncmp(inner, outer, length) == 0 && (!inner[length] || inner[length] == '/');
}

static bool check_apart(const struct cdi_device *a, const struct cdi_device *b,
                        struct problem *problem)
{
    if (strcmp(a->name, b->name) == 0)
        return problem_set(problem, "two devices would be named '%s'; rename a tenant", a->name);
    if (is_within(a->folder, b->folder) || is_within(b->folder, a->folder))
        return problem_set(problem, "the folders of the devices '%s' and '%s' overlap; " OWN_FOLDER,
                           a->name, b->name);
    return true;
}

static bool add_device(struct cdi_spec *spec, const char *name, const char *socket,
                       struct problem *problem)
{
    struct cdi_device *device = &spec->devices[spec->device_count++];
    snprintf(device->name, sizeof device->name, "%s", name);
    for (char *at = device->name; (at = strchr(at, '@'));)
        *at = '_';
    if (!isalnum((unsigned char)name[strlen(name) - 1]))
        return problem_set(problem, "a device's name must end in a letter or digit; rename '%s'",
                           name);
    char path[PATH_MAX];
    const char *slash = strrchr(socket, '/');
    snprintf(device->socket, sizeof device->socket, "%s", slash ? slash + 1 : socket);
    snprintf(path, sizeof path, "%s", socket);
    if (!*device->socket ||
        strlen(CDI_SOCKET_FOLDER "/") + strlen(device->socket) >= sizeof device->socket)
        return problem_set(problem,
                           "%.200s needs a name of 1 to 94 bytes after its last '/'; "
                           "rename the socket",
                           socket);
    const char *folder = dirname(path);
    if (!realpath(folder, device->folder))
        snprintf(device->folder, sizeof device->folder, "%s", folder);
    for (const struct cdi_device *other = spec->devices; other < device; other++)
        if (!check_apart(other, device, problem))
            return false;
    return check_utf8(device->folder, problem) && check_utf8(device->socket, problem) &&
           check_folder(device, problem);
}

static bool add_server(struct cdi_spec *spec, const char *server, struct problem *problem)
{
    struct address address;
    char folder[PATH_MAX];
    if (server)
        address_or_usage_error(&cdi_command, server, TO_CONNECT, &address);
    else
        default_socket(&cdi_command, folder, &address);
    if (address.scheme != SCHEME_UNIX)
        return problem_set(problem,
                           "containers need a Unix socket; run `culvert serve --upstream %s`, and "
                           "name its socket here",
                           address.text);
    return add_device(spec, "all", address.place.sun_path, problem);
}

static bool find_devices(const struct cdi_options *chosen, struct cdi_spec *spec,
                         struct problem *problem)
{
    struct policy policy = {0};
    if (chosen->config && !policy_read(chosen->config, &policy, problem))
        return false;
    spec->devices = calloc(policy.count + 1, sizeof *spec->devices);
    bool found = spec->devices != NULL;
    if (!found)
        problem_set(problem, "there is no memory for the devices; free some");
    if (found && (chosen->server || !chosen->config))
        found = add_server(spec, chosen->server, problem);
    for (size_t i = 0; found && i < policy.count; i++)
        if (*policy.sections[i].socket)
            found = add_device(spec, policy.sections[i].tenant, policy.sections[i].socket, problem);
    policy_free(&policy);
    return found && (spec->device_count ||
                     problem_set(problem,
                                 "no tenant in %.300s has a socket; add `socket = PATH` "
                                 "to one, or give --server",
                                 chosen->config));
}

// Engines watch the folder, and pass over a draft since its name has another ending.
static bool replace_file(const struct cdi_spec *spec, const char *path)
{
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s", path);
    mkdir(dirname(draft), 0755);
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0)
        return false;
    FILE *out = fdopen(file, "w");
    if (out)
        cdi_spec_write(spec, out);
    bool replaced = out && fflush(out) == 0 && !ferror(out) && fchmod(file, 0644) == 0 &&
                    fsync(file) == 0 && rename(draft, path) == 0;
    int error = errno;
    if (!replaced)
        unlink(draft);
    if (out)
        fclose(out);
    else
        close(file);
    errno = error;
    return replaced;
}

static bool deliver(const struct cdi_spec *spec, const char *output, struct problem *problem)
{
    signal(SIGXFSZ, SIG_IGN); // so that the write fails, and is reported
    if (!output) {
        cdi_spec_write(spec, stdout);
        return (fflush(stdout) == 0 && !ferror(stdout)) ||
               problem_set(problem, "cannot print the spec: %m; try --output");
    }
    char target[PATH_MAX];
    return replace_file(spec, realpath(output, target) ? target : output) ||
           problem_set(problem, "cannot write %.300s: %m; check the folder's owner and free space",
                       output);
}

static void read_options(struct options *options, struct cdi_options *chosen)
{
    while (options_remain(options))
        if (!option_text(options, "--server", &chosen->server) &&
            !option_text(options, "--config", &chosen->config) &&
            !option_text(options, "--nvidia-smi", &chosen->nvidia_smi) &&
            !option_text(options, "--output", &chosen->output))
            option_unknown(options);
}

static bool generate(const struct cdi_options *chosen, struct cdi_spec *spec,
                     struct problem *problem)
{
    return find_devices(chosen, spec, problem) && check_utf8(spec->program, problem) &&
           find_nvidia_smi(chosen->nvidia_smi, spec->nvidia_smi, problem) &&
           check_utf8(spec->nvidia_smi, problem) && deliver(spec, chosen->output, problem);
}

static int cdi(char **arguments)
{
    struct options options = {&cdi_command, arguments};
    struct cdi_options chosen = {0};
    read_options(&options, &chosen);
    const char *action = *options.rest ? *options.rest++ : "";
    bool generates = strcmp(action, "generate") == 0;
    if (!generates && strcmp(action, "hook") != 0)
        usage_error(&cdi_command, "write `culvert cdi generate`");
    read_options(&options, &chosen);
    options_expect_end(&options);
    const char *ending = chosen.output ? strrchr(chosen.output, '.') : ".json";
    if (!ending || (strcmp(ending, ".json") != 0 && strcmp(ending, ".yaml") != 0))
        usage_error(&cdi_command, "engines read only specs named *.json or *.yaml; try --output "
                                  "/etc/cdi/culvert.json");

    static struct cdi_spec spec;
    if (generates && (!install_find("bin/culvert", spec.program) ||
                      !install_find(CLIENT_FOLDER, spec.libraries) ||
                      !install_find(GATEWAY_PROGRAM, spec.gateway) ||
                      !install_path(BUNDLED_FOLDER, spec.bundled)))
        return EXIT_FAILURE;
    struct problem problem;
    bool done = generates ? generate(&chosen, &spec, &problem) : cdi_hook(&problem);
    free(spec.devices);
    if (!done)
        log_error("%s", problem.text);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command cdi_command = {
    .name = "cdi",
    .arguments = "generate [--server ADDR] [--config FILE] [--nvidia-smi FILE] [--output FILE]",
    .summary = "Write the spec with which `--device " CDI_KIND "=all` gives a container a GPU",
    .options =
        "  --server ADDR  the Unix socket of the device 'all' (default, unless there is --config:\n"
        "                 the default socket of `culvert serve`)\n"
        "  --config FILE  add a device for each tenant that has a socket in the server's FILE\n"
        "  --nvidia-smi FILE\n"
        "                 give containers this nvidia-smi, or 'none' (default: the one on PATH)\n"
        "  --output FILE  replace FILE, such as /etc/cdi/culvert.json, instead of printing\n",
    .run = cdi,
};
