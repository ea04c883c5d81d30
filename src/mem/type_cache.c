// Each thread's copy of its latest answers, in front of the ledger. A hit reads one shared word,
// the ledger's generation, and writes nothing.
#include <pthread.h>
#include <stdlib.h>

#include "mem/ledger.h"
#include "mem/setup.h"
#include "mem/spans.h"

#define SLOT_BITS 10
#define TABLE_BYTES (sizeof(struct slot) << SLOT_BITS)

// An answer is filed under the address asked for, cut to a grain that suits its size: one slot
// should serve a large allocation at many offsets, and small neighbours should not share one.
#define FINE_GRAIN_BITS 9
#define COARSE_GRAIN_BITS 21
#define COARSE_FROM_BYTES (512 * KIB)

struct slot {
    alignas(CACHE_LINE) struct answer answer;
};

static _Thread_local struct slot *table __attribute__((tls_model("initial-exec")));
static pthread_key_t table_key;
static bool has_key;

static struct answer *slot_for(struct slot *slots, uint64_t address, unsigned grain_bits)
{
    return &slots[(address >> grain_bits) * 0x9e3779b97f4a7c15ULL >> (64 - SLOT_BITS)].answer;
}

static void free_table(void *slots)
{
    table = NULL;
    free(slots);
}

static void create_key(void)
{
    has_key = pthread_key_create(&table_key, free_table) == 0;
}

static bool create_table(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
    struct slot *slots = has_key ? aligned_alloc(CACHE_LINE, TABLE_BYTES) : NULL;
    if (!slots || pthread_setspecific(table_key, slots) != 0) {
        free(slots);
        return false;
    }
    table = memset(slots, 0, TABLE_BYTES);
    return true;
}

static CUresult look_up_and_keep(uint64_t address, struct culvert_mem_info *info)
{
    struct answer answer;
    CUresult result = ledger_lookup(address, &answer);
    if (result)
        return result;
    bool coarse = answer.valid.size >= COARSE_FROM_BYTES;
    if (answer.valid.size && (table || create_table()))
        *slot_for(table, address, coarse ? COARSE_GRAIN_BITS : FINE_GRAIN_BITS) = answer;
    *info = answer.info;
    return CUDA_SUCCESS;
}

static CUresult ask_driver(uint64_t address, struct culvert_mem_info *info)
{
    struct description described;
    CUresult result = driver_describe(address, &described);
    if (!result)
        *info = described.info;
    return result;
}

__attribute__((noinline)) static enum culvert_mem_status miss(uint64_t address,
                                                              struct culvert_mem_info *info)
{
    if (!info)
        return FAIL(CULVERT_MEM_INVALID, "culvert_mem_query: info must not be NULL");
    CUresult result = table || setup_once()->caches_types ? look_up_and_keep(address, info)
                                                          : ask_driver(address, info);
    return result ? driver_failed("cuPointerGetAttributes", result) : CULVERT_MEM_OK;
}

enum culvert_mem_status culvert_mem_query(const void *pointer, struct culvert_mem_info *info)
{
    uint64_t address = (uintptr_t)pointer;
    struct slot *slots = table;
    if (!slots || !info)
        return miss(address, info);
    uint64_t generation = atomic_load_explicit(&ledger_generation.value, memory_order_acquire);
    const struct answer *known = slot_for(slots, address, COARSE_GRAIN_BITS);
    if (known->generation != generation || !span_holds(known->valid, address)) {
        known = slot_for(slots, address, FINE_GRAIN_BITS);
        if (known->generation != generation || !span_holds(known->valid, address))
            return miss(address, info);
    }
    *info = known->info;
    return CULVERT_MEM_OK;
}
