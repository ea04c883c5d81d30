#include <errno.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/handover.h"
#include "net/auth/key.h"
#include "net/auth/tls.h"
#include "net/gateway/common/roles.h"
#include "net/gateway/server_side/handshake.h"
#include "net/gateway/server_side/joins.h"
#include "os/socket.h"

#define MANAGER_TIMEOUT_S 30
#define REVOKED_LINGER_NS (5 * NS_PER_S)

static struct handover handover;
static struct origin origin;
static uint8_t token_secret[SECRET_BYTES];
static struct token_record token; // as it was when last found
static int join_socket;

static bool start_tls(int socket)
{
    struct problem problem = {"it has no state folder; start it with --state"};
    const struct state *state = &handover.terms.state;
    EVP_PKEY *key = *state->folder ? key_load(state, &problem) : NULL;
    bool started = key && tls_be_server(key, &problem);
    EVP_PKEY_free(key);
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

enum standing {
    TOKEN_VALID,
    TOKEN_REVOKED,
    TOKEN_UNKNOWN,
    TOKEN_UNREADABLE
};

static enum standing look_up_token(struct problem *problem)
{
    struct token_store store;
    if (!token_store_read(&handover.terms.state, &store, problem))
        return TOKEN_UNREADABLE;
    const struct token_record *found = token_store_find(&store, token_secret);
    enum standing standing = !found ? TOKEN_UNKNOWN : *found->revoked ? TOKEN_REVOKED : TOKEN_VALID;
    if (found)
        token = *found;
    free(store.records);
    return standing;
}

static bool refuse(struct handshake *handshake, const char *cause, const char *refusal)
{
    handshake_refuse(handshake, OUTCOME_FINAL, cause, refusal);
    return false;
}

static bool check_token(struct handshake *handshake)
{
    static const uint8_t none[SECRET_BYTES];
    memcpy(token_secret, handshake->said.proof.secret, sizeof token_secret);
    if (memcmp(token_secret, none, sizeof none) == 0)
        return refuse(handshake, "it has no token",
                      "it needs a token; run `culvert token create NAME` at the server, and put "
                      "the result in CULVERT_TOKEN");
    struct problem problem;
    enum standing standing = look_up_token(&problem);
    if (standing == TOKEN_UNREADABLE)
        return refuse(handshake, problem.text, "it cannot read its tokens; see the server's log");
    if (standing == TOKEN_UNKNOWN)
        return refuse(handshake, "its token is unknown",
                      "the token is unknown to it; get one from `culvert token create NAME` there");
    token_record_id(&token, origin.token_id);
    memcpy(origin.tenant, token.tenant, sizeof origin.tenant);
    origin.token_memory = token.memory;
    bool has_expired = token_record_has_expired(&token);
    if (standing == TOKEN_VALID && !has_expired)
        return true;
    problem_set(&problem, "token %s of %s %s", origin.token_id, origin.tenant,
                has_expired ? "has expired" : "was revoked");
    return refuse(handshake, problem.text, has_expired ? EXPIRED_REFUSAL : REVOKED_REFUSAL);
}

// The permissions of a Unix socket have already decided who may connect to it.
static bool identify(struct handshake *handshake)
{
    if (handover.peer.user != UNKNOWN_USER && !(handover.preface.flags & PREFACE_TLS))
        snprintf(origin.tenant, sizeof origin.tenant, LOCAL_TENANT_FORMAT, handover.peer.user);
    else if (!check_token(handshake))
        return false;
    memcpy(origin.address, handover.peer.text, sizeof origin.address);
    origin.pid = (pid_t)handshake->said.proof.pid;
    origin.uid = handshake->said.proof.uid;
    origin.machine = handshake->said.proof.machine;
    return true;
}

// Starting afresh stops every thread, and closes the worker's socket and the connections.
static _Noreturn void end_with_token(bool has_expired)
{
    log_warn("ended the session of %s: token %s of %s %s", origin.address, origin.token_id,
             origin.tenant, has_expired ? "has expired" : "was revoked");
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    if (dup2(join_socket, WORKER_MANAGER_FD) >= 0)
        execl("/proc/self/exe", "culvert-gateway", has_expired ? EXPIRED_ROLE : REVOKED_ROLE, NULL);
    _exit(EXIT_SUCCESS);
}

int run_ended(bool has_expired)
{
    int64_t deadline = clock_ns() + REVOKED_LINGER_NS;
    for (int64_t left; (left = deadline - clock_ns()) > 0;) {
        struct pollfd watch = {WORKER_MANAGER_FD, POLLIN, 0};
        struct preface preface;
        if (poll(&watch, 1, (int)(left / NS_PER_MS) + 1) > 0 && watch.revents != POLLIN)
            return EXIT_FAILURE;
        int socket = join_socket_take(WORKER_MANAGER_FD, &preface);
        if (socket >= 0) {
            stream_refuse(socket, OUTCOME_FINAL, "%s",
                          has_expired ? EXPIRED_REFUSAL : REVOKED_REFUSAL);
            close(socket);
        }
    }
    return EXIT_SUCCESS;
}

// A damaged file ends no session. Nor does one that an editor has moved aside for a moment.
static void recheck_token(void)
{
    static struct stat seen;
    static bool was_unknown;
    if (!*origin.token_id)
        return;
    if (token_record_has_expired(&token))
        end_with_token(true);
    char path[PATH_MAX];
    struct stat facts = {0};
    state_path(&handover.terms.state, TOKEN_STORE_FILE, path);
    if (stat(path, &facts) == 0 && facts.st_ino == seen.st_ino && facts.st_size == seen.st_size &&
        memcmp(&facts.st_ctim, &seen.st_ctim, sizeof seen.st_ctim) == 0)
        return;
    struct problem problem;
    enum standing standing = look_up_token(&problem);
    if (standing == TOKEN_REVOKED || (standing == TOKEN_UNKNOWN && was_unknown))
        end_with_token(false);
    was_unknown = standing == TOKEN_UNKNOWN;
    if (standing == TOKEN_VALID)
        seen = facts;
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

static const char *make_cache_folder(void)
{
    static char path[PATH_MAX];
    if (!*handover.terms.state.folder || !handover.terms.cache_bytes)
        return NULL;
    char name[sizeof "cache/" + TENANT_BYTES];
    struct problem problem;
    snprintf(name, sizeof name, "cache/%s", origin.tenant);
    if (state_make_folder(&handover.terms.state, name, path, &problem))
        return path;
    log_warn("the modules of %s are not cached: %s", origin.tenant, problem.text);
    return NULL;
}

static struct link *start_session(struct handshake *handshake)
{
    struct verdict verdict = {.grace_ns = handover.terms.grace_ns};
    if (RAND_bytes(verdict.session, sizeof verdict.session) != 1 ||
        RAND_priv_bytes(verdict.secret, sizeof verdict.secret) != 1 ||
        (join_socket = join_socket_open(verdict.session)) < 0 ||
        !socket_send(WORKER_MANAGER_FD, &origin, sizeof origin, -1)) {
        handshake_refuse(handshake, OUTCOME_TRY_AGAIN, strerror(errno),
                         "it cannot start a session; see the server's log");
        return NULL;
    }
    if (!handshake_admit(handshake, verdict))
        return NULL;
    struct link_options options = {.grace_ns = verdict.grace_ns, .bulk_subflows = bulk_subflows()};
    struct join_options orders = {.join_socket = join_socket,
                                  .link = link_start(handshake->transport, &options),
                                  .uses_tls = handover.preface.flags & PREFACE_TLS,
                                  .every_second = recheck_token};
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
    int socket = verb_is_for_placement(question->verb) &&
                         socket_send(WORKER_MANAGER_FD, &origin, sizeof origin, -1)
                     ? ask_for_worker(&hello)
                     : -1;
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
    if (!socket_receive(WORKER_MANAGER_FD, &handover, sizeof handover, &socket) || socket < 0 ||
        ((handover.preface.flags & PREFACE_TLS) && !start_tls(socket)) ||
        !handshake_open(&handshake, socket, &handover.preface))
        return EXIT_SUCCESS;
    handshake.peer = handover.peer;
    if (!await_proof(&handshake) || !identify(&handshake))
        return EXIT_SUCCESS;
    if (handover.preface.flags & PREFACE_ASKS) {
        answer_question(&handshake);
        return EXIT_SUCCESS;
    }
    struct link *link = start_session(&handshake);
    if (!link)
        return EXIT_SUCCESS;
    struct server_side_options options = {ask_for_worker, make_cache_folder(),
                                          handover.terms.cache_bytes};
    int status = relay_server_side(link, &options);
    joins_stop();
    link_close(link);
    return status;
}
