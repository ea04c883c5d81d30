#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "net/gateway/common/bulk.h"
#include "net/gateway/common/image_cache.h"
#include "net/gateway/common/images.h"
#include "net/gateway/common/session.h"
#include "os/shared_file.h"
#include "protocol/host_usage.h"

#define ARRIVING_LIMIT 4096
#define ARRIVING_BYTES_LIMIT (2 * REMOTE_IMAGE_SIZE_LIMIT)

enum stage {
    OFFERED,
    CARRIED, // by its offer, and taken unless it was cached
    WANTED,
    LANDING
};

struct image {
    struct image *next;
    enum stage stage;
    enum image_kind kind;
    uint64_t argument;
    size_t size;
    struct image_hash hash;
    int file;
    uint8_t *bytes;
    uint64_t bulk;
};

static void (*hand_over)(uint64_t id, int file);
static struct image *images; // the oldest first
static size_t arriving_count;
static uint64_t arriving_bytes;

void images_start(void (*to_worker)(uint64_t id, int file))
{
    hand_over = to_worker;
}

// False if it is not wanted: its file is then the cached one, or -1.
static bool make_room(struct image *image)
{
    if (!image->size || image->size > REMOTE_IMAGE_SIZE_LIMIT ||
        image->size > ARRIVING_BYTES_LIMIT - arriving_bytes) {
        log_warn("refused a module of %zu bytes; one may have %zu GiB, and all that are on their "
                 "way twice that",
                 image->size, REMOTE_IMAGE_SIZE_LIMIT / GIB);
        return false;
    }
    if ((image->file = image_cache_find(image->kind, &image->hash, image->size)) >= 0)
        return false;
    if (host_lack_for(arriving_bytes + image->size))
        return false;
    int file = shared_file_create("culvert-image", image->size);
    if (file >= 0 && !(image->bytes = shared_file_map(file, 0, image->size)))
        close(file);
    if (!image->bytes)
        return false;
    image->file = file;
    arriving_bytes += image->size;
    return true;
}

static void take_offer(struct image **end, const struct packet *packet, size_t payload_size)
{
    size_t carried = sub_sat(payload_size, sizeof(struct image_hash));
    if (!session_expect(
            !*end && payload_size >= sizeof(struct image_hash) &&
                (!carried || (carried == packet->span.size && carried <= SMALL_IMAGE_BYTES)) &&
                packet->number <= IMAGE_WEIGHTS && arriving_count < ARRIVING_LIMIT,
            "an offer of a module"))
        return;
    if (!(*end = calloc(1, sizeof **end))) {
        session_fail("the server's gateway ran out of memory");
        return;
    }
    **end = (struct image){.kind = packet->number,
                           .argument = packet->argument,
                           .size = packet->span.size,
                           .file = -1};
    memcpy(&(*end)->hash, packet->payload, sizeof(struct image_hash));
    arriving_count++;
    if (carried && make_room(*end))
        memcpy((*end)->bytes, packet->payload + sizeof(struct image_hash), carried);
    (*end)->stage = carried ? CARRIED : OFFERED;
}

bool images_receive(const struct packet *packet, size_t payload_size)
{
    struct image **link = &images;
    while (*link && (*link)->argument != packet->argument)
        link = &(*link)->next;
    struct image *image = *link;
    if (packet->kind == PACKET_IMAGE_OFFER) {
        take_offer(link, packet, payload_size);
    } else if (session_expect(image && image->stage == WANTED, "a module")) {
        if (bulk_must_wait(image->bytes, image->size))
            return false;
        image->bulk = bulk_expect(image->bytes, image->size);
        image->stage = LANDING;
    }
    return true;
}

// The worker gets the file only afterwards, since it could write to it.
static void keep_landed(struct image *image)
{
    struct image_hash found = image_hash_of(image->bytes, image->size);
    if (session_expect(memcmp(&found, &image->hash, sizeof found) == 0, "a module's hash"))
        image_cache_add(image->kind, &found, image->bytes, image->size);
    munmap(image->bytes, image->size);
    arriving_bytes -= image->size;
}

static void answer(const struct image *image)
{
    uint32_t bits = (image->bytes ? IMAGE_IS_WANTED : 0) |
                    (image_cache_keeps(image->kind) ? 0 : IMAGE_KIND_IS_NOT_KEPT);
    session_send((struct packet){PACKET_IMAGE_ANSWER, bits, image->argument}, NULL, 0);
}

bool images_answer_and_collect(void)
{
    bool any = false;
    for (struct image **link = &images, *at; (at = *link);) {
        bool is_done = at->stage == CARRIED || (at->stage == LANDING && bulk_has_landed(at->bulk));
        any |= is_done || at->stage == OFFERED;
        if (at->stage == OFFERED) {
            is_done = !make_room(at);
            at->stage = WANTED;
            answer(at);
        } else if (at->stage == CARRIED) {
            answer(at);
        }
        if (is_done && at->bytes)
            keep_landed(at);
        if (!is_done) {
            link = &at->next;
            continue;
        }
        hand_over(at->argument, at->file);
        *link = at->next;
        arriving_count--;
        free(at);
    }
    return any;
}
