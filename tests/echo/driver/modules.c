// Images, JIT options and linking.
#include <stdio.h>
#include <stdlib.h>

#include "driver/codecs.h"
#include "echo_driver.h"

// A link state writes to the options of its creation for as long as it lives.
static _Thread_local struct link {
    CUlinkState state;
    unsigned count;
    const CUjit_option *options;
    void **values;
    size_t capacities[2];
} last_link;

static void see_part(const char *image)
{
    size_t size = 0;
    while (memcmp(image + size, IMAGE_END, IMAGE_END_BYTES) != 0)
        size++;
    note_bytes("image", image, size);
    if (image[0] == '/') // PTX
        NOTE(image[size + IMAGE_END_BYTES]);
}

static const struct fatbin_wrapper *as_wrapper(const void *image)
{
    return memcmp(image, &(int32_t){FATBIN_WRAPPER_MAGIC}, sizeof(int32_t)) == 0 ? image : NULL;
}

void see_module_image(const void *image)
{
    if (image)
        see_part(as_wrapper(image) ? as_wrapper(image)->image : image);
}

void see_library_image(const void *image)
{
    see_module_image(image);
    const struct fatbin_wrapper *wrapper = image ? as_wrapper(image) : NULL;
    if (!wrapper)
        return;
    NOTE(wrapper->version);
    for (const void **linked = wrapper->linked; wrapper->version == 2 && *linked; linked++)
        see_part(*linked);
}

void see_jit_options(const CUjit_option *options, unsigned count)
{
    if (count)
        note_bytes("options", options, count * sizeof *options);
}

static void **value_of(const struct link *jit, CUjit_option option)
{
    for (unsigned i = 0; jit->options && jit->values && i < jit->count; i++)
        if (jit->options[i] == option)
            return &jit->values[i];
    return NULL;
}

// Each log's size is the option after its buffer.
static const CUjit_option logs[] = {CU_JIT_INFO_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER};

static struct link read_options(unsigned count, const CUjit_option *options, void **values)
{
    struct link jit = {.count = count, .options = options, .values = values};
    for (size_t i = 0; i < COUNT_OF(logs); i++) {
        void **size = value_of(&jit, logs[i] + 1);
        jit.capacities[i] = size ? (unsigned)(uintptr_t)*size : 0;
    }
    return jit;
}

// Like the logs of a real compiler, these are written on failure too.
static void write_outputs(const struct link *jit)
{
    for (size_t i = 0; i < COUNT_OF(logs); i++) {
        void **log = value_of(jit, logs[i]);
        if (log && *log && jit->capacities[i]) {
            snprintf(*log, jit->capacities[i], "log %zu says %016lx", i, answer_word("log"));
            *value_of(jit, logs[i] + 1) = (void *)strlen(*log);
        }
    }
    answer_in_part("time", value_of(jit, CU_JIT_WALL_TIME), sizeof(float));
    answer_in_part("threads", value_of(jit, CU_JIT_THREADS_PER_BLOCK), sizeof(unsigned));
}

void see_jit_values(void **values, unsigned count, const CUjit_option *options)
{
    for (unsigned i = 0; values && options && i < count; i++)
        if (options[i] != CU_JIT_INFO_LOG_BUFFER && options[i] != CU_JIT_ERROR_LOG_BUFFER)
            NOTE(values[i]);
    struct link jit = read_options(count, options, values);
    write_outputs(&jit);
}

CUresult cuLinkCreate_v2(unsigned count, CUjit_option *options, void **values, CUlinkState *state)
{
    struct link link = read_options(count, options, values);
    CUresult result = echo_cuLinkCreate_v2(count, options, values, state);
    if (!result && call_is_watched()) {
        last_link = link;
        last_link.state = *state;
    }
    return result;
}

static CUresult log_to_link(CUresult result, CUlinkState state)
{
    if (state == last_link.state)
        write_outputs(&last_link);
    return result;
}

CUresult cuLinkAddData_v2(CUlinkState state, CUjitInputType type, void *data, size_t size,
                          const char *name, unsigned count, CUjit_option *options, void **values)
{
    if (type == CU_JIT_INPUT_PTX && data && script_watches("cuLinkAddData_v2"))
        size = strlen(data) + 1;
    return log_to_link(echo_cuLinkAddData_v2(state, type, data, size, name, count, options, values),
                       state);
}

CUresult cuLinkComplete(CUlinkState state, void **cubin, size_t *size)
{
    return log_to_link(echo_cuLinkComplete(state, cubin, size), state);
}

static CUresult free_after(CUresult result, char *contents)
{
    free(contents);
    return result;
}

CUresult cuLinkAddFile_v2(CUlinkState state, CUjitInputType type, const char *path, unsigned count,
                          CUjit_option *options, void **values)
{
    size_t size;
    char *data = read_file(path, &size);
    if (!data)
        return CUDA_ERROR_INVALID_VALUE;
    return free_after(cuLinkAddData_v2(state, type, data, size, path, count, options, values),
                      data);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    return cuModuleLoadDataEx(module, image, 0, NULL, NULL);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image)
{
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule *module, const char *path)
{
    char *image = read_file(path, &(size_t){0});
    return image ? free_after(cuModuleLoadData(module, image), image) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options,
                               void **values, unsigned count)
{
    char *image = read_file(path, &(size_t){0});
    if (!image)
        return CUDA_ERROR_INVALID_VALUE;
    return free_after(cuLibraryLoadData(library, image, jit_options, jit_values, jit_count, options,
                                        values, count),
                      image);
}
