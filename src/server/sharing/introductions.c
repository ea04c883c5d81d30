#include "server/sharing/introductions.h"

#include <unistd.h>

#include "os/socket.h"
#include "server/state/clients.h"

// Anyone may listen at any name, so it counts only if that is a worker of the tenant.
static int connect_within(const struct tenant *tenant, uint64_t name)
{
    struct sockaddr_un place = ipc_socket_place(name);
    struct ucred peer;
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connection < 0)
        return -1;
    bool is_connected =
        connect(connection, (void *)&place, sizeof place) == 0 &&
        getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0;
    const struct client *listener = is_connected ? client_find(peer.pid) : NULL;
    if (listener && listener->tenant == tenant)
        return connection;
    close(connection);
    return -1;
}

static void introduce(const struct client *client)
{
    const struct account_introduction *asked = &client->account->introduction;
    const uint64_t proof[IPC_SECRET_WORDS] = {asked->proof[0], asked->proof[1]};
    int importer = connect_within(client->tenant, asked->importer);
    if (importer < 0)
        return;
    int exporter = connect_within(client->tenant, asked->exporter);
    socket_send(importer, proof, sizeof proof, exporter);
    close(importer);
    if (exporter >= 0)
        close(exporter);
}

void introductions_step(void)
{
    for (const struct client *client = clients_first(); client; client = client->next)
        if (client->account->introduction.is_wanted &&
            atomic_exchange(&client->account->introduction.is_wanted, false))
            introduce(client);
}
