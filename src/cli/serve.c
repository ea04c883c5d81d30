#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/descriptors.h"
#include "cli/local_driver.h"
#include "cli/target.h"
#include "manager/manager.h"
#include "manager/warm.h"

struct serve_options {
    struct sockaddr_un places[LISTENER_LIMIT];
    size_t place_count;
    const char *driver;
    unsigned warm;
    bool sim;
};

static bool listen_option(struct options *options, struct serve_options *chosen)
{
    const char *address;
    if (!option_text(options, "--listen", &address))
        return false;
    if (chosen->place_count == LISTENER_LIMIT)
        usage_error(&serve_command, "--listen can be given at most %d times", LISTENER_LIMIT);
    address_or_usage_error(&serve_command, address, &chosen->places[chosen->place_count++]);
    return true;
}

static void read_options(char **arguments, struct serve_options *chosen)
{
    struct options options = {&serve_command, arguments};
    while (options_remain(&options))
        if (!listen_option(&options, chosen) && !option_flag(&options, "--sim", &chosen->sim) &&
            !option_number(&options, "--warm", 0, WARM_LIMIT, &chosen->warm) &&
            !option_text(&options, "--driver", &chosen->driver))
            option_unknown(&options);
    options_expect_end(&options);
    if (chosen->sim && chosen->driver)
        usage_error(&serve_command, "--sim and --driver each name the driver; give only one");
}

// The socket has a folder to itself, which a container can mount and keep across restarts.
static bool default_place(struct sockaddr_un *place)
{
    char folder[PATH_MAX];
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    if (runtime && runtime[0] == '/')
        snprintf(folder, sizeof folder, "%s/culvert", runtime);
    else if (geteuid() == 0)
        snprintf(folder, sizeof folder, "/run/culvert");
    else
        snprintf(folder, sizeof folder, "/tmp/culvert-%u", geteuid());
    struct stat facts;
    if ((mkdir(folder, 0755) != 0 && errno != EEXIST) || lstat(folder, &facts) != 0) {
        log_error("cannot make %s: %s; name a socket with --listen", folder, strerror(errno));
        return false;
    }
    if (!S_ISDIR(facts.st_mode) || facts.st_uid != geteuid() ||
        facts.st_mode & (S_IWGRP | S_IWOTH)) {
        log_error("%s is not a folder that only you can change; name a socket with --listen",
                  folder);
        return false;
    }
    char address[PATH_MAX + 32];
    snprintf(address, sizeof address, "unix:%s/socket", folder);
    address_or_usage_error(&serve_command, address, place);
    return true;
}

// Better to fail now than to refuse every client.
static bool find_backend(const struct serve_options *chosen, struct backend *backend)
{
    if (!backend_choose(chosen->sim, backend))
        return false;
    if (chosen->sim)
        return true;
    if (chosen->driver)
        snprintf(backend->driver, sizeof backend->driver, "%s", chosen->driver);
    char path[PATH_MAX];
    char problem[PROBLEM_BYTES];
    if (!local_library_find(backend->driver, path, problem)) {
        log_error("cannot load the CUDA driver: %s; install NVIDIA's driver, put its folder in "
                  "LD_LIBRARY_PATH, or use --sim to try culvert without a GPU",
                  problem);
        return false;
    }
    log_info("workers load %s", path);
    return true;
}

static bool open_listeners(const struct serve_options *chosen, struct manager_options *manager)
{
    for (size_t i = 0; i < chosen->place_count; i++) {
        if (!listener_open(&manager->listeners[i], &chosen->places[i])) {
            while (i--)
                listener_close(&manager->listeners[i]);
            return false;
        }
    }
    manager->listener_count = chosen->place_count;
    return true;
}

static int serve(char **arguments)
{
    struct serve_options chosen = {0};
    read_options(arguments, &chosen);
    descriptors_tidy(-1);
    struct manager_options manager = {.warm_workers = chosen.warm};
    if (!find_backend(&chosen, &manager.backend))
        return EXIT_FAILURE;
    if (!chosen.place_count && !default_place(&chosen.places[chosen.place_count++]))
        return EXIT_FAILURE;
    manager_hold_signals();
    if (!open_listeners(&chosen, &manager))
        return EXIT_FAILURE;
    for (size_t i = 0; i < chosen.place_count; i++)
        printf("listening on unix:%s%s\n", chosen.places[i].sun_path,
               chosen.sim ? " (simulated driver)" : "");
    fflush(stdout);
    return manager_run(&manager) ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command serve_command = {
    .name = "serve",
    .arguments = "[--listen unix:PATH]... [--sim | --driver FILE] [--warm N]",
    .summary = "Offer this machine's GPUs to clients, until SIGINT or SIGTERM",
    .options =
        "  --listen ADDR  listen on unix:PATH; may be repeated. Only the socket's owner can\n"
        "                 connect until you chmod it (default: $XDG_RUNTIME_DIR/culvert/socket,\n"
        "                 else /run/culvert/socket for root and /tmp/culvert-UID/socket for "
        "others)\n"
        "  --sim          use the simulated driver, which needs no GPU\n"
        "  --driver FILE  load this driver library (default: libcuda.so.1)\n"
        "  --warm N       keep N workers ready, each with a context on the GPU (default: 0)\n",
    .run = serve,
};
