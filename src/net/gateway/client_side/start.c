#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"
#include "base/text_file.h"
#include "net/gateway/client_side/choice.h"
#include "net/gateway/client_side/dial.h"
#include "net/gateway/common/roles.h"
#include "os/process.h"
#include "os/socket.h"
#include "os/thread.h"

static int client_watch;
static bool shares_standard_error; // with the program
static atomic_bool has_session;

// Whoever reads the program's errors through a pipe must not wait for the goodbye to the server.
static void release_standard_error(void)
{
    if (shares_standard_error)
        descriptor_silence(STDERR_FILENO);
}

static void *await_client_end(void *unused)
{
    struct epoll_event event;
    while (epoll_wait(client_watch, &event, 1, -1) < 0 && errno == EINTR)
        ;
    if (!has_session)
        _exit(EXIT_SUCCESS);
    release_standard_error();
    return unused;
}

// Unlike poll, epoll does not keep the socket open once the relay has closed it.
static bool watch_client(int client)
{
    struct epoll_event wanted = {.events = EPOLLRDHUP};
    client_watch = epoll_create1(EPOLL_CLOEXEC);
    return client_watch >= 0 && epoll_ctl(client_watch, EPOLL_CTL_ADD, client, &wanted) == 0 &&
           thread_start("watch-client", await_client_end, NULL);
}

// The program waits for the process that it started, and so is left with no child.
static bool detach(void)
{
    shares_standard_error = true;
    descriptor_silence(STDIN_FILENO);
    descriptor_silence(STDOUT_FILENO);
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    pid_t child = fork();
    if (child > 0)
        _exit(EXIT_SUCCESS);
    return child == 0;
}

static struct ucred credentials_of(int client)
{
    struct ucred peer = {0};
    getsockopt(client, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer;
}

static void name_command(int client, struct hello *hello)
{
    if (!*hello->command)
        process_name(credentials_of(client).pid, hello->command);
}

static struct proof describe(int client)
{
    struct ucred peer = credentials_of(client);
    struct pid_depth place = pid_depth_of(peer.pid);
    char *boot = text_file_read("/proc/sys/kernel/random/boot_id", PAGE_BYTES);
    uint64_t kernel = boot ? hash_bytes(0, boot, strlen(boot)) : 0;
    free(boot);
    return (struct proof){.pid = place.depth ? place.own_id : (uint32_t)peer.pid,
                          .uid = peer.uid,
                          .machine = hash_word(kernel, place.innermost)};
}

static struct link *start_session(const struct choice *choice, int client, struct problem *problem)
{
    struct proof claims = describe(client);
    struct link_options options = {.bulk_subflows = bulk_subflows(), .dial = dial_again};
    struct transport *first =
        dial_first(&choice->address, choice->endpoints, choice->endpoint_count, &claims,
                   &options.grace_ns, problem);
    if (!first)
        return NULL;
    has_session = true;
    options.grace_ns = setting_duration(SETTING_GRACE, 0, LONGEST_GRACE_NS, options.grace_ns);
    struct link *link = link_start(first, &options);
    if (!link)
        problem_set(problem, "its gateway is out of memory; free some");
    return link;
}

static int refuse(int client, const char *servers, const char *cause)
{
    char refusal[LONG_REFUSAL_BYTES];
    if (!shares_standard_error) {
        log_warn("cannot use the upstream server at %.100s: %s", servers, cause);
        snprintf(refusal, sizeof refusal, "its upstream server at %.100s failed: %.700s", servers,
                 cause);
    }
    greeting_refuse_at_length(client, shares_standard_error ? cause : refusal);
    return EXIT_SUCCESS;
}

int run_client_side(const char *servers, bool detached)
{
    static struct hello hello;
    int client;
    if (!socket_receive(WORKER_MANAGER_FD, &hello, sizeof hello, &client) || client < 0 ||
        !hello_is_valid(&hello))
        return EXIT_SUCCESS;
    close(WORKER_MANAGER_FD);
    // A refusal is the client's to report, so it is no abnormal end here.
    if ((detached && !detach()) || !watch_client(client)) {
        greeting_refuse(client, "its gateway cannot start: %m; check `ulimit -u` and `ulimit -n`");
        return EXIT_SUCCESS;
    }
    static struct choice choice;
    if (!choose_server(servers, &hello, &choice))
        return refuse(client, servers, choice.failure);
    if (detached && choice.was_among_several && choice.address.scheme == SCHEME_UNIX) {
        greeting_refer(client, choice.address.text);
        return EXIT_SUCCESS;
    }
    struct problem problem;
    struct link *link = start_session(&choice, client, &problem);
    if (!link && choice.was_among_several)
        snprintf(choice.failure, sizeof choice.failure, "%s: %s", choice.address.text,
                 problem.text);
    if (!link)
        return refuse(client, servers, choice.was_among_several ? choice.failure : problem.text);
    name_command(client, &hello);
    int status = relay_client_side(link, client, &hello, choice.address.text);
    release_standard_error();
    link_close(link);
    return status;
}
