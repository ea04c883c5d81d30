#include "server/manager.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/log.h"
#include "sandbox/support.h"
#include "server/accept/admission.h"
#include "server/accept/gateways.h"
#include "server/accept/handshakes.h"
#include "server/accept/private_users.h"
#include "server/control/commands.h"
#include "server/control/metrics.h"
#include "server/sharing/host_usage.h"
#include "server/sharing/introductions.h"
#include "server/sharing/placement.h"
#include "server/sharing/quotas.h"
#include "server/sharing/suspension.h"
#include "server/sharing/swap.h"
#include "server/sharing/timeslice.h"
#include "server/sharing/warm.h"
#include "server/state/doorbell.h"
#include "server/state/gpus.h"
#include "server/state/log_queue.h"
#include "server/state/run_folder.h"

static enum {
    SERVING,
    DRAINING,
    LEAVING, // and its clients go on
    ENDING
} course;

static sigset_t held_signals;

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

static void reload(const struct manager_options *options)
{
    struct problem problem;
    if (!tenants_reload(&problem)) {
        log_error("the config stays as it was: %s", problem.text);
        return;
    }
    // Running jobs and warm workers have the devices that their tenants had.
    gpus_forget_jobs();
    warm_close();
    warm_open(course == SERVING ? options->warm_workers : 0);
    announce("reloaded the config\n");
}

static void start_draining(void)
{
    course = DRAINING;
    manager_is_draining = true;
    warm_close();
    warm_open(0);
    run_folder_mark_draining();
    if (clients_count(NULL))
        announce(
            "draining: waiting for %zu client%s; SIGTERM again leaves them running, and SIGINT "
            "ends them\n",
            clients_count(NULL), clients_count(NULL) == 1 ? "" : "s");
}

static void take_signals(int signals, short events, void *argument)
{
    (void)events;
    const struct manager_options *options = argument;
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
        return private_users_remain() || workers_alive() || !handshakes_are_done();
    return course == DRAINING && clients_count(NULL);
}

// Those that may admit, end or suspend clients come before those that plan by them.
static bool serve(void)
{
    for (;;) {
        workers_step();
        private_users_step();
        commands_step();
        metrics_step();
        quotas_step();
        host_usage_step();
        warm_step();
        introductions_step();
        swap_step();
        suspension_step();
        timeslice_step();
        log_queue_step();
        if (!goes_on())
            return true;
        if (!loop_turn())
            return false;
        if (course >= LEAVING)
            return true;
    }
}

bool manager_run(struct manager_options *options)
{
    bool served = false;
    manager_is_private = options->private_to;
    log_queue_open();
    int signals = signalfd(-1, &held_signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0) {
        log_error("the server cannot receive signals: %s; raise `ulimit -n`", strerror(errno));
    } else if (loop_open() && workers_open(&options->backend)) {
        struct event *signalled = loop_watch(signals, take_signals, options);
        on_client_end = placement_note_end;
        if (!options->private_to)
            run_folder_open(options->listeners[0].address.text);
        doorbell_open();
        swap_open(options->listeners[0].address.text);
        if (options->confines && !*options->backend.upstream)
            sandbox_report();
        tenants_set_defaults(options->cache_bytes);
        clients_open(&(struct confinement){options->confines, options->terms.state});
        clients_take_over(worker_adopt);
        gpus_start(&options->backend);
        handshakes_open(options->listeners, options->listener_count);
        suspension_open(options->suspend_idle_ns);
        admission_open(options->confines && !*options->backend.upstream);
        gateways_open(&options->terms);
        warm_open(options->warm_workers);
        if (options->private_to)
            private_users_open(options->private_to, options->listeners[0].address.place.sun_path);
        served = serve();
        event_free(signalled);
    }
    handshakes_close();
    for (size_t i = 0; i < options->listener_count; i++)
        listener_close(&options->listeners[i]);
    timeslice_close();
    commands_close();
    metrics_close();
    gateways_close();
    warm_close();
    if (course != LEAVING)
        workers_close();
    run_folder_close(course == LEAVING);
    log_queue_close();
    return served;
}
