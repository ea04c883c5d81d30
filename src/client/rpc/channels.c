#include "client/rpc/channels.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/rpc/connection.h"
#include "os/shared_file.h"

// The driver itself polls through a wait. Past this, a wake-up adds well under 1% to it.
#define REPLY_SPIN_NS (20 * NS_PER_MS)
#define IDLE_SPIN_NS NS_PER_MS
#define LONG_BACKLOG 128 // calls
#define SHORTEST_NAP_NS (50 * NS_PER_US)
#define LONGEST_NAP_NS NS_PER_MS

struct channel_progress channel_progress[CHANNEL_LIMIT];
unsigned channel_count;
struct wait_policy reply_wait = {.peer_gone = connection_worker_is_gone};
struct wait_policy idle_wait;

static struct channel *idle_channels;
static uint64_t tenancies;

void channels_start(void)
{
    if (spinning_pays()) {
        reply_wait.spin_ns = REPLY_SPIN_NS;
        idle_wait.spin_ns = IDLE_SPIN_NS;
    }
}

void channel_doze_through_backlog(struct channel *channel)
{
    const uint64_t queued = channel_progress[channel->number].deferred;
    const struct futex_counter *taken = &channel->end.memory->taken;
    bool may_be_long =
        queued - channel->caught_up >= LONG_BACKLOG && reply_wait.spin_ns && !connection.remote;
    channel->caught_up = queued;
    uint64_t done = may_be_long ? counter_read(taken) : queued;
    for (int64_t nap = SHORTEST_NAP_NS;
         done + LONG_BACKLOG <= queued && nap >= SHORTEST_NAP_NS && !connection_check();) {
        int64_t began = clock_ns();
        nanosleep(&(struct timespec){.tv_nsec = nap}, NULL);
        uint64_t before = done;
        done = counter_read(taken);
        int64_t each = (clock_ns() - began) / (int64_t)(done - before + 1);
        nap = (int64_t)min_u64(mul_sat(each, queued - done) / 2, LONGEST_NAP_NS);
    }
}

bool channel_connect(struct channel_end *end, enum channel_role role, unsigned number)
{
    bool asks = role == CHANNEL_ASKS;
    int file = shared_file_create("culvert-channel", sizeof(struct channel_memory));
    bool opened = file >= 0 && channel_open(end, file, role, asks ? &reply_wait : &idle_wait);
    if (!opened)
        log_once(LOG_ERROR, "cannot make shared memory for a thread: %m; check `ulimit -n` and -f");
    // If the worker is gone, the first call on the channel finds out.
    if (opened)
        connection_send(asks ? CONTROL_CHANNEL : CONTROL_CALLBACK_CHANNEL, number, file);
    if (file >= 0)
        close(file);
    return opened;
}

static struct channel *make_channel(void)
{
    static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER; // keeps channel_count steady
    pthread_mutex_lock(&making);
    struct channel *channel = NULL;
    if (channel_count == CHANNEL_LIMIT)
        log_once(LOG_ERROR, "more than %d threads use CUDA at once; use fewer", CHANNEL_LIMIT);
    else if (channel_count >= connection.status->channel_limit)
        log_once(
            LOG_ERROR,
            "another thread cannot use CUDA: its tenant has all the threads that it is allowed "
            "at the server; use fewer, or ask the operator to raise `threads`");
    else
        channel = calloc(1, sizeof *channel);
    if (channel && channel_connect(&channel->end, CHANNEL_ASKS, channel_count)) {
        state_lock();
        channel->number = channel_count++;
        channel_progress[channel->number].channel = channel;
        state_unlock();
    } else {
        free(channel);
        channel = NULL;
    }
    pthread_mutex_unlock(&making);
    return channel;
}

CUresult channel_acquire(void)
{
    state_lock();
    uint64_t tenancy = ++tenancies;
    struct channel *channel = idle_channels;
    if (channel)
        idle_channels = channel->next_idle;
    state_unlock();
    if (!channel && !(channel = make_channel()))
        return CUDA_ERROR_OUT_OF_MEMORY;
    channel->tenancy = tenancy;
    this_thread.channel = channel;
    return CUDA_SUCCESS;
}

void channel_release(void)
{
    state_lock();
    this_thread.channel->next_idle = idle_channels;
    idle_channels = this_thread.channel;
    state_unlock();
    this_thread.channel = NULL;
}
