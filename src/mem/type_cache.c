// Each thread's copy of its latest answers, in front of the ledger. A hit reads one shared word,
// the ledger's generation, and writes nothing.
#include <pthread.h>
#include <sys/mman.h>

#include "base/spans.h"
#include "mem/ledger.h"
#include "mem/setup.h"

#define SLOT_BITS 12
#define TABLE_BYTES (sizeof(struct slot) << SLOT_BITS)

// An answer is filed under the address asked for, cut to a grain that suits its size: one slot
// should serve a large allocation at many offsets, and small neighbours should not share one. A
// fine grain has two slots, so that few addresses displace each other.
#define FINE_GRAIN_BITS 9
#define COARSE_GRAIN_BITS 21
#define COARSE_FROM_BYTES (512 * KIB)

struct slot {
    alignas(CACHE_LINE) struct answer answer;
};

static _Thread_local struct slot *table __attribute__((tls_model("initial-exec")));
static pthread_key_t table_key;
static bool has_key;

static size_t slot_number(uint64_t address, unsigned grain_bits)
{
    return (address >> grain_bits) * 0x9e3779b97f4a7c15ULL >> (64 - SLOT_BITS);
}

static void free_table(void *slots)
{
    table = NULL;
    munmap(slots, TABLE_BYTES);
}

static void create_key(void)
{
    has_key = pthread_key_create(&table_key, free_table) == 0;
}

static bool create_table(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
    // Mapped, so that only the pages in use cost memory.
    void *slots =
        mmap(NULL, TABLE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED)
        return false;
    if (has_key && pthread_setspecific(table_key, slots) == 0)
        table = slots;
    else
        free_table(slots);
    return table;
}

static void keep(uint64_t address, const struct answer *answer)
{
    struct answer *coarse = &table[slot_number(address, COARSE_GRAIN_BITS)].answer;
    if (answer->valid.size >= COARSE_FROM_BYTES && coarse->generation != answer->generation) {
        *coarse = *answer;
        return;
    }
    size_t fine = slot_number(address, FINE_GRAIN_BITS);
    if (table[fine].answer.generation == answer->generation)
        table[fine ^ 1] = table[fine];
    table[fine].answer = *answer;
}

static CUresult look_up_and_keep(uint64_t address, struct culvert_mem_info *info)
{
    struct answer answer;
    CUresult result = ledger_lookup(address, &answer);
    if (result)
        return result;
    if (answer.valid.size && (table || create_table()))
        keep(address, &answer);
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

static bool answers(const struct slot *slot, uint64_t address, uint64_t generation)
{
    return slot->answer.generation == generation && span_holds(slot->answer.valid, address);
}

enum culvert_mem_status culvert_mem_query(const void *pointer, struct culvert_mem_info *info)
{
    uint64_t address = (uintptr_t)pointer;
    const struct slot *slots = table;
    if (!slots || !info)
        return miss(address, info);
    uint64_t generation = atomic_load_explicit(&ledger_generation.value, memory_order_acquire);
    size_t fine = slot_number(address, FINE_GRAIN_BITS);
    const struct slot *slot = &slots[fine];
    if (!answers(slot, address, generation))
        slot = &slots[slot_number(address, COARSE_GRAIN_BITS)];
    if (!answers(slot, address, generation))
        slot = &slots[fine ^ 1];
    if (!answers(slot, address, generation))
        return miss(address, info);
    *info = slot->answer.info;
    return CULVERT_MEM_OK;
}
