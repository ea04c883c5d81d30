// Both ends send messages and bulk at once, each on its own thread, while connections fail.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "rig.h"

#define MESSAGES 500
#define BULK_EVERY 8
#define BULKS (MESSAGES / BULK_EVERY + 1)
#define SCRIBBLE 0x5a

struct party {
    struct link *link;
    uint64_t seed, peer_seed;
    unsigned composed, consumed;
    uint64_t sent, freed, expected, checked;
    char *sources[BULKS], *targets[BULKS];
    char *model;
};

static atomic_int parties_done;

// Both ends work out the same contents. Some of them can be compressed.
static size_t make_contents(uint64_t seed, uint64_t number, bool bulk, char *bytes)
{
    struct random random = {hash_word(seed, 2 * number + bulk)};
    size_t size = bulk ? random_size(&random, 21) : 1 + random_size(&random, 17);
    if (!random_below(&random, bulk ? 3 : 100))
        size = (1 + random_below(&random, 4)) * PIECE_BYTES - random_below(&random, 2);
    if (bytes) {
        size_t noise = random_below(&random, 2) ? size : size / 8;
        random_fill(&random, bytes, noise);
        memset(bytes + noise, (int)number, size - noise);
    }
    return size;
}

static void send_next(struct party *party)
{
    if (party->composed % BULK_EVERY == 0) {
        char *source = malloc(make_contents(party->seed, party->sent, true, NULL) + 1);
        size_t size = make_contents(party->seed, party->sent, true, source);
        party->sources[party->sent++] = source;
        EXPECT(link_send_bulk(party->link, source, size) == party->sent);
    }
    char *space = link_compose(party->link, LINK_MESSAGE_LIMIT);
    EXPECT((uintptr_t)space % 8 == 0);
    link_commit(party->link, make_contents(party->seed, party->composed++, false, space));
}

static bool receive_next(struct party *party)
{
    size_t size;
    const char *message = link_peek(party->link, &size);
    if (!message)
        return false;
    if (party->consumed % 16 == 0)
        link_advance(party->link, NULL, 0, 0);
    EXPECT(party->consumed < MESSAGES && (uintptr_t)message % 8 == 0);
    EXPECT(size == make_contents(party->peer_seed, party->consumed, false, party->model));
    EXPECT(memcmp(message, party->model, size) == 0);
    link_consume(party->link);
    if (party->consumed++ % BULK_EVERY == 0) {
        size = make_contents(party->peer_seed, party->expected, true, NULL);
        char *target = party->targets[party->expected++] = malloc(size + 1);
        EXPECT(link_expect_bulk(party->link, target, size) == party->expected);
    }
    return true;
}

// Finished memory is freed or overwritten at once, so that any later touch shows.
static void settle_bulk(struct party *party)
{
    while (party->freed < link_bulk_sent(party->link))
        free(party->sources[party->freed++]);
    for (; party->checked < link_bulk_received(party->link); party->checked++) {
        size_t size = make_contents(party->peer_seed, party->checked, true, party->model);
        EXPECT(memcmp(party->targets[party->checked], party->model, size) == 0);
        memset(party->targets[party->checked], SCRIBBLE, size);
    }
}

static void *converse(void *argument)
{
    struct party *party = argument;
    struct random random = {party->seed};
    for (bool done = false; parties_done < 2;) {
        for (int burst = random_below(&random, 8); burst; burst--)
            if (party->composed < MESSAGES && link_has_room(party->link))
                send_next(party);
        link_advance(party->link, NULL, 0, random_below(&random, 2) * NS_PER_MS);
        if (link_failure(party->link))
            fprintf(stderr, "%s\n", link_failure(party->link));
        EXPECT(!link_failure(party->link));
        for (int burst = random_below(&random, 16); burst && receive_next(party);)
            burst--;
        settle_bulk(party);
        if (!random_below(&random, 32))
            rig_adopt_late();
        if (!done && party->consumed == MESSAGES && party->freed == BULKS &&
            party->checked == BULKS) {
            done = true;
            parties_done++;
        }
    }
    return NULL;
}

static void exchange(int64_t grace_ns)
{
    rig_start(grace_ns, 1 + random_below(&dice, 4));
    uint64_t seeds[] = {random_word(&dice), random_word(&dice)};
    struct party parties[2];
    for (int i = 0; i < 2; i++)
        parties[i] = (struct party){.link = i ? rig.far : rig.near,
                                    .seed = seeds[i],
                                    .peer_seed = seeds[!i],
                                    .model = malloc(2 * MIB)};
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, converse, &parties[1]) == 0);
    converse(&parties[0]);
    pthread_join(thread, NULL);
    rig_stop();
    for (struct party *party = parties; party < parties + 2; party++) {
        memset(party->model, SCRIBBLE, 2 * MIB);
        for (unsigned i = 0; i < BULKS; i++) {
            size_t size = make_contents(party->peer_seed, i, true, NULL);
            EXPECT(memcmp(party->targets[i], party->model, size) == 0);
            free(party->targets[i]);
        }
        free(party->model);
    }
}

TEST(all_arrives_once_and_in_order)
{
    exchange(60 * NS_PER_S);
    EXPECT(rig.dials[0] == 0 && rig.dials[1] == 1);
}

PROPERTY(all_arrives_once_despite_cuts_and_late_adoptions)
{
    rig.choppy = true;
    rig.cuts = 200;
    rig.latecomers = 20;
    exchange(60 * NS_PER_S);
    EXPECT(rig.cuts < 150);
}

PROPERTY(all_arrives_once_despite_silent_losses)
{
    rig.choppy = true;
    rig.cuts = 100;
    rig.silences = 2;
    exchange(2 * NS_PER_S);
    EXPECT(rig.silences < 2);
}
