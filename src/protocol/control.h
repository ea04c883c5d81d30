// What passes between client and worker outside the channels, once the client is admitted.
#pragma once
#include "protocol/cuda_api.h"
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// Each of these crosses the socket with a file descriptor attached.
struct control {
    uint64_t kind;
    uint64_t number;
};

enum control_kind {
    CONTROL_CHANNEL = 1,          // a new channel, with its number
    CONTROL_CALLBACK_CHANNEL = 2, // the channel on which the worker asks and the client answers
    CONTROL_FILE = 3,             // a file for a call to come, with its id; or one that is exported
    CONTROL_SLOW_FILES = 4, // from a gateway, with no file: files may come long after their calls
    CONTROL_EXITING = 5,    // to a gateway, with no file: the program has begun to exit
};

#define ERROR_TEXT_LIMIT 256

struct error_text {
    int32_t code;
    char name[76];
    char description[176];
};

// Comes with the welcome, in a shared file that only the worker writes.
struct status {
    // A robust futex: the kernel sets FUTEX_OWNER_DIED in it when the worker ends, however it ends.
    _Atomic uint32_t heartbeat;
    // The error of a deferred call. Nothing runs after it, and every later call returns it.
    _Atomic int32_t poison;
    _Atomic uint32_t poisoned_call;
    // The driver has reported a fault that sticks to a context, so only it knows any answer.
    _Atomic uint32_t faulted;
    _Atomic uint32_t has_output;     // see cvTakeOutput
    _Atomic uint32_t waits_for_room; // it was moved off the GPU, and others have its memory
    _Atomic uint32_t channel_limit;  // by the threads that its tenant may still start
    int32_t driver_version;
    uint32_t error_count;
    struct error_text errors[ERROR_TEXT_LIMIT];
};

// On the callback channel this follows a request header, and a string follows it.
struct callback_request {
    uint64_t callback;
    uint64_t arguments[3];
};

// Has the kernel mark the page when this process ends. Call it once, on the main thread: it
// replaces libc's robust list there, so that thread must take no robust mutex.
void heartbeat_start(struct status *status);

static inline bool error_is_about_capture(int result)
{
    return result >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED &&
           result <= CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
}
