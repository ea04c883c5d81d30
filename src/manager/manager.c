#include "manager/manager.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "confine/support.h"
#include "manager/admission.h"
#include "manager/control.h"
#include "manager/gateways.h"
#include "manager/gpus.h"
#include "manager/lobby.h"
#include "manager/metrics.h"
#include "manager/run_folder.h"
#include "manager/suspension.h"
#include "manager/turns.h"
#include "manager/users.h"
#include "manager/warm.h"

_Static_assert(LISTENER_LIMIT + LOBBY_SEATS + ARRIVAL_LIMIT + WARM_LIMIT + CONTROL_SEATS +
                       METRICS_WATCHES + 8 <=
                   WATCH_LIMIT,
               "one wait covers all");

static enum {
    SERVING,
    DRAINING,
    LEAVING, // and its clients go on
    ENDING
} course;

static sigset_t held_signals;
static bool is_private;

void manager_hold_signals(bool reloads)
{
    if (reloads)
        signal(SIGHUP, SIG_DFL);
    sigemptyset(&held_signals);
    sigaddset(&held_signals, SIGCHLD);
    sigaddset(&held_signals, SIGINT);
    sigaddset(&held_signals, SIGTERM);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) // else under nohup
        sigaddset(&held_signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &held_signals, NULL);
    signal(SIGCHLD, SIG_DFL); // if it were ignored, workers' statuses would be lost
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

bool manager_is_private(void)
{
    return is_private;
}

bool manager_is_draining(void)
{
    return course == DRAINING;
}

static void reload(const struct manager_options *options)
{
    struct problem problem;
    if (!tenants_reload(&problem)) {
        log_error("the config stays as it was: %s", problem.text);
        return;
    }
    // Running jobs and warm workers have the devices that their tenants had.
    for (struct client *at = clients_first(); at; at = at->next)
        at->job = 0;
    warm_close();
    warm_open(course == SERVING ? options->warm_workers : 0);
    dprintf(STDOUT_FILENO, "reloaded the config\n");
}

static void start_draining(void)
{
    course = DRAINING;
    warm_close();
    warm_open(0);
    run_folder_mark_draining();
    if (clients_count(NULL))
        dprintf(STDOUT_FILENO,
                "draining: waiting for %zu client%s; SIGTERM again leaves them running, and SIGINT "
                "ends them\n",
                clients_count(NULL), clients_count(NULL) == 1 ? "" : "s");
}

static void take_signals(const struct manager_options *options, int signals)
{
    struct signalfd_siginfo received;
    while (course < LEAVING && read(signals, &received, sizeof received) == sizeof received) {
        if (received.ssi_signo == SIGHUP && options->config)
            reload(options);
        else if (received.ssi_signo == SIGTERM && course == DRAINING)
            course = LEAVING;
        else if (received.ssi_signo == SIGTERM && !options->private_to)
            start_draining();
        else if (received.ssi_signo != SIGCHLD)
            course = ENDING;
    }
    workers_reap();
}

static bool goes_on(void)
{
    if (course == SERVING)
        return users_remain() || workers_alive() || !lobby_is_empty();
    return course == DRAINING && clients_count(NULL);
}

static bool wait_for(struct watch *watch)
{
    int64_t left = watch->deadline - clock_ns();
    struct timespec timeout = {0};
    if (left > 0)
        timeout = (struct timespec){left / NS_PER_S, left % NS_PER_S};
    if (ppoll(watch->entries, watch->count, watch->deadline == NEVER ? NULL : &timeout, NULL) < 0 &&
        errno != EINTR) {
        log_error("the server cannot wait for clients: %s", strerror(errno));
        return false;
    }
    return true;
}

static bool serve(const struct manager_options *options, int signals)
{
    while (goes_on()) {
        struct watch watch = {.deadline = NEVER};
        watch_descriptor(&watch, signals);
        for (size_t i = 0; lobby_is_accepting() && i < options->listener_count; i++)
            watch_descriptor(&watch, options->listeners[i].socket);
        workers_watch(&watch);
        lobby_watch(&watch);
        gateways_watch(&watch);
        warm_watch(&watch);
        suspension_watch(&watch);
        users_watch(&watch);
        turns_watch(&watch);
        quotas_watch(&watch);
        gpus_watch(&watch);
        control_watch(&watch);
        metrics_watch(&watch);
        if (!wait_for(&watch))
            return false;

        if (watch_fired(&watch, signals))
            take_signals(options, signals);
        if (course >= LEAVING)
            break;
        workers_serve();
        gpus_serve(&watch);
        quotas_serve();
        warm_serve(&watch);
        suspension_serve();
        gateways_serve(&watch);
        lobby_serve(&watch);
        users_serve(&watch);
        control_serve(&watch);
        metrics_serve(&watch);
        for (size_t i = 0; i < options->listener_count; i++)
            if (watch_fired(&watch, options->listeners[i].socket))
                lobby_accept(&options->listeners[i]);
        turns_serve(&watch);
    }
    return true;
}

bool manager_run(struct manager_options *options)
{
    bool served = false;
    is_private = options->private_to;
    int signals = signalfd(-1, &held_signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0) {
        log_error("the server cannot receive signals: %s; raise `ulimit -n`", strerror(errno));
    } else if (workers_open(&options->backend)) {
        if (!options->private_to)
            run_folder_open(options->listeners[0].address.text);
        if (options->confines && !*options->backend.upstream)
            confine_report();
        clients_open(&(struct confinement){options->confines, options->terms.state});
        clients_take_over();
        gpus_start(&options->backend);
        lobby_open(admit);
        suspension_open(options->suspend_idle_ns);
        gateways_open(&options->terms, admit);
        warm_open(options->warm_workers);
        if (options->private_to)
            users_open(options->private_to, options->listeners[0].address.place.sun_path);
        served = serve(options, signals);
    }
    for (size_t i = 0; i < options->listener_count; i++)
        listener_close(&options->listeners[i]);
    turns_close();
    lobby_close();
    control_close();
    metrics_close();
    gateways_close();
    warm_close();
    if (course != LEAVING)
        workers_close();
    run_folder_close(course == LEAVING);
    return served;
}
