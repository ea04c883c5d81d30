#include "client/api/codecs.h"
#include "client/api/images.h"
#include "client/hostmem/variables.h"
#include "client/rpc/prefetch.h"
#include "client/state/captures.h"

static CUresult note_module(CUresult result, const CUmodule *module)
{
    if (!result && module) {
        state_lock();
        module_note(*module);
        state_unlock();
    }
    return result;
}

CUresult client_cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                                   CUjit_option *options, void **values)
{
    struct sent_image sent;
    CUresult result = jit_options_check(count, options, values);
    if (!result)
        result = image_send(image, &sent);
    return result ? result
                  : note_module(
                        rpc_cvLoadModule(module, sent.facts, sent.parts, count, options, values),
                        module);
}

CUresult client_cuModuleLoadData(CUmodule *module, const void *image)
{
    return client_cuModuleLoadDataEx(module, image, 0, NULL, NULL);
}

CUresult client_cuModuleLoadFatBinary(CUmodule *module, const void *image)
{
    return client_cuModuleLoadDataEx(module, image, 0, NULL, NULL);
}

CUresult client_cuModuleLoad(CUmodule *module, const char *path)
{
    struct sent_image sent;
    CUresult result = image_send_file(path, &sent);
    return result ? result
                  : note_module(rpc_cvLoadModule(module, sent.facts, sent.parts, 0, NULL, NULL),
                                module);
}

// The worker has its own lasting view of the image, so it needs none of these.
static CUresult check_library_options(const CUlibraryOption *options, void **values, unsigned count)
{
    if (count && !options)
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < count; i++) {
        if ((unsigned)options[i] >= CU_LIBRARY_NUM_OPTIONS)
            return CUDA_ERROR_INVALID_VALUE;
        const CUlibraryHostUniversalFunctionAndDataTable *table =
            values && options[i] == CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE ? values[i]
                                                                                      : NULL;
        if (table && (table->functionWindowSize || table->dataWindowSize))
            return REFUSE("a library with unified function pointers",
                          "the GPU cannot use the program's host addresses");
    }
    return CUDA_SUCCESS;
}

static CUresult note_library(CUresult result, const CUlibrary *library, CUkernel first_kernel)
{
    if (!result && library) {
        state_lock();
        library_note(*library, first_kernel);
        state_unlock();
    }
    return result;
}

static CUresult load_library(CUlibrary *library, const struct sent_image *sent, unsigned count,
                             CUjit_option *options, void **values)
{
    return note_library(
        rpc_cvLoadLibrary(library, sent->facts, sent->parts, count, options, values), library,
        NULL);
}

// cuBLAS has a small cubin for each kernel. False if the library is not loaded yet.
static bool load_with_kernel(CUlibrary *library, const void *image, struct sent_image *sent,
                             CUresult *result)
{
    struct batch batch;
    struct message *message = library && image_is_small_cubin(image, sent)
                                  ? prefetch_begin_before_launch(&batch, CALL_cvLoadLibrary)
                                  : NULL;
    if (!message)
        return false;
    put_value(message, &sent->facts, sizeof sent->facts);
    put_word(message, 0);
    put_room(message, library, sizeof(CUlibrary));
    put_blob(message, sent->parts, sizeof *sent->parts);
    put_blob(message, NULL, 0);
    put_blob(message, NULL, 0);
    CUkernel kernel;
    CUlibrary loaded = prefetch_first_kernel(&batch, &kernel);
    if (loaded)
        *library = loaded;
    *result = loaded ? note_library(CUDA_SUCCESS, library, kernel) : image_send(image, sent);
    return loaded;
}

CUresult client_cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                                  void **jit_values, unsigned jit_count, CUlibraryOption *options,
                                  void **values, unsigned count)
{
    struct sent_image sent;
    CUresult result = check_library_options(options, values, count);
    if (!result)
        result = jit_options_check(jit_count, jit_options, jit_values);
    if (!result)
        result = image_send(image, &sent);
    if (!result && !jit_count && load_with_kernel(library, image, &sent, &result))
        return CUDA_SUCCESS;
    return result ?: load_library(library, &sent, jit_count, jit_options, jit_values);
}

CUresult client_cuLibraryLoadFromFile(CUlibrary *library, const char *path,
                                      CUjit_option *jit_options, void **jit_values,
                                      unsigned jit_count, CUlibraryOption *options, void **values,
                                      unsigned count)
{
    struct sent_image sent;
    CUresult result = check_library_options(options, values, count);
    if (!result)
        result = jit_options_check(jit_count, jit_options, jit_values);
    if (!result)
        result = image_send_file(path, &sent);
    return result ?: load_library(library, &sent, jit_count, jit_options, jit_values);
}

CUresult client_cuModuleUnload(CUmodule module)
{
    if (connection_started()) {
        state_lock();
        functions_drop_of(module);
        state_unlock();
    }
    return rpc_cuModuleUnload(module);
}

CUresult client_cuLibraryUnload(CUlibrary library)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    struct call call;
    call_begin(&call, CALL_cuLibraryUnload);
    put_word(&call.message, (uintptr_t)library);
    state_lock();
    functions_drop_of(library);
    // The driver may wait for the library's kernels, and a program may have come to rely on that.
    call.may_defer = library_drop(library) && launches_are_finished() && !captures_are_open() &&
                     !this_thread.in_callback;
    state_unlock();
    return call_end(&call, call_send(&call));
}

CUresult client_cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    state_lock();
    const void *owner = module_is_noted(module) ? module : NULL;
    state_unlock();
    return prefetch_module_function(function, module, name, owner)
               ? CUDA_SUCCESS
               : rpc_cuModuleGetFunction(function, module, name);
}

static CUresult note_kernels(CUresult result, const CUkernel *kernels, size_t count,
                             CUlibrary library)
{
    if (!result) {
        state_lock();
        kernels_note(kernels, count, library);
        state_unlock();
    }
    return result;
}

CUresult client_cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name)
{
    if (kernel && library && name && may_shortcut()) {
        state_lock();
        CUkernel known = library_first_kernel(library, name);
        state_unlock();
        if (known || (known = prefetch_library_kernel(library, name))) {
            *kernel = known;
            return CUDA_SUCCESS;
        }
    }
    CUresult result =
        note_kernels(rpc_cuLibraryGetKernel(kernel, library, name), kernel, 1, library);
    if (!result && kernel && name) {
        state_lock();
        function_note_name((CUfunction)*kernel, library, name);
        state_unlock();
    }
    return result;
}

CUresult client_cuLibraryEnumerateKernels(CUkernel *kernels, unsigned room, CUlibrary library)
{
    unsigned count = 0;
    CUresult result = rpc_cuLibraryEnumerateKernels(kernels, room, library);
    if (!result)
        result = rpc_cuLibraryGetKernelCount(&count, library);
    return note_kernels(result, kernels, kernels ? min_u64(count, room) : 0, library);
}

// Gives the program access to the variable if it is managed, and hands over what was asked for.
static CUresult share_variable(CUresult result, void *owner, const struct span *variable,
                               CUdeviceptr *address, size_t *size)
{
    int managed = 0;
    if (!result && !address && !size)
        result = CUDA_ERROR_INVALID_VALUE;
    if (!result)
        rpc_cvIsManaged(variable->start, &managed);
    if (managed)
        result = variable_share(*variable, (uintptr_t)owner);
    if (!result && address)
        *address = variable->start;
    if (!result && size)
        *size = variable->size;
    return result;
}

CUresult client_cuModuleGetGlobal_v2(CUdeviceptr *address, size_t *size, CUmodule module,
                                     const char *name)
{
    struct span found;
    return share_variable(
        rpc_cuModuleGetGlobal_v2((CUdeviceptr *)&found.start, &found.size, module, name), module,
        &found, address, size);
}

CUresult client_cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary library,
                                   const char *name)
{
    struct span found;
    return share_variable(
        rpc_cuLibraryGetGlobal((CUdeviceptr *)&found.start, &found.size, library, name), library,
        &found, address, size);
}

CUresult client_cuLibraryGetManaged(CUdeviceptr *address, size_t *size, CUlibrary library,
                                    const char *name)
{
    struct span found;
    return share_variable(
        rpc_cuLibraryGetManaged((CUdeviceptr *)&found.start, &found.size, library, name), library,
        &found, address, size);
}
