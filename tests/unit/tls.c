#include <openssl/ec.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net/auth/key.h"
#include "net/auth/tls.h"
#include "unit.h"

#define MESSAGES 40

// Returns how many bytes carried the messages, beyond their own.
static size_t overhead_of_messages(uint64_t records_per_key, struct transport *server)
{
    tls_records_per_key = records_per_key;
    size_t overhead = 0;
    for (uint64_t i = 0; i < MESSAGES; i++) {
        EXPECT(server->write(server, &i, sizeof i) == sizeof i);
        uint64_t seen;
        EXPECT(server->read(server, &seen, sizeof seen) == sizeof seen);
        overhead += seen;
    }
    return overhead;
}

// It answers each message with the size that it had on the wire.
static void be_client(int socket, const struct token *token)
{
    struct problem problem;
    const char *reason;
    EXPECT(tls_be_client(token, 1, &problem));
    struct transport *client = transport_tls(socket);
    EXPECT(tls_handshake(client, &reason) == HANDSHAKE_DONE);
    for (uint64_t i = 0; i < 2 * (uint64_t)MESSAGES; i++) {
        char wire[256];
        uint64_t number, size;
        do
            size = (uint64_t)recv(socket, wire, sizeof wire, MSG_PEEK);
        while (size < 30); // a message takes that much, and a key update less
        EXPECT(client->read(client, &number, sizeof number) == sizeof number &&
               number == i % MESSAGES);
        EXPECT(client->write(client, &size, sizeof size) == sizeof size);
    }
    _exit(0);
}

TEST(tls_updates_its_key_and_loses_nothing)
{
    struct token token;
    struct problem problem;
    const char *reason;
    int ends[2], status;
    EVP_PKEY *key = EVP_EC_gen("P-256");
    EXPECT(key_fingerprint(key, token.fingerprint) &&
           socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    if (fork() == 0)
        be_client(ends[0], &token);
    EXPECT(tls_be_server(key, &problem));
    struct transport *server = transport_tls(ends[1]);
    EXPECT(tls_handshake(server, &reason) == HANDSHAKE_DONE);
    size_t plain = overhead_of_messages(UINT64_MAX, server);
    EXPECT(overhead_of_messages(4, server) - plain == 27 * (size_t)MESSAGES / 4);
    EXPECT(wait(&status) > 0 && status == 0);
    server->close(server);
}
