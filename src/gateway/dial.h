// The near gateway's connections to its server.
#pragma once
#include "access/stream.h"
#include "base/problem.h"
#include "link/link.h"

// Starts the session for the program that `claims` describes, and returns its first strand or
// NULL. `grace_ns` gets the server's.
struct conduit *dial_first(const struct address *address, const struct proof *claims,
                           int64_t *grace_ns, struct problem *problem);

// Joins that session, as link_options.dial.
struct conduit *dial_again(unsigned strand, char problem[LINK_PROBLEM_BYTES], bool *final);
