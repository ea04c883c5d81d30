// How a call of the echo driver notes its arguments and makes up its outputs. All of it is
// thread-local, since one thread of the worker serves each of the caller's.
#pragma once
#include "script.h"

extern _Thread_local const char *call_variant; // "", "_ptds" or "_ptsz"
extern _Thread_local CUcontext current_context;
extern _Thread_local CUstreamCaptureMode capture_mode;

void call_begin(const char *name);
CUresult call_result(void);
CUresult call_end(void);
bool call_is(const char *name);

// Only a watched call may follow an address that no length in the request vouches for.
bool call_is_watched(void);

// Hands over the notes, and takes a new script.
void script_exchange(struct script *script);
bool script_watches(const char *name);

// These decide the answers.
void note_bytes(const char *name, const void *bytes, size_t size);
void note_string(const char *name, const char *text);
#define NOTE(value) note_bytes(#value, &(value), sizeof(value))

// These do not, so that culvert may ask for an output that its caller did not want.
void note_contents(const char *name, const void *bytes, size_t size);
void note_room(const char *name, const void *output);

uint64_t answer_word(const char *name);

// These write on success only, and never through a null pointer.
void answer(const char *name, void *output, size_t size);
void answer_address(const char *name, CUdeviceptr *output);
void answer_size(const char *name, size_t *output);
void answer_count(size_t *output);
void answer_kept(const char *name, void *pointer_output, size_t size);
void answer_name(const char **output);

// Writes every other byte, whatever the result.
void answer_in_part(const char *name, void *output, size_t size);

// The length of the arrays that the driver keeps for this call.
size_t kept_count(void);

// Memory of the driver's own, filled with an answer. It lasts for several calls.
void *kept_memory(const char *name, size_t size);
