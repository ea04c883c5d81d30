// The host memory of `serve --swap`. Workers take it for themselves, within what is decided here.
// Whatever they do not hold the manager does, so that nothing else on the machine can take it.
#pragma once
#include "server/state/clients.h"

#define LARGEST_FIGURE TIB // of a worker's, so that no sum overflows

bool swap_space_open(uint64_t size, struct problem *problem);

// Starts setting it aside.
void swap_space_start(void);

// The size, less what the machine has no free memory for.
uint64_t swap_usable(void);

struct swap_space {
    uint64_t needed; // holds the only copies of something
    uint64_t taken;  // with spare copies, and what orders and offers under way will take
};

struct swap_space swap_space_now(void);

// The part of a client's that holds only spare copies, or nothing.
uint64_t swap_spare_of(const struct client *client);

// The part of its worker's memory that is swap, and so not its tenant's.
uint64_t swap_held_by(const struct client *client);

// How much more workers may take now. Two clients can only change places with a little to spare, so
// it goes up to `margin` past the size.
uint64_t swap_space_left(uint64_t margin);

// Hands a part of what nobody holds to an idle client, so that it can leave sooner.
void swap_space_offer(int64_t now);

// Has spare copies given up, as far as the requests that are granted need their room.
void swap_space_step(void);
