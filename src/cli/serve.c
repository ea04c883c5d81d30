#include <errno.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "cli/common/local_driver.h"
#include "cli/common/target.h"
#include "net/auth/credentials.h"
#include "net/auth/key.h"
#include "os/process.h"
#include "protocol/gateway_launch.h"
#include "protocol/install.h"
#include "server/control/metrics.h"
#include "server/manager.h"
#include "server/sharing/swap_space.h"
#include "server/sharing/warm.h"
#include "server/state/cgroups.h"
#include "server/state/run_folder.h"

#define LONGEST_IDLE_NS (NS_PER_S * 3600 * 24 * 365)

struct serve_options {
    struct address places[LISTENER_LIMIT];
    size_t place_count;
    struct address metrics; // with no text unless it is wanted
    const char *driver;
    const char *upstream;
    const char *token_file;
    const char *state;
    const char *config;
    const char *cgroup;
    uint64_t cache_bytes;
    uint64_t swap_bytes;
    bool unconfined;
    struct session_terms terms;
    int64_t suspend_idle_ns;
    unsigned warm;
    mode_t socket_mode;
    bool sim;
    bool insecure;
};

static bool mode_option(struct options *options, struct serve_options *chosen)
{
    const char *text;
    char *end;
    if (!option_text(options, "--socket-mode", &text))
        return false;
    unsigned long mode = strtoul(text, &end, 8);
    if (*end || mode > ACCESSPERMS || !(mode & S_IWUSR))
        usage_error(&serve_command,
                    "--socket-mode '%.60s' is no octal mode that lets the owner write; use 600, "
                    "660 or 666",
                    text);
    chosen->socket_mode = (mode_t)mode;
    return true;
}

static bool listen_option(struct options *options, struct serve_options *chosen)
{
    const char *address;
    if (!option_text(options, "--listen", &address))
        return false;
    if (chosen->place_count == LISTENER_LIMIT)
        usage_error(&serve_command, "--listen can be given at most %d times", LISTENER_LIMIT);
    address_or_usage_error(&serve_command, address, TO_LISTEN,
                           &chosen->places[chosen->place_count++]);
    return true;
}

static bool metrics_option(struct options *options, struct serve_options *chosen)
{
    const char *text;
    if (!option_text(options, "--metrics", &text))
        return false;
    const char *flaw = metrics_parse(text, &chosen->metrics);
    if (flaw)
        usage_error(&serve_command, "cannot serve metrics at '%.200s': %s", without_secret(text),
                    flaw);
    return true;
}

static void read_options(char **arguments, struct serve_options *chosen)
{
    struct options options = {&serve_command, arguments};
    while (options_remain(&options))
        if (!listen_option(&options, chosen) && !option_flag(&options, "--sim", &chosen->sim) &&
            !option_number(&options, "--warm", 0, WARM_LIMIT, &chosen->warm) &&
            !option_duration(&options, "--suspend-idle", LONGEST_IDLE_NS,
                             &chosen->suspend_idle_ns) &&
            !metrics_option(&options, chosen) && !mode_option(&options, chosen) &&
            !option_text(&options, "--driver", &chosen->driver) &&
            !option_text(&options, "--upstream", &chosen->upstream) &&
            !option_text(&options, "--token-file", &chosen->token_file) &&
            !option_text(&options, "--config", &chosen->config) &&
            !option_flag(&options, "--no-confine", &chosen->unconfined) &&
            !option_text(&options, "--state", &chosen->state) &&
            !option_flag(&options, "--insecure", &chosen->insecure) &&
            !option_duration(&options, "--grace", LONGEST_GRACE_NS, &chosen->terms.grace_ns) &&
            !option_size(&options, "--cache", &chosen->cache_bytes) &&
            !option_size(&options, "--swap", &chosen->swap_bytes) &&
            !option_text(&options, "--cgroup", &chosen->cgroup))
            option_unknown(&options);
    options_expect_end(&options);
    if (chosen->sim && chosen->driver)
        usage_error(&serve_command, "--sim and --driver each name the driver; give only one");
    if (chosen->upstream && (chosen->sim || chosen->driver || chosen->warm ||
                             chosen->suspend_idle_ns || chosen->swap_bytes))
        usage_error(&serve_command,
                    "with --upstream, the other server has the workers; give "
                    "--sim, --driver, --suspend-idle, --swap or --warm to that one");
    if (chosen->upstream && chosen->config)
        usage_error(&serve_command, "with --upstream, the other server has the tenants; give "
                                    "--config to that one");
    if (chosen->token_file && !chosen->upstream)
        usage_error(&serve_command, "--token-file is for --upstream; clients' tokens come from "
                                    "`culvert token create`");
}

// The socket has a folder to itself, which a container can mount and keep across restarts.
static bool default_place(struct address *place)
{
    char folder[PATH_MAX];
    default_socket(&serve_command, folder, place);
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
    return true;
}

static bool find_upstream(const struct serve_options *chosen, char servers[SERVER_LIST_BYTES])
{
    struct address upstream;
    servers_or_usage_error(&serve_command, chosen->upstream, servers);
    for (const char *rest = servers; rest && !address_list_next(&rest, &upstream);)
        for (size_t i = 0; i < chosen->place_count; i++)
            if (strcmp(chosen->places[i].text, upstream.text) == 0)
                usage_error(&serve_command,
                            "%s is this server's own address; give --upstream another's",
                            upstream.text);
    char program[PATH_MAX];
    if (!install_find(GATEWAY_PROGRAM, program) ||
        !credentials_export(chosen->token_file, chosen->insecure))
        return false;
    struct credentials credentials;
    struct problem problem;
    for (const char *rest = servers; rest && !address_list_next(&rest, &upstream);) {
        if (!credentials_find(&upstream, &credentials, &problem)) {
            log_error("cannot use the upstream server at %s: %s", upstream.text, problem.text);
            return false;
        }
    }
    return true;
}

// Better to fail now than to refuse every client.
static bool find_backend(const struct serve_options *chosen, struct backend *backend)
{
    if (chosen->upstream)
        return find_upstream(chosen, backend->upstream);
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

static bool check_tokens(const struct state *state, struct problem *problem)
{
    struct token_store store;
    if (!token_store_read(state, &store, problem))
        return false;
    EVP_PKEY *key = key_is_lost(state, &store, problem) ? NULL : key_load_or_make(state, problem);
    EVP_PKEY_free(key);
    free(store.records);
    if (!key)
        return false;
    if (!store.count)
        log_warn("%s has no tokens yet; `culvert token create NAME` makes one", state->folder);
    return true;
}

// A server with only Unix sockets can do without a state folder.
static bool find_state(const struct serve_options *chosen, struct state *state)
{
    bool needed = false;
    for (size_t i = 0; i < chosen->place_count; i++)
        needed |= chosen->places[i].scheme != SCHEME_UNIX;
    struct problem problem;
    bool located = state_locate(chosen->state, state, &problem);
    if (!needed || (located && check_tokens(state, &problem)))
        return true;
    log_error("%s", problem.text);
    return false;
}

static void close_listeners(struct manager_options *manager)
{
    while (manager->listener_count)
        listener_close(&manager->listeners[--manager->listener_count]);
}

static bool open_listeners(const struct serve_options *chosen, struct manager_options *manager)
{
    for (size_t i = 0; i < chosen->place_count; i++, manager->listener_count++)
        if (!listener_open(&manager->listeners[i], &chosen->places[i], chosen->socket_mode,
                           chosen->insecure))
            return false;
    return !*chosen->metrics.text || metrics_open(&chosen->metrics);
}

static bool read_config(const struct manager_options *manager, const struct serve_options *chosen)
{
    struct problem problem;
    bool read =
        swap_space_open(chosen->swap_bytes, &problem) &&
        (!chosen->cgroup || cgroups_open(chosen->cgroup, chosen->swap_bytes, &problem)) &&
        tenants_open(manager->config, manager->listeners, manager->listener_count, &problem);
    if (!read)
        log_error("%s", problem.text);
    return read;
}

static int serve(char **arguments)
{
    struct serve_options chosen = {.terms = {.grace_ns = -1},
                                   .cache_bytes = DEFAULT_CACHE_BYTES,
                                   .socket_mode = S_IRUSR | S_IWUSR};
    read_options(arguments, &chosen);
    // The flag also binds client's gateways, which read the variable.
    char grace[32];
    snprintf(grace, sizeof grace, "%lldus", chosen.terms.grace_ns / NS_PER_US);
    if (chosen.terms.grace_ns >= 0)
        setenv(settings[SETTING_GRACE].name, grace, true);
    chosen.terms.grace_ns = setting_duration(SETTING_GRACE, 0, LONGEST_GRACE_NS, DEFAULT_GRACE_NS);

    descriptors_tidy(-1);
    struct manager_options manager = {.terms = chosen.terms,
                                      .cache_bytes = chosen.cache_bytes,
                                      .warm_workers = chosen.warm,
                                      .suspend_idle_ns = chosen.suspend_idle_ns,
                                      .config = chosen.config,
                                      .confines = !chosen.unconfined};
    if (!chosen.place_count && !default_place(&chosen.places[chosen.place_count++]))
        return EXIT_FAILURE;
    if (!find_backend(&chosen, &manager.backend))
        return EXIT_FAILURE;
    manager_hold_signals(chosen.config);
    run_folder_relieve(chosen.places[0].text);
    if (!open_listeners(&chosen, &manager) || !find_state(&chosen, &manager.terms.state) ||
        !read_config(&manager, &chosen)) {
        close_listeners(&manager);
        return EXIT_FAILURE;
    }
    for (size_t i = 0; i < manager.listener_count; i++)
        printf("listening on %s%s\n", manager.listeners[i].address.text,
               chosen.sim ? " (simulated driver)" : "");
    metrics_announce();
    fflush(stdout);
    return manager_run(&manager) ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command serve_command = {
    .name = "serve",
    .arguments = "[--listen ADDR]... [--sim | --driver FILE | --upstream ADDR] [--warm N]\n"
                 "        [--config FILE] [--no-confine] [--swap SIZE] [--suspend-idle DURATION]\n"
                 "        [--state DIR] [--grace DURATION] [--cache SIZE] [--token-file FILE] "
                 "[--insecure]\n        [--metrics HOST:PORT] [--socket-mode MODE] [--cgroup DIR]",
    .summary =
        "Offer this machine's GPUs, or another server's. SIGTERM drains it, and SIGINT ends it",
    .options =
        "  --listen ADDR  listen on unix:PATH, tls://HOST:PORT, tcp://HOST:PORT or "
        "vsock:CID:PORT;\n"
        "                 may be repeated. * is any host or CID, and port 0 any free port. All "
        "but\n"
        "                 unix: need a token (default: $XDG_RUNTIME_DIR/culvert/socket, else\n"
        "                 /run/culvert/socket for root and /tmp/culvert-UID/socket for others)\n"
        "  --socket-mode MODE\n"
        "                 who may connect to the Unix sockets, as for chmod (default: 600)\n"
        "  --config FILE  read tenants and their limits from FILE, and again on SIGHUP\n"
        "  --no-confine   let workers do all that the server's user can\n"
        "  --sim          use the simulated driver, which needs no GPU\n"
        "  --driver FILE  load this driver library (default: libcuda.so.1)\n"
        "  --upstream ADDR\n"
        "                 pass every client on to that server, or to one with room from a list\n"
        "  --swap SIZE    set aside this much memory, so that clients can hold more than the GPUs "
        "do\n"
        "  --suspend-idle DURATION\n"
        "                 move a client that makes no call for this long off the GPU, until its "
        "next\n"
        "  --warm N       keep N workers ready, each with a context on the GPU (default: "
        "0)\n" STATE_OPTION "  --grace DURATION\n"
        "                 keep a remote client's state through an outage this long (default: 60s)\n"
        "  --cache SIZE   let each of a tenant's two caches take this much disk (default: 4GiB)\n"
        "  --cgroup DIR   give each tenant a cgroup below this one, which is of version 2\n"
        "  --metrics HOST:PORT\n"
        "                 serve /metrics, /healthz and /readyz there, to anyone, over plain HTTP\n"
        "  --token-file FILE\n"
        "                 read the token for the upstream server from FILE\n"
        "  --insecure     allow tcp:// beyond loopback, and vsock without TLS\n",
    .run = serve,
};
