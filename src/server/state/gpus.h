// The manager's survey of the GPUs through NVML. A thread does the asking, and only when a sample
// is wanted, so a stuck NVML never holds up the manager. Call all of this on the loop's thread.
#pragma once
#include "server/state/loop.h"
#include "server/state/tenants.h"
#include "server/state/workers.h"

#define GPU_LIMIT 32
#define GPU_TEXT_BYTES 96
#define UTILISATION_UNKNOWN (-1)

struct gpu_facts {
    unsigned index; // NVML's
    char uuid[GPU_TEXT_BYTES];
    char name[GPU_TEXT_BYTES];
    uint64_t total; // in bytes; zero if NVML does not say
    uint64_t free;
    int utilisation; // in percent
};

enum sight {
    SIGHT_UNKNOWN, // no worker has held GPU memory during a sample yet
    SIGHT_CLEAR,
    SIGHT_BLIND // NVML is missing, or does not list the workers under the ids that we know
};

struct survey {
    int64_t taken; // by clock_ns, when the sample was begun; zero before the first
    enum sight sight;
    bool has_gaps;  // NVML did not list the processes of some GPU
    unsigned count; // zero without NVML
    struct gpu_facts gpus[GPU_LIMIT];
};

// Loads nothing yet.
void gpus_start(const struct backend *backend);

// The latest sample. Never null; it changes only between the loop's steps, and in gpus_choose.
const struct survey *gpus_survey(void);

// Whether the latest sample was begun at `time` or later. If not, one is asked for, and the loop
// turns when it has come. A stuck NVML never answers, so keep a deadline of your own.
bool gpus_sampled_since(int64_t time);

// The same, but waits, until the sample under way has taken `timeout_ns` at most.
void gpus_await(int64_t since, int64_t timeout_ns);

bool gpus_lists(pid_t worker);

// What the latest sample shows a worker to hold on survey->gpus[gpu], or on all of them.
uint64_t gpus_held_on(pid_t worker, unsigned gpu);
uint64_t gpus_held(pid_t worker);

// Whether the server's own CUDA_VISIBLE_DEVICES allows one of the survey's GPUs.
bool gpus_offers(const struct gpu_facts *gpu);

// Whether a list such as a client's `devices` names the GPU. An empty list names all on offer.
bool gpus_list_names(const char *list, const struct gpu_facts *gpu);

// The CUDA_VISIBLE_DEVICES for a new worker: those of `allowed` that the server offers, the one
// with most room first. Empty means that the worker keeps the server's own; NO_DEVICES that none
// is left. Only where there may be a choice does it wait for a sample, and then briefly.
#define NO_DEVICES "-1"
void gpus_choose(const char *allowed, bool takes_memory, char chosen[DEVICE_LIST_BYTES]);

// The same in the order of `allowed`, for a client whose devices must keep their numbers.
void gpus_permit(const char *allowed, bool needs_uuids, char permitted[DEVICE_LIST_BYTES]);

// The devices that the job has been given, or null. A job that has only asked NVML keeps them for a
// while if they are noted, since it may start CUDA after it has shut NVML down.
const char *gpus_of_job(const struct tenant *tenant, uint64_t job);
void gpus_note_job(const struct tenant *tenant, uint64_t job, const char *devices);
void gpus_forget_jobs(void);
