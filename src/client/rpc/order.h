// Order across threads. A call that returned before another began must reach the driver first,
// though they travel on different channels; so a request names the deferred ones that it follows.
// Sequences are handed out and read under the state lock, so a request can only follow earlier
// ones.
#pragma once
#include "client/rpc/call.h"

// Decides whether the call is deferred, appends the sequences it follows, and notes its effects.
void order_call(struct call *call);

// Notes them again, for a thread that read the state while the call was on its way.
void order_call_returned(const struct call *call);

// It may have spoilt a capture.
void order_call_failed(const struct call *call, CUresult result);

// Follows all that, for each call that was not deferred.
void order_call_ended(void);

// Counts the calls that have waited, but for those that only ask for a reply to remember. Needs the
// state lock.
extern uint64_t round_trips;

// Whether the driver has taken the deferred call. The state lock must be held.
bool sequence_is_taken(uint64_t sequence);
