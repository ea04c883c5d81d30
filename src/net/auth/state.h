// The folder in which a server keeps its key, its tokens and its tenants' caches.
#pragma once
#include <limits.h>
#include <stddef.h>

#include "base/log.h"
#include "protocol/account.h"

#define STATE_FOLDER_BYTES (PATH_MAX - 256) // leaves room for the names inside

struct state {
    char folder[STATE_FOLDER_BYTES]; // absolute; it may not exist yet
};

// Each has a folder for each tenant.
extern const char *const cache_folder_names[CACHE_KINDS];

// Takes `given`, else CULVERT_STATE, else the user's default.
bool state_locate(const char *given, struct state *state, struct problem *problem);

void state_path(const struct state *state, const char *name, char path[PATH_MAX]);

// Makes a folder inside, and those above it, for this user alone.
bool state_make_folder(const struct state *state, const char *name, char path[PATH_MAX],
                       struct problem *problem);

// Makes the state folder and waits for the right to change its files, which lasts until the
// descriptor is closed. -1 on failure. Readers need no lock.
int state_lock(const struct state *state, struct problem *problem);

// Under the lock. A reader, or a crash, finds either the old file or the new one. On a full disk
// the caches make way.
bool state_replace(const struct state *state, const char *name, const void *bytes, size_t size,
                   struct problem *problem);
