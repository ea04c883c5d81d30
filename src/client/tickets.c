#include "client/tickets.h"

#include <stdlib.h>

#include "client/distant.h"
#include "client/pinned.h"

#define TICKET_COUNT (66 * KIB) // more than a slab's largest block holds, so they have pages alone
#define TRIES 64
#define VALUE_STEP 2 // a late upload uses the value before its own too

struct tickets {
    _Atomic uint32_t *words;
    size_t next;
    uint32_t values[TICKET_COUNT]; // the last that each word was given to reach
};

void tickets_drop_all(struct context *context)
{
    free(context->tickets);
    context->tickets = NULL;
}

static void make_tickets(struct context *context)
{
    static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&making);
    struct tickets *tickets = context->tickets ? NULL : calloc(1, sizeof *tickets);
    if (tickets && pinned_allocate_internal((void **)&tickets->words, sizeof tickets->values)) {
        free(tickets);
    } else if (tickets) {
        state_lock();
        context->tickets = tickets;
        state_unlock();
    }
    pthread_mutex_unlock(&making);
}

struct ticket ticket_take(void)
{
    struct context *context = this_thread.context;
    struct ticket ticket = {0};
    if (!context || !context->usable)
        return ticket;
    if (!context->tickets)
        make_tickets(context);
    state_lock();
    struct tickets *tickets = context->tickets;
    for (int try = 0; tickets && !ticket.word && try < TRIES; try++) {
        size_t slot = tickets->next++ % TICKET_COUNT;
        if (tickets->words[slot] == tickets->values[slot])
            ticket = (struct ticket){&tickets->words[slot], tickets->values[slot] += VALUE_STEP};
    }
    state_unlock();
    return ticket;
}

bool is_ticket(CUdeviceptr address)
{
    state_lock();
    const struct tickets *tickets = this_thread.context ? this_thread.context->tickets : NULL;
    bool found = tickets && address - (uintptr_t)tickets->words < sizeof tickets->values;
    state_unlock();
    return found;
}

CUresult ticket_follow(struct ticket ticket, CUstream stream, struct span download)
{
    CUresult result =
        remote_cuStreamWriteValue32_v2(stream, (uintptr_t)ticket.word, ticket.value, 0);
    if (!result)
        distant_tell((struct note){NOTE_DOWNLOAD, ticket.value, (uintptr_t)ticket.word, download});
    return result;
}
