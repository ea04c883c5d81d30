// Has the worker register exposed memory at the program's address.
//
// No kernel may get that address before then, so everything behind the request waits. But the
// driver may hold the registration up behind a call that waits for the GPU, while the GPU waits for
// an upload or a flag. So after some seconds only later calls wait, and memory goes on crossing. A
// kernel that was already queued, and is too early for the address, then faults.
#pragma once
#include "net/gateway/common/packet.h"
#include "protocol/control.h"

// `tell_worker` closes the file.
void exposures_start(void (*tell_worker)(enum control_kind kind, uint64_t number, int file));

// False while later packets have to wait; call it again with the same arguments.
bool exposure_request(struct exposure exposure, uint64_t size);

// Lets calls go on once the worker has answered all requests.
void exposures_collect(void);
