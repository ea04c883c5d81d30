#include <errno.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/handover.h"
#include "net/auth/key.h"
#include "net/auth/tls.h"
#include "net/gateway/common/roles.h"
#include "net/gateway/server_side/handshake.h"
#include "net/gateway/server_side/joins.h"
#include "net/gateway/server_side/token_checker.h"
#include "os/socket.h"
#include "sandbox/sandbox.h"

#define MANAGER_TIMEOUT_S 30

static struct handover handover;
static struct origin origin;
static struct gateway_terms terms;
static int checker = -1;

static bool start_tls(int socket)
{
    struct problem problem = {"it has no state folder; start it with --state"};
    const struct state *state = &handover.terms.state;
    EVP_PKEY *key = *state->folder ? key_load(state, &problem) : NULL;
    bool started = key && tls_be_server(key, &problem);
    if (!started) {
        log_warn("refused %s: %s", handover.peer.text, problem.text);
        stream_refuse(socket, OUTCOME_FINAL, "it has no usable key for TLS; see the server's log");
    }
    return started;
}

static bool await_proof(struct handshake *handshake)
{
    enum hearing hearing;
    while ((hearing = handshake_hear(handshake)) == HEARING_WAITS) {
        int64_t left = handshake->deadline - clock_ns();
        poll(&(struct pollfd){handshake->transport->socket, POLLIN, 0}, 1,
             left > 0 ? (int)(left / NS_PER_MS) + 1 : 0);
    }
    return hearing == HEARING_DONE;
}

static bool refuse(struct handshake *handshake, const char *cause, const char *refusal)
{
    handshake_refuse(handshake, OUTCOME_FINAL, cause, refusal);
    return false;
}

static bool check_token(struct handshake *handshake)
{
    static const uint8_t none[SECRET_BYTES];
    if (memcmp(handshake->said.proof.secret, none, sizeof none) == 0)
        return refuse(handshake, "it has no token",
                      "it needs a token; run `culvert token create NAME` at the server, and put "
                      "the result in CULVERT_TOKEN");
    struct token_verdict verdict = token_check(checker, handshake->said.proof.secret);
    memcpy(origin.token_id, verdict.id, sizeof origin.token_id);
    memcpy(origin.tenant, verdict.tenant, sizeof origin.tenant);
    origin.token_memory = verdict.memory;
    return !*verdict.refusal || refuse(handshake, verdict.cause.text, verdict.refusal);
}

// The permissions of a Unix socket have already decided who may connect to it.
static bool needs_token(void)
{
    return handover.peer.user == UNKNOWN_USER || handover.preface.flags & PREFACE_TLS;
}

static bool identify(struct handshake *handshake)
{
    if (!needs_token())
        snprintf(origin.tenant, sizeof origin.tenant, LOCAL_TENANT_FORMAT, handover.peer.user);
    else if (!check_token(handshake))
        return false;
    memcpy(origin.address, handover.peer.text, sizeof origin.address);
    origin.pid = (pid_t)handshake->said.proof.pid;
    origin.uid = handshake->said.proof.uid;
    origin.machine = handshake->said.proof.machine;
    return true;
}

// The manager may refuse the tenant. Otherwise the gateway is that tenant's from now on.
static bool get_terms(struct handshake *handshake)
{
    int ledger, log;
    bool answered = socket_send(WORKER_MANAGER_FD, &origin, sizeof origin, -1) &&
                    socket_receive(WORKER_MANAGER_FD, &terms, sizeof terms, &ledger);
    if (answered && *terms.refusal.text) {
        handshake_refuse(handshake, terms.outcome, terms.refusal.text, terms.refusal.text);
        return false;
    }
    if (answered && own_ledger_open(ledger) &&
        socket_receive(WORKER_MANAGER_FD, &(char){0}, 1, &log) && dup2(log, STDERR_FILENO) >= 0)
        return close(log) == 0;
    handshake_refuse(handshake, OUTCOME_TRY_AGAIN, strerror(errno),
                     "it cannot start a session; see the server's log");
    return false;
}

static int ask_for_worker(const struct hello *hello)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    bool asked = socket_send(WORKER_MANAGER_FD, hello, sizeof *hello, ends[1]);
    close(ends[1]);
    if (!asked)
        close(ends[0]);
    return asked ? ends[0] : -1;
}

static struct link *start_session(struct handshake *handshake)
{
    struct verdict verdict = {.grace_ns = handover.terms.grace_ns};
    int join_socket = -1;
    if (RAND_bytes(verdict.session, sizeof verdict.session) != 1 ||
        RAND_priv_bytes(verdict.secret, sizeof verdict.secret) != 1 ||
        (join_socket = join_socket_open(verdict.session)) < 0 ||
        (needs_token() && !token_checker_watch(checker, join_socket))) {
        handshake_refuse(handshake, OUTCOME_TRY_AGAIN, strerror(errno),
                         "it cannot start a session; see the server's log");
        return NULL;
    }
    struct problem problem;
    if ((handover.preface.flags & PREFACE_TLS &&
         !tls_change_to_session_key(handshake->transport, verdict.session_key, &problem)) ||
        !confine(&terms.account, NULL, NULL, &problem)) {
        refuse(handshake, problem.text, problem.text);
        return NULL;
    }
    if (!handshake_admit(handshake, verdict))
        return NULL;
    struct link_options options = {.grace_ns = verdict.grace_ns, .bulk_subflows = bulk_subflows()};
    struct join_options orders = {.join_socket = join_socket,
                                  .link = link_start(handshake->transport, &options),
                                  .uses_tls = handover.preface.flags & PREFACE_TLS,
                                  .token_checker = checker};
    memcpy(orders.secret, verdict.secret, sizeof orders.secret);
    if (orders.link && joins_start(&orders))
        return orders.link;
    log_warn("cannot serve %s: no memory or threads are left; check `ulimit -u`", origin.address);
    return NULL;
}

static bool ask_manager(const struct question *question, struct offer_answer *answer,
                        struct welcome *welcome)
{
    struct hello hello = {.preamble = {PROTOCOL_MAGIC, PROTOCOL_VERSION},
                          .service = SERVICE_CONTROL,
                          .inquiry = {.version = INQUIRY_VERSION, .verb = question->verb}};
    hello_add_requests(&hello, question->memory, question->job);
    int socket = verb_is_for_placement(question->verb) ? ask_for_worker(&hello) : -1;
    if (socket < 0)
        return false;
    struct timeval limit = {.tv_sec = MANAGER_TIMEOUT_S};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    bool answered = socket_receive(socket, welcome, sizeof *welcome, NULL) && !*welcome->refusal &&
                    socket_receive(socket, answer, sizeof *answer, NULL);
    close(socket);
    return answered;
}

static void answer_question(struct handshake *handshake)
{
    struct welcome welcome = {0};
    struct offer_answer answer;
    if (!ask_manager(&handshake->said.question, &answer, &welcome)) {
        welcome.refusal[sizeof welcome.refusal - 1] = '\0';
        const char *cause = *welcome.refusal ? welcome.refusal : "it gave no answer; see its log";
        refuse(handshake, cause, cause);
        return;
    }
    struct verdict verdict = {0};
    verdict.offer = answer.offer;
    memcpy(verdict.refusal, answer.lack, sizeof answer.lack);
    if (handshake_admit(handshake, verdict))
        handshake->transport->close(handshake->transport);
}

// A refusal is logged where it is made, so it is no abnormal end.
int run_server_side(void)
{
    int socket;
    struct handshake handshake;
    tls_wipe_what_is_freed();
    if (!socket_receive(WORKER_MANAGER_FD, &handover, sizeof handover, &socket) || socket < 0)
        return EXIT_SUCCESS;
    if (needs_token())
        checker = token_checker_start(&handover.terms.state, &handover.peer, socket);
    if (((handover.preface.flags & PREFACE_TLS) && !start_tls(socket)) ||
        !handshake_open(&handshake, socket, &handover.preface))
        return EXIT_SUCCESS;
    handshake.peer = handover.peer;
    if (!await_proof(&handshake) || !identify(&handshake) || !get_terms(&handshake))
        return EXIT_SUCCESS;
    if (handover.preface.flags & PREFACE_ASKS) {
        answer_question(&handshake);
        return EXIT_SUCCESS;
    }
    struct link *link = start_session(&handshake);
    if (!link)
        return EXIT_SUCCESS;
    const char *cache = terms.account.cache_folder;
    struct server_side_options options = {ask_for_worker, !*cache                  ? NULL
                                                          : terms.account.confined ? "."
                                                                                   : cache};
    int status = relay_server_side(link, &options);
    joins_stop();
    link_close(link);
    return status;
}
