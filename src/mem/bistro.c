#include "mem/bistro.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "mem/errors.h"
#include "mem/patch.h"
#include "mem/sites.h"
#include "os/maps.h"

#define NEAR_BYTES GIB // leaves the other half of a jump's reach for the library's own size
#define LOWEST_ADDRESS MIB
#define PLACEMENT_TRIES 8 // another thread may take the addresses first
#define REMEDY "; set CULVERT_MEM_HOOKS=reloc"

// What a site needs within a jump's reach.
struct landing {
    uint8_t far_jump[16]; // to the thunk
    uint8_t trampoline[TRAMPOLINE_BYTES];
};

#define LANDINGS_PER_PAGE (PAGE_BYTES / sizeof(struct landing))

struct landings {
    struct landing *pages[SITE_LIMIT];
    size_t page_count;
    size_t used; // of the last page
};

struct gap_search {
    uint64_t near;
    uint64_t previous_end;
    uint64_t best;
};

// On the heap, or reloc would take the addresses in them for functions that someone has resolved.
static struct patch *patches;

static uint64_t distance(uint64_t a, uint64_t b)
{
    return max_u64(a, b) - min_u64(a, b);
}

static bool consider_gap(const struct mapping *mapping, void *argument)
{
    struct gap_search *search = argument;
    uint64_t start = search->previous_end, end = mapping->start;
    uint64_t page = end <= search->near ? end - PAGE_BYTES : start;
    if (start < end && distance(page, search->near) < distance(search->best, search->near))
        search->best = page;
    search->previous_end = max_u64(start, mapping->end);
    return true;
}

static void *map_page_near(uint64_t address)
{
    for (int i = 0; i < PLACEMENT_TRIES; i++) {
        struct gap_search search = {address, LOWEST_ADDRESS, UINT64_MAX};
        if (!maps_walk(consider_gap, &search))
            return FAIL(NULL, "cannot read /proc/self/maps; mount /proc");
        void *page = mmap((void *)search.best, PAGE_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        if (page != MAP_FAILED)
            return page;
    }
    return FAIL(NULL, "cannot map a page near the driver (%m)" REMEDY);
}

static struct landing *landing_near(struct landings *landings, uint64_t address)
{
    struct landing *page = landings->page_count ? landings->pages[landings->page_count - 1] : NULL;
    if (!page || landings->used == LANDINGS_PER_PAGE ||
        distance((uintptr_t)page, address) > NEAR_BYTES) {
        if (!(page = map_page_near(address)))
            return NULL;
        landings->pages[landings->page_count++] = page;
        landings->used = 0;
    }
    return &page[landings->used++];
}

static bool prepare(struct site *site, struct landings *landings, struct patch *patch)
{
    static const uint8_t jump_through_next_word[] = {0xff, 0x25, 0, 0, 0, 0};
    struct landing *landing = landing_near(landings, (uintptr_t)site->address);
    if (!landing)
        return false;
    const char *obstacle = prologue_move(site->address, landing->trampoline, &patch->prologue);
    if (!obstacle && !jump_encode(patch->jump, patch->prologue.start, landing->far_jump))
        obstacle = "no address near it is free";
    if (obstacle)
        return FAIL(false, "cannot patch %s, since %s" REMEDY, site->symbol, obstacle);
    void *thunk = site_thunk(site);
    memcpy(mempcpy(landing->far_jump, jump_through_next_word, sizeof jump_through_next_word),
           &thunk, sizeof thunk);
    site->original = landing->trampoline;
    return true;
}

static bool make_executable(const struct landings *landings)
{
    for (size_t i = 0; i < landings->page_count; i++)
        if (mprotect(landings->pages[i], PAGE_BYTES, PROT_READ | PROT_EXEC) != 0)
            return FAIL(false, "the system forbids making code (%m)" REMEDY);
    return true;
}

bool bistro_install(void)
{
    struct landings landings = {0};
    size_t count = 0;
    bool ready = (patches = calloc(site_count, sizeof *patches)) || FAIL(false, OUT_OF_MEMORY);
    for (struct site *site = sites; ready && site < sites + site_count; site++)
        if (!(site->traits & FINDS_FUNCTIONS))
            ready = prepare(site, &landings, &patches[count++]);
    if (ready && make_executable(&landings) && patches_apply(patches, count))
        return true;
    for (struct site *site = sites; site < sites + site_count; site++)
        site->original = site->address;
    for (size_t i = 0; i < landings.page_count; i++)
        munmap(landings.pages[i], PAGE_BYTES);
    return false;
}
