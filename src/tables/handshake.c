// The answer covers this process's ids and addresses, so it cannot come from the worker.
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "tables/md2.h"
#include "tables/slots.h"

#define HMAC_INNER_PAD 0x36
#define HMAC_OUTER_PAD 0x5c

static const uint64_t fixed_answers[2][2] = {{0x3341181C03CB675C, 0x8ED383AA1F4CD1E8},
                                             {0x1841181C03CB675C, 0x8ED383AA1F4CD1E8}};
static const uint8_t key[MD2_BYTES] = {0x14, 0x6A, 0xDD, 0xAE, 0x53, 0xA9, 0xA7, 0x52,
                                       0xAA, 0x08, 0x41, 0x36, 0x0B, 0xF5, 0x5A, 0x9F};

static struct md2 keyed(uint8_t pad)
{
    struct md2 md2 = {0};
    for (int i = 0; i < MD2_BYTES; i++)
        md2_add(&md2, &(uint8_t){key[i] ^ pad}, 1);
    return md2;
}

static CUresult add_devices(struct md2 *md2)
{
    static const CUdevice_attribute location[] = {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
                                                  CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
                                                  CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID};
    int count = 0;
    CUresult result = cuDeviceGetCount(&count);
    for (CUdevice device = 0; !result && device < count; device++) {
        CUuuid uuid = {{0}};
        result = cuDeviceGetUuid_v2(&uuid, device);
        md2_add(md2, &uuid, sizeof uuid);
        for (size_t i = 0; !result && i < COUNT_OF(location); i++) {
            int value = 0;
            result = cuDeviceGetAttribute(&value, location[i], device);
            md2_add(md2, &value, sizeof value);
        }
    }
    return result;
}

CUresult handshake_answer(uint32_t version, uint64_t seconds, const void *const addresses[3],
                          uint64_t answer[2])
{
    if (version % 10 < COUNT_OF(fixed_answers)) {
        memcpy(answer, fixed_answers[version % 10], MD2_BYTES);
        return CUDA_SUCCESS;
    }
    int driver_version = 0;
    CUresult result = cuDriverGetVersion(&driver_version);
    uint32_t ids[] = {(uint32_t)driver_version, version, (uint32_t)getpid(),
                      (uint32_t)pthread_self()};
    struct md2 inner = keyed(HMAC_INNER_PAD);
    md2_add(&inner, ids, sizeof ids);
    md2_add(&inner, addresses, 3 * sizeof *addresses);
    md2_add(&inner, &seconds, sizeof seconds);
    if (!result)
        result = add_devices(&inner);
    md2_finish(&inner);

    struct md2 outer = keyed(HMAC_OUTER_PAD);
    md2_add(&outer, inner.digest, MD2_BYTES);
    md2_finish(&outer);
    memcpy(answer, outer.digest, MD2_BYTES);
    return result;
}
