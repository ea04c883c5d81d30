#include "net/link/link_state.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/clock.h"
#include "os/thread.h"

#define LONGEST_GRACE_NS (NEVER / 4) // so that sums of times cannot overflow
#define SHORTEST_PING_NS (50 * NS_PER_MS)
#define SILENT_PINGS 5

static void set_grace(struct link_state *link_state, int64_t grace_ns)
{
    link_state->options.grace_ns = grace_ns =
        min_u64(grace_ns < 0 ? 0 : grace_ns, LONGEST_GRACE_NS);
    link_state->ping_ns = max_u64(SHORTEST_PING_NS, min_u64(grace_ns / 10, NS_PER_S));
    link_state->silence_ns = SILENT_PINGS * link_state->ping_ns;
    // An outage may begin one ping after the last sign of life, and redialling takes up to another.
    link_state->outage_ns = max_u64(grace_ns, link_state->silence_ns) + 2 * link_state->ping_ns;
}

bool link_state_open(struct link_state *link_state, const struct link_options *options)
{
    *link_state = (struct link_state){.options = *options};
    if (!wakeup_open(&link_state->wakeup))
        return false;
    link_state->options.bulk_subflows =
        max_u64(1, min_u64(options->bulk_subflows, LINK_SUBFLOW_LIMIT - 1));
    set_grace(link_state, options->grace_ns);
    transfers_open(&link_state->outgoing, true);
    transfers_open(&link_state->incoming, false);
    pthread_mutex_init(&link_state->lock, NULL);
    pthread_cond_init(&link_state->thread_ended, NULL);
    return true;
}

void link_state_close(struct link_state *link_state)
{
    pthread_cond_destroy(&link_state->thread_ended);
    pthread_mutex_destroy(&link_state->lock);
    transfers_close(&link_state->incoming);
    transfers_close(&link_state->outgoing);
    wakeup_close(&link_state->wakeup);
}

void link_state_agree(struct link_state *link_state, const struct greeting *greeting)
{
    link_state->options.bulk_subflows =
        min_u64(link_state->options.bulk_subflows, greeting->bulk_subflows);
    set_grace(link_state, min_u64(link_state->options.grace_ns, greeting->grace_ns));
}

void link_state_fail(struct link_state *link_state, const char *format, ...)
{
    pthread_mutex_lock(&link_state->lock);
    if (!link_state->stopped) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(link_state->failure, sizeof link_state->failure, format, arguments);
        va_end(arguments);
        link_state->stopped = true;
    }
    pthread_mutex_unlock(&link_state->lock);
    wakeup_signal(&link_state->wakeup);
}

void link_state_fail_on_garbage(struct link_state *link_state, const char *what)
{
    link_state_fail(link_state, "the peer broke the protocol with %s", what);
}

void link_state_fail_on_outage(struct link_state *link_state, const char *what_was_lost)
{
    char problem[LINK_PROBLEM_BYTES + 3] = "";
    pthread_mutex_lock(&link_state->lock);
    if (*link_state->dial_problem)
        snprintf(problem, sizeof problem, " (%s)", link_state->dial_problem);
    pthread_mutex_unlock(&link_state->lock);
    link_state_fail(link_state, "%s was lost for %g second%s%s", what_was_lost,
                    (double)link_state->options.grace_ns / NS_PER_S,
                    link_state->options.grace_ns == NS_PER_S ? "" : "s", problem);
}

void link_state_fail_on_memory(struct link_state *link_state)
{
    link_state_fail(link_state, "the gateway ran out of memory");
}

void link_state_start_thread(struct link_state *link_state, const char *name, void *(*run)(void *),
                             void *argument)
{
    pthread_mutex_lock(&link_state->lock);
    link_state->threads++;
    pthread_mutex_unlock(&link_state->lock);
    if (!thread_start(name, run, argument)) {
        link_state_fail(link_state, "the gateway could not start a thread");
        link_state_leave(link_state);
    }
}

void link_state_leave(struct link_state *link_state)
{
    pthread_mutex_lock(&link_state->lock);
    link_state->threads--;
    pthread_cond_signal(&link_state->thread_ended);
    pthread_mutex_unlock(&link_state->lock);
}

void link_state_await_threads(struct link_state *link_state)
{
    pthread_mutex_lock(&link_state->lock);
    while (link_state->threads)
        pthread_cond_wait(&link_state->thread_ended, &link_state->lock);
    pthread_mutex_unlock(&link_state->lock);
}

struct transport *link_state_dial(struct link_state *link_state, unsigned subflow)
{
    char problem[LINK_PROBLEM_BYTES] = "";
    bool final = false;
    struct transport *transport = link_state->options.dial(subflow, problem, &final);
    problem[transport ? 0 : sizeof problem - 1] = '\0';
    pthread_mutex_lock(&link_state->lock);
    memcpy(link_state->dial_problem, problem, sizeof problem);
    pthread_mutex_unlock(&link_state->lock);
    if (!transport && final)
        link_state_fail(link_state, "reconnecting failed: %s", problem);
    return transport;
}
