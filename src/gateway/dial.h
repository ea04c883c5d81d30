// The near gateway's connections to its server.
#pragma once
#include "access/network.h"
#include "access/stream.h"
#include "base/problem.h"
#include "link/link.h"

// Finds the endpoints of an address, if the user's credentials and consent allow its use. Returns
// how many, or 0. Any thread may call this and dial_question.
size_t dial_look_up(const struct address *address, struct endpoint endpoints[ENDPOINT_LIMIT],
                    struct problem *problem);

// Starts no session.
bool dial_question(const struct address *address, const struct endpoint *endpoint,
                   const struct question *question, struct offer_answer *answer,
                   struct problem *problem);

// Starts the session for the program that `claims` describes, at the first endpoint that admits it,
// and returns its first strand or NULL. `grace_ns` gets the server's.
struct conduit *dial_first(const struct address *address, const struct endpoint *endpoints,
                           size_t count, const struct proof *claims, int64_t *grace_ns,
                           struct problem *problem);

// Joins that session, as link_options.dial.
struct conduit *dial_again(unsigned strand, char problem[LINK_PROBLEM_BYTES], bool *final);
