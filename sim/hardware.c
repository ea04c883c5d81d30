#include "hardware.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"

#define MOST_MEBIBYTES 16384

// Negative unless the whole text is a number of at most `most`.
static long number_up_to(const char *text, long most)
{
    char *end;
    long number = strtol(text, &end, 10);
    return end != text && !*end && number <= most ? number : -1;
}

int sim_device_count(void)
{
    const char *text = getenv("CULVERT_SIM_DEVICES");
    long count = text ? number_up_to(text, SIM_DEVICE_LIMIT) : 1;
    if (count >= 0)
        return (int)count;
    log_once(LOG_WARN, "CULVERT_SIM_DEVICES=%s is ignored: set it to a number from 0 to %d", text,
             SIM_DEVICE_LIMIT);
    return 1;
}

uint64_t sim_device_bytes(void)
{
    const char *text = getenv("CULVERT_SIM_MEBIBYTES");
    long count = text ? number_up_to(text, MOST_MEBIBYTES) : MOST_MEBIBYTES;
    if (count > 0)
        return (uint64_t)count * MIB;
    log_once(LOG_WARN, "CULVERT_SIM_MEBIBYTES=%s is ignored: set it to a number from 1 to %d", text,
             MOST_MEBIBYTES);
    return MOST_MEBIBYTES * MIB;
}

void sim_device_uuid(int physical, uint8_t uuid[SIM_UUID_BYTES])
{
    memcpy(uuid, "-culvert sim gpu", SIM_UUID_BYTES);
    uuid[0] = (uint8_t)(0xc0 + physical); // first, so that a short prefix names one device
}

void sim_device_uuid_text(int physical, char text[SIM_UUID_TEXT_BYTES])
{
    uint8_t uuid[SIM_UUID_BYTES];
    sim_device_uuid(physical, uuid);
    int length = snprintf(text, SIM_UUID_TEXT_BYTES, "GPU");
    for (int i = 0; i < SIM_UUID_BYTES; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += snprintf(text + length, (size_t)(SIM_UUID_TEXT_BYTES - length),
                           starts_group ? "-%02x" : "%02x", uuid[i]);
    }
}

int sim_cuda_version(void)
{
    const char *version = getenv("CULVERT_SIM_CUDA");
    return version ? (int)strtol(version, NULL, 10) : 13000;
}
