#include "module.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "allocation.h"
#include "base/log.h"
#include "queue.h"

#define FATBIN_MAGIC 0xba55ed50U
#define FATBIN_WRAPPER_MAGIC 0x466243b1U
#define UNKNOWN_VARIABLE_BYTES (64 * KIB)

struct fatbin_header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_size;
    uint64_t body_size;
};

struct fatbin_wrapper {
    uint32_t magic;
    uint32_t version;
    const char *fatbin;
};

static void finish_library(void *object)
{
    CUlibrary library = object;
    library->hidden = false;
    while (library->modules)
        object_drop(library->modules);
    free(library->image);
}

static void finish_module(void *object)
{
    CUmodule module = object;
    CUmodule *link = &module->library->modules;
    while (*link != module)
        link = &(*link)->next_of_library;
    *link = module->next_of_library;
    if (module->library->hidden)
        object_drop(module->library);
}

static void finish_kernel(void *kernel)
{
    free(((CUkernel)kernel)->name);
}

static struct object_kind library_kind = {sizeof(struct CUlib_st), .finish = finish_library};
static struct object_kind module_kind = {sizeof(struct CUmod_st), .finish = finish_module};
struct object_kind kernel_kind = {sizeof(struct CUkern_st), .finish = finish_kernel};
struct object_kind function_kind = {.size = sizeof(struct CUfunc_st)};

static bool has_magic(const char *image, uint32_t magic)
{
    return strncmp(image, (const char *)&magic, sizeof magic) == 0;
}

// Zero if it is neither a fat binary, nor a cubin, nor PTX.
static size_t image_size(const char *image)
{
    if (has_magic(image, FATBIN_MAGIC)) {
        struct fatbin_header header;
        memcpy(&header, image, sizeof header);
        return header.header_size + header.body_size;
    }
    if (strncmp(image, ELFMAG, SELFMAG) == 0) {
        Elf64_Ehdr header;
        memcpy(&header, image, sizeof header);
        return max_u64(header.e_shoff + mul_sat(header.e_shnum, header.e_shentsize),
                       header.e_phoff + mul_sat(header.e_phnum, header.e_phentsize));
    }
    return strstr(image, ".version") ? strlen(image) + 1 : 0;
}

// Copies the whole image, so that a sanitizer notices one that arrived cut short.
static CUresult load(CUlibrary *library, const char *image)
{
    REQUIRE(library && image, INVALID_VALUE);
    if (has_magic(image, FATBIN_WRAPPER_MAGIC))
        image = ((const struct fatbin_wrapper *)image)->fatbin;
    size_t size = image_size(image);
    REQUIRE(size, INVALID_IMAGE);
    *library = object_new(&library_kind, NULL);
    (*library)->image = memcpy(must_allocate(size), image, size);
    (*library)->image_size = size;
    return CUDA_SUCCESS;
}

static bool mentions(CUlibrary library, const char *name)
{
    return memmem(library->image, library->image_size, name, strlen(name));
}

// A fat binary may be compressed, which hides its names.
static bool may_define(CUlibrary library, const char *name)
{
    return has_magic(library->image, FATBIN_MAGIC) || mentions(library, name);
}

static CUresult kernel_named(CUkernel *found, CUlibrary library, const char *name)
{
    static const struct twin skipped = {.name = "skipped"};
    REQUIRE(found && name, INVALID_VALUE);
    CUkernel kernel = NULL;
    while ((kernel = object_next_child(library, &kernel_kind, kernel)))
        if (strcmp(kernel->name, name) == 0)
            return ANSWER(found, kernel);
    REQUIRE(may_define(library, name), NOT_FOUND);
    const struct twin *twin = twin_named(name);
    if (!twin && !skipping_unknown()) {
        if (mentions(library, name))
            log_warn("the simulator cannot run the kernel %s: it has no twin in sim/twins.c, and "
                     "CULVERT_SIM_SKIP_UNKNOWN=1 is not set",
                     name);
        return CUDA_ERROR_NOT_FOUND;
    }
    kernel = object_new(&kernel_kind, library);
    kernel->library = library;
    kernel->name = memcpy(must_allocate(strlen(name) + 1), name, strlen(name) + 1);
    kernel->twin = twin ? twin : &skipped;
    return ANSWER(found, kernel);
}

static CUmodule module_in(CUcontext context, CUlibrary library)
{
    for (CUmodule module = library->modules; module; module = module->next_of_library)
        if (module->context == context)
            return module;
    CUmodule module = object_new(&module_kind, context);
    module->context = context;
    module->library = library;
    module->next_of_library = library->modules;
    library->modules = module;
    return module;
}

static CUfunction function_in(CUcontext context, CUkernel kernel)
{
    CUmodule module = module_in(context, kernel->library);
    CUfunction function = NULL;
    while ((function = object_next_child(module, &function_kind, function)))
        if (function->kernel == kernel)
            return function;
    function = object_new(&function_kind, module);
    function->module = module;
    function->kernel = kernel;
    return function;
}

CUresult function_resolve(CUfunction *function, CUcontext context)
{
    if (object_is(*function, &kernel_kind)) {
        TRY(context_resolve(&context));
        if (getenv("CULVERT_SIM_LOADS_WAIT") && !((CUkernel)*function)->library->modules)
            queue_await_context(context);
        *function = function_in(context, (CUkernel)*function);
    }
    return object_is(*function, &function_kind) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// A variable gets its memory at first use. A managed one is shared by the library's modules.
static CUresult variable_named(struct span *span, CUmodule module, const char *name)
{
    static const struct twin_variable unknown = {.size = UNKNOWN_VARIABLE_BYTES};
    REQUIRE(name, INVALID_VALUE);
    size_t index = 0;
    while (twin_variables[index].name && strcmp(twin_variables[index].name, name) != 0)
        index++;
    const struct twin_variable *variable = &twin_variables[index];
    if (!variable->name && skipping_unknown())
        variable = &unknown; // all of them share the slot after the last
    REQUIRE(variable->size && may_define(module->library, name), NOT_FOUND);
    void **slot = variable->managed ? &module->library->managed[index] : &module->variables[index];
    if (!*slot) {
        struct allocation *memory;
        void *owner = variable->managed ? (void *)module->library : module;
        TRY(allocation_create(&memory, variable->managed ? MEMORY_MANAGED : MEMORY_VARIABLE,
                              variable->size, module->context, owner));
        *slot = (void *)memory->span.start;
        memcpy(*slot, variable->initial, min_u64(variable->size, sizeof variable->initial));
    }
    *span = (struct span){(uintptr_t)*slot, variable->size};
    return CUDA_SUCCESS;
}

CUresult module_variables(CUmodule module, struct variables *variables)
{
    struct span total;
    struct span weights;
    struct span managed;
    struct span plain = {0};
    TRY(variable_named(&total, module, "device_total"));
    TRY(variable_named(&weights, module, "weights"));
    TRY(variable_named(&managed, module, "managed_total"));
    variable_named(&plain, module, "total"); // only some programs have it
    *variables = (struct variables){(uint32_t *)total.start, (uint32_t *)weights.start,
                                    (uint32_t *)managed.start, (uint32_t *)plain.start};
    return CUDA_SUCCESS;
}

static CUresult get_variable(CUdeviceptr *address, size_t *size, CUmodule module, const char *name)
{
    struct span span;
    REQUIRE(address || size, INVALID_VALUE);
    TRY(variable_named(&span, module, name));
    if (address)
        *address = span.start;
    if (size)
        *size = span.size;
    return CUDA_SUCCESS;
}

// Stores up to `capacity` of the library's kernels, and returns how many it has. Of those with no
// twin, it finds only the first of a cubin.
static unsigned list_kernels(CUkernel *kernels, unsigned capacity, CUlibrary library)
{
    unsigned count = 0;
    for (const struct twin *twin = twins; twin->name; twin++) {
        if (!mentions(library, twin->name))
            continue;
        if (count < capacity)
            kernel_named(&kernels[count], library, twin->name);
        count++;
    }
    const char *section = count || !skipping_unknown()
                              ? NULL
                              : memmem(library->image, library->image_size, ".text.", 6);
    if (section && capacity)
        kernel_named(kernels, library, section + 6);
    return count + (section != NULL);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER(NEED_GOOD_CONTEXT);
    CUlibrary library;
    REQUIRE(module, INVALID_VALUE);
    TRY(load(&library, image));
    library->hidden = true;
    return ANSWER(module, module_in(call.context, library));
}

CUresult cuModuleLoad(CUmodule *module, const char *path)
{
    FILE *file = path ? fopen(path, "re") : NULL;
    long size = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    char *image = size < 0 ? NULL : must_allocate((size_t)size + 1);
    bool whole = image && pread(fileno(file), image, (size_t)size, 0) == size;
    CUresult result = whole ? cuModuleLoadData(module, image) : CUDA_ERROR_FILE_NOT_FOUND;
    if (file)
        fclose(file);
    free(image);
    return result;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count,
                            CUjit_option *options, void **values)
{
    // NVIDIA's driver takes the runtime's wrapper as a library only.
    if (image && has_magic(image, FATBIN_WRAPPER_MAGIC))
        return CUDA_ERROR_INVALID_IMAGE;
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image)
{
    return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(module, &module_kind), INVALID_HANDLE);
    REQUIRE(module->library->hidden, NOT_PERMITTED);
    queue_await_context(module->context);
    REQUIRE(object_is(module, &module_kind), INVALID_HANDLE);
    object_drop(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode)
{
    ENTER(NEED_INIT);
    return ANSWER(mode, CU_MODULE_LAZY_LOADING);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    ENTER(NEED_GOOD_CONTEXT);
    CUkernel kernel;
    REQUIRE(object_is(module, &module_kind), INVALID_HANDLE);
    TRY(kernel_named(&kernel, module->library, name));
    return ANSWER(function, function_in(module->context, kernel));
}

CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule module)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(module, &module_kind), INVALID_HANDLE);
    return ANSWER(count, list_kernels(NULL, 0, module->library));
}

CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned capacity, CUmodule module)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(module, &module_kind), INVALID_HANDLE);
    REQUIRE(functions, INVALID_VALUE);
    unsigned count = list_kernels((CUkernel *)functions, capacity, module->library);
    for (unsigned i = 0; i < min_u64(count, capacity); i++)
        TRY(function_resolve(&functions[i], module->context));
    return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *address, size_t *size, CUmodule module, const char *name)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(object_is(module, &module_kind), INVALID_HANDLE);
    return get_variable(address, size, module, name);
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count)
{
    ENTER(NEED_INIT);
    return load(library, image);
}

CUresult cuLibraryUnload(CUlibrary library)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(library, &library_kind), INVALID_VALUE);
    for (CUmodule module = library->modules; module; module = module->next_of_library)
        queue_await_context(module->context);
    object_drop(library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(library, &library_kind), INVALID_HANDLE);
    return kernel_named(kernel, library, name);
}

CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary library)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(library, &library_kind), INVALID_HANDLE);
    return ANSWER(count, list_kernels(NULL, 0, library));
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned capacity, CUlibrary library)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(library, &library_kind), INVALID_HANDLE);
    REQUIRE(kernels, INVALID_VALUE);
    list_kernels(kernels, capacity, library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(object_is(library, &library_kind), INVALID_HANDLE);
    return ANSWER(module, module_in(call.context, library));
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(object_is(library, &library_kind), INVALID_HANDLE);
    return get_variable(address, size, module_in(call.context, library), name);
}

CUresult cuLibraryGetManaged(CUdeviceptr *address, size_t *size, CUlibrary library,
                             const char *name)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is(library, &library_kind), INVALID_HANDLE);
    CUcontext context = call.context ? call.context : context_primary(0);
    return get_variable(address, size, module_in(context, library), name);
}
