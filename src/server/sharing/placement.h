// This server's part when a client chooses among several. The processes of a job never talk to each
// other, so each server repeats to all of them the rank that it gave the first. They then try the
// servers in one order, and the first claim that is granted binds the rest.
#pragma once
#include "server/state/clients.h"

struct applicant {
    const struct tenant *tenant;
    struct origin origin;
    uint64_t job;
    uint64_t memory; // zero if it names no amount
};

enum presence placement_presence(const struct applicant *applicant);

// By the latest survey of the GPUs.
struct offer_answer placement_answer(const struct applicant *applicant, enum verb verb);

// For a client that is no longer listed.
void placement_note_end(const struct client *client);
