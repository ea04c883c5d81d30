#include "server/control/commands.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "net/auth/pending.h"
#include "server/control/view.h"
#include "server/sharing/placement.h"
#include "server/sharing/suspension.h"
#include "server/state/loop.h"
#include "server/state/workers.h"

#define ACTION_TIMEOUT_S 300 // a suspension copies all of a client's GPU memory
#define ANSWER_POLL_NS (20 * NS_PER_MS)
#define READER_TIMEOUT_NS (10 * NS_PER_S)

#define INQUIRER_LIMIT 128 // whose answer is not ready, or not read

struct inquirer {
    struct pending pending;
    struct viewer viewer;
    struct inquiry inquiry;
    struct applicant applicant;
    int64_t asked;
    uint32_t serial;
    struct answer *answer; // NULL until it is ready
    size_t sent;
};

// An answer with no rows fits in the socket's buffer. These return whether the inquirer stays.
static bool conclude(const struct inquirer *inquirer, const struct answer *answer)
{
    send(inquirer->pending.socket, answer, sizeof *answer, MSG_DONTWAIT | MSG_NOSIGNAL);
    return false;
}

static bool succeed(const struct inquirer *inquirer)
{
    return conclude(inquirer, &(struct answer){.version = INQUIRY_VERSION});
}

__attribute__((format(printf, 2, 3))) static bool refuse(const struct inquirer *inquirer,
                                                         const char *format, ...)
{
    struct answer answer = {.version = INQUIRY_VERSION};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(answer.refusal, sizeof answer.refusal, format, arguments);
    va_end(arguments);
    return conclude(inquirer, &answer);
}

static bool is_query(const struct inquirer *inquirer)
{
    return inquirer->inquiry.verb == VERB_LIST || inquirer->inquiry.verb == VERB_ROOM ||
           verb_is_for_placement(inquirer->inquiry.verb);
}

static struct client *subject_of(const struct inquirer *inquirer)
{
    struct client *client = client_find((pid_t)inquirer->inquiry.client);
    return client && viewer_sees(&inquirer->viewer, client) ? client : NULL;
}

static bool begin_action(struct inquirer *inquirer)
{
    struct client *client = subject_of(inquirer);
    if (!client) // another tenant's gets the same words
        return refuse(inquirer, "no client has the ID %u%s; `culvert ps` lists them",
                      inquirer->inquiry.client,
                      inquirer->viewer.is_operator ? "" : " in your tenant");
    uint32_t verb = inquirer->inquiry.verb;
    if (verb == VERB_KILL)
        client_end(client, "%s asked for that with `culvert kill`", inquirer->viewer.tenant->name);
    else
        inquirer->serial = suspension_ask(client, verb == VERB_RESUME ? ORDER_RESUME
                                                  : verb == VERB_HOLD ? ORDER_HOLD
                                                                      : ORDER_SUSPEND);
    inquirer->pending.deadline = inquirer->asked + ACTION_TIMEOUT_S * NS_PER_S;
    return true;
}

static bool await_action(const struct inquirer *inquirer)
{
    const struct client *client = subject_of(inquirer);
    uint32_t id = inquirer->inquiry.client;
    uint32_t verb = inquirer->inquiry.verb;
    if (!client)
        return verb == VERB_KILL
                   ? succeed(inquirer)
                   : refuse(inquirer, "client %u has ended meanwhile; see the server's log", id);
    const char *reason = "";
    enum suspension_outcome outcome = verb == VERB_KILL
                                          ? SUSPENSION_PENDING
                                          : suspension_outcome(client, inquirer->serial, &reason);
    if (outcome == SUSPENSION_DONE)
        return succeed(inquirer);
    if (outcome == SUSPENSION_REFUSED)
        return refuse(inquirer, "client %u cannot be %s: %s", id,
                      verb == VERB_RESUME ? "resumed" : "suspended", reason);
    return clock_ns() < inquirer->pending.deadline ||
           refuse(inquirer,
                  "client %u is still %s after %d s; the order stands, so watch `culvert ps`", id,
                  verb == VERB_KILL ? "alive" : activity_name(suspension_view(client).activity),
                  ACTION_TIMEOUT_S);
}

static bool send_more(struct inquirer *inquirer)
{
    size_t size = answer_size(inquirer->answer);
    ssize_t sent = send(inquirer->pending.socket, (char *)inquirer->answer + inquirer->sent,
                        size - inquirer->sent, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        return false;
    inquirer->sent += sent > 0 ? (size_t)sent : 0;
    return inquirer->sent < size;
}

static bool make_offer(const struct inquirer *inquirer)
{
    // A job that is here must hear so soon, and a claim follows an offer, whose survey will do.
    if (inquirer->inquiry.verb == VERB_OFFER &&
        placement_presence(&inquirer->applicant) != JOB_RUNS_HERE &&
        !view_is_ready(inquirer->asked))
        return true;
    struct offer_answer answer =
        placement_answer(&inquirer->applicant, (enum verb)inquirer->inquiry.verb);
    send(inquirer->pending.socket, &answer, sizeof answer, MSG_DONTWAIT | MSG_NOSIGNAL);
    return false;
}

// An inquirer has nothing more to say, so until its answer is ready only its leaving is of
// interest.
static bool attend(void *record)
{
    struct inquirer *inquirer = record;
    if (poll(&(struct pollfd){inquirer->pending.socket, POLLRDHUP, 0}, 1, 0) > 0)
        return false;
    if (inquirer->serial) // a worker's answer wakes nobody
        loop_wake_by(clock_ns() + ANSWER_POLL_NS);
    if (verb_is_for_placement(inquirer->inquiry.verb))
        return make_offer(inquirer);
    if (!is_query(inquirer))
        return await_action(inquirer);
    if (!inquirer->answer) {
        if (!view_is_ready(inquirer->asked))
            return true;
        if (!(inquirer->answer =
                  view_compose(&inquirer->viewer, inquirer->inquiry.verb == VERB_LIST)))
            return refuse(inquirer, "the server is out of memory; try again later");
        inquirer->pending.deadline = clock_ns() + READER_TIMEOUT_NS;
        inquirer->pending.events = EV_WRITE;
    }
    return send_more(inquirer);
}

static void end(void *record, enum pending_end why)
{
    struct inquirer *inquirer = record;
    if (why == PENDING_DISPLACED && !inquirer->answer &&
        !verb_is_for_placement(inquirer->inquiry.verb))
        refuse(inquirer, "too many commands are waiting for the server; see `culvert ps` for the "
                         "outcome of this one");
    close(inquirer->pending.socket);
    free(inquirer->answer);
}

static struct pending_table inquirers = {INQUIRER_LIMIT, attend, .end = end};

static bool is_understood(int socket, const struct inquiry *inquiry)
{
    if (inquiry->version != INQUIRY_VERSION)
        greeting_refuse(socket,
                        "the server speaks control version %u and the client version %u; use the "
                        "same release of culvert on both sides",
                        INQUIRY_VERSION, inquiry->version);
    else if (inquiry->verb < VERB_LIST || inquiry->verb > VERB_CLAIM ||
             inquiry->flags & ~(uint32_t)INQUIRY_OWN_PARTY)
        greeting_refuse(socket, "the server does not know this command; use the same release of "
                                "culvert on both sides");
    else
        return true;
    return false;
}

void commands_admit(int socket, const struct hello *hello, const struct origin *origin,
                    const struct tenant *tenant)
{
    if (!is_understood(socket, &hello->inquiry))
        return;
    bool only_party = hello->inquiry.flags & INQUIRY_OWN_PARTY;
    struct inquirer inquirer = {
        .pending = {fcntl(socket, F_DUPFD_CLOEXEC, 0), (uintptr_t)tenant, .events = EV_CLOSED},
        .viewer = {tenant, origin->is_operator && !only_party, only_party, origin->party},
        .inquiry = hello->inquiry,
        .applicant = {tenant, *origin, hello_number(hello, SETTING_JOB),
                      hello_number(hello, SETTING_MEMORY)},
        .asked = clock_ns()};
    if (inquirer.pending.socket < 0) {
        greeting_refuse(socket, "the server has no file descriptors left; raise its `ulimit -n`");
        return;
    }
    inquirer.pending.deadline = view_due(inquirer.asked);
    inquirers.loop = loop;
    if (greeting_admit(socket, -1) && (is_query(&inquirer) || begin_action(&inquirer)) &&
        attend(&inquirer))
        pending_add(&inquirers, &inquirer, sizeof inquirer);
    else
        end(&inquirer, PENDING_DONE);
}

void commands_step(void)
{
    pending_serve_all(&inquirers);
}

void commands_close(void)
{
    pending_end_all(&inquirers);
}
