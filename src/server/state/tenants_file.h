// The server's config file: who the tenants are, and what each is allowed.
#pragma once
#include "base/handle_map.h"
#include "server/state/tenants.h"

#define POLICY_BYTES_LIMIT (4 * MIB)
#define SECTION_USER_LIMIT 64
#define SECTION_LIMIT 10000
#define THREAD_LIMIT 1000000

struct section {
    char tenant[TENANT_BYTES];
    struct allowance allowance;
    unsigned given; // a bit for each key that it has
    unsigned line;
    size_t user_count;
    char socket[sizeof((struct sockaddr_un *)0)->sun_path];
};

// All zeros is a server without a file.
struct policy {
    struct section fallback;
    struct section *sections;
    size_t count;
    // Each gives the index of a section, plus one. Names are hashed in lower case too.
    struct handle_map by_name, by_folded_name, by_socket, by_user;
};

// Cuts up `text`. A failure names the line, and leaves nothing to free.
bool policy_parse(char *text, struct policy *policy, struct problem *problem);
bool policy_read(const char *path, struct policy *policy, struct problem *problem);
void policy_free(struct policy *policy);

// Its own section counts first, then [default], then `defaults`.
struct allowance policy_allowance(const struct policy *policy, const char *tenant,
                                  const struct allowance *defaults);

// The section that claims a Unix socket, or a user of one; or NULL.
const struct section *policy_socket_owner(const struct policy *policy, const char *path);
const struct section *policy_user_owner(const struct policy *policy, uid_t user);
