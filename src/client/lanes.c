#include "client/lanes.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/connection.h"
#include "client_calls.h"
#include "wire/shared_file.h"

// The driver itself polls through a wait. Past this, a wake-up adds well under 1% to it.
#define REPLY_SPIN_NS (20 * NS_PER_MS)
#define IDLE_SPIN_NS NS_PER_MS
#define LONG_BACKLOG 128 // calls
#define SHORTEST_NAP_NS (50 * NS_PER_US)
#define LONGEST_NAP_NS NS_PER_MS

struct lane_progress lane_progress[LANE_LIMIT];
unsigned lane_count;
struct patience reply_patience = {.peer_gone = connection_worker_is_gone};
struct patience idle_patience;

static struct lane *idle_lanes;
static uint64_t tenancies;
static pthread_key_t exit_key;

static void leave_thread(void *unused)
{
    (void)unused;
    free(this_thread.below);
    this_thread.below = NULL;
    this_thread.depth = 0;
    struct lane *lane = this_thread.lane;
    if (!lane)
        return;
    if (lane->own_stream_used)
        remote_cvRenewLane();
    this_thread.lane = NULL;
    state_lock();
    lane->own_stream_used = false;
    lane->next_idle = idle_lanes;
    idle_lanes = lane;
    state_unlock();
}

void lanes_start(void)
{
    if (spinning_pays()) {
        reply_patience.spin_ns = REPLY_SPIN_NS;
        idle_patience.spin_ns = IDLE_SPIN_NS;
    }
    pthread_key_create(&exit_key, leave_thread);
}

void thread_watch_exit(void)
{
    pthread_setspecific(exit_key, &this_thread);
}

void lane_doze_through_backlog(struct lane *lane)
{
    const uint64_t queued = lane_progress[lane->number].deferred;
    const struct beacon *taken = &lane->end.memory->taken;
    bool may_be_long =
        queued - lane->caught_up >= LONG_BACKLOG && reply_patience.spin_ns && !connection.distant;
    lane->caught_up = queued;
    uint64_t done = may_be_long ? beacon_read(taken) : queued;
    for (int64_t nap = SHORTEST_NAP_NS;
         done + LONG_BACKLOG <= queued && nap >= SHORTEST_NAP_NS && !connection_check();) {
        int64_t began = clock_ns();
        nanosleep(&(struct timespec){.tv_nsec = nap}, NULL);
        uint64_t before = done;
        done = beacon_read(taken);
        int64_t each = (clock_ns() - began) / (int64_t)(done - before + 1);
        nap = (int64_t)smaller(times(each, queued - done) / 2, LONGEST_NAP_NS);
    }
}

bool lane_connect(struct lane_end *end, enum lane_role role, unsigned number)
{
    bool asks = role == LANE_ASKS;
    int file = shared_file_create("culvert-lane", sizeof(struct lane_memory));
    bool opened = file >= 0 && lane_open(end, file, role, asks ? &reply_patience : &idle_patience);
    if (!opened)
        log_once(LOG_ERROR, "cannot make shared memory for a thread: %m; check `ulimit -n` and -f");
    // If the worker is gone, the first call on the lane finds out.
    if (opened)
        connection_send(asks ? CONTROL_LANE : CONTROL_CALLBACK_LANE, number, file);
    if (file >= 0)
        close(file);
    return opened;
}

static struct lane *make_lane(void)
{
    static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER; // keeps lane_count steady
    pthread_mutex_lock(&making);
    struct lane *lane = NULL;
    if (lane_count == LANE_LIMIT)
        log_once(LOG_ERROR, "more than %d threads use CUDA at once; use fewer", LANE_LIMIT);
    else
        lane = calloc(1, sizeof *lane);
    if (lane && lane_connect(&lane->end, LANE_ASKS, lane_count)) {
        state_lock();
        lane->number = lane_count++;
        lane_progress[lane->number].lane = lane;
        state_unlock();
    } else {
        free(lane);
        lane = NULL;
    }
    pthread_mutex_unlock(&making);
    return lane;
}

CUresult lane_acquire(void)
{
    state_lock();
    uint64_t tenancy = ++tenancies;
    struct lane *lane = idle_lanes;
    if (lane)
        idle_lanes = lane->next_idle;
    state_unlock();
    if (!lane && !(lane = make_lane()))
        return CUDA_ERROR_OUT_OF_MEMORY;
    lane->tenancy = tenancy;
    lane->own_stream.blocking = true;
    this_thread.lane = lane;
    thread_watch_exit();
    return CUDA_SUCCESS;
}
