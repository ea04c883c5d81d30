#include "server/state/gpus.h"

#include <poll.h>
#include <stdio.h>

#include "base/log.h"
#include "server/state/clients.h"
#include "server/state/gpu_sampler.h"

static char nvml_path[PATH_MAX];
static int wakeup = -1;
static struct sample latest;
static int64_t asked_at; // zero unless a sample is under way
static int64_t wanted_since;

static void take(int descriptor, short events, void *unused);

static void ask(void)
{
    if (wakeup < 0 && (wakeup = sampler_start(nvml_path)) >= 0)
        loop_watch(wakeup, take, NULL);
    if (wakeup < 0) {
        log_once(LOG_WARN, "the server cannot start a thread for NVML; check `ulimit -u` and -n");
    } else if (!asked_at) {
        asked_at = clock_ns();
        sampler_ask();
    }
}

void gpus_start(const struct backend *backend)
{
    snprintf(nvml_path, sizeof nvml_path, "%s", backend->nvml);
}

bool gpus_lists(pid_t worker)
{
    for (size_t i = 0; i < latest.holding_count; i++)
        if (latest.holdings[i].process == worker)
            return true;
    return false;
}

// One worker that is listed proves sight for good, whatever another claims to hold.
static enum sight judge_sight(enum sight before)
{
    if (!latest.survey.count)
        return SIGHT_BLIND;
    enum sight sight = before;
    for (struct client *at = clients_first(); at && sight != SIGHT_CLEAR; at = at->next) {
        const struct ledger_slot *slot = &at->tenant->ledger->slots[at->ledger_slot];
        if (gpus_lists(at->worker))
            sight = SIGHT_CLEAR;
        else if (slot->gpu && slot->changed < latest.survey.taken && !at->account->suspension.state)
            sight = SIGHT_BLIND;
    }
    return sight;
}

static void take(int descriptor, short events, void *unused)
{
    (void)descriptor, (void)events, (void)unused;
    enum sight before = latest.survey.sight;
    if (!sampler_take(&latest))
        return;
    asked_at = 0;
    latest.survey.sight = judge_sight(before);
    loop_wake_by(0); // this may be in the middle of the steps
    if (latest.survey.taken < wanted_since)
        ask();
}

const struct survey *gpus_survey(void)
{
    return &latest.survey;
}

bool gpus_sampled_since(int64_t time)
{
    if (latest.survey.taken && latest.survey.taken >= time)
        return true;
    time = time < clock_ns() ? time : clock_ns();
    wanted_since = time > wanted_since ? time : wanted_since;
    ask();
    return false;
}

void gpus_await(int64_t since, int64_t timeout_ns)
{
    if (gpus_sampled_since(since) || !asked_at)
        return;
    int64_t left = asked_at + timeout_ns - clock_ns();
    struct pollfd ready = {.fd = wakeup, .events = POLLIN};
    if (poll(&ready, 1, left > 0 ? (int)(left / NS_PER_MS) : 0) > 0)
        take(wakeup, EV_READ, NULL);
}

uint64_t gpus_held_on(pid_t worker, unsigned gpu)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < latest.holding_count; i++)
        if (latest.holdings[i].process == worker && latest.holdings[i].gpu == gpu)
            bytes += latest.holdings[i].bytes;
    return bytes;
}

uint64_t gpus_held(pid_t worker)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < latest.holding_count; i++)
        if (latest.holdings[i].process == worker)
            bytes += latest.holdings[i].bytes;
    return bytes;
}
