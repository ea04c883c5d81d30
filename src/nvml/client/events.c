#include "base/clock.h"
#include "nvml/client_calls.h"

#define POLL_INTERVAL_NS (20 * NS_PER_MS)

// Waiting in the worker would hold up other threads' calls. Events queue, so polling loses none.
nvmlReturn_t client_nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data,
                                        unsigned int timeoutms)
{
    int64_t deadline = clock_ns() + timeoutms * NS_PER_MS;
    for (;;) {
        nvmlReturn_t outcome = rpc_nvmlEventSetWait_v2(set, data, 0);
        int64_t left = deadline - clock_ns();
        if (outcome != NVML_ERROR_TIMEOUT || left <= 0)
            return outcome;
        struct timespec pause = {.tv_nsec = left < POLL_INTERVAL_NS ? left : POLL_INTERVAL_NS};
        if (nanosleep(&pause, NULL) != 0) // NVML too gives up when a signal arrives
            return NVML_ERROR_TIMEOUT;
    }
}
