#include "net/gateway/client_side/dial.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "net/auth/credentials.h"
#include "net/auth/tls.h"

#define FIRST_TRIES 4 // a crowded server turns connections away
#define FIRST_PAUSE_US 50000
#define TLS_ALERT 21
#define TLS_HANDSHAKE 22

struct route {
    struct endpoint endpoint;
    bool uses_tls;
    const struct token *token; // under TLS, known once the server has shown its key
};

static struct credentials credentials;
static struct problem credentials_flaw;

// Fixed once the session exists. Later connections go to the same endpoint and key, whatever its
// name has come to mean.
static struct route session_route;
static uint8_t session_id[SESSION_ID_BYTES];
static uint8_t session_secret[SECRET_BYTES];

// One connection in the making.
struct attempt {
    struct route route;
    struct preface preface;
    struct introduction said;
    int64_t timeout_ns;
    int64_t deadline;
    struct transport *transport;
    struct verdict verdict;
    struct problem problem;
    bool reached; // the connection was made
    bool final;
};

static bool wait_for(int socket, short events, int64_t deadline)
{
    for (int64_t left; (left = deadline - clock_ns()) > 0;) {
        struct pollfd watch = {socket, events, 0};
        if (poll(&watch, 1, (int)(left / NS_PER_MS) + 1) > 0)
            return true;
    }
    return false;
}

static bool await_answer(struct attempt *attempt)
{
    return wait_for(attempt->transport->socket, POLLIN, attempt->deadline) ||
           problem_set(&attempt->problem,
                       "it took the connection but did not answer within %g s; check that a "
                       "culvert server is running there, or raise CULVERT_CONNECT_TIMEOUT",
                       (double)attempt->timeout_ns / NS_PER_S);
}

static bool was_closed(struct attempt *attempt)
{
    return problem_set(&attempt->problem, "it closed the connection; see the server's log");
}

static bool is_foreign(struct attempt *attempt)
{
    return problem_set(&attempt->problem, "it is not a culvert server; check the address");
}

static const char *remedy_for(int error)
{
    switch (error) {
    case ECONNREFUSED:
    case ECONNRESET:
    case ENOENT:
        return "check the address, and that `culvert serve --listen` names it";
    case EAFNOSUPPORT:
    case ENODEV:
        return "this kernel or sandbox lacks that kind of socket, so use another address";
    case EMFILE:
        return "raise `ulimit -n`";
    default:
        return "check the address, the network and any firewall";
    }
}

static int connect_to(const struct endpoint *endpoint, int64_t deadline, struct problem *problem)
{
    int connection = socket(endpoint->name.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int error = connection < 0 ? errno : 0;
    if (!error) {
        socket_make_prompt(connection);
        if (connect(connection, (const struct sockaddr *)&endpoint->name, endpoint->size) != 0)
            error = errno;
    }
    if (error == EINPROGRESS) {
        error = ETIMEDOUT;
        if (wait_for(connection, POLLOUT, deadline))
            getsockopt(connection, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    }
    if (!error)
        return connection;
    problem_set(problem, "%s; %s", strerror(error),
                vsock_remedy(endpoint, error) ? vsock_remedy(endpoint, error) : remedy_for(error));
    if (connection >= 0)
        close(connection);
    return -1;
}

// `raw` reads beneath TLS.
static bool hear_verdict(struct attempt *attempt, bool raw)
{
    struct transport *transport = attempt->transport;
    struct verdict *verdict = &attempt->verdict;
    for (size_t heard = 0; heard < sizeof *verdict;) {
        char *rest = (char *)verdict + heard;
        if (raw && !await_answer(attempt))
            return false;
        ssize_t got = raw ? recv(transport->socket, rest, sizeof *verdict - heard, 0)
                          : transport->read(transport, rest, sizeof *verdict - heard);
        if (got < 0 || (raw && !got))
            return was_closed(attempt);
        if (!got && !await_answer(attempt))
            return false;
        heard += (size_t)got;
        if (heard >= sizeof verdict->preamble && verdict->preamble.magic != STREAM_MAGIC &&
            verdict->preamble.magic != PROTOCOL_MAGIC)
            return is_foreign(attempt);
    }
    // A manager that has yet to read the preface refuses with a welcome.
    bool current =
        verdict->preamble.magic == STREAM_MAGIC && verdict->preamble.version == STREAM_VERSION;
    if (current && !raw && verdict->outcome == OUTCOME_ADMITTED)
        return true;
    attempt->final = current && verdict->outcome == OUTCOME_FINAL;
    if (!*verdict->refusal)
        return is_foreign(attempt);
    return problem_set(&attempt->problem, "%.*s", (int)sizeof verdict->refusal, verdict->refusal);
}

static bool shake_hands(struct attempt *attempt)
{
    uint8_t first;
    if (!await_answer(attempt))
        return false;
    if (recv(attempt->transport->socket, &first, 1, MSG_PEEK) != 1)
        return was_closed(attempt);
    if (first != TLS_HANDSHAKE && first != TLS_ALERT)
        return hear_verdict(attempt, true);
    const char *reason;
    enum tls_progress progress;
    while ((progress = tls_handshake(attempt->transport, &reason)) == HANDSHAKE_WAITS)
        if (!await_answer(attempt))
            return false;
    if (progress == HANDSHAKE_CLOSED)
        return was_closed(attempt);
    if (progress == HANDSHAKE_FAILED)
        return problem_set(&attempt->problem, "TLS failed: %s; check the address", reason);
    bool joins = attempt->preface.flags & PREFACE_JOINS;
    const struct token *token = progress == HANDSHAKE_DONE ? tls_token(attempt->transport) : NULL;
    if (!token || (joins && token != attempt->route.token)) {
        // During an outage, something else may answer in the server's place for a while.
        attempt->final = !joins;
        return problem_set(&attempt->problem,
                           "its key does not match the fingerprint in the token, so the token was "
                           "not sent; check the address, or get a token from this server");
    }
    attempt->route.token = token;
    return true;
}

static bool connect_and_prove(struct attempt *attempt, int64_t connect_deadline)
{
    bool uses_tls = attempt->route.uses_tls;
    int socket = connect_to(&attempt->route.endpoint, connect_deadline, &attempt->problem);
    attempt->reached = socket >= 0;
    if (socket < 0)
        return false;
    // These few bytes fit in a new socket's buffer. If sending fails, a refusal may be waiting.
    attempt->preface.preamble = STREAM_PREAMBLE;
    attempt->preface.flags |= uses_tls ? PREFACE_TLS : 0;
    send(socket, &attempt->preface, sizeof attempt->preface, MSG_NOSIGNAL | MSG_MORE);
    struct transport *transport = uses_tls ? transport_tls(socket) : transport_plain(socket);
    if (!transport)
        return problem_set(&attempt->problem, "its gateway is out of memory; free some");
    attempt->transport = transport;
    if (!uses_tls || shake_hands(attempt)) {
        if (attempt->route.token && !(attempt->preface.flags & PREFACE_JOINS))
            memcpy(attempt->said.proof.secret, attempt->route.token->secret, SECRET_BYTES);
        transport->write(transport, &attempt->said, introduction_size(&attempt->preface));
        if (hear_verdict(attempt, false))
            return true;
    }
    transport->close(transport);
    attempt->transport = NULL;
    return false;
}

static bool try_endpoint(struct attempt *attempt, int64_t connect_deadline)
{
    for (unsigned tries = 1; !connect_and_prove(attempt, connect_deadline); tries++) {
        unsigned pause_us = (FIRST_PAUSE_US + clock_ns() % FIRST_PAUSE_US) * tries;
        if (!attempt->reached || attempt->final || tries == FIRST_TRIES ||
            clock_ns() + 2 * NS_PER_US * pause_us > connect_deadline)
            return false;
        usleep(pause_us);
    }
    return true;
}

static void read_credentials(void)
{
    if (credentials_read(&credentials, &credentials_flaw) && credentials.token_count)
        tls_be_client(credentials.tokens, credentials.token_count, &credentials_flaw);
}

size_t dial_look_up(const struct address *address, struct endpoint endpoints[ENDPOINT_LIMIT],
                    struct problem *problem)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (address->scheme != SCHEME_UNIX) {
        pthread_once(&once, read_credentials);
        *problem = credentials_flaw;
        if (*problem->text || !credentials_suffice(&credentials, address, problem))
            return 0;
    }
    size_t count = endpoints_find(address, endpoints, problem);
    for (size_t i = 0; i < count; i++)
        if (address->scheme == SCHEME_TCP && !credentials.insecure &&
            !endpoint_is_loopback(&endpoints[i]))
            return problem_set(problem, "tcp:// would send the token and the data across a "
                                        "network in clear; use tls://, or consent with --insecure "
                                        "or CULVERT_INSECURE=1");
    return count;
}

static bool try_endpoints(struct attempt *attempt, const struct address *address,
                          const struct endpoint *endpoints, size_t count, struct problem *problem)
{
    bool uses_tls = credentials_use_tls(&credentials, address);
    bool sends_in_clear = !uses_tls && address->scheme != SCHEME_UNIX && credentials.token_count;
    attempt->timeout_ns = greeting_timeout_ns();
    attempt->deadline = clock_ns() + attempt->timeout_ns;
    bool any_reached = false;
    for (size_t i = 0; i < count && clock_ns() < attempt->deadline; i++) {
        int64_t now = clock_ns();
        attempt->route =
            (struct route){endpoints[i], uses_tls, sends_in_clear ? credentials.tokens : NULL};
        attempt->final = false;
        if (try_endpoint(attempt, now + (attempt->deadline - now) / (int64_t)(count - i)))
            return true;
        if (attempt->reached || !any_reached) // a server's own refusal says the most
            *problem = attempt->problem;
        any_reached |= attempt->reached;
    }
    return false;
}

bool dial_question(const struct address *address, const struct endpoint *endpoint,
                   const struct question *question, struct offer_answer *answer,
                   struct problem *problem)
{
    struct attempt attempt = {.preface.flags = PREFACE_ASKS, .said.question = *question};
    if (!try_endpoints(&attempt, address, endpoint, 1, problem))
        return false;
    attempt.transport->close(attempt.transport);
    answer->offer = attempt.verdict.offer;
    snprintf(answer->lack, sizeof answer->lack, "%.*s", (int)sizeof answer->lack - 1,
             attempt.verdict.refusal);
    return true;
}

struct transport *dial_first(const struct address *address, const struct endpoint *endpoints,
                             size_t count, const struct proof *claims, int64_t *grace_ns,
                             struct problem *problem)
{
    struct attempt attempt = {.said.proof = *claims};
    if (!try_endpoints(&attempt, address, endpoints, count, problem))
        return NULL;
    session_route = attempt.route;
    if (session_route.uses_tls)
        session_route.token = tls_expect_session_key(attempt.verdict.session_key);
    memcpy(session_id, attempt.verdict.session, sizeof session_id);
    memcpy(session_secret, attempt.verdict.secret, sizeof session_secret);
    *grace_ns = (int64_t)min_u64((uint64_t)attempt.verdict.grace_ns, LONGEST_GRACE_NS);
    return attempt.transport;
}

struct transport *dial_again(unsigned subflow, char problem[LINK_PROBLEM_BYTES], bool *final)
{
    int64_t timeout_ns = greeting_timeout_ns();
    struct attempt attempt = {.route = session_route,
                              .preface = {.flags = PREFACE_JOINS, .subflow = subflow},
                              .said.proof.subflow = subflow,
                              .timeout_ns = timeout_ns,
                              .deadline = clock_ns() + timeout_ns};
    memcpy(attempt.preface.session, session_id, sizeof session_id);
    memcpy(attempt.said.proof.secret, session_secret, sizeof session_secret);
    // The kernel repeats an unanswered SYN ever more slowly, so a fresh try finds the way sooner.
    if (!connect_and_prove(&attempt, attempt.deadline - timeout_ns / 2)) {
        snprintf(problem, LINK_PROBLEM_BYTES, "%.*s", LINK_PROBLEM_BYTES - 1, attempt.problem.text);
        *final = attempt.final;
    }
    return attempt.transport;
}
