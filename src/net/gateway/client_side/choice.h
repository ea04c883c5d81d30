// Which server a client-side gateway uses. server/sharing/placement.h says how a job's processes
// come to agree.
#pragma once
#include "net/auth/network.h"
#include "protocol/greeting.h"

struct choice {
    struct address address;
    struct endpoint endpoints[ENDPOINT_LIMIT];
    size_t endpoint_count;
    bool was_among_several;
    char failure[LONG_REFUSAL_BYTES];
};

// Nothing is asked if `servers` names only one.
bool choose_server(const char *servers, const struct hello *hello, struct choice *choice);
