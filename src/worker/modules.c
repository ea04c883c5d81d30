#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "wire/shapes.h"
#include "worker/driver.h"
#include "worker/files.h"
#include "worker/jit.h"
#include "worker/variables.h"

// What the driver may read or write for as long as a library or a link state lives.
struct belongings {
    struct jit *jit;
    struct fatbin_wrapper wrapper;
    const void *image; // the wrapper, or the first part
    size_t part_count;
    struct span *pages;
    const void **parts; // ends in null
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map owned;

static void release(struct belongings *kept)
{
    if (!kept)
        return;
    for (size_t i = 0; i < kept->part_count; i++)
        if (kept->parts[i])
            munmap((void *)kept->pages[i].start, kept->pages[i].size);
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

// If the map cannot grow they are leaked, which is safe.
static void keep_for(void *handle, struct belongings *kept)
{
    pthread_mutex_lock(&lock);
    handle_map_put(&owned, (uintptr_t)handle, kept);
    pthread_mutex_unlock(&lock);
}

// Taken before the handle is destroyed, since the driver may give its address to another thread.
static struct belongings *take_from(void *handle)
{
    pthread_mutex_lock(&lock);
    struct belongings *kept = handle_map_take(&owned, (uintptr_t)handle);
    pthread_mutex_unlock(&lock);
    return kept;
}

static CUresult settle(void *handle, struct belongings *kept, CUresult destruction)
{
    if (destruction && kept)
        keep_for(handle, kept);
    else
        release(kept);
    return destruction;
}

static const void *map_part(const struct image_part *part, struct span *mapped)
{
    int file = file_take(part->file);
    if (file < 0)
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

static struct belongings *map_image(struct image_facts facts, const struct image_part *parts)
{
    if (!parts || !facts.part_count || facts.part_count > IMAGE_PART_LIMIT)
        return NULL;
    struct belongings *kept = belongings_create(facts.part_count);
    bool whole = kept;
    for (size_t i = 0; kept && i < facts.part_count; i++) {
        kept->parts[i] = map_part(&parts[i], &kept->pages[i]);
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
    struct belongings *kept = map_image(facts, parts);
    if (!kept)
        return CUDA_ERROR_OUT_OF_MEMORY;
    // Unlike cuLibraryLoadData, this takes no wrapper, and the runtime of CUDA 11 passes one.
    CUresult result = driver->cuModuleLoadDataEx(module, kept->parts[0], count, options, values);
    release(kept);
    return result;
}

// The image stays mapped, so the driver need not copy it to load kernels lazily.
CUresult worker_cvLoadLibrary(CUlibrary *library, struct image_facts facts,
                              const struct image_part *parts, unsigned count, CUjit_option *options,
                              void **values)
{
    struct belongings *kept = map_image(facts, parts);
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
        keep_for(*library, kept);
    return result;
}

CUresult worker_cuModuleUnload(CUmodule module)
{
    variables_pause();
    CUresult result = driver->cuModuleUnload(module);
    variables_resume(result ? 0 : (uintptr_t)module);
    return result;
}

CUresult worker_cuLibraryUnload(CUlibrary library)
{
    struct belongings *kept = take_from(library);
    variables_pause();
    CUresult result = driver->cuLibraryUnload(library);
    variables_resume(result ? 0 : (uintptr_t)library);
    return settle(library, kept, result);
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
        keep_for(*state, kept);
    return result;
}

CUresult worker_cvLinkOutputs(CUlinkState state, unsigned count, CUjit_option *options,
                              void **values)
{
    pthread_mutex_lock(&lock);
    const struct belongings *kept = handle_map_get(&owned, (uintptr_t)state);
    if (kept)
        jit_report(kept->jit, count, options, values);
    pthread_mutex_unlock(&lock);
    return kept ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult worker_cuLinkDestroy(CUlinkState state)
{
    struct belongings *kept = take_from(state);
    return settle(state, kept, driver->cuLinkDestroy(state));
}
