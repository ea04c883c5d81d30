// Puts one question to every server of a list at once.
#pragma once
#include "net/auth/network.h"
#include "net/auth/stream.h"

#define CANDIDATE_LIMIT 256

struct candidate {
    struct address address; // numeric, once its name has been looked up
    struct endpoint endpoint;
    unsigned place; // of its entry in the list
    bool has_answered;
    struct offer_answer answer;
    struct problem silence; // why it has not
};

// Ends when all have answered or failed, or one runs the job. Once one has room, the rest get only
// a little longer. Returns how many there are. A process can call it once.
size_t probe(const char *servers, const struct question *question, bool any_will_do,
             struct candidate found[CANDIDATE_LIMIT]);
