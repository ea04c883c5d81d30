// A client without the client library, for sending requests that the library never would.
#pragma once
#include "call_numbers.h"
#include "protocol/channel.h"
#include "protocol/private_calls.h"

extern struct message raw_request;
extern struct reader raw_reply; // good until the next request begins

_Noreturn void raw_fail(const char *what, unsigned call);
void raw_connect(void);
file_id raw_send_file(int file);
void raw_begin(unsigned call, CUcontext context);
CUresult raw_send(void);
