#include "mem/events.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "mem/errors.h"

struct subscription {
    culvert_mem_listener *listener;
    void *user;
    unsigned running; // calls of the listener
    bool ending;
    struct subscription *next;
};

// Guards the list and its entries, but is not held while a listener runs.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t listener_returned = PTHREAD_COND_INITIALIZER;
static struct subscription *subscriptions;
static _Thread_local unsigned listeners_on_stack;

void events_send(enum culvert_mem_event event, struct span span)
{
    listeners_on_stack++;
    pthread_mutex_lock(&lock);
    for (struct subscription *at = subscriptions; at; at = at->next) {
        if (at->ending)
            continue;
        at->running++;
        pthread_mutex_unlock(&lock);
        at->listener(at->user, event, (void *)span.start, span.size);
        pthread_mutex_lock(&lock);
        if (--at->running == 0 && at->ending)
            pthread_cond_broadcast(&listener_returned);
    }
    pthread_mutex_unlock(&lock);
    listeners_on_stack--;
}

enum culvert_mem_status events_subscribe(culvert_mem_listener *listener, void *user)
{
    struct subscription *added = malloc(sizeof *added);
    if (!added)
        return FAIL_NO_MEMORY();
    pthread_mutex_lock(&lock);
    *added = (struct subscription){.listener = listener, .user = user, .next = subscriptions};
    subscriptions = added;
    pthread_mutex_unlock(&lock);
    return CULVERT_MEM_OK;
}

static void end_subscription(struct subscription *ended)
{
    ended->ending = true;
    while (ended->running)
        pthread_cond_wait(&listener_returned, &lock);
    struct subscription **link = &subscriptions;
    while (*link != ended)
        link = &(*link)->next;
    *link = ended->next;
}

enum culvert_mem_status culvert_mem_unsubscribe(culvert_mem_listener *listener, void *user)
{
    if (listeners_on_stack)
        return FAIL(CULVERT_MEM_INVALID, "a subscription cannot end inside a listener, since that "
                                         "would wait for itself; end it afterwards");
    pthread_mutex_lock(&lock);
    struct subscription *found = subscriptions;
    while (found && (found->listener != listener || found->user != user || found->ending))
        found = found->next;
    if (found)
        end_subscription(found);
    pthread_mutex_unlock(&lock);
    if (!found)
        return FAIL(CULVERT_MEM_INVALID,
                    "no such subscription; pass the listener and user that were subscribed");
    free(found);
    return CULVERT_MEM_OK;
}
