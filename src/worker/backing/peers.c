#include "worker/backing/peers.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "os/socket.h"
#include "os/thread.h"
#include "protocol/account.h"
#include "worker/core/driver.h"

#define REQUEST_TIMEOUT_S 2
#define ANSWER_TIMEOUT_S 30 // the exporter may be in the middle of a swap
#define INTRODUCTION_TIMEOUT_NS (10 * NS_PER_S)

static _Atomic uint64_t own_name; // zero until the first export
static void (*_Atomic serve_allocation)(int socket, struct ticket ticket);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the files, and the start
static struct offered_file *files;

bool choose_at_random(void *bytes, size_t size)
{
    return getrandom(bytes, size, 0) == (ssize_t)size;
}

static int listen_at(uint64_t *name)
{
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un place = ipc_socket_place(choose_at_random(name, sizeof *name) ? *name : 0);
    if (listener >= 0 &&
        (bind(listener, (void *)&place, sizeof place) || listen(listener, SOMAXCONN))) {
        close(listener);
        return -1;
    }
    return listener;
}

static void limit_waits(int socket, time_t seconds)
{
    struct timeval limit = {seconds, 0};
    fcntl(socket, F_SETFL, 0); // a manager's does not block
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

// Any user can reach an abstract socket. A manager is root or this worker's user.
static int accept_trusted(int listener)
{
    struct ucred peer;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0)
        return -1;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) ||
        (peer.uid && peer.uid != geteuid())) {
        close(socket);
        return -1;
    }
    limit_waits(socket, REQUEST_TIMEOUT_S);
    return socket;
}

bool secrets_match(const uint64_t a[IPC_SECRET_WORDS], const uint64_t b[IPC_SECRET_WORDS])
{
    return !((a[0] ^ b[0]) | (a[1] ^ b[1]));
}

static void serve_file(int socket, struct ticket ticket)
{
    pthread_mutex_lock(&lock);
    const struct offered_file *file = files;
    while (file && !secrets_match(file->ticket.secret, ticket.secret))
        file = file->next;
    if (file)
        socket_send(socket, "", 1, file->descriptor);
    pthread_mutex_unlock(&lock);
}

static _Noreturn void *serve_peers(void *listener)
{
    quiet_begin();
    for (;;) {
        struct ticket ticket;
        int socket = accept_trusted((int)(intptr_t)listener);
        if (socket < 0) {
            usleep(NS_PER_MS / NS_PER_US);
            continue;
        }
        if (socket_receive(socket, &ticket, sizeof ticket, NULL))
            (ticket.magic == ALLOCATION_TICKET && serve_allocation ? serve_allocation
                                                                   : serve_file)(socket, ticket);
        close(socket);
    }
}

uint64_t peers_listen(void (*serve)(int socket, struct ticket ticket))
{
    uint64_t name;
    if (serve)
        serve_allocation = serve;
    pthread_mutex_lock(&lock);
    int listener = own_name ? -1 : listen_at(&name);
    if (listener >= 0 && thread_start("culvert-peers", serve_peers, (void *)(intptr_t)listener))
        own_name = name;
    else if (listener >= 0)
        close(listener);
    pthread_mutex_unlock(&lock);
    return own_name;
}

bool peers_is_own(const struct ticket *ticket)
{
    return ticket->exporter == own_name;
}

static int be_introduced(uint64_t exporter)
{
    struct account_introduction *shared = &own_account->introduction;
    uint64_t name;
    uint64_t proof[IPC_SECRET_WORDS];
    int listener = choose_at_random(proof, sizeof proof) ? listen_at(&name) : -1;
    if (listener < 0)
        return -1;
    shared->exporter = exporter;
    shared->importer = name;
    shared->proof[0] = proof[0];
    shared->proof[1] = proof[1];
    shared->is_wanted = true;
    doorbell_ring();
    int connection = -1;
    bool is_answered = false;
    for (int64_t left, deadline = clock_ns() + INTRODUCTION_TIMEOUT_NS;
         !is_answered && (left = deadline - clock_ns()) > 0;) {
        uint64_t shown[IPC_SECRET_WORDS];
        bool has_caller =
            poll(&(struct pollfd){listener, POLLIN, 0}, 1, (int)(left / NS_PER_MS)) > 0;
        int manager = has_caller ? accept_trusted(listener) : -1;
        if (manager < 0)
            continue;
        is_answered = socket_receive(manager, shown, sizeof shown, &connection) &&
                      secrets_match(shown, proof);
        if (!is_answered && connection >= 0)
            close(connection);
        connection = is_answered ? connection : -1;
        close(manager);
    }
    close(listener);
    if (!is_answered) // this stream leads to the client's
        fputs("culvert: warn: an IPC handle cannot be opened while the server is down; start it "
              "again\n",
              stderr);
    return connection;
}

int peers_present(const struct ticket *ticket)
{
    static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER; // the account has room for one
    struct sockaddr_un place = ipc_socket_place(ticket->exporter);
    pthread_mutex_lock(&asking);
    int socket =
        own_account->terms.confined ? be_introduced(ticket->exporter) : socket_connect(&place);
    pthread_mutex_unlock(&asking);
    if (socket < 0)
        return -1;
    limit_waits(socket, ANSWER_TIMEOUT_S);
    if (socket_send(socket, ticket, sizeof *ticket, -1))
        return socket;
    close(socket);
    return -1;
}

struct offered_file *peers_offer_file(int descriptor)
{
    struct offered_file *file = malloc(sizeof *file);
    if (file)
        *file =
            (struct offered_file){.ticket = {.magic = FILE_TICKET, .exporter = peers_listen(NULL)},
                                  .descriptor = descriptor};
    if (!file || !file->ticket.exporter ||
        !choose_at_random(file->ticket.secret, sizeof file->ticket.secret)) {
        free(file);
        close(descriptor);
        return NULL;
    }
    pthread_mutex_lock(&lock);
    file->next = files;
    files = file;
    pthread_mutex_unlock(&lock);
    return file;
}

void peers_withdraw_file(void *offered)
{
    struct offered_file *file = offered;
    pthread_mutex_lock(&lock);
    struct offered_file **link = &files;
    while (*link != file)
        link = &(*link)->next;
    *link = file->next;
    pthread_mutex_unlock(&lock);
    close(file->descriptor);
    free(file);
}

int peers_fetch_file(const struct ticket *ticket)
{
    int descriptor = -1;
    int socket = ticket->magic == FILE_TICKET ? peers_present(ticket) : -1;
    if (socket >= 0) {
        socket_receive(socket, &(char){0}, 1, &descriptor);
        close(socket);
    }
    return descriptor;
}
