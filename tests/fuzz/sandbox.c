#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "fuzz.h"
#include "os/maps.h"
#include "sandbox_control.h"

#define HELD_LIMIT 4096
#define MAPPING_LIMIT 24
#define MAPPING_BYTES_LIMIT (5 * MIB)
#define SLOT_BYTES (8 * GIB) // all with no access but one mapping
#define FILE_LIMIT 4096

// NOLINTNEXTLINE(*reserved-identifier,cert-dcl*): the linker's names
extern char __start_sandbox_bss[], __stop_sandbox_bss[], __start_sandbox_data[],
    __stop_sandbox_data[];

static char *first_data;
static char *slots;
static void *held[HELD_LIMIT];
static size_t held_count;
static struct span mappings[MAPPING_LIMIT];
static size_t mapping_count;
static bool is_open[FILE_LIMIT];
static int file_count;

// It crosses the sanitizer's gaps between variables. With no source it writes zeros.
__attribute__((no_sanitize("address", "undefined"))) static void
copy_unchecked(void *to, const void *from, size_t size)
{
    if (from)
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size)::"memory");
    else
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(size) : "a"(0) : "memory");
}

static size_t distance(const char *start, const char *stop)
{
    return (uintptr_t)stop - (uintptr_t)start;
}

void sandbox_prepare(void)
{
    size_t size = distance(__start_sandbox_data, __stop_sandbox_data);
    first_data = malloc(size);
    slots = mmap(NULL, MAPPING_LIMIT * SLOT_BYTES, PROT_NONE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(first_data && slots != MAP_FAILED);
    copy_unchecked(first_data, __start_sandbox_data, size);
}

void sandbox_reset(void)
{
    while (held_count)
        free(held[--held_count]);
    for (; mapping_count; mapping_count--) {
        struct span pages = mappings[mapping_count - 1];
        __asan_unpoison_memory_region((void *)pages.start, pages.size);
        return_to_hold(pages);
    }
    file_count = 0;
    copy_unchecked(__start_sandbox_bss, NULL, distance(__start_sandbox_bss, __stop_sandbox_bss));
    copy_unchecked(__start_sandbox_data, first_data,
                   distance(__start_sandbox_data, __stop_sandbox_data));
}

static void forget(const void *memory)
{
    for (size_t i = 0; i < held_count; i++)
        if (held[i] == memory)
            held[i] = held[--held_count];
}

void *sandbox_realloc(void *old, size_t size)
{
    if (held_count == HELD_LIMIT)
        return NULL;
    forget(old);
    return held[held_count++] = realloc(old, size);
}

void *sandbox_malloc(size_t size)
{
    return sandbox_realloc(NULL, size);
}

void *sandbox_calloc(size_t count, size_t size)
{
    return held_count == HELD_LIMIT ? NULL : (held[held_count++] = calloc(count, size));
}

void *sandbox_aligned_alloc(size_t alignment, size_t size)
{
    return held_count == HELD_LIMIT ? NULL : (held[held_count++] = aligned_alloc(alignment, size));
}

void sandbox_free(void *memory)
{
    forget(memory);
    free(memory);
}

void *sandbox_map(size_t size)
{
    if (!size || size > MAPPING_BYTES_LIMIT || mapping_count == MAPPING_LIMIT)
        return NULL;
    size = round_up(size, PAGE_BYTES);
    char *pages = slots + mapping_count * SLOT_BYTES + GIB;
    REQUIRE(mprotect(pages, size, PROT_READ | PROT_WRITE) == 0);
    mappings[mapping_count++] = (struct span){(uintptr_t)pages, size};
    return pages;
}

void *sandbox_mmap(void *place, size_t size, int protection, int flags, int file, off_t offset)
{
    REQUIRE(!place && protection && (flags & MAP_ANONYMOUS) && file < 0 && !offset);
    void *pages = sandbox_map(size);
    return pages ? pages : MAP_FAILED;
}

int sandbox_munmap(void *pages, size_t size)
{
    size = round_up(size, PAGE_BYTES);
    size_t slot = distance(slots, pages) / SLOT_BYTES;
    REQUIRE(slot < mapping_count && size <= mappings[slot].size &&
            (uintptr_t)pages - mappings[slot].start <= mappings[slot].size - size);
    REQUIRE((uintptr_t)pages % PAGE_BYTES == 0 && !__asan_region_is_poisoned(pages, size));
    __asan_poison_memory_region(pages, size);
    return 0;
}

void sandbox_scribble(size_t mapping, size_t offset, uint64_t word)
{
    if (mapping >= mapping_count)
        return;
    uint64_t *at = (uint64_t *)(mappings[mapping].start +
                                round_down(offset % mappings[mapping].size, sizeof word));
    if (!__asan_address_is_poisoned(at))
        *at = word;
}

int sandbox_open(void)
{
    if (file_count == FILE_LIMIT)
        return -1;
    is_open[file_count] = true;
    return file_count++;
}

int sandbox_close(int file)
{
    REQUIRE(file >= 0 && file < file_count && is_open[file]);
    is_open[file] = false;
    return 0;
}
