#include <stdlib.h>
#include <sys/mman.h>

#include "net/gateway/common/bulk.h"
#include "net/gateway/common/image_cache.h"
#include "net/gateway/common/images.h"
#include "net/gateway/common/session.h"

struct offer {
    struct offer *next;
    uint64_t argument;
    struct span pages; // as mapped here
    const uint8_t *image;
    size_t size;
    bool answered;
    bool wanted;
};

static struct offer *offers;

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
    *offer = (struct offer){.next = offers,
                            .argument = command->argument,
                            .pages = {(uintptr_t)mapped, pages.size},
                            .image = mapped + (command->span.start - pages.start),
                            .size = command->span.size};
    offers = offer;
    struct image_hash hash = image_hash_of(offer->image, offer->size);
    page->image_bytes_offered += offer->size;
    session_send((struct packet){PACKET_IMAGE_OFFER, 0, command->argument, {0, offer->size}}, &hash,
                 sizeof hash);
}

void images_receive_answer(const struct packet *packet)
{
    struct offer *offer = offers;
    while (offer && offer->argument != packet->argument)
        offer = offer->next;
    if (session_expect(offer, "an answer about a module")) {
        offer->answered = true;
        offer->wanted = packet->number;
    }
}

bool images_send_wanted(struct remote_page *page)
{
    bool any = false;
    for (struct offer **link = &offers, *at; (at = *link);) {
        if (!at->answered) {
            link = &at->next;
            continue;
        }
        if (at->wanted) {
            page->image_bytes_sent += at->size;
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
