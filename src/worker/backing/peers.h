// Descriptors pass between the workers of one tenant, for tickets that their clients have passed.
#pragma once
#include <stdbool.h>

#include "protocol/ipc_sockets.h"
#include "protocol/private_calls.h"

bool choose_at_random(void *bytes, size_t size);
bool secrets_match(const uint64_t a[IPC_SECRET_WORDS], const uint64_t b[IPC_SECRET_WORDS]);

// Returns the name of this worker's socket, or zero. From then on, `serve` gets the tickets for
// allocations, unless it is null.
uint64_t peers_listen(void (*serve)(int socket, struct ticket ticket));
bool peers_is_own(const struct ticket *ticket);

// Returns a socket on which the ticket's maker answers, or -1.
int peers_present(const struct ticket *ticket);

// Takes over the descriptor, and gives it out for the ticket until it is withdrawn. Null on
// failure.
struct offered_file {
    struct offered_file *next;
    struct ticket ticket;
    int descriptor;
};

struct offered_file *peers_offer_file(int descriptor);
void peers_withdraw_file(void *offered);

// Returns the descriptor, or -1.
int peers_fetch_file(const struct ticket *ticket);
