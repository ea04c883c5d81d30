#include "manager/manager.h"

#include <errno.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "manager/gateways.h"
#include "manager/lobby.h"
#include "manager/users.h"
#include "manager/warm.h"

_Static_assert(LISTENER_LIMIT + LOBBY_SEATS + ARRIVAL_LIMIT + WARM_LIMIT + 8 <= WATCH_LIMIT,
               "one wait covers all");

static sigset_t held_signals;

void manager_hold_signals(void)
{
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

static void admit(int socket, const struct hello *hello, const struct origin *origin)
{
    if (hello->service == SERVICE_CUDA && warm_assign(socket, hello, origin))
        return;
    struct idle_worker worker;
    char problem[512];
    if (!worker_start(hello->service, false, &worker, problem, sizeof problem)) {
        log_warn("refused a client: %s", problem);
        greeting_refuse(socket, "%s", problem);
        return;
    }
    if (!worker_assign(worker, socket, hello, origin))
        greeting_refuse(socket, "its worker ended as it started; see the server's log");
    close(worker.channel);
}

// Returns whether one of them asks the manager to stop.
static bool take_signals(int signals)
{
    bool stop = false;
    struct signalfd_siginfo received;
    while (read(signals, &received, sizeof received) == sizeof received)
        stop |= received.ssi_signo != SIGCHLD;
    workers_reap();
    return stop;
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
    while (users_remain() || workers_alive() || !lobby_is_empty()) {
        struct watch watch = {.deadline = NEVER};
        watch_descriptor(&watch, signals);
        for (size_t i = 0; lobby_is_accepting() && i < options->listener_count; i++)
            watch_descriptor(&watch, options->listeners[i].socket);
        lobby_watch(&watch);
        gateways_watch(&watch);
        warm_watch(&watch);
        users_watch(&watch);
        if (!wait_for(&watch))
            return false;

        if (watch_fired(&watch, signals) && take_signals(signals))
            break;
        warm_serve(&watch);
        gateways_serve(&watch);
        lobby_serve(&watch);
        users_serve(&watch);
        for (size_t i = 0; i < options->listener_count; i++)
            if (watch_fired(&watch, options->listeners[i].socket))
                lobby_accept(&options->listeners[i]);
    }
    return true;
}

bool manager_run(struct manager_options *options)
{
    bool served = false;
    int signals = signalfd(-1, &held_signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0) {
        log_error("the server cannot receive signals: %s; raise `ulimit -n`", strerror(errno));
    } else if (workers_open(&options->backend)) {
        lobby_open(admit);
        gateways_open(&options->terms, admit);
        warm_open(options->warm_workers);
        if (options->private_to)
            users_open(options->private_to, options->listeners[0].address.place.sun_path);
        served = serve(options, signals);
    }
    for (size_t i = 0; i < options->listener_count; i++)
        listener_close(&options->listeners[i]);
    lobby_close();
    gateways_close();
    warm_close();
    workers_close();
    return served;
}
