#include "server/state/gpu_sampler.h"

#include <semaphore.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "nvml/reader.h"
#include "os/thread.h"

static struct nvml_reader nvml;
static sem_t asked;
static int wakeup = -1;
// The thread's from `asked` until it sets `is_ready`, then the loop's.
static struct sample made;
static atomic_bool is_ready;

static bool add_holdings(nvmlDevice_t device, unsigned gpu)
{
    unsigned count;
    nvmlReturn_t outcome = nvml_reader_list(&nvml, device, &count);
    if (outcome || !count)
        return !outcome;
    struct holding *grown = reallocarray(made.holdings, made.holding_count + count, sizeof *grown);
    if (!grown)
        return false;
    made.holdings = grown;
    for (unsigned i = 0; i < count; i++)
        grown[made.holding_count++] =
            (struct holding){(pid_t)nvml.listed[i].pid, gpu, nvml.listed[i].usedGpuMemory};
    return true;
}

// A GPU that is lost, or forbidden to this process, is left out.
static void add_gpu(unsigned index)
{
    struct gpu_facts *gpu = &made.survey.gpus[made.survey.count];
    nvmlDevice_t device;
    if (nvml.device(index, &device) || nvml.uuid(device, gpu->uuid, sizeof gpu->uuid))
        return;
    nvmlMemory_t memory;
    nvmlUtilization_t rates;
    gpu->index = index;
    nvml.name(device, gpu->name, sizeof gpu->name);
    if (!nvml.memory(device, &memory)) {
        gpu->total = memory.total;
        gpu->free = memory.free;
    }
    gpu->utilisation = nvml.utilisation(device, &rates) ? UTILISATION_UNKNOWN : (int)rates.gpu;
    made.survey.has_gaps |= !add_holdings(device, made.survey.count++);
}

static void *take_samples(void *path)
{
    bool is_loaded = nvml_reader_load(&nvml, path);
    for (bool works = false;;) {
        if (sem_wait(&asked) != 0)
            continue;
        works = works || (is_loaded && !nvml.init());
        made = (struct sample){.survey.taken = clock_ns()};
        unsigned count = 0;
        if (works && !nvml.count(&count))
            for (unsigned i = 0; i < count && made.survey.count < GPU_LIMIT; i++)
                add_gpu(i);
        is_ready = true;
        eventfd_write(wakeup, 1);
    }
    return NULL;
}

int sampler_start(const char *path)
{
    sem_init(&asked, 0, 0);
    if (wakeup < 0)
        wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return wakeup >= 0 && thread_start("culvert-nvml", take_samples, (void *)path) ? wakeup : -1;
}

void sampler_ask(void)
{
    sem_post(&asked);
}

bool sampler_take(struct sample *sample)
{
    eventfd_t rings;
    if (eventfd_read(wakeup, &rings) != 0 || !atomic_exchange(&is_ready, false))
        return false;
    free(sample->holdings);
    *sample = made;
    return true;
}
