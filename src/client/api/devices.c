#include "client/api/devices.h"

#include "client/rpc/batch.h"
#include "client/rpc/reply_cache.h"
#include "protocol/shapes.h"

#define TEXT_BYTES 256
#define UNWRITTEN 0xff
#define SURVEYED_DEVICE_LIMIT 17 // the facts of all but the first fit one batch

// The driver asks the hardware for these, which takes far longer than a local round trip.
static bool is_slow(CUdevice_attribute attribute)
{
    return attribute == CU_DEVICE_ATTRIBUTE_CLOCK_RATE ||
           attribute == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE ||
           attribute == CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO;
}

// For a call with these numbers as its inputs and one output.
static struct message *ask(struct batch *batch, enum call_number call, size_t output_bytes,
                           size_t count, const int *inputs)
{
    struct message *message = batch_add(batch, (struct batch_step){.call = call});
    for (size_t i = 0; i < count; i++)
        put_value(message, &inputs[i], sizeof *inputs);
    put_word(message, output_bytes);
    return message;
}

static void ask_for_text(struct batch *batch, enum call_number call, CUdevice device)
{
    char blank[TEXT_BYTES];
    memset(blank, UNWRITTEN, sizeof blank);
    put_value(ask(batch, call, sizeof blank, 2, (int[]){sizeof blank, device}), blank,
              sizeof blank);
}

static void ask_about(struct batch *batch, CUdevice device)
{
    ask(batch, CALL_cuDeviceGet, sizeof(CUdevice), 1, &device);
    ask(batch, CALL_cuDeviceGetUuid, sizeof(CUuuid), 1, &device);
    ask(batch, CALL_cuDeviceGetUuid_v2, sizeof(CUuuid), 1, &device);
    ask(batch, CALL_cuDeviceTotalMem_v2, sizeof(size_t), 1, &device);
    put_word(ask(batch, CALL_cuDeviceComputeCapability, sizeof(int), 1, &device), sizeof(int));
    ask_for_text(batch, CALL_cuDeviceGetName, device);
    ask_for_text(batch, CALL_cuDeviceGetPCIBusId, device);
    int limit = driver_is_after_13_0() ? CU_DEVICE_ATTRIBUTE_MAX
                                       : CU_DEVICE_ATTRIBUTE_ATOMIC_REDUCTION_SUPPORTED;
    for (int attribute = 1; attribute < limit; attribute++)
        if (!device_attribute_may_change(attribute) && (connection.remote || !is_slow(attribute)))
            ask(batch, CALL_cuDeviceGetAttribute, sizeof(int), 2, (int[]){attribute, device});
    for (CUdevice peer = 0; connection.remote && peer < device; peer++) {
        ask(batch, CALL_cuDeviceCanAccessPeer, sizeof(int), 2, (int[]){device, peer});
        ask(batch, CALL_cuDeviceCanAccessPeer, sizeof(int), 2, (int[]){peer, device});
    }
}

static void learn(struct batch *batch)
{
    batch_send(batch);
    state_lock();
    for (struct batch_answer answer; batch_next(batch, &answer);)
        cache_keep_answer(batch, &answer, NULL);
    state_unlock();
    batch_end(batch);
}

CUresult devices_survey(int *count)
{
    struct batch batch;
    batch_begin(&batch);
    ask(&batch, CALL_cuDeviceGetCount, sizeof(int), 0, NULL);
    ask(&batch, CALL_cuModuleGetLoadingMode, sizeof(CUmoduleLoadingMode), 0, NULL);
    ask_about(&batch, 0);
    learn(&batch);
    CUresult result = rpc_cuDeviceGetCount(count);
    if (result || *count < 2)
        return result;
    batch_begin(&batch);
    for (CUdevice device = 1; device < *count && device < SURVEYED_DEVICE_LIMIT; device++)
        ask_about(&batch, device);
    learn(&batch);
    return CUDA_SUCCESS;
}

static bool is_all(const char *bytes, size_t size, uint8_t value)
{
    while (size && (uint8_t)bytes[size - 1] == value)
        size--;
    return !size;
}

// A remembered reply is found by the buffer's old bytes too, so a blank buffer is asked about
// instead. That also shows whether the driver pads the text.
static CUresult get_text(CUresult (*send)(char *, int, CUdevice), char *text, int room,
                         CUdevice device)
{
    char whole[TEXT_BYTES];
    memset(whole, UNWRITTEN, sizeof whole);
    if (!text || room <= 0 || !may_shortcut() || device < 0 || device >= connection.device_count ||
        send(whole, sizeof whole, device))
        return send(text, room, device);
    size_t size = strnlen(whole, sizeof whole) + 1;
    if (size >= sizeof whole || size > (size_t)room)
        return send(text, room, device);
    if (is_all(whole + size, sizeof whole - size, UNWRITTEN))
        memcpy(text, whole, size);
    else if (room <= TEXT_BYTES && is_all(whole + size, sizeof whole - size, 0))
        memcpy(text, whole, (size_t)room);
    else
        return send(text, room, device);
    return CUDA_SUCCESS;
}

CUresult client_cuDeviceGetName(char *name, int room, CUdevice device)
{
    return get_text(rpc_cuDeviceGetName, name, room, device);
}

CUresult client_cuDeviceGetPCIBusId(char *id, int room, CUdevice device)
{
    return get_text(rpc_cuDeviceGetPCIBusId, id, room, device);
}
