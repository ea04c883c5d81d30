// The client's gateway's connections to its server.
#pragma once
#include "base/log.h"
#include "net/auth/network.h"
#include "net/auth/stream.h"
#include "net/link/link.h"

// Finds the endpoints of an address, if the user's credentials and consent allow its use. Returns
// how many, or 0. Any thread may call this and dial_question.
size_t dial_look_up(const struct address *address, struct endpoint endpoints[ENDPOINT_LIMIT],
                    struct problem *problem);

// Starts no session.
bool dial_question(const struct address *address, const struct endpoint *endpoint,
                   const struct question *question, struct offer_answer *answer,
                   struct problem *problem);

// Starts the session for the program that `claims` describes, at the first endpoint that admits it,
// and returns its first subflow or NULL. `grace_ns` gets the server's.
struct transport *dial_first(const struct address *address, const struct endpoint *endpoints,
                             size_t count, const struct proof *claims, int64_t *grace_ns,
                             struct problem *problem);

// Joins that session, as link_options.dial.
struct transport *dial_again(unsigned subflow, char problem[LINK_PROBLEM_BYTES], bool *final);
