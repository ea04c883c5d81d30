#include "client/hostmem/variables.h"

#include <sys/mman.h>
#include <unistd.h>

#include "client/hostmem/pinned_limits.h"
#include "client/hostmem/ranges.h"
#include "client/hostmem/remote.h"
#include "client/rpc/waits.h"
#include "client/state/address_space.h"
#include "os/shared_file.h"

// These addresses are held for the worker, so they can be mapped over. The pages stay for good,
// since the driver puts its next variables there too.
static CUresult share_pages(struct span pages)
{
    int file = shared_file_create("culvert-variables", pages.size);
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (file < 0 || mmap((void *)pages.start, pages.size, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
        explain_shared_memory_failure(pages.size);
    else
        result = ranges_hold(pages, USE_OWNER, (struct source){file, 0, PLACE_AT_ALIAS, false});
    close(file);
    if (!result) {
        memory_needs_replies++;
        remote_expose(pages, false);
    }
    return result;
}

CUresult variable_share(struct span variable, uint64_t owner)
{
    struct span rest = pages_of(variable.start, variable.size);
    if (!address_space_holds(rest))
        return REFUSE("a __managed__ variable", "its address is not free in this process");
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&layout_lock);
    for (struct span part; !result && rest.size; rest = span_after(rest, part)) {
        const struct host_range *next = range_first(&host_ranges, rest);
        bool is_shared = next && next->pages.start <= rest.start;
        part = is_shared ? span_intersection(rest, next->pages)
               : next    ? span_between(rest.start, next->pages.start)
                         : rest;
        result = is_shared ? CUDA_SUCCESS : share_pages(part);
    }
    pthread_mutex_unlock(&layout_lock);
    return result ? result
                  : rpc_cvMirrorVariable(variable, ranges_worker_address(variable, true), owner);
}
