#include "client/rpc/batch.h"

#include "client/rpc/channels.h"
#include "client/rpc/order.h"

#define COUNT_OFFSET sizeof(struct request_header)

static uint64_t queued_settings[CHANNEL_LIMIT]; // the sequence of each channel's latest

void batch_note_queued_setting(void)
{
    unsigned channel = this_thread.channel->number;
    queued_settings[channel] = sequence_make(channel, channel_progress[channel].deferred);
}

static bool settings_have_arrived(void)
{
    for (unsigned channel = 0; channel < channel_count; channel++)
        if (channel_progress[channel].channel != this_thread.channel &&
            !sequence_is_taken(queued_settings[channel]))
            return false;
    return true;
}

void batch_begin(struct batch *batch)
{
    memset(batch, 0, offsetof(struct batch, call));
    call_begin(&batch->call, CALL_cvBatch);
    put_word(&batch->call.message, 0);
}

// Fills in the word before `start`.
static void complete(struct message *message, size_t start, uint64_t word)
{
    if (start && !message->failed)
        memcpy(message->bytes + start - sizeof word, &word, sizeof word);
}

struct message *batch_add(struct batch *batch, struct batch_step step)
{
    struct message *message = &batch->call.message;
    complete(message, batch->step_start, message->size - batch->step_start);
    put_value(message, &step, sizeof step);
    put_word(message, 0);
    batch->step_start = message->size;
    batch->count++;
    return message;
}

void batch_send(struct batch *batch)
{
    const size_t first_step = COUNT_OFFSET + sizeof(uint64_t);
    struct message *message = &batch->call.message;
    complete(message, batch->step_start, message->size - batch->step_start);
    complete(message, first_step, batch->count);
    state_lock();
    batch->changes = clocks.changes;
    batch->saw_settings = settings_have_arrived();
    state_unlock();
    CUresult result = may_shortcut() ? call_send(&batch->call) : CUDA_ERROR_NOT_PERMITTED;
    if (!result)
        batch->steps = reader_of(message, first_step);
}

static struct reader take_reader(struct reader *from)
{
    size_t size;
    uint8_t *bytes = take_sized_blob(from, &size);
    return bytes ? (struct reader){bytes, bytes + size, false} : (struct reader){.failed = true};
}

bool batch_next(struct batch *batch, struct batch_answer *answer)
{
    while (batch->steps.at != batch->steps.end) {
        struct batch_step step;
        take_value(&batch->steps, &step, sizeof step);
        answer->call = step.call;
        answer->arguments = take_reader(&batch->steps);
        uint64_t result = take_word(&batch->call.reply);
        answer->outputs = take_reader(&batch->call.reply);
        if (answer->arguments.failed || answer->outputs.failed)
            return false;
        if (result)
            continue;
        if (step.handle_word)
            memcpy(answer->arguments.at + (step.handle_word - 1) * sizeof batch->handle,
                   &batch->handle, sizeof batch->handle);
        struct reader outputs = answer->outputs;
        if (step.gives_handle)
            take_output(&outputs, &batch->handle, sizeof batch->handle);
        return true;
    }
    return false;
}

void batch_end(struct batch *batch)
{
    call_end(&batch->call, CUDA_SUCCESS);
}
