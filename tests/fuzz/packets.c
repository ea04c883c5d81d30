// A server-side gateway's whole session, between stubs of the link and of a worker. The input is a
// byte that picks the service, and then records: a 16-bit length and a packet. A packet of kind 0
// is the worker's doing: it writes `span.start` at offset `argument` of mapping `number`.
#include <stdlib.h>

#include "coherence/changes.h"
#include "fuzz.h"
#include "net/gateway/common/channels.h"
#include "net/gateway/common/image_cache.h"
#include "net/gateway/common/roles.h"
#include "os/copy_pool.h"
#include "os/futex_fd.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "sandbox_control.h"

#define SCRIBBLE 0
#define TRANSFER_LIMIT 128
#define ADDRESS (64 * GIB)

static struct peers {
    struct input rest;
    struct input current;
    bool is_paused; // so that the gateway sends between two packets
    bool owes_welcome;
    bool has_left;
    unsigned waits; // for the current packet; this worker never answers
    struct span landings[TRANSFER_LIMIT];
    uint64_t expected;
    uint64_t landed;
    uint64_t sent;
    size_t capacity;
    void *composed;
} peers;

static void next_packet(void)
{
    uint16_t size;
    input_take(&peers.rest, &size, sizeof size);
    peers.current = input_copy(&peers.rest, size);
}

const void *link_peek(struct link *link, size_t *size)
{
    if (peers.is_paused || peers.owes_welcome)
        return NULL;
    if (!peers.current.bytes && peers.rest.size)
        next_packet();
    const struct packet *packet = (const void *)peers.current.bytes;
    *size = peers.current.size;
    peers.has_left = !packet || ++peers.waits > 2 * TRANSFER_LIMIT;
    if (!packet || *size < sizeof *packet || packet->kind != SCRIBBLE)
        return packet;
    sandbox_scribble(packet->number, packet->argument, packet->span.start);
    link_consume(link);
    return NULL;
}

// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)
void link_consume(struct link *link)
{
    peers.is_paused = peers.current.size % 2 == 0;
    peers.waits = 0;
    free((void *)peers.current.bytes);
    peers.current = (struct input){0};
}

// Bulk lands as late as it can, to catch pages that were unmapped too soon.
void link_advance(struct link *link, struct pollfd *others, size_t count, int64_t longest_ns)
{
    if (peers.landed < peers.expected) {
        struct span landing = peers.landings[peers.landed++ % TRANSFER_LIMIT];
        memset((void *)landing.start, 1, landing.size);
    }
    for (size_t i = 0; i < count; i++)
        others[i].revents = i == 0 && peers.owes_welcome ? POLLIN : 0;
    peers.is_paused &= !count;
}

const char *link_failure(const struct link *link)
{
    return NULL;
}

// This link has no outages.
void link_expect_end(struct link *link)
{
}

bool link_peer_said_goodbye(const struct link *link)
{
    return peers.has_left;
}

bool link_has_room(const struct link *link)
{
    return true;
}

void *link_compose(struct link *link, size_t capacity)
{
    REQUIRE(capacity <= LINK_MESSAGE_LIMIT && !peers.composed);
    return peers.composed = malloc(peers.capacity = capacity);
}

void link_commit(struct link *link, size_t size)
{
    REQUIRE(size <= peers.capacity);
    free(peers.composed);
    peers.composed = NULL;
}

uint64_t link_send_bulk(struct link *link, const void *bytes, size_t size)
{
    REQUIRE(memcmp(bytes, bytes, size) == 0); // the sanitizer checks that it is all there
    return ++peers.sent;
}

uint64_t link_expect_bulk(struct link *link, void *bytes, size_t size)
{
    REQUIRE(peers.expected - peers.landed < TRANSFER_LIMIT);
    peers.landings[peers.expected % TRANSFER_LIMIT] = (struct span){(uintptr_t)bytes, size};
    return ++peers.expected;
}

uint64_t link_bulk_sent(struct link *link)
{
    return peers.sent;
}

uint64_t link_bulk_received(struct link *link)
{
    return peers.landed;
}

bool link_carries_bulk(const struct link *link)
{
    return peers.landed < peers.expected;
}

struct futex_watch *futex_watch_start(struct futex_counter *counter, const uint64_t *seen,
                                      unsigned rest_us)
{
    return (void *)counter;
}

void futex_fd_arm(void)
{
}

int futex_fd(void)
{
    return -1;
}

void futex_fd_clear(void)
{
}

void pool_populate(void *pages, size_t size)
{
    memset(pages, 0, size);
}

void pool_read(void (*read)(char *, const char *, size_t), const void *bytes, size_t size)
{
    read(NULL, bytes, size);
}

int shared_file_create(const char *name, uint64_t size)
{
    return sandbox_open();
}

void *shared_file_map(int file, uint64_t offset, uint64_t size)
{
    return file < 0 ? NULL : sandbox_map(size);
}

void *shared_file_map_aligned(int file, uint64_t offset, size_t size)
{
    return sandbox_map(size);
}

// NOLINTBEGIN(*reserved-identifier,cert-dcl*): the linker's names
bool __wrap_socket_send(int socket, const void *bytes, size_t size, int descriptor)
{
    return true;
}

bool __wrap_socket_receive(int socket, void *bytes, size_t size, int *descriptor)
{
    memset(bytes, 0, size);
    *descriptor = sandbox_open();
    peers.owes_welcome = false;
    return true;
}
// NOLINTEND(*reserved-identifier,cert-dcl*)

static int ask_for_worker(const struct hello *hello)
{
    peers.owes_welcome = true;
    return sandbox_open();
}
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)

void fuzz_prepare(void)
{
    sandbox_prepare();
}

static void add(struct packet packet, const void *payload, size_t size)
{
    seed_add(&(uint16_t){sizeof packet + size}, sizeof(uint16_t));
    seed_add(&packet, sizeof packet);
    seed_add(size ? payload : "", size);
}

// It uses the last bytes of the region, so that a small change goes past them.
static void write_memory_seed(size_t size, bool exposed)
{
    const struct change change = {ADDRESS + size - CHANGE_BYTES, 0xff0f, {1, 2}};
    const struct span whole = {ADDRESS, size};
    seed_add_byte(SERVICE_CUDA);
    add((struct packet){PACKET_MAP, 0, 1, whole}, NULL, 0);
    add((struct packet){PACKET_FLAG, 0, 0, {ADDRESS + 128, 4}}, NULL, 0);
    add((struct packet){PACKET_WATCH, 1, ADDRESS, whole}, NULL, 0);
    if (exposed) {
        add((struct packet){PACKET_EXPOSE, 0, ADDRESS, whole}, &(struct exposure){0},
            sizeof(struct exposure));
        add((struct packet){PACKET_CHANGES, 0, 0, whole}, &change, sizeof change);
    }
    add((struct packet){PACKET_WRITE, 0, 0, {ADDRESS + size - 8, 8}}, "12345678", 8);
    add((struct packet){PACKET_BULK, 0, 0, {ADDRESS + PAGE_BYTES, PAGE_BYTES}}, NULL, 0);
    add((struct packet){PACKET_RELEASE, 1, ADDRESS}, NULL, 0);
    add((struct packet){SCRIBBLE, 1, 128, {5}}, NULL, 0);
    add((struct packet){PACKET_UNMAP, 0, 0, {ADDRESS + PAGE_BYTES, PAGE_BYTES}}, NULL, 0);
    seed_end();
}

void fuzz_write_seeds(void)
{
    write_memory_seed(3 * PAGE_BYTES, false);
    write_memory_seed(3 * PAGE_BYTES, true);
    write_memory_seed(256 * KIB, false);

    seed_add_byte(SERVICE_CUDA);
    add((struct packet){PACKET_CHANNEL, 0}, NULL, 0);
    add((struct packet){PACKET_CHANNEL_BYTES, 0}, "a request", 9);
    add((struct packet){SCRIBBLE, 1, offsetof(struct channel_memory, reply_counters), {64}}, NULL,
        0);
    add((struct packet){PACKET_CHANNEL_CREDIT, 0, 64}, NULL, 0);
    add((struct packet){SCRIBBLE, 1, offsetof(struct channel_memory, request_counters.read), {MIB}},
        NULL, 0);
    add((struct packet){PACKET_CHANNEL_BYTES, 0}, "no room.", 8);
    seed_end();

    struct image_hash hash = image_hash_of((const uint8_t *)"\1\1\1\1", 4);
    seed_add_byte(SERVICE_CUDA);
    add((struct packet){PACKET_IMAGE_OFFER, 0, 2, {0, 4}}, &hash, sizeof hash);
    add((struct packet){PACKET_IMAGE, 0, 2}, NULL, 0);
    uint8_t carrier[sizeof hash + 4];
    memset(mempcpy(carrier, &hash, sizeof hash), 1, 4);
    add((struct packet){PACKET_IMAGE_OFFER, 0, 3, {0, 4}}, carrier, sizeof carrier);
    add((struct packet){PACKET_CHANNEL, CALLBACK_CHANNEL}, NULL, 0);
    add((struct packet){PACKET_EXITING}, NULL, 0);
    seed_end();

    seed_add_byte(SERVICE_NVML);
    add((struct packet){PACKET_MAIL, 3, 8, {0, 8}}, "12345678", 8);
    add((struct packet){SCRIBBLE, 0, CACHE_LINE, {1}}, NULL, 0);
    seed_end();
}

// A hello is too long for a fuzzer to carry about.
static struct input hello_for(enum service service)
{
    const struct hello hello = {{PROTOCOL_MAGIC, PROTOCOL_VERSION}, service};
    struct packet *packet = malloc(sizeof *packet + sizeof hello);
    REQUIRE(packet);
    *packet = (struct packet){PACKET_HELLO};
    memcpy(packet->payload, &hello, sizeof hello);
    return (struct input){(uint8_t *)packet, sizeof *packet + sizeof hello};
}

void fuzz_try(struct input input)
{
    enum service service = input_byte(&input) % 4;
    peers = (struct peers){input, service ? hello_for(service) : (struct input){0}};
    relay_server_side(NULL, &(struct server_side_options){.ask_for_worker = ask_for_worker});
    free((void *)peers.current.bytes);
    sandbox_reset();
}
