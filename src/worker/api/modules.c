#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/shapes.h"
#include "worker/api/jit.h"
#include "worker/core/driver.h"
#include "worker/core/files.h"
#include "worker/objects/registry.h"
#include "worker/policy/quota/host.h"

// What the driver may read or write for as long as a library or a link state lives.
struct belongings {
    struct jit *jit;
    struct fatbin_wrapper wrapper;
    const void *image; // the wrapper, or the first part
    uint64_t charge;   // to the quota of pinned memory
    size_t part_count;
    struct span *pages;
    const void **parts; // ends in null
};

static void unmap_parts(struct belongings *kept)
{
    for (size_t i = 0; i < kept->part_count; i++)
        if (kept->parts[i])
            munmap((void *)kept->pages[i].start, kept->pages[i].size);
    kept->part_count = 0;
}

static void release(void *belongings)
{
    struct belongings *kept = belongings;
    if (!kept)
        return;
    unmap_parts(kept);
    host_refund(HOST_MODULES, kept->charge);
    free(kept->jit);
    free(kept);
}

static struct belongings *belongings_create(size_t part_count)
{
    struct belongings *kept =
        calloc(1, sizeof *kept + (part_count + 1) * (sizeof(struct span) + sizeof(void *)));
    if (kept) {
        kept->part_count = part_count;
        kept->pages = (struct span *)(kept + 1);
        kept->parts = (const void **)(kept->pages + part_count);
    }
    return kept;
}

// A library that stays in a file on disk costs only the page cache. A gateway sends no file if the
// quota has no room for it, and the client should hear why.
static const void *map_part(const struct image_part *part, bool is_copied, struct span *mapped,
                            uint64_t *charge)
{
    int file = file_take(part->file);
    uint64_t cost = is_copied || file < 0 || fcntl(file, F_GET_SEALS) >= 0 ? part->size : 0;
    bool fits = !host_charge(HOST_MODULES, cost);
    *charge += fits ? cost : 0;
    if (file >= 0 && !fits)
        close(file);
    if (file < 0 || !fits)
        return NULL;
    struct stat facts;
    struct span pages = pages_of(part->offset, part->size);
    char *memory = MAP_FAILED;
    if (fstat(file, &facts) == 0 && part->offset <= (uint64_t)facts.st_size &&
        part->size <= (uint64_t)facts.st_size - part->offset)
        memory = mmap(NULL, pages.size, PROT_READ, MAP_PRIVATE, file, (off_t)pages.start);
    close(file);
    *mapped = (struct span){(uintptr_t)memory, pages.size};
    return memory == MAP_FAILED ? NULL : memory + (part->offset - pages.start);
}

static struct belongings *map_image(struct image_facts facts, const struct image_part *parts,
                                    bool is_copied)
{
    if (!parts || !facts.part_count || facts.part_count > IMAGE_PART_LIMIT)
        return NULL;
    struct belongings *kept = belongings_create(facts.part_count);
    bool whole = kept;
    for (size_t i = 0; kept && i < facts.part_count; i++) {
        kept->parts[i] = map_part(&parts[i], is_copied, &kept->pages[i], &kept->charge);
        whole &= kept->parts[i] != NULL;
    }
    if (!whole) {
        release(kept);
        return NULL;
    }
    kept->wrapper = (struct fatbin_wrapper){FATBIN_WRAPPER_MAGIC, (int32_t)facts.wrapper_version,
                                            kept->parts[0],
                                            facts.wrapper_version == 2 ? kept->parts + 1 : NULL};
    kept->image = facts.wrapper_version ? &kept->wrapper : kept->parts[0];
    return kept;
}

CUresult worker_cvLoadModule(CUmodule *module, struct image_facts facts,
                             const struct image_part *parts, unsigned count, CUjit_option *options,
                             void **values)
{
    struct belongings *kept = map_image(facts, parts, true);
    if (!kept)
        return CUDA_ERROR_OUT_OF_MEMORY;
    // Unlike cuLibraryLoadData, this takes no wrapper, and the runtime of CUDA 11 passes one.
    CUresult result = driver->cuModuleLoadDataEx(module, kept->parts[0], count, options, values);
    unmap_parts(kept);
    if (result)
        release(kept);
    else
        object_attach(HANDLE(HANDLE_CUmodule, *module), kept, release);
    return result;
}

// The image stays mapped, so the driver need not copy it to load kernels lazily.
CUresult worker_cvLoadLibrary(CUlibrary *library, struct image_facts facts,
                              const struct image_part *parts, unsigned count, CUjit_option *options,
                              void **values)
{
    struct belongings *kept = map_image(facts, parts, false);
    struct jit *jit = kept ? kept->jit = jit_clone(count, options, values) : NULL;
    if (!jit) {
        release(kept);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUlibraryOption preserved = CU_LIBRARY_BINARY_IS_PRESERVED;
    void *yes = (void *)1;
    CUresult result = driver->cuLibraryLoadData(library, kept->image, jit->options, jit->values,
                                                jit->count, &preserved, &yes, 1);
    jit_report(jit, count, options, values);
    if (result)
        release(kept);
    else
        object_attach(HANDLE(HANDLE_CUlibrary, *library), kept, release);
    return result;
}

CUresult worker_cuLinkCreate_v2(unsigned count, CUjit_option *options, void **values,
                                CUlinkState *state)
{
    struct belongings *kept = belongings_create(0);
    struct jit *jit = kept ? kept->jit = jit_clone(count, options, values) : NULL;
    CUresult result = jit ? driver->cuLinkCreate_v2(jit->count, jit->options, jit->values, state)
                          : CUDA_ERROR_OUT_OF_MEMORY;
    if (jit)
        jit_report(jit, count, options, values);
    if (result)
        release(kept);
    else
        object_attach(HANDLE(HANDLE_CUlinkState, *state), kept, release);
    return result;
}

CUresult worker_cvLinkOutputs(CUlinkState state, unsigned count, CUjit_option *options,
                              void **values)
{
    const struct object *link = object_lock(HANDLE(HANDLE_CUlinkState, state));
    const struct belongings *kept = link ? link->data : NULL;
    if (kept)
        jit_report(kept->jit, count, options, values);
    objects_unlock();
    return kept ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
