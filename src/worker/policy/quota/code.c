// Modules, what the driver loads on first use, and the local memory that a launch needs.
#include "worker/policy/quota/parts.h"

// Code that was loaded on first use cannot be given back, so a little may pass the quota.
#define LAZY_OVERDRAFT (32 * MIB)

CUresult quota_begin_code(struct quota_call *call)
{
    return change_begin_unknown(call, 0);
}

CUresult quota_begin_library(struct quota_call *call)
{
    CUmoduleLoadingMode mode;
    call->is_open = false;
    return !quota_is_limited() ||
                   (!native_driver->cuModuleGetLoadingMode(&mode) && mode == CU_MODULE_LAZY_LOADING)
               ? CUDA_SUCCESS
               : quota_begin_code(call);
}

static bool code_end(struct quota_call *change, uint64_t overdraft)
{
    int64_t growth;
    bool fits = change_end_unknown(change, overdraft, &growth);
    context_note_code(growth);
    return fits || quota_fits(0, overdraft);
}

CUresult quota_admit_code(struct quota_call *call, CUresult result, struct handle made)
{
    return !call->is_open || code_end(call, 0) || !made.value ? result : quota_take_back(made, 0);
}

CUresult quota_end_lazy_load(struct quota_call *call, CUresult result)
{
    return code_end(call, LAZY_OVERDRAFT) || result ? result : quota_refuse(0);
}

// Loads the function, which may be a kernel. Local memory is set aside for every resident thread.
static uint64_t local_memory_wanted(CUfunction function)
{
    int bytes = 0;
    size_t stack_size = SIZE_MAX;
    struct quiet quiet = quiet_begin();
    if (tracked_driver->cuFuncGetAttribute(&bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function) &&
        !tracked_driver->cuKernelGetFunction(&function, (CUkernel)function))
        tracked_driver->cuFuncGetAttribute(&bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
    tracked_driver->cuCtxGetLimit(&stack_size, CU_LIMIT_STACK_SIZE);
    uint64_t wanted = mul_sat(sub_sat((unsigned)bytes, stack_size), resident_threads());
    quiet_end(quiet);
    return wanted;
}

CUresult quota_begin_first_launch(struct quota_call *call, CUfunction function)
{
    if (!function || !quota_is_limited())
        return CUDA_SUCCESS;
    uint64_t key =
        hash_word(hash_word(limit_changes, objects_current_context().value), (uintptr_t)function) |
        1;
    if (handle_is_known(HANDLE(HANDLE_first_launch, key)))
        return CUDA_SUCCESS;
    quota_begin_code(call);
    uint64_t wanted = local_memory_wanted(function);
    CUresult result = quota_end_lazy_load(call, CUDA_SUCCESS);
    if (!result)
        result = change_begin_unknown(call, wanted);
    call->key = key;
    return result;
}

// A captured launch takes no local memory, so one that wanted some is checked again next time.
CUresult quota_end_first_launch(struct quota_call *call, CUresult result, CUfunction function)
{
    if (!code_end(call, LAZY_OVERDRAFT))
        quota_refuse(0); // too late, but the user learns why the client may be ended
    struct handle owner = HANDLE(HANDLE_CUkernel, function);
    owner.kind = handle_is_known(owner) ? owner.kind : HANDLE_CUfunction;
    if (!result && !call->promised)
        handle_record(HANDLE(HANDLE_first_launch, call->key), ROUTE_OWNED, owner);
    return result;
}
