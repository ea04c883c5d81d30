#include "object.h"

#include <stdlib.h>
#include <string.h>

#include "base/handle_map.h"
#include "call.h"

static struct handle_map live;

uint64_t next_id(void)
{
    static uint64_t last;
    return ++last;
}

void object_adopt(struct object *object, struct object_kind *kind, void *owner)
{
    *object = (struct object){.kind = kind, .id = next_id(), .owner = owner};
    if (owner) {
        object->link = &object->owner->children;
        object->next = *object->link;
        if (object->next)
            object->next->link = &object->next;
        *object->link = object;
    }
    if (!handle_map_put(&live, (uintptr_t)object, object))
        abort();
}

void *object_new(struct object_kind *kind, void *owner)
{
    struct object *object = kind->spare;
    if (object) {
        kind->spare = object->next;
        memset(object, 0, kind->size);
    } else {
        object = must_allocate(kind->size);
    }
    object_adopt(object, kind, owner);
    return object;
}

bool object_is(const void *handle, const struct object_kind *kind)
{
    const struct object *object = handle ? handle_map_get(&live, (uintptr_t)handle) : NULL;
    return object && object->kind == kind;
}

void object_drop_children(void *handle)
{
    struct object *object = handle;
    while (object->children)
        object_drop(object->children);
}

void object_drop(void *handle)
{
    struct object *object = handle;
    if (object->kind->finish)
        object->kind->finish(object);
    object_drop_children(object);
    handle_map_take(&live, (uintptr_t)object);
    if (object->link) {
        *object->link = object->next;
        if (object->next)
            object->next->link = object->link;
    }
    object->id = 0;
    if (!object->kind->reuses_itself) {
        object->next = object->kind->spare;
        object->kind->spare = object;
    }
}

void *object_next_child(const void *owner, const struct object_kind *kind, const void *previous)
{
    struct object *child = previous ? ((const struct object *)previous)->next
                                    : ((const struct object *)owner)->children;
    while (child && child->kind != kind)
        child = child->next;
    return child;
}
