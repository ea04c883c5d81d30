// Launches, checked as the real driver checks them.
#include <limits.h>

#include "device.h"
#include "module.h"
#include "stream.h"

#define MAX_CLUSTER_BLOCKS 8

static CUresult run_kernel(struct work *work, CUcontext context)
{
    struct kernel_run run = {.context = context,
                             .shape = work->kernel.shape,
                             .variables = work->kernel.variables,
                             .arguments = work->payload};
    if (setjmp(run.on_fault))
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (work->kernel.twin->run)
        work->kernel.twin->run(&run);
    return CUDA_SUCCESS;
}

static uint64_t volume(const unsigned sides[3])
{
    return mul_sat(mul_sat(sides[0], sides[1]), sides[2]);
}

static CUresult check_shape(CUfunction function, struct shape shape)
{
    int threads = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    int shared = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    REQUIRE(volume(shape.grid) && shape.grid[0] <= INT_MAX, INVALID_VALUE);
    REQUIRE(shape.grid[1] <= MAX_GRID_HEIGHT && shape.grid[2] <= MAX_GRID_HEIGHT, INVALID_VALUE);
    REQUIRE(volume(shape.block) && volume(shape.block) <= (uint64_t)threads, INVALID_VALUE);
    REQUIRE(shape.block[2] <= MAX_BLOCK_DEPTH, INVALID_VALUE);
    REQUIRE(shape.shared_bytes <= (unsigned)shared, INVALID_VALUE);
    return CUDA_SUCCESS;
}

// Finds the packed arguments among the `extra` options.
static CUresult find_buffer(const void **buffer, void **extra, size_t needed)
{
    size_t size = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            *buffer = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            size = *(size_t *)extra[1];
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    return !needed || (*buffer && size >= needed) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult work_for_kernel(struct work **work, CUcontext context, CUfunction function,
                         struct shape shape, void **parameters, void **extra)
{
    TRY(function_resolve(&function, context));
    REQUIRE(function->module->context == context, INVALID_HANDLE);
    TRY(check_shape(function, shape));
    const struct twin *twin = function->kernel->twin;
    size_t size = twin_argument_bytes(twin);
    const void *buffer = NULL;
    struct variables variables = {0};
    REQUIRE(!parameters || !extra, INVALID_VALUE);
    if (!parameters)
        TRY(find_buffer(&buffer, extra, size));
    if (twin->uses_variables)
        TRY(module_variables(function->module, &variables));

    *work = work_new(run_kernel, CU_GRAPH_NODE_TYPE_KERNEL, size);
    (*work)->kernel.twin = twin;
    (*work)->kernel.function = function;
    (*work)->kernel.shape = shape;
    (*work)->kernel.variables = variables;
    if (buffer)
        memcpy((*work)->payload, buffer, size);
    for (size_t i = 0; parameters && twin->parameters[i].size; i++)
        memcpy((*work)->payload + twin->parameters[i].offset, parameters[i],
               twin->parameters[i].size);
    return CUDA_SUCCESS;
}

static CUresult check_cooperative(CUfunction function, struct shape shape)
{
    int resident = function_occupancy(function, (int)volume(shape.block), shape.shared_bytes);
    REQUIRE(volume(shape.grid) <= (uint64_t)resident * MULTIPROCESSORS,
            COOPERATIVE_LAUNCH_TOO_LARGE);
    return CUDA_SUCCESS;
}

static CUresult check_attribute(const CUlaunchAttribute *attribute, CUfunction function,
                                struct shape shape)
{
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && attribute->value.cooperative)
        return check_cooperative(function, shape);
    if (attribute->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        return CUDA_SUCCESS;
    unsigned cluster[3] = {attribute->value.clusterDim.x, attribute->value.clusterDim.y,
                           attribute->value.clusterDim.z};
    REQUIRE(volume(cluster) <= MAX_CLUSTER_BLOCKS, INVALID_CLUSTER_SIZE);
    for (int i = 0; i < 3; i++)
        REQUIRE(cluster[i] && shape.grid[i] % cluster[i] == 0, INVALID_CLUSTER_SIZE);
    return CUDA_SUCCESS;
}

static CUresult launch(const struct call *call, const CUlaunchConfig *config, CUfunction function,
                       void **parameters, void **extra)
{
    struct shape shape = {{config->gridDimX, config->gridDimY, config->gridDimZ},
                          {config->blockDimX, config->blockDimY, config->blockDimZ},
                          config->sharedMemBytes};
    CUstream stream = config->hStream;
    struct work *work;
    TRY(stream_resolve(call, &stream));
    TRY(stream->context->fault);
    TRY(function_resolve(&function, stream->context));
    TRY(check_shape(function, shape));
    for (unsigned i = 0; i < config->numAttrs; i++)
        TRY(check_attribute(&config->attrs[i], function, shape));
    TRY(work_for_kernel(&work, stream->context, function, shape, parameters, extra));
    return stream_submit(stream, work);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra)
{
    ENTER(NEED_INIT);
    REQUIRE(config && (config->attrs || !config->numAttrs), INVALID_VALUE);
    return launch(&call, config, function, parameters, extra);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra)
{
    ENTER(NEED_INIT);
    CUlaunchConfig config = {grid_x,  grid_y,       grid_z, block_x, block_y,
                             block_z, shared_bytes, stream, NULL,    0};
    return launch(&call, &config, function, parameters, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void **parameters)
{
    ENTER(NEED_INIT);
    CUlaunchAttribute together = {.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
    CUlaunchConfig config = {grid_x,  grid_y,       grid_z, block_x,   block_y,
                             block_z, shared_bytes, stream, &together, 1};
    return launch(&call, &config, function, parameters, NULL);
}
