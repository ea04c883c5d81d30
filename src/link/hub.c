#include "link/hub.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/thread.h"

#define LONGEST_GRACE_NS (NEVER / 4) // so that sums of times cannot overflow
#define SHORTEST_PING_NS (50 * NS_PER_MS)
#define SILENT_PINGS 5

static void set_grace(struct hub *hub, int64_t grace_ns)
{
    hub->options.grace_ns = grace_ns = smaller(grace_ns < 0 ? 0 : grace_ns, LONGEST_GRACE_NS);
    hub->ping_ns = larger(SHORTEST_PING_NS, smaller(grace_ns / 10, NS_PER_S));
    hub->silence_ns = SILENT_PINGS * hub->ping_ns;
    // An outage may begin one ping after the last sign of life, and redialling takes up to another.
    hub->outage_ns = larger(grace_ns, hub->silence_ns) + 2 * hub->ping_ns;
}

bool hub_open(struct hub *hub, const struct link_options *options)
{
    *hub = (struct hub){.options = *options};
    if (!bell_open(&hub->bell))
        return false;
    hub->options.bulk_strands = larger(1, smaller(options->bulk_strands, LINK_STRAND_LIMIT - 1));
    set_grace(hub, options->grace_ns);
    transfers_open(&hub->outgoing, true);
    transfers_open(&hub->incoming, false);
    pthread_mutex_init(&hub->lock, NULL);
    pthread_cond_init(&hub->thread_ended, NULL);
    return true;
}

void hub_close(struct hub *hub)
{
    pthread_cond_destroy(&hub->thread_ended);
    pthread_mutex_destroy(&hub->lock);
    transfers_close(&hub->incoming);
    transfers_close(&hub->outgoing);
    bell_close(&hub->bell);
}

void hub_agree(struct hub *hub, const struct greeting *greeting)
{
    hub->options.bulk_strands = smaller(hub->options.bulk_strands, greeting->bulk_strands);
    set_grace(hub, smaller(hub->options.grace_ns, greeting->grace_ns));
}

void hub_fail(struct hub *hub, const char *format, ...)
{
    pthread_mutex_lock(&hub->lock);
    if (!hub->stopped) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(hub->failure, sizeof hub->failure, format, arguments);
        va_end(arguments);
        hub->stopped = true;
    }
    pthread_mutex_unlock(&hub->lock);
    bell_ring(&hub->bell);
}

void hub_fail_on_garbage(struct hub *hub, const char *what)
{
    hub_fail(hub, "the peer broke the protocol with %s", what);
}

void hub_fail_on_outage(struct hub *hub, const char *what_was_lost)
{
    char problem[LINK_PROBLEM_BYTES + 3] = "";
    pthread_mutex_lock(&hub->lock);
    if (*hub->dial_problem)
        snprintf(problem, sizeof problem, " (%s)", hub->dial_problem);
    pthread_mutex_unlock(&hub->lock);
    hub_fail(hub, "%s was lost for %g second%s%s", what_was_lost,
             (double)hub->options.grace_ns / NS_PER_S, hub->options.grace_ns == NS_PER_S ? "" : "s",
             problem);
}

void hub_fail_on_memory(struct hub *hub)
{
    hub_fail(hub, "the gateway ran out of memory");
}

void hub_start_thread(struct hub *hub, const char *name, void *(*run)(void *), void *argument)
{
    pthread_mutex_lock(&hub->lock);
    hub->threads++;
    pthread_mutex_unlock(&hub->lock);
    if (!thread_start(name, run, argument)) {
        hub_fail(hub, "the gateway could not start a thread");
        hub_leave(hub);
    }
}

void hub_leave(struct hub *hub)
{
    pthread_mutex_lock(&hub->lock);
    hub->threads--;
    pthread_cond_signal(&hub->thread_ended);
    pthread_mutex_unlock(&hub->lock);
}

void hub_await_threads(struct hub *hub)
{
    pthread_mutex_lock(&hub->lock);
    while (hub->threads)
        pthread_cond_wait(&hub->thread_ended, &hub->lock);
    pthread_mutex_unlock(&hub->lock);
}

struct conduit *hub_dial(struct hub *hub, unsigned strand)
{
    char problem[LINK_PROBLEM_BYTES] = "";
    bool final = false;
    struct conduit *conduit = hub->options.dial(strand, problem, &final);
    problem[conduit ? 0 : sizeof problem - 1] = '\0';
    pthread_mutex_lock(&hub->lock);
    memcpy(hub->dial_problem, problem, sizeof problem);
    pthread_mutex_unlock(&hub->lock);
    if (!conduit && final)
        hub_fail(hub, "reconnecting failed: %s", problem);
    return conduit;
}
