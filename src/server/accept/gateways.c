#include "server/accept/gateways.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/pending.h"
#include "os/socket.h"
#include "server/accept/admission.h"
#include "server/state/workers.h"

#define UNIDENTIFIED_LIMIT 128 // gateways whose client has not proved itself
#define STARTING_LIMIT 1024    // those, and the ones that have yet to pass on a hello
#define TENANTS_STARTING_LIMIT 256

struct gateway {
    struct pending pending; // it is known once `origin` has come
    pid_t pid;
    struct peer peer;
    const char *entrance;
    struct origin origin;
};

static struct handover handover;

// Returns whether the gateway may go on.
static bool send_terms(struct gateway *gateway)
{
    struct gateway_terms terms = {.outcome = OUTCOME_FINAL};
    struct origin origin = gateway->origin;
    struct tenant *tenant = admission_tenant(&origin, &terms.refusal);
    if (tenant && gateways_without_worker(tenant) >= TENANTS_STARTING_LIMIT) {
        problem_set(&terms.refusal,
                    "%s has %d connections there that are starting or ending; try again",
                    tenant->name, TENANTS_STARTING_LIMIT);
        terms.outcome = OUTCOME_TRY_AGAIN;
        tenant = NULL;
    }
    if (tenant) {
        terms.account = terms_for(tenant, &(enum cache_kind){CACHE_MODULES});
        terms.account.is_gateway = true;
        gateway_note_origin(gateway->pid, tenant, &origin);
    }
    int socket = gateway->pending.socket;
    return socket_send(socket, &terms, sizeof terms, tenant ? tenant->ledger_file : -1) && tenant &&
           socket_send(socket, "", 1, tenant->log.ends[1]);
}

// Each record comes in one piece. Returns whether more is to come.
static bool hear(void *record)
{
    struct gateway *gateway = record;
    struct origin *origin = &gateway->origin;
    if (!gateway->pending.is_known) {
        if (!socket_receive(gateway->pending.socket, origin, sizeof *origin, NULL))
            return errno == EAGAIN;
        origin->tenant[sizeof origin->tenant - 1] = '\0';
        origin->token_id[sizeof origin->token_id - 1] = '\0';
        memcpy(origin->address, gateway->peer.text, sizeof origin->address);
        snprintf(origin->entrance, sizeof origin->entrance, "%s", gateway->entrance);
        origin->container = gateway->peer.container;
        origin->gateway = gateway->pid;
        return gateway->pending.is_known = send_terms(gateway);
    }
    struct hello hello;
    int socket;
    bool whole = socket_receive(gateway->pending.socket, &hello, sizeof hello, &socket);
    if (socket < 0)
        return !whole && errno == EAGAIN;
    if (whole && hello_is_valid(&hello))
        admit(socket, &hello, origin);
    close(socket);
    return false;
}

static void end(void *record, enum pending_end why)
{
    const struct gateway *gateway = record;
    if (why == PENDING_EXPIRED)
        log_warn("refused %s: it fell silent before it had sent a hello", gateway->peer.text);
    if (why == PENDING_DISPLACED)
        log_once(LOG_WARN, "dropping connections such as that of %s: too many are unidentified",
                 gateway->peer.text);
    if (why != PENDING_DONE)
        worker_kill(gateway->pid);
    close(gateway->pending.socket);
}

static struct pending_table gateways = {UNIDENTIFIED_LIMIT, hear, .end = end};

void gateways_open(const struct session_terms *terms)
{
    handover.terms = *terms;
    gateways.loop = loop;
}

void gateways_close(void)
{
    for (const struct pending *at = gateways.oldest; at; at = at->next)
        worker_kill(((const struct gateway *)at)->pid);
    pending_end_all(&gateways);
}

static void start_session(int socket, const struct preface *preface, const struct peer *peer,
                          const char *entrance)
{
    struct idle_worker started;
    char problem[512] = "too many clients are arriving; try again";
    if (gateways.count == STARTING_LIMIT || !gateway_start(&started, problem, sizeof problem)) {
        log_warn("refused %s: %s", peer->text, problem);
        stream_refuse(socket, OUTCOME_TRY_AGAIN, "it cannot start a gateway; see the server's log");
        return;
    }
    handover.preface = *preface;
    handover.peer = *peer;
    fcntl(started.channel, F_SETFL, O_NONBLOCK);
    socket_send(started.channel, &handover, sizeof handover, socket);
    // A gateway keeps its own time, so this catches only one that is stuck.
    int64_t deadline = clock_ns() + 2 * greeting_timeout_ns() + 10 * NS_PER_S;
    struct gateway gateway = {{started.channel, peer->source, deadline, .events = EV_READ},
                              started.pid,
                              *peer,
                              .entrance = entrance};
    pending_add(&gateways, &gateway, sizeof gateway);
}

void gateways_route(int socket, const struct preface *preface, const struct peer *peer,
                    const char *entrance)
{
    if (!(preface->flags & PREFACE_JOINS)) {
        start_session(socket, preface, peer, entrance);
        return;
    }
    int error = join_socket_pass(preface, socket);
    if (error == ECONNREFUSED) {
        log_info("refused %s: its session has ended", peer->text);
        stream_refuse(socket, OUTCOME_FINAL, "the server no longer has the session; see its log");
    } else if (error) {
        stream_refuse(socket, OUTCOME_TRY_AGAIN, "it cannot reach the session: %s; try again",
                      strerror(error));
    }
}
