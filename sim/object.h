// What all handles have in common. A handle is the address of a struct that starts with an object.
// Its memory is never freed: it goes to the next object of its kind, as with the real driver.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct object_kind {
    size_t size;
    void (*finish)(void *object); // optional: releases what the object holds
    bool reuses_itself;           // the kind decides when a dropped object may serve again
    struct object *spare;
};

struct object {
    struct object_kind *kind;
    uint64_t id; // never reused; zero once dropped
    struct object *owner;
    struct object *children; // newest first
    struct object *next;
    struct object **link; // what points here
};

// A zeroed object, which is dropped with its owner if it has one.
void *object_new(struct object_kind *kind, void *owner);

// Makes a handle of memory that the caller provides.
void object_adopt(struct object *object, struct object_kind *kind, void *owner);

bool object_is(const void *handle, const struct object_kind *kind);

void object_drop(void *handle);
void object_drop_children(void *handle);

// Walks the children of one kind: pass NULL for the first.
void *object_next_child(const void *owner, const struct object_kind *kind, const void *previous);

uint64_t next_id(void);
