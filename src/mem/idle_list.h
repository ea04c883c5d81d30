// The entries of a cache that nobody holds, from the least recently used on.
#pragma once
#include <stdbool.h>
#include <stddef.h>

struct idle_link {
    struct idle_link *older;
    struct idle_link *newer;
};

// All zeros is an empty list.
struct idle_list {
    struct idle_link *oldest;
    struct idle_link *newest;
};

#define OWNER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

static inline void idle_add(struct idle_list *list, struct idle_link *link)
{
    *link = (struct idle_link){.older = list->newest};
    *(list->newest ? &list->newest->newer : &list->oldest) = link;
    list->newest = link;
}

static inline void idle_remove(struct idle_list *list, struct idle_link *link)
{
    *(link->older ? &link->older->newer : &list->oldest) = link->newer;
    *(link->newer ? &link->newer->older : &list->newest) = link->older;
}

// A limit of zero is none.
static inline bool exceeds(size_t amount, size_t limit)
{
    return limit && amount > limit;
}
