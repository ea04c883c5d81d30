/* libculvert-mem: what a communication library must know about CUDA memory, without asking the
 * driver each time. Works on NVIDIA's driver and on culvert's. Every call is safe from any thread.
 * The manual is docs/mem.md. */
#ifndef CULVERT_MEM_H
#define CULVERT_MEM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Outputs are set only on success. */
enum culvert_mem_status {
    CULVERT_MEM_OK,
    CULVERT_MEM_INVALID,         /* a bad argument or setting */
    CULVERT_MEM_NO_MEMORY,       /* of the host */
    CULVERT_MEM_NO_HOOKS,        /* the hooks are off, or could not be installed */
    CULVERT_MEM_DRIVER_FAILED,   /* a driver call failed, or there is no driver */
    CULVERT_MEM_REGISTER_FAILED, /* the caller's own callback failed */
    CULVERT_MEM_STALE_HANDLE,    /* the exporter has freed this memory */
    CULVERT_MEM_BUSY             /* a region or mapping that is still in use is in the way */
};

/* One line on this thread's latest failure. Valid until its next one. */
const char *culvert_mem_error(void);

/* Reads the settings, loads the driver and installs the hooks, all once. Other calls do this too,
 * but only this one and culvert_mem_rcache_create report that CULVERT_MEM_CACHE=yes was not met. */
enum culvert_mem_status culvert_mem_init(void);

enum culvert_mem_hooks {
    CULVERT_MEM_HOOKS_NONE,
    CULVERT_MEM_HOOKS_BISTRO, /* the driver's entry code is patched */
    CULVERT_MEM_HOOKS_RELOC,  /* the loader's tables are rewritten */
    CULVERT_MEM_HOOKS_CULVERT /* culvert's driver passes its calls on by itself */
};

enum culvert_mem_hooks culvert_mem_hooks_in_use(void);

/* ---- Memory types ---- */

enum culvert_mem_type {
    CULVERT_MEM_HOST,   /* unknown to the driver */
    CULVERT_MEM_PINNED, /* host memory that the driver allocated or registered */
    CULVERT_MEM_DEVICE,
    CULVERT_MEM_MANAGED
};

struct culvert_mem_info {
    enum culvert_mem_type type;
    int device;  /* the ordinal; -1 for CULVERT_MEM_HOST */
    void *base;  /* of the allocation or mapping; NULL for CULVERT_MEM_HOST */
    size_t size; /* likewise; 0 for CULVERT_MEM_HOST */
};

/* Needs no current context. Without a driver, or before cuInit, everything is host memory. */
enum culvert_mem_status culvert_mem_query(const void *address, struct culvert_mem_info *info);

/* ---- Memory events ---- */

enum culvert_mem_event {
    CULVERT_MEM_ALLOCATED, /* sent after the allocation */
    CULVERT_MEM_RELEASING  /* sent before the release */
};

/* Runs on the thread that called the driver. It may call the driver and this library, but may not
 * unsubscribe or destroy a registration cache. */
typedef void culvert_mem_listener(void *user, enum culvert_mem_event event, void *start,
                                  size_t size);

enum culvert_mem_status culvert_mem_subscribe(culvert_mem_listener *listener, void *user);

/* Returns once no call of this listener with this `user` is running. */
enum culvert_mem_status culvert_mem_unsubscribe(culvert_mem_listener *listener, void *user);

/* ---- Statistics of both caches below ---- */

struct culvert_mem_stats {
    uint64_t hits;
    uint64_t misses;        /* registrations or opens that succeeded */
    uint64_t evictions;     /* entries dropped for the limits */
    uint64_t invalidations; /* entries dropped because their memory was released */
    size_t entries;
    size_t bytes;
};

/* ---- Registration cache ---- */

struct culvert_mem_region {
    void *start;
    size_t size;
    void *registration; /* what register_region stored */
};

/* The callbacks run with no lock of the cache held, possibly on several threads at once. */
struct culvert_mem_rcache_config {
    int (*register_region)(void *user, struct culvert_mem_region *region); /* 0 on success */
    void (*deregister_region)(void *user, const struct culvert_mem_region *region);
    void *user;
    size_t alignment;   /* regions grow to this power of two, within their allocation; 0 for none */
    size_t max_bytes;   /* 0 for no limit */
    size_t max_regions; /* 0 for no limit */
};

struct culvert_mem_rcache;

enum culvert_mem_status culvert_mem_rcache_create(const struct culvert_mem_rcache_config *config,
                                                  struct culvert_mem_rcache **cache);

/* Deregisters everything. Fails with CULVERT_MEM_BUSY, and does nothing, while a region is held. */
enum culvert_mem_status culvert_mem_rcache_destroy(struct culvert_mem_rcache *cache);

/* Holds a registered region that covers the range, until it is put back. Memory whose release
 * would go unnoticed (CULVERT_MEM_HOST, or any without hooks) is registered anew each time. */
enum culvert_mem_status culvert_mem_rcache_get(struct culvert_mem_rcache *cache,
                                               const void *address, size_t size,
                                               const struct culvert_mem_region **region);
void culvert_mem_rcache_put(const struct culvert_mem_region *region);

enum culvert_mem_status culvert_mem_rcache_stats(struct culvert_mem_rcache *cache,
                                                 struct culvert_mem_stats *stats);

/* ---- IPC cache: one for the process. Its calls work in the current context. ---- */

/* Plain bytes, to send to another process on this machine. */
struct culvert_mem_ipc_handle {
    uint32_t format;
    int32_t device;     /* the exporter's ordinal */
    uint64_t exporter;  /* names the process, in any pid namespace */
    uint64_t sequence;  /* orders the exporter's handles */
    uint64_t buffer_id; /* tells apart allocations that had one address */
    uint64_t base;
    uint64_t size;
    uint64_t offset;
    unsigned char driver_handle[64];
};

struct culvert_mem_ipc_mapping;

/* The address may lie anywhere in an allocation from cuMemAlloc or cuMemAllocPitch. */
enum culvert_mem_status culvert_mem_ipc_export(const void *address,
                                               struct culvert_mem_ipc_handle *handle);

/* Gives this process's address for the exported one, valid until the mapping is put back. */
enum culvert_mem_status culvert_mem_ipc_get(const struct culvert_mem_ipc_handle *handle,
                                            struct culvert_mem_ipc_mapping **mapping,
                                            void **address);

/* Needs no current context. Put mappings back before destroying their context. */
void culvert_mem_ipc_put(struct culvert_mem_ipc_mapping *mapping);

/* Closes the unused mappings of the handle's exporter, or of every exporter if it is NULL, and
 * forgets whether they are accessible. */
enum culvert_mem_status culvert_mem_ipc_flush(const struct culvert_mem_ipc_handle *handle);

/* For each context; 0 for no limit. The defaults are 1,024 mappings and no limit on bytes. */
void culvert_mem_ipc_set_limits(size_t max_mappings, size_t max_bytes);

enum culvert_mem_status culvert_mem_ipc_stats(struct culvert_mem_stats *stats);

enum culvert_mem_access {
    CULVERT_MEM_ACCESS_UNKNOWN,
    CULVERT_MEM_ACCESS_YES,
    CULVERT_MEM_ACCESS_NO
};

/* What earlier opens showed about the memory of the handle's exporter and device. */
enum culvert_mem_access culvert_mem_ipc_access(const struct culvert_mem_ipc_handle *handle);

/* The same, but if it is unknown, opens the handle through the cache to find out. It stays unknown
 * after a failure that says nothing about the peer; culvert_mem_error has the cause. */
enum culvert_mem_access culvert_mem_ipc_probe(const struct culvert_mem_ipc_handle *handle);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
