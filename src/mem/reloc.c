// The relocation slots that hold a site's address get its thunk instead. So does the symbol that
// defines the site, and through that, all that the loader resolves from then on: lazy slots, dlsym,
// and libraries loaded later, even for their constructors.
#include "mem/reloc.h"

#include <dlfcn.h>
#include <stdio.h>

#include "base/spans.h"
#include "mem/driver.h"
#include "mem/elf_object.h"
#include "mem/sites.h"

#define RUNTIME_SONAME "libcudart.so"
#define RUNTIME_LIMIT 4
#define REMEDY "call culvert_mem_init before CUDA, or set CULVERT_MEM_HOOKS=bistro"

struct runtimes {
    char sonames[RUNTIME_LIMIT][32];
    size_t count;
};

struct survey {
    const struct runtimes *hooked_runtimes;
    struct span site_addresses; // from the lowest to the highest
    bool driver_is_linked;
};

static bool is_runtime(const struct elf_object *object)
{
    return strncmp(object->soname, RUNTIME_SONAME, strlen(RUNTIME_SONAME)) == 0;
}

static bool list_runtime(const struct elf_object *object, void *argument)
{
    struct runtimes *runtimes = argument;
    if (!is_runtime(object))
        return true;
    if (runtimes->count == RUNTIME_LIMIT)
        return FAIL(false, "more than %d shared runtimes are loaded; " REMEDY, RUNTIME_LIMIT);
    snprintf(runtimes->sonames[runtimes->count++], sizeof *runtimes->sonames, "%s", object->soname);
    return true;
}

// Their handles are kept, since sites must not be unloaded.
static bool add_runtime_sites(struct runtimes *runtimes)
{
    if (!elf_objects_walk(list_runtime, runtimes))
        return false;
    for (size_t i = 0; i < runtimes->count; i++) {
        void *library = dlopen(runtimes->sonames[i], RTLD_LAZY | RTLD_NOLOAD);
        if (!library)
            return FAIL(false, "%s was unloaded meanwhile", runtimes->sonames[i]);
        if (!sites_add_exported(library, runtime_calls))
            return false;
    }
    return true;
}

// The word that the relocation fills with a symbol's address, if it is of that kind.
static uint64_t *slot_of(const struct elf_object *object, const Elf64_Rela *relocation)
{
    uint64_t type = ELF64_R_TYPE(relocation->r_info), slot = object->bias + relocation->r_offset;
    bool is_address =
        type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT || type == R_X86_64_64;
    return is_address && slot % sizeof slot == 0 ? (uint64_t *)slot : NULL;
}

static bool is_slot(const struct elf_object *object, const uint64_t *word)
{
    for (size_t table = 0; table < COUNT_OF(object->relocations); table++)
        for (size_t i = 0; i < object->relocations[table].count; i++)
            if (slot_of(object, &object->relocations[table].entries[i]) == word)
                return true;
    return false;
}

// It reads other code's variables, and the sanitizers' padding between them.
__attribute__((no_sanitize("address", "thread"))) static uint64_t peek(const uint64_t *word)
{
    return *(const volatile uint64_t *)word;
}

static bool is_our_own(uint64_t address)
{
    return span_holds((struct span){(uintptr_t)sites, sizeof sites}, address) ||
           span_holds((struct span){(uintptr_t)&driver, sizeof driver}, address);
}

// Looks among the object's variables for the address of a site, as dlsym would have given it.
static const struct site *find_kept_pointer(const struct elf_object *object, struct span candidates)
{
    for (size_t i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *segment = &object->segments[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W))
            continue;
        uint64_t start = object->bias + segment->p_vaddr, end = start + segment->p_memsz;
        for (uint64_t at = round_up(start, sizeof at); at + sizeof at <= end; at += sizeof at) {
            uint64_t value = peek((const uint64_t *)at);
            const struct site *site = span_holds(candidates, value) ? site_at((void *)value) : NULL;
            if (site && !elf_object_holds(object, site->address) && !is_our_own(at) &&
                !is_slot(object, (const uint64_t *)at))
                return site;
        }
    }
    return NULL;
}

static bool imports_driver_calls(const struct elf_object *object)
{
    for (size_t table = 0; table < COUNT_OF(object->relocations); table++) {
        for (size_t i = 0; i < object->relocations[table].count; i++) {
            size_t number = ELF64_R_SYM(object->relocations[table].entries[i].r_info);
            const char *name = number ? object->strings + object->symbols[number].st_name : "";
            if (name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z')
                return true;
        }
    }
    return false;
}

static bool survey_object(const struct elf_object *object, void *argument)
{
    struct survey *survey = argument;
    if (elf_object_holds(object, driver.version))
        return true;
    if (survey->hooked_runtimes->count && is_runtime(object)) {
        survey->driver_is_linked = true;
        return true;
    }
    survey->driver_is_linked = survey->driver_is_linked || imports_driver_calls(object);
    const struct site *kept = find_kept_pointer(object, survey->site_addresses);
    return !kept || FAIL(false, "%s has already resolved %s, so releases would be missed; " REMEDY,
                         object->name, kept->symbol);
}

static bool nothing_is_resolved_yet(const struct runtimes *hooked_runtimes)
{
    struct survey survey = {hooked_runtimes, {(uintptr_t)sites->address, 1}, false};
    for (unsigned i = 0; i < site_count; i++)
        survey.site_addresses =
            span_union(survey.site_addresses, (struct span){(uintptr_t)sites[i].address, 1});
    if (!elf_objects_walk(survey_object, &survey))
        return false;
    // Whoever loaded it uses dlsym, and may keep the results on the heap.
    return survey.driver_is_linked ||
           FAIL(false, "the driver was opened with dlopen, so its functions may have been resolved "
                       "already; " REMEDY);
}

static bool store(const struct elf_object *object, uint64_t *word, uint64_t value)
{
    return elf_object_store(object, word, value) ||
           FAIL(false, "the system forbids changing the tables of %s (%m)", object->name);
}

static bool rewrite_symbols(const struct elf_object *object, void *unused)
{
    bool defines_sites = false;
    for (unsigned i = 0; i < site_count; i++)
        defines_sites = defines_sites || elf_object_holds(object, sites[i].address);
    for (size_t i = 0; defines_sites && i < object->symbol_count; i++) {
        Elf64_Sym *symbol = &object->symbols[i];
        const struct site *site = site_at((void *)(object->bias + symbol->st_value));
        if (site && symbol->st_shndx != SHN_UNDEF &&
            !store(object, &symbol->st_value, (uintptr_t)site_thunk(site) - object->bias))
            return false;
    }
    return true;
}

static bool rewrite_slots(const struct elf_object *object, void *unused)
{
    for (size_t table = 0; table < COUNT_OF(object->relocations); table++) {
        for (size_t i = 0; i < object->relocations[table].count; i++) {
            uint64_t *slot = slot_of(object, &object->relocations[table].entries[i]);
            const struct site *site = slot ? site_at((void *)peek(slot)) : NULL;
            if (site && !store(object, slot, (uintptr_t)site_thunk(site)))
                return false;
        }
    }
    return true;
}

bool reloc_install(bool with_runtime)
{
    struct runtimes runtimes = {0};
    unsigned driver_sites = site_count;
    if ((with_runtime && !add_runtime_sites(&runtimes)) ||
        (driver.was_loaded && !nothing_is_resolved_yet(&runtimes))) {
        site_count = driver_sites;
        return false;
    }
    if (!elf_objects_walk(rewrite_symbols, NULL))
        return false;
    // This waits for any dlopen that began before the symbols changed.
    dlclose(dlopen(NULL, RTLD_LAZY));
    return elf_objects_walk(rewrite_slots, NULL);
}
