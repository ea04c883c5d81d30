// Calls between client and worker that the driver API lacks. The generator reads these prototypes
// as it reads cuda.h, and makes rpc_NAME for the client; the worker defines worker_NAME.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "base/numbers.h"
#include "protocol/cuda_api.h"

// Names a file descriptor that was sent ahead over the socket (see protocol/control.h). Zero is
// none.
typedef uint64_t file_id;

// Gives the channel a new worker thread, and so a new per-thread stream.
CUresult cvRenewChannel(void);

// Takes text that the driver printed, for descriptor 1 or 2. A size of zero ends it.
CUresult cvTakeOutput(int *descriptor, char *text, size_t capacity, size_t *size);

// Out of memory if the pinned quota forbids it. The user is told, unless the program can do
// without.
CUresult cvMayPin(uint64_t size, int is_optional);

// The primary context's handle, without starting it.
CUresult cvPrimaryContext(CUcontext *context, CUdevice device);
CUresult cvDescribeContext(CUcontext context, CUdevice *device, unsigned *flags);

struct parameter_place {
    uint32_t offset;
    uint32_t size;
};

struct function_facts {
    uint64_t name_hash;
    uint64_t parameter_count;
};

// Fills as many places as fit; `facts` has the full count.
CUresult cvDescribeFunction(CUfunction function, int is_kernel, struct function_facts *facts,
                            struct parameter_place *places, size_t capacity);

// A part of a file that holds a module image.
struct image_part {
    file_id file;
    uint64_t offset;
    uint64_t size;
};

// The image is the first part. A fatbin wrapper of version 2 also lists those that follow.
struct image_facts {
    uint32_t wrapper_version; // zero for a bare image
    uint32_t part_count;
};

CUresult cvLoadModule(CUmodule *module, struct image_facts facts, const struct image_part *parts,
                      unsigned count, CUjit_option *options, void **values);
CUresult cvLoadLibrary(CUlibrary *library, struct image_facts facts, const struct image_part *parts,
                       unsigned count, CUjit_option *options, void **values);

// Reads the options that a link state has written to since cuLinkCreate.
CUresult cvLinkOutputs(CUlinkState state, unsigned count, CUjit_option *options, void **values);

// `mask` has the bits that the driver wrote.
struct pointer_answer {
    uint64_t value;
    uint64_t mask;
    int64_t result;
};

CUresult cvPointerAttribute(CUdeviceptr pointer, CUpointer_attribute attribute, int in_a_list,
                            struct pointer_answer *answer);

// Where the worker maps host memory. An alias is an address other than the program's.
enum placement {
    PLACE_AT_HOME,
    PLACE_AT_ALIAS,
    PLACE_FENCED, // at both, but with no access at home until cvExposeHost
};

// Fails with CUDA_ERROR_ALREADY_MAPPED if the home is needed and the worker uses that address.
CUresult cvMapHost(file_id file, uint64_t offset, struct span home, int placement, uint64_t *alias);

// Either address may be zero.
CUresult cvUnmapHost(uint64_t home, uint64_t alias, uint64_t size);

// Registers at its fenced home, too, the memory that is registered at the alias.
CUresult cvExposeHost(uint64_t alias, uint64_t home);

// Waits for the context's work as cuMemFreeHost does, which is allowed beside a relaxed capture.
CUresult cvDrain(void);

// Frees memory behind the stream's work. With a null stream no work uses it, and a pool gives it
// back as it would at a wait.
CUresult cvFreeSpare(CUdeviceptr start, uint64_t is_pooled, CUstream user);

// Memory that a node of a graph copies. The node stands for those of its child graph too.
struct copied_memory {
    uint64_t node;
    struct span bytes;
};

// Lists as much as fits of what the driver does not know; `count` is that of all.
CUresult cvListPageableCopies(CUgraph graph, struct copied_memory *copies, size_t capacity,
                              size_t *count);

CUresult cvIsManaged(CUdeviceptr variable, int *managed);

// Keeps a managed variable equal to the host memory at `alias`, for as long as the module or
// library `owner` is loaded.
CUresult cvMirrorVariable(struct span variable, uint64_t alias, uint64_t owner);

enum copy_kind {
    COPY_ANY,
    COPY_HOST_TO_DEVICE,
    COPY_DEVICE_TO_HOST,
    COPY_DEVICE_TO_DEVICE,
    COPY_PEER,
    COPY_HOST_TO_ARRAY,
    COPY_ARRAY_TO_HOST,
    COPY_2D,
    COPY_2D_UNALIGNED,
    COPY_3D,
    COPY_3D_PEER,
};

struct linear_copy {
    uint32_t kind;
    uint16_t async;
    uint16_t then_synchronize;
    uint64_t to; // an offset if that side is an array, and likewise `from`
    uint64_t from;
    uint64_t size;
    uint64_t to_owner; // the context of a peer copy, or the array
    uint64_t from_owner;
    uint64_t to_shift; // from the program's address to the one that the worker has registered
    uint64_t from_shift;
};

struct box_copy {
    uint32_t kind;
    uint32_t async;
    CUDA_MEMCPY3D_PEER box; // it has the fields of the 2D and 3D forms too
};

// With `upload` or `download`, that side of the copy is in the message; a box's rows are packed.
CUresult cvCopy(struct linear_copy copy, CUstream stream, const void *upload, void *download);
CUresult cvCopyBox(struct box_copy copy, CUstream stream, const void *upload, void *download,
                   size_t packed_size);

// A callback is a number that the worker hands back on the callback channel.
CUresult cvAddHostFunction(CUstream stream, uint64_t callback);
CUresult cvAddStreamCallback(CUstream stream, uint64_t callback, unsigned flags);
CUresult cvCreateUserObject(CUuserObject *object, uint64_t callback, unsigned count,
                            unsigned flags);
CUresult cvWatchLogs(uint64_t callback, CUlogsCallbackHandle *handle);

// Takes a line that the driver logged while this channel's latest call failed. It is not found if
// there is no more.
CUresult cvTakeLog(uint64_t *callback, CUlogLevel *level, char *text, size_t capacity,
                   size_t *length);
CUresult cvWatchDevice(CUdevice device, uint64_t callback, CUasyncCallbackHandle *handle);

// For calls that export or import a file descriptor.
CUresult cvExportMemory(CUmemGenericAllocationHandle handle, unsigned long long flags);
CUresult cvExportPool(CUmemoryPool pool, unsigned long long flags);
CUresult cvImportMemory(CUmemGenericAllocationHandle *handle, file_id file);
CUresult cvImportPool(CUmemoryPool *pool, file_id file, unsigned long long flags);

// What a client passes to another, whose worker then gets descriptors for it from the exporter's.
#define ALLOCATION_TICKET 0x31747265766c7563ULL // "culvert1"
#define FILE_TICKET 0x66747265766c7563ULL       // "culvertf"

struct ticket {
    uint64_t magic;
    uint64_t exporter; // the name of its worker's socket
    uint64_t start;    // of an allocation
    uint64_t secret[2];
};

// For a remote client, whose descriptor only holds a ticket. Either the memory or the pool is null.
CUresult cvExportTicket(CUmemGenericAllocationHandle memory, CUmemoryPool pool,
                        unsigned long long flags, struct ticket *ticket);
CUresult cvImportTicket(CUmemGenericAllocationHandle *memory, CUmemoryPool *pool,
                        struct ticket ticket, unsigned long long flags);

// Copies a file that the gateways bring. Unless it `waits`, the call is deferred.
CUresult cvUploadFile(CUdeviceptr to, file_id file, size_t size, CUstream stream, int waits);

CUresult cvPrintGraph(CUgraph graph, file_id file, unsigned flags);

// The same without a file. `size` is that of the whole text, of which `text` gets what fits.
CUresult cvDrawGraph(CUgraph graph, unsigned flags, char *text, size_t capacity, size_t *size);

// Sets an attribute of a function, or of a kernel if `device` is not negative.
#define ATTRIBUTE_CACHE_CONFIG (-1)
CUresult cvSetAttribute(CUfunction function, CUdevice device, int attribute, int value);

// Makes several events alike in one round trip.
CUresult cvCreateEvents(CUevent *events, unsigned count, unsigned flags);

// Makes several streams alike in one round trip.
CUresult cvCreateStreams(CUstream *streams, unsigned count, unsigned flags, int priority);

// As cuStreamEndCapture, with the number of nodes, which programs ask for next; or SIZE_MAX.
CUresult cvEndCapture(CUstream stream, CUgraph *graph, size_t *node_count);

// The client's own names for graphs and nodes start here, above every address.
#define FIRST_PLACEHOLDER ((uint64_t)1 << 60)

// Ends the capture, and binds the placeholder, unless that is zero, to its graph.
CUresult cvEndCaptureAs(CUstream stream, uint64_t placeholder);

// Binds the placeholder to the one node that the stream's next captured work will follow.
CUresult cvNameLastNode(CUstream stream, uint64_t placeholder);

// As cuGraphInstantiateWithFlags. It then waits for the context, if that takes only a moment.
CUresult cvInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags,
                       int *has_waited);

// As cuStreamBeginRecaptureToGraph, with no callback.
CUresult cvBeginRecapture(CUstream stream, CUstreamCaptureMode mode, CUgraph graph);

// Starts or stops recording what the GPU does for requests that have a correlation. `problem` says
// why the server cannot.
CUresult cvRecordActivity(int is_on, char *problem, size_t capacity);

// The time by the clock of those records, in nanoseconds.
CUresult cvActivityClock(uint64_t *now);

// Makes finished records ready, or with `is_forced` all that it can. `size` is that of all that
// are ready, and `dropped` counts those for which there was no room since the last call.
CUresult cvFlushActivity(int is_forced, size_t *size, size_t *dropped);

// Takes the first of the records that are ready; see protocol/activity.h.
CUresult cvTakeActivity(char *records, size_t size);

// Several queries in one round trip; see protocol/batch.h.
CUresult cvBatch(void);

// The same behind all deferred calls. Its first step is a call of the program's, which loads a
// library or finds a kernel.
CUresult cvCallAndBatch(void);

// Loads the kernel into the current context and gives it back, or fails if that might have to wait
// for the context's work.
CUresult cvLoadIfIdle(CUkernel kernel, CUkernel *loaded);
