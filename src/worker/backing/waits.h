// The worker's own waits for a context, which must not spoil the client's captures.
#pragma once
#include "worker/backing/gpus.h"

// Waits as cuMemFree would for memory of that context, and fails as it would. cuMemUnmap does not.
CUresult await_users(CUcontext owner, CUdevice device);

// Waits for the current context, with all the effects of a wait. False if that would take long, or
// while any capture is open.
bool await_context_briefly(void);

// What an allocation would return because of a capture, with the same harm to that.
CUresult judge_by_captures(void);

// True if no capture is open. Then none begins until captures_admit.
bool captures_exclude(void);
void captures_admit(void);

void captures_count(int step);
void note_peer_user(CUdevice user, CUdevice owner);
