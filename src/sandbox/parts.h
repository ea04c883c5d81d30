// The steps of confine(). Those that return false, or -1, leave the cause in errno.
#pragma once
#include <stdbool.h>
#include <sys/stat.h>

#include "protocol/account.h"

#define LIBRARY_COUNT 2

// devices.c
void devices_load_module(void);
void devices_each(void (*visit)(const char *path, const struct stat *facts, void *argument),
                  void *argument);

// environment.c
void environment_scrub(void);
void environment_name_cache(const char *folder, uint64_t limit);

// identity.c
int identity_own_folder(const char *path, uid_t user); // makes it if need be, and opens it
bool identity_drop(uid_t user, bool uses_gpu);
void identity_forbid_dumps(bool hide_from_own_user);

// shared_memory.c: returns the tenant's folder, which stays open.
int shared_memory_open(const struct account_terms *terms);
void shared_memory_sweep(void);
void shared_memory_leave(void);

// paths.c: returns a Landlock ruleset. Each library is a handle from dlopen or null, and a gateway
// has no list of them. Folders may be -1.
int paths_plan(int version, void *const libraries[LIBRARY_COUNT], int cache, int shared_memory);
bool paths_restrict(int ruleset);

// denials.c
bool denials_catch(void);

// system_calls.c
bool system_calls_restrict(bool has_own_user);
