#include "client/distant_copies.h"

#include "client/distant.h"
#include "client/mirrors.h"
#include "client/tickets.h"

// Up to here the bytes travel ahead of the call. More go beside the calls, and only the copy's own
// stream waits for them.
#define LEADING_BYTES (128 * KIB)

static CUresult prepare_upload(struct span bytes, CUstream stream, enum host_source source)
{
    state_lock();
    bool late = source == PROGRAMS_SOURCE && this_thread.context &&
                (mirrors_are_strict() || work_may_await_program());
    state_unlock();
    struct ticket ticket = late || bytes.size > LEADING_BYTES ? ticket_take() : (struct ticket){0};
    CUdeviceptr word = (uintptr_t)ticket.word;
    if (late && !word)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result =
        late ? remote_cuStreamWriteValue32_v2(stream, word, ticket.value - 1, 0) : CUDA_SUCCESS;
    if (result)
        return result;
    distant_tell((struct note){late ? NOTE_LATE_UPLOAD : NOTE_UPLOAD, ticket.value, word, bytes});
    return word
               ? remote_cuStreamWaitValue32_v2(stream, word, ticket.value, CU_STREAM_WAIT_VALUE_GEQ)
               : CUDA_SUCCESS;
}

CUresult copy_distant(struct linear_copy copy, CUstream stream, enum host_source source,
                      bool to_host)
{
    struct ticket ticket = to_host ? ticket_take() : (struct ticket){0};
    if (to_host && !ticket.word) { // the mirror needs none
        distant_expose((struct span){copy.to, copy.size});
        to_host = false;
    }
    CUresult result =
        source ? prepare_upload((struct span){copy.from, copy.size}, stream, source) : CUDA_SUCCESS;
    // The ticket has to be in the stream before the wait, or it would cost a second round trip.
    bool waits_afterwards = to_host && !copy.async;
    copy.async |= to_host;
    if (!result)
        result = remote_cvCopy(copy, stream, NULL, NULL);
    if (!result && to_host)
        result = ticket_follow(ticket, stream, (struct span){copy.to, copy.size});
    return !result && waits_afterwards ? client_cuStreamSynchronize(stream) : result;
}
