#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "net/gateway/common/bulk.h"
#include "net/gateway/common/image_cache.h"
#include "net/gateway/common/images.h"
#include "net/gateway/common/session.h"
#include "net/gateway/common/transfers.h"

struct offer {
    struct offer *next;
    uint64_t argument;
    struct span pages; // as mapped here
    const uint8_t *image;
    size_t size;
    enum image_kind kind;
    bool was_sent; // with the offer
    bool answered;
    bool wanted;
};

// Both ends hash and copy the bytes, so it pays only on a link that is much slower than one hash.
#define HASHING_COST 6
#define HASH_SAMPLE_BYTES (256 * KIB)

static struct offer *offers; // the oldest first
static bool weights_are_kept = true;
static bool small_module_was_wanted; // the latest

static double hash_ns_per_byte(void)
{
    static uint8_t zeros[HASH_SAMPLE_BYTES];
    static int64_t least_ns;
    for (int tries = least_ns ? 0 : 3; tries; tries--) {
        int64_t began = clock_ns();
        image_hash_of(zeros, sizeof zeros);
        least_ns = (int64_t)min_u64(least_ns ? least_ns : NEVER, clock_ns() - began + 1);
    }
    return (double)least_ns / sizeof zeros;
}

static void judge_hashing(struct remote_page *page)
{
    double link = bulk_best_ns_per_byte();
    if (page && link > 0)
        page->hashing = weights_are_kept && link > HASHING_COST * hash_ns_per_byte()
                            ? HASHING_PAYS
                            : HASHING_DOES_NOT_PAY;
}

static bool is_small_module(const struct offer *offer)
{
    return offer->kind == IMAGE_MODULE && offer->size <= SMALL_IMAGE_BYTES;
}

void images_offer(const struct memory_command *command, int file, struct remote_page *page)
{
    struct span pages = pages_of(command->span.start, command->span.size);
    struct offer *offer = malloc(sizeof *offer);
    uint8_t *mapped = offer ? mmap(NULL, pages.size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file,
                                   (off_t)pages.start)
                            : MAP_FAILED;
    if (mapped == MAP_FAILED) {
        session_fail("the gateway cannot map a module of %zu bytes: %m",
                     (size_t)command->span.size);
        free(offer);
        return;
    }
    *offer = (struct offer){.kind = command->kind == COMMAND_WEIGHTS ? IMAGE_WEIGHTS : IMAGE_MODULE,
                            .argument = command->argument,
                            .pages = {(uintptr_t)mapped, pages.size},
                            .image = mapped + (command->span.start - pages.start),
                            .size = command->span.size};
    struct offer **end = &offers;
    while (*end)
        end = &(*end)->next;
    *end = offer;
    struct image_hash hash = image_hash_of(offer->image, offer->size);
    *(offer->kind == IMAGE_WEIGHTS ? &page->weight_bytes_offered : &page->image_bytes_offered) +=
        offer->size;
    if (offer->kind == IMAGE_WEIGHTS && transfers_inspect)
        transfers_inspect(offer->image, offer->size);
    if (!session_await_room())
        return;
    offer->was_sent = small_module_was_wanted && is_small_module(offer);
    size_t carried = offer->was_sent ? offer->size : 0;
    uint8_t *payload = session_compose(
        (struct packet){PACKET_IMAGE_OFFER, offer->kind, command->argument, {0, offer->size}},
        sizeof hash + carried);
    memcpy(mempcpy(payload, &hash, sizeof hash), offer->image, carried);
    session_commit(sizeof hash + carried);
    page->image_bytes_sent += carried;
    // So that the link carries one part of an upload while the next is hashed.
    session_exchange();
    images_send_wanted(page);
    session_keep_alive();
}

void images_receive_answer(const struct packet *packet)
{
    struct offer *offer = offers;
    while (offer && offer->argument != packet->argument)
        offer = offer->next;
    if (session_expect(offer, "an answer about a module")) {
        offer->answered = true;
        offer->wanted = packet->number & IMAGE_IS_WANTED;
        if (is_small_module(offer))
            small_module_was_wanted = offer->wanted;
        weights_are_kept &=
            offer->kind != IMAGE_WEIGHTS || !(packet->number & IMAGE_KIND_IS_NOT_KEPT);
    }
}

bool images_send_wanted(struct remote_page *page)
{
    bool any = false;
    judge_hashing(page);
    for (struct offer **link = &offers, *at; (at = *link);) {
        if (!at->answered) {
            link = &at->next;
            continue;
        }
        if (at->wanted && !at->was_sent) {
            *(at->kind == IMAGE_WEIGHTS ? &page->weight_bytes_sent : &page->image_bytes_sent) +=
                at->size;
            session_send((struct packet){PACKET_IMAGE, 0, at->argument}, NULL, 0);
            bulk_send(at->image, at->size);
        }
        unmap_after_bulk((void *)at->pages.start, at->pages.size);
        *link = at->next;
        free(at);
        any = true;
    }
    return any;
}
