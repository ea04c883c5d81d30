#include "server/sharing/warm.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "server/state/clients.h"
#include "server/state/gpus.h"

// Start-ups take turns in the kernel driver. So workers warm up one at a time, and only once the
// latest client has had time for its own start, unless clients keep coming.
#define QUIET_NS (1 * NS_PER_S)
#define LONGEST_POSTPONEMENT_NS (5 * NS_PER_S)
#define ENDING_NS (500 * NS_PER_MS) // until the memory of a context has come free
#define FIRST_BACK_OFF_NS (1 * NS_PER_S)
#define LONGEST_BACK_OFF_NS (64 * NS_PER_S)

static unsigned wanted;
static struct idle_worker ready[WARM_LIMIT];
static unsigned ready_count;
static struct idle_worker starting = {.channel = -1};
static bool starting_is_taken;
static bool last_start_worked;
static struct tenant *latest_tenant; // of the latest client that may have warm workers

static int64_t quiet_at;
static int64_t postponed_since; // 0 if no refill is being put off
static int64_t retry_at;
static int64_t back_off;

void warm_open(unsigned size)
{
    wanted = size;
    latest_tenant = NULL;
    retry_at = 0;
}

static void forget_starting(void)
{
    event_free(starting.event);
    close(starting.channel);
    starting.channel = -1;
}

static void forget_ready(unsigned index)
{
    event_free(ready[index].event);
    close(ready[index].channel);
    ready[index] = ready[--ready_count];
}

void warm_close(void)
{
    if (starting.channel >= 0)
        forget_starting();
    while (ready_count)
        forget_ready(0);
}

static int64_t next_start(void)
{
    if (starting.channel >= 0 || ready_count >= wanted)
        return NEVER;
    return quiet_at > retry_at ? quiet_at : retry_at;
}

static void note_failure(const char *problem)
{
    last_start_worked = false;
    if (back_off < LONGEST_BACK_OFF_NS)
        back_off = back_off ? 2 * back_off : FIRST_BACK_OFF_NS;
    retry_at = clock_ns() + back_off;
    log_warn("%s; the next warm worker starts in %lld s", problem, back_off / NS_PER_S);
}

// A warm worker sends one byte when it is ready, and otherwise only ends.
static void hear(int channel, short events, void *unused)
{
    (void)events, (void)unused;
    ssize_t got = recv(channel, &(char){0}, 1, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    for (unsigned i = ready_count; got <= 0 && i--;) {
        if (ready[i].channel == channel) {
            forget_ready(i);
            note_failure("a warm worker ended before it had a client");
        }
    }
    if (channel != starting.channel)
        return;
    if (starting_is_taken) {
        forget_starting();
    } else if (got <= 0) {
        forget_starting();
        note_failure("a warm worker could not start");
    } else {
        last_start_worked = true;
        ready[ready_count++] = starting;
        starting.channel = -1;
        log_info("warm worker %d is ready (%u of %u)", starting.pid, ready_count, wanted);
    }
}

// An idle context would use up a part of a quota.
static bool may_have_warm(const struct tenant *tenant)
{
    return tenant && !tenant->allowance.gpu_memory;
}

// The pool starts out spread over the expected tenants, and then follows the clients.
static struct tenant *next_owner(void)
{
    static size_t turn;
    for (size_t tries = 0; !latest_tenant && tries < WARM_LIMIT; tries++) {
        struct tenant *expected = tenant_expected(turn++);
        if (may_have_warm(expected))
            return expected;
    }
    return may_have_warm(latest_tenant) ? latest_tenant : NULL;
}

static void start_one(void)
{
    char problem[512];
    postponed_since = 0;
    starting_is_taken = false;
    struct tenant *owner = next_owner();
    if (!owner) {
        retry_at = NEVER;
        return;
    }
    char devices[DEVICE_LIST_BYTES];
    gpus_choose(owner->allowance.devices, true, devices);
    if (worker_start(SERVICE_CUDA, true, owner, devices, &starting, problem, sizeof problem))
        starting.event = loop_watch(starting.channel, hear, NULL);
    else
        note_failure(problem);
}

static bool anyone_wants_room(void)
{
    const struct client *client = clients_first();
    while (client && !request_is_posted(&client->account->swap))
        client = client->next;
    return client;
}

bool warm_give_way(void)
{
    static int64_t free_at;
    if (ready_count && clock_ns() >= free_at) {
        log_info("ending warm worker %d, since a client needs its room", ready[0].pid);
        forget_ready(0);
        free_at = clock_ns() + ENDING_NS;
    }
    return clock_ns() < free_at;
}

void warm_step(void)
{
    bool is_due = clock_ns() >= next_start();
    if (is_due && anyone_wants_room())
        quiet_at = clock_ns() + QUIET_NS;
    else if (is_due)
        start_one();
    loop_wake_by(next_start());
}

static void postpone_refill(void)
{
    int64_t now = clock_ns();
    if (!postponed_since)
        postponed_since = now;
    if (now - postponed_since < LONGEST_POSTPONEMENT_NS)
        quiet_at = now + QUIET_NS;
}

static bool suits(const struct idle_worker *worker, const struct tenant *tenant,
                  const char *devices)
{
    return worker->tenant == tenant &&
           (!devices || worker->devices_hash == hash_bytes(0, devices, strlen(devices)));
}

static bool take(int socket, const struct hello *hello, const struct origin *origin,
                 const struct tenant *tenant, const char *devices)
{
    for (unsigned i = ready_count; i--;) {
        if (!suits(&ready[i], tenant, devices))
            continue;
        bool assigned = worker_assign(ready[i], socket, hello, origin);
        forget_ready(i);
        if (assigned)
            return true;
    }
    // One that is part of the way there beats a new one, which would queue behind it. It keeps its
    // channel until it has sent its byte.
    if (starting.channel < 0 || starting_is_taken || !last_start_worked ||
        !suits(&starting, tenant, devices))
        return false;
    starting_is_taken = worker_assign(starting, socket, hello, origin);
    return starting_is_taken;
}

bool warm_assign(int socket, const struct hello *hello, const struct origin *origin,
                 struct tenant *tenant, const char *devices)
{
    bool could_use_one = hello_is_default(hello) && may_have_warm(tenant);
    bool taken = could_use_one && take(socket, hello, origin, tenant, devices);
    if (taken)
        back_off = 0;
    if (could_use_one) {
        latest_tenant = tenant;
        retry_at = retry_at == NEVER ? 0 : retry_at;
    }
    if (could_use_one && !taken && wanted && ready_count == wanted)
        forget_ready(0); // another tenant's, to make room for one of this tenant's
    if (ready_count < wanted)
        postpone_refill();
    return taken;
}
