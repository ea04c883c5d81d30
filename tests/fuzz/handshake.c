// What starts a connection. The input is a byte that picks the parser, and then what it reads.
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz.h"
#include "net/gateway/server_side/handshake.h"
#include "server/accept/admission.h"
#include "server/accept/handshakes.h"
#include "server/state/loop.h"
#include "worker/core/environment.h"

enum parser {
    AT_UNIX_SOCKET, // a hello, or a preface and a proof
    AT_TLS_PORT,
    PADDED_HELLO, // zeros make up its size
    ADDRESS_TO_CONNECT,
    ADDRESS_TO_LISTEN,
    TOKEN,
    PARSER_COUNT
};

#define OFFERED_DEVICES "GPU-aa, 3"

static int arriving;
static int doorbell[2]; // stands for the listening socket
static struct listener listener;

// NOLINTBEGIN(*reserved-identifier,cert-dcl*,misc-unused-parameters): the linker's names
int __wrap_accept4(int socket, struct sockaddr *place, const socklen_t *size, int flags)
{
    REQUIRE(read(doorbell[1], &(char){0}, 1) == 1);
    return arriving;
}

void __wrap_gateways_route(int socket, const struct preface *preface, const struct peer *peer,
                           const char *entrance)
{
    REQUIRE(preface->preamble.version == STREAM_VERSION || preface->flags & PREFACE_JOINS);
    REQUIRE(preface->flags <= (PREFACE_TLS | PREFACE_JOINS | PREFACE_ASKS));
    struct handshake handshake;
    struct preface clear = {preface->preamble, preface->flags & PREFACE_ASKS}; // TLS is OpenSSL's
    REQUIRE(handshake_open(&handshake, dup(socket), &clear));
    enum hearing hearing = handshake_hear(&handshake);
    REQUIRE(hearing != HEARING_WAITS);
    if (hearing == HEARING_DONE)
        handshake_refuse(&handshake, OUTCOME_FINAL, "a cause", "a refusal");
}

// Whatever the hello says, the worker sees no device that the server does not offer.
void __wrap_admit(int socket, struct hello *hello, struct origin *origin)
{
    REQUIRE(hello->preamble.version == PROTOCOL_VERSION && hello_is_valid(hello));
    REQUIRE(!hello_is_default(hello) || hello->service == SERVICE_CUDA);
    setenv("CUDA_VISIBLE_DEVICES", OFFERED_DEVICES, 1);
    environment_adopt(hello);
    char *devices = strdup(getenv("CUDA_VISIBLE_DEVICES")); // NOLINT(*NonNullParamChecker)
    char *rest;
    for (const char *at = strtok_r(devices, ", ", &rest); at; at = strtok_r(NULL, ", ", &rest))
        REQUIRE(strcmp(at, "GPU-aa") == 0 || strcmp(at, "3") == 0);
    free(devices);
}
// NOLINTEND(*reserved-identifier,cert-dcl*,misc-unused-parameters)

void fuzz_prepare(void)
{
    REQUIRE(loop_open() && socketpair(AF_UNIX, SOCK_STREAM, 0, doorbell) == 0);
    listener.socket = doorbell[1];
    handshakes_open(&listener, 1);
}

void fuzz_write_seeds(void)
{
    static const struct hello hello = {
        {PROTOCOL_MAGIC, PROTOCOL_VERSION},
        SERVICE_CUDA,
        .environment = "CUDA_VISIBLE_DEVICES=1,GPU-a\0CUDA_MODULE_LOADING=LAZY\0HOME=/"};
    seed_add_byte(PADDED_HELLO);
    seed_add(&hello, offsetof(struct hello, environment) + 64);
    seed_end();
    for (int parser = AT_UNIX_SOCKET; parser <= AT_TLS_PORT; parser++) {
        seed_add_byte(parser);
        seed_add(&(struct preface){STREAM_PREAMBLE, PREFACE_TLS}, sizeof(struct preface));
        seed_add(&(struct proof){{1}}, sizeof(struct proof));
        seed_end();
    }
    seed_text(ADDRESS_TO_CONNECT, "unix:/run/culvert.sock");
    seed_text(ADDRESS_TO_CONNECT, "tls://[::1]:7000");
    seed_text(ADDRESS_TO_CONNECT, "unix:/a,b,tls://gpu:7000, vsock:2:5");
    seed_text(ADDRESS_TO_CONNECT, " TCP://localhost:80/");
    seed_text(ADDRESS_TO_LISTEN, "tls://*:0");
    seed_text(ADDRESS_TO_LISTEN, "vsock:*:5");
    char text[TOKEN_TEXT_BYTES];
    token_write(&(struct token){{0xab}, {0x12}}, text);
    seed_text(TOKEN, text);
}

static void try_handshakes(struct input input, enum scheme scheme)
{
    listener.address.scheme = scheme;
    listener.takes_clear = scheme == SCHEME_UNIX;
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(write(ends[0], input.bytes, input.size) >= 0 && shutdown(ends[0], SHUT_WR) == 0);
    arriving = ends[1];
    REQUIRE(write(doorbell[0], "", 1) == 1 && loop_turn() && loop_turn());
    REQUIRE(handshakes_are_done());
    close(ends[0]);
}

// Its usual spelling names the same place.
static void try_address(const char *text, enum address_use use)
{
    struct address address;
    struct address again;
    REQUIRE(without_secret(text));
    for (const char *rest = text; rest;) {
        const char *before = rest;
        if (address_list_next(&rest, &address))
            break;
        REQUIRE(!rest || rest > before);
    }
    if (address_parse(text, use, &address))
        return;
    REQUIRE(!address_parse(address.text, use, &again));
    REQUIRE(again.scheme == address.scheme && again.port == address.port &&
            again.cid == address.cid);
    REQUIRE(strcmp(again.host, address.host) == 0);
    REQUIRE(strcmp(again.place.sun_path, address.place.sun_path) == 0);
}

static void try_token(const char *text)
{
    struct token token;
    struct token again;
    char spelled[TOKEN_TEXT_BYTES];
    if (token_parse(text, &token))
        return;
    token_write(&token, spelled);
    REQUIRE(!token_parse(spelled, &again) && memcmp(&token, &again, sizeof token) == 0);
}

void fuzz_try(struct input input)
{
    static struct hello hello;
    enum parser parser = input_byte(&input) % PARSER_COUNT;
    char *text = input_text(input);
    if (parser == PADDED_HELLO) {
        input_take(&input, &hello, sizeof hello);
        try_handshakes((struct input){(const uint8_t *)&hello, sizeof hello}, SCHEME_UNIX);
    } else if (parser == AT_UNIX_SOCKET || parser == AT_TLS_PORT) {
        try_handshakes(input, parser == AT_TLS_PORT ? SCHEME_TLS : SCHEME_UNIX);
    } else if (parser == TOKEN) {
        try_token(text);
    } else {
        try_address(text, parser == ADDRESS_TO_LISTEN ? TO_LISTEN : TO_CONNECT);
    }
    free(text);
}
