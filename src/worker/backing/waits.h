// cuMemFree waits for the work that may use the memory. cuMemUnmap does not, so it is done here.
#pragma once
#include "worker/backing/gpus.h"

// Waits as cuMemFree would for memory of that context, and fails as it would.
CUresult await_users(CUcontext owner, CUdevice device);

// What an allocation would return because of a capture, with the same harm to that.
CUresult judge_by_captures(void);

// True if no capture is open. Then none begins until captures_admit.
bool captures_exclude(void);
void captures_admit(void);

void captures_count(int step);
void note_peer_user(CUdevice user, CUdevice owner);
