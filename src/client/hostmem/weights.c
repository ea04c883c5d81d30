#include "client/hostmem/weights.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/range_index.h"
#include "base/settings.h"
#include "client/hostmem/remote.h"
#include "client/hostmem/staging.h"
#include "client/rpc/waits.h"
#include "os/shared_file.h"

#define SMALLEST_BYTES (512 * KIB)
#define PART_BYTES MIB // small, so that hashing one overlaps sending another
#define UNANSWERED_PARTS 128
#define TARGET_LIMIT 100000
#define SAMPLE_TIMEOUT_NS (5 * NS_PER_S)
#define SAMPLE_POLL_US 200

static atomic_bool is_on;

void weights_start(void)
{
    enum {
        ON,
        OFF,
        EMPTY
    };
    static const char *const choices[] = {"on", "off", "empty", NULL};
    static atomic_flag has_started = ATOMIC_FLAG_INIT;
    if (!connection.remote || atomic_flag_test_and_set(&has_started))
        return;
    int choice = setting_choice(SETTING_WEIGHT_CACHE, choices, ON);
    if (choice == EMPTY)
        remote_tell((struct memory_command){.kind = COMMAND_FORGET_WEIGHTS});
    is_on = choice == ON;
}

// Weights are loaded once, each to a place of its own. Batches go to the same places again and
// again.
static bool is_first_to(struct span target)
{
    static struct range_index targets;
    static size_t count;
    struct span *kept = malloc(sizeof *kept);
    if (kept)
        *kept = target;
    state_lock();
    bool is_first = kept && count < TARGET_LIMIT && range_index_add(&targets, kept);
    count += is_first;
    state_unlock();
    if (!is_first)
        free(kept);
    return is_first;
}

static struct linear_copy take_front(struct linear_copy *copy, uint64_t most)
{
    struct linear_copy front = *copy;
    front.size = min_u64(copy->size, most);
    copy->to += front.size;
    copy->from += front.size;
    copy->size -= front.size;
    return front;
}

// The file is a snapshot, so the program may change the source as soon as the call returns.
static CUresult send_by_hash(struct linear_copy part, CUstream stream)
{
    static _Atomic unsigned parts;
    int file = shared_file_create("culvert-weights", part.size);
    bool is_whole =
        file >= 0 && write(file, (const void *)part.from, part.size) == (ssize_t)part.size;
    file_id id = is_whole ? connection_send_file(file) : 0;
    if (file >= 0)
        close(file);
    if (!id)
        return stage_upload(part, stream);
    remote_tell((struct memory_command){COMMAND_WEIGHTS, 0, id, {0, part.size}});
    return rpc_cvUploadFile(part.to, id, part.size, stream, ++parts % UNANSWERED_PARTS == 0);
}

static CUresult sample_link(struct linear_copy *copy, CUstream stream)
{
    struct linear_copy sample = take_front(copy, LINK_SAMPLE_BYTES);
    CUresult result = stage_upload(sample, stream);
    for (int64_t deadline = clock_ns() + SAMPLE_TIMEOUT_NS;
         !result && copy->size && !connection.remote->hashing && clock_ns() < deadline;)
        usleep(SAMPLE_POLL_US);
    return result;
}

CUresult weights_upload(struct linear_copy copy, CUstream stream)
{
    const struct remote_page *page = connection.remote;
    if (!is_on || page->hashing == HASHING_DOES_NOT_PAY || copy.size < SMALLEST_BYTES ||
        (copy.kind != COPY_ANY && copy.kind != COPY_HOST_TO_DEVICE) ||
        !is_first_to((struct span){copy.to, copy.size}))
        return stage_upload(copy, stream);
    bool waits = !copy.async;
    copy.async = true;
    CUresult result = page->hashing ? CUDA_SUCCESS : sample_link(&copy, stream);
    while (!result && copy.size)
        result = page->hashing == HASHING_PAYS ? send_by_hash(take_front(&copy, PART_BYTES), stream)
                                               : stage_upload(take_front(&copy, copy.size), stream);
    if (result || !waits)
        return result;
    return stream_await(stream, NEWS_OF_WAIT);
}
