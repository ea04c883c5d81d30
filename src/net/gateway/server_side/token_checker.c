#include "net/gateway/server_side/token_checker.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "net/gateway/server_side/joins.h"
#include "os/socket.h"

#define CHECK_PERIOD_MS 1000
#define LINGER_NS (5 * NS_PER_S)
#define REVOKED_REFUSAL "the token was revoked; ask for a new one"
#define EXPIRED_REFUSAL "the token has expired; ask for a new one"

enum standing {
    TOKEN_VALID,
    TOKEN_REVOKED,
    TOKEN_UNKNOWN,
    TOKEN_UNREADABLE
};

static const struct state *state;
static uint8_t secret[SECRET_BYTES];
static struct token_record token; // as it was when last found

static enum standing look_up(struct problem *problem)
{
    struct token_store store;
    if (!token_store_read(state, &store, problem))
        return TOKEN_UNREADABLE;
    const struct token_record *found = token_store_find(&store, secret);
    enum standing standing = !found ? TOKEN_UNKNOWN : *found->revoked ? TOKEN_REVOKED : TOKEN_VALID;
    if (found)
        token = *found;
    free(store.records);
    return standing;
}

static void say_ended(struct token_verdict *verdict)
{
    bool has_expired = token_record_has_expired(&token);
    problem_set(&verdict->cause, "token %s of %s %s", verdict->id, verdict->tenant,
                has_expired ? "has expired" : "was revoked");
    strcpy(verdict->refusal, has_expired ? EXPIRED_REFUSAL : REVOKED_REFUSAL);
}

static void judge(struct token_verdict *verdict)
{
    enum standing standing = look_up(&verdict->cause);
    if (standing == TOKEN_UNREADABLE) {
        strcpy(verdict->refusal, "it cannot read its tokens; see the server's log");
    } else if (standing == TOKEN_UNKNOWN) {
        problem_set(&verdict->cause, "its token is unknown");
        strcpy(verdict->refusal,
               "the token is unknown to it; get one from `culvert token create NAME` there");
    } else {
        token_record_id(&token, verdict->id);
        memcpy(verdict->tenant, token.tenant, sizeof verdict->tenant);
        verdict->memory = token.memory;
        if (standing == TOKEN_REVOKED || token_record_has_expired(&token))
            say_ended(verdict);
    }
}

// A damaged file ends no session. Nor does one that an editor has moved aside for a moment.
static bool has_ended(void)
{
    static struct stat seen;
    static bool was_unknown;
    char path[PATH_MAX];
    struct stat facts = {0};
    if (token_record_has_expired(&token))
        return true;
    state_path(state, TOKEN_STORE_FILE, path);
    if (stat(path, &facts) == 0 && facts.st_ino == seen.st_ino && facts.st_size == seen.st_size &&
        memcmp(&facts.st_ctim, &seen.st_ctim, sizeof seen.st_ctim) == 0)
        return false;
    struct problem problem;
    enum standing standing = look_up(&problem);
    if (standing == TOKEN_REVOKED || (standing == TOKEN_UNKNOWN && was_unknown))
        return true;
    was_unknown = standing == TOKEN_UNKNOWN;
    if (standing == TOKEN_VALID)
        seen = facts;
    return false;
}

// A gateway that has been taken over would not go by itself.
static void end_gateway(int socket, pid_t gateway)
{
    shutdown(socket, SHUT_WR);
    for (int waited_ms = 0; getppid() == gateway && waited_ms < CHECK_PERIOD_MS; waited_ms++)
        usleep(NS_PER_MS / NS_PER_US);
    if (getppid() == gateway)
        kill(gateway, SIGKILL);
}

static void refuse_joins(int join_socket, const char *refusal)
{
    int64_t deadline = clock_ns() + LINGER_NS;
    for (int64_t left; (left = deadline - clock_ns()) > 0;) {
        struct preface preface;
        poll(&(struct pollfd){join_socket, POLLIN, 0}, 1, (int)(left / NS_PER_MS) + 1);
        int socket = join_socket_take(join_socket, &preface);
        if (socket >= 0) {
            stream_refuse(socket, OUTCOME_FINAL, "%s", refusal);
            close(socket);
        }
    }
}

static void check(int socket, pid_t gateway, const struct peer *peer)
{
    struct token_verdict verdict = {0};
    int join_socket;
    if (!socket_receive(socket, secret, sizeof secret, NULL))
        return;
    judge(&verdict);
    if (!socket_send(socket, &verdict, sizeof verdict, -1) ||
        !socket_receive(socket, &(char){0}, 1, &join_socket))
        return;
    while (!has_ended()) {
        if (poll(&(struct pollfd){socket, 0, 0}, 1, CHECK_PERIOD_MS) > 0) {
            end_gateway(socket, gateway);
            return;
        }
    }
    say_ended(&verdict);
    log_warn("ended the session of %s: %s", peer->text, verdict.cause.text);
    end_gateway(socket, gateway);
    refuse_joins(join_socket, verdict.refusal);
}

int token_checker_start(const struct state *servers_state, const struct peer *peer, int client)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    pid_t gateway = getpid();
    pid_t checker = fork();
    if (checker == 0) {
        prctl(PR_SET_NAME, "culvert-token");
        close(ends[0]);
        close(client);
        close(WORKER_MANAGER_FD);
        state = servers_state;
        check(ends[1], gateway, peer);
        _exit(EXIT_SUCCESS);
    }
    close(ends[1]);
    if (checker < 0)
        close(ends[0]);
    return checker < 0 ? -1 : ends[0];
}

struct token_verdict token_check(int checker, const uint8_t given[SECRET_BYTES])
{
    struct token_verdict verdict;
    if (socket_send(checker, given, SECRET_BYTES, -1) &&
        socket_receive(checker, &verdict, sizeof verdict, NULL))
        return verdict;
    return (struct token_verdict){
        {"no process can be started to check its token; check `ulimit -u`"},
        "it cannot check the token; see the server's log"};
}

bool token_checker_watch(int checker, int join_socket)
{
    return socket_send(checker, "", 1, join_socket);
}
