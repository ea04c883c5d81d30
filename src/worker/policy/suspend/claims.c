#include "worker/policy/suspend/claims.h"

#include <pthread.h>

#include "worker/policy/suspend/gate.h"

#define MANAGER_SILENCE_NS (3 * NS_PER_S) // it may wait two seconds for NVML
#define LONGEST_USE_NS (3 * NS_PER_S)     // of a claim that was met
#define ANSWER_POLL_US 50

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct claim claim;
static int64_t settled_at;
static _Thread_local unsigned own_serial;

static bool manager_is_heard(int64_t since)
{
    static _Atomic int64_t fell_silent_at = -1;
    int64_t seen = own_account->swap.manager_seen;
    if (clock_ns() - (seen > since ? seen : since) > MANAGER_SILENCE_NS)
        fell_silent_at = seen;
    return seen != fell_silent_at;
}

bool manager_is_there(int64_t since)
{
    return swap_is_on() && manager_is_heard(since);
}

bool ask_manager(void)
{
    struct account_swap *swap = &own_account->swap;
    uint32_t question = ++swap->question;
    int64_t asked = clock_ns();
    doorbell_ring();
    while ((int32_t)(swap->answer - question) < 0) {
        if (!manager_is_heard(asked))
            return false;
        usleep(ANSWER_POLL_US);
    }
    return true;
}

static bool await_room(CUdevice device, uint64_t bytes, bool beyond_free)
{
    if (!gate_step_out())
        return false;
    pthread_mutex_lock(&lock);
    while (claim.state && claim.serial != own_serial)
        pthread_cond_wait(&changed, &lock);
    claim = (struct claim){CLAIM_PENDING, claim.serial + 1, device, bytes, beyond_free};
    own_serial = claim.serial;
    suspension_wake(&own_account->suspension);
    while (claim.serial == own_serial && claim.state == CLAIM_PENDING)
        pthread_cond_wait(&changed, &lock);
    bool is_met = claim.serial != own_serial || claim.state != CLAIM_REFUSED;
    pthread_mutex_unlock(&lock);
    gate_step_in();
    return is_met;
}

static void end_own_claim(void)
{
    pthread_mutex_lock(&lock);
    if (claim.serial == own_serial)
        claim.state = CLAIM_NONE;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&changed);
    suspension_wake(&own_account->suspension);
}

void claims_start(void)
{
    static const struct room_source source = {await_room, ask_manager};
    gate_after_stepping_out = end_own_claim;
    room_source = &source;
}

struct claim claim_now(void)
{
    pthread_mutex_lock(&lock);
    if (claim.state == CLAIM_MET && clock_ns() - settled_at > LONGEST_USE_NS) {
        claim.state = CLAIM_NONE;
        pthread_cond_broadcast(&changed);
    }
    struct claim now = claim;
    pthread_mutex_unlock(&lock);
    return now;
}

void claim_settle(enum claim_state state)
{
    pthread_mutex_lock(&lock);
    claim.state = state;
    settled_at = clock_ns();
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&changed);
}
