#include "mem/driver.h"

#include <dlfcn.h>

#include "base/spans.h"

#define DRIVER_SONAME "libcuda.so.1"

struct driver driver;

bool driver_load(void)
{
    static const struct {
        const char *name;
        void *slot;
    } functions[] = {
        {"cuCtxGetCurrent", &driver.current_context},
        {"cuCtxGetDevice", &driver.current_device},
        {"cuCtxGetId", &driver.context_id},
        {"cuCtxPopCurrent_v2", &driver.pop_context},
        {"cuCtxPushCurrent_v2", &driver.push_context},
        {"cuDevicePrimaryCtxGetState", &driver.primary_state},
        {"cuDevicePrimaryCtxRelease_v2", &driver.primary_release},
        {"cuDevicePrimaryCtxRetain", &driver.primary_retain},
        {"cuDriverGetVersion", &driver.version},
        {"cuGetErrorName", &driver.error_name},
        {"cuGetExportTable", &driver.export_table},
        {"cuGetProcAddress_v2", &driver.find_function},
        {"cuIpcGetMemHandle", &driver.ipc_export},
        {"cuPointerGetAttributes", &driver.pointer_attributes},
    };
    void *library = dlopen(DRIVER_SONAME, RTLD_LAZY | RTLD_NOLOAD);
    driver.was_loaded = library;
    if (!library && !(library = dlopen(DRIVER_SONAME, RTLD_LAZY)))
        return FAIL(false, "there is no CUDA driver (%s)", dlerror());
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        void *function = dlsym(library, functions[i].name);
        memcpy(functions[i].slot, &function, sizeof function);
        if (!function)
            return FAIL(false, DRIVER_SONAME " lacks %s; install a driver for CUDA 12 or later",
                        functions[i].name);
    }
    driver.library = library;
    return true;
}

void driver_bind_ipc(void)
{
    driver.ipc_open = dlsym(driver.library, "cuIpcOpenMemHandle_v2");
    driver.ipc_close = dlsym(driver.library, "cuIpcCloseMemHandle");
}

// The range of memory from cuMemMap can be its whole reservation, holes included.
static struct span narrow_to_mapping(struct span range, uint64_t address)
{
    struct span mapping = {0};
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                                   CU_POINTER_ATTRIBUTE_MAPPING_SIZE};
    void *outputs[] = {&mapping.start, &mapping.size};
    bool known = !driver.pointer_attributes(COUNT_OF(which), which, outputs, address);
    return known && span_holds(mapping, address) ? span_intersection(range, mapping) : range;
}

CUresult driver_describe(uint64_t address, struct description *description)
{
    *description = (struct description){.info = {.type = CULVERT_MEM_HOST, .device = -1}};
    if (!driver.library || !address)
        return CUDA_SUCCESS;
    unsigned type = 0, managed = 0;
    int device = -1;
    struct span range = {0};
    CUcontext context = NULL;
    CUmemoryPool pool = NULL;
    uint64_t buffer_id = 0;
    CUpointer_attribute which[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_BUFFER_ID};
    void *outputs[] = {&type,       &managed, &device, &range.start,
                       &range.size, &context, &pool,   &buffer_id};
    CUresult result = driver.pointer_attributes(COUNT_OF(which), which, outputs, address);
    if (result || !type)
        return result == CUDA_ERROR_NOT_INITIALIZED ? CUDA_SUCCESS : result;

    // Registered memory may have its range under another address, the device's.
    if (!span_holds(range, address))
        range = (struct span){address, 1};
    else if (!pool && !managed && (type == CU_MEMORYTYPE_DEVICE || !context))
        range = narrow_to_mapping(range, address);
    description->info = (struct culvert_mem_info){
        .type = managed                      ? CULVERT_MEM_MANAGED
                : type == CU_MEMORYTYPE_HOST ? CULVERT_MEM_PINNED
                                             : CULVERT_MEM_DEVICE,
        .device = device,
        .base = (void *)range.start,
        .size = range.size,
    };
    description->context = pool ? NULL : context;
    description->buffer_id = buffer_id;
    return CUDA_SUCCESS;
}

enum culvert_mem_status driver_failed(const char *call, CUresult result)
{
    const char *name = NULL;
    driver.error_name(result, &name);
    bool no_context = result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_NOT_INITIALIZED;
    return FAIL(CULVERT_MEM_DRIVER_FAILED, "%s failed with %s (%d)%s", call,
                name ? name : "an unknown error", result,
                no_context ? "; make a context current first" : "");
}
