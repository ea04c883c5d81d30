#include "manager/control.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "access/crowd.h"
#include "manager/control_view.h"
#include "manager/placement.h"
#include "manager/suspension.h"

#define ACTION_PATIENCE_S 300 // a suspension copies all of a client's GPU memory
#define ANSWER_POLL_NS (20 * NS_PER_MS)
#define READER_PATIENCE_NS (10 * NS_PER_S)

struct asker {
    int socket;
    struct viewer viewer;
    struct inquiry inquiry;
    struct applicant applicant;
    int64_t asked;
    int64_t deadline;
    uint32_t ticket;
    struct answer *answer; // NULL until it is ready
    size_t sent;
};

static struct asker askers[CONTROL_SEATS]; // the oldest first
static size_t asker_count;

static void dismiss(size_t seat)
{
    close(askers[seat].socket);
    free(askers[seat].answer);
    asker_count--;
    memmove(&askers[seat], &askers[seat + 1], (asker_count - seat) * sizeof *askers);
}

void control_close(void)
{
    while (asker_count)
        dismiss(asker_count - 1);
}

// An answer with no rows fits in the socket's buffer. These return whether the asker stays.
static bool conclude(const struct asker *asker, const struct answer *answer)
{
    send(asker->socket, answer, sizeof *answer, MSG_DONTWAIT | MSG_NOSIGNAL);
    return false;
}

static bool succeed(const struct asker *asker)
{
    return conclude(asker, &(struct answer){.version = INQUIRY_VERSION});
}

__attribute__((format(printf, 2, 3))) static bool refuse(const struct asker *asker,
                                                         const char *format, ...)
{
    struct answer answer = {.version = INQUIRY_VERSION};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(answer.refusal, sizeof answer.refusal, format, arguments);
    va_end(arguments);
    return conclude(asker, &answer);
}

static bool is_query(const struct asker *asker)
{
    return asker->inquiry.verb == VERB_LIST || asker->inquiry.verb == VERB_ROOM ||
           verb_is_for_placement(asker->inquiry.verb);
}

static struct client *subject_of(const struct asker *asker)
{
    struct client *client = client_find((pid_t)asker->inquiry.client);
    return client && viewer_sees(&asker->viewer, client) ? client : NULL;
}

static bool begin_action(struct asker *asker)
{
    struct client *client = subject_of(asker);
    if (!client) // another tenant's gets the same words
        return refuse(asker, "no client has the ID %u%s; `culvert ps` lists them",
                      asker->inquiry.client, asker->viewer.is_operator ? "" : " in your tenant");
    uint32_t verb = asker->inquiry.verb;
    if (verb == VERB_KILL)
        client_end(client, "%s asked for that with `culvert kill`", asker->viewer.tenant->name);
    else
        asker->ticket = suspension_ask(client, verb == VERB_RESUME ? ORDER_RESUME
                                               : verb == VERB_HOLD ? ORDER_HOLD
                                                                   : ORDER_SUSPEND);
    asker->deadline = asker->asked + ACTION_PATIENCE_S * NS_PER_S;
    return true;
}

static bool await_action(const struct asker *asker)
{
    const struct client *client = subject_of(asker);
    uint32_t id = asker->inquiry.client;
    uint32_t verb = asker->inquiry.verb;
    if (!client)
        return verb == VERB_KILL
                   ? succeed(asker)
                   : refuse(asker, "client %u has ended meanwhile; see the server's log", id);
    const char *reason = "";
    enum suspension_outcome outcome =
        verb == VERB_KILL ? SUSPENSION_PENDING : suspension_outcome(client, asker->ticket, &reason);
    if (outcome == SUSPENSION_DONE)
        return succeed(asker);
    if (outcome == SUSPENSION_REFUSED)
        return refuse(asker, "client %u cannot be %s: %s", id,
                      verb == VERB_RESUME ? "resumed" : "suspended", reason);
    return clock_ns() < asker->deadline ||
           refuse(asker,
                  "client %u is still %s after %d s; the order stands, so watch `culvert ps`", id,
                  verb == VERB_KILL ? "alive" : activity_name(suspension_view(client).activity),
                  ACTION_PATIENCE_S);
}

static bool send_more(struct asker *asker)
{
    size_t size = answer_size(asker->answer);
    ssize_t sent = send(asker->socket, (char *)asker->answer + asker->sent, size - asker->sent,
                        MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR)
        return false;
    asker->sent += sent > 0 ? (size_t)sent : 0;
    return asker->sent < size && clock_ns() < asker->deadline;
}

static bool make_offer(const struct asker *asker)
{
    // A job that is here must hear so soon, and a claim follows an offer, whose survey will do.
    if (asker->inquiry.verb == VERB_OFFER &&
        placement_presence(&asker->applicant) != JOB_RUNS_HERE && !view_is_ready(asker->asked))
        return true;
    struct offer_answer answer =
        placement_answer(&asker->applicant, (enum verb)asker->inquiry.verb);
    send(asker->socket, &answer, sizeof answer, MSG_DONTWAIT | MSG_NOSIGNAL);
    return false;
}

static bool attend(struct asker *asker)
{
    if (verb_is_for_placement(asker->inquiry.verb))
        return make_offer(asker);
    if (!is_query(asker))
        return await_action(asker);
    if (!asker->answer) {
        if (!view_is_ready(asker->asked))
            return true;
        if (!(asker->answer = view_compose(&asker->viewer, asker->inquiry.verb == VERB_LIST)))
            return refuse(asker, "the server is out of memory; try again later");
        asker->deadline = clock_ns() + READER_PATIENCE_NS;
    }
    return send_more(asker);
}

static void make_room(void)
{
    uint64_t sources[CONTROL_SEATS];
    for (size_t i = 0; i < asker_count; i++)
        sources[i] = (uintptr_t)askers[i].viewer.tenant;
    size_t seat = crowd_pick(sources, asker_count);
    if (!askers[seat].answer && !verb_is_for_placement(askers[seat].inquiry.verb))
        refuse(&askers[seat], "too many commands are waiting for the server; see `culvert ps` for "
                              "the outcome of this one");
    dismiss(seat);
}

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

void control_admit(int socket, const struct hello *hello, const struct origin *origin,
                   const struct tenant *tenant, bool is_operator)
{
    if (!is_understood(socket, &hello->inquiry))
        return;
    bool only_party = hello->inquiry.flags & INQUIRY_OWN_PARTY;
    struct asker asker = {.socket = fcntl(socket, F_DUPFD_CLOEXEC, 0),
                          .viewer = {tenant, is_operator && !only_party, only_party, origin->party},
                          .inquiry = hello->inquiry,
                          .applicant = {tenant, *origin, hello_number(hello, SETTING_JOB),
                                        hello_number(hello, SETTING_MEMORY)},
                          .asked = clock_ns()};
    if (asker.socket < 0) {
        greeting_refuse(socket, "the server has no file descriptors left; raise its `ulimit -n`");
        return;
    }
    asker.deadline = view_due(asker.asked);
    if (!greeting_admit(socket, -1) || !(is_query(&asker) || begin_action(&asker)) ||
        !attend(&asker)) {
        close(asker.socket);
        free(asker.answer);
        return;
    }
    if (asker_count == CONTROL_SEATS)
        make_room();
    askers[asker_count++] = asker;
}

// An asker has nothing more to say, so until its answer is ready only its leaving is of interest.
void control_watch(struct watch *watch)
{
    for (size_t i = 0; i < asker_count; i++) {
        watch_descriptor(watch, askers[i].socket);
        watch->entries[watch->count - 1].events = askers[i].answer ? POLLOUT : 0;
        watch_until(watch, askers[i].deadline);
        // A worker's answer wakes nobody, and may have come since the last look.
        if (askers[i].ticket)
            watch_until(watch, clock_ns() + ANSWER_POLL_NS);
    }
}

static bool has_left(const struct watch *watch, const struct asker *asker)
{
    return watch_fired(watch, asker->socket) &&
           poll(&(struct pollfd){asker->socket, 0, 0}, 1, 0) > 0;
}

void control_serve(const struct watch *watch)
{
    for (size_t seat = 0; seat < asker_count;) {
        if (!has_left(watch, &askers[seat]) && attend(&askers[seat]))
            seat++;
        else
            dismiss(seat);
    }
}
