#include "hardware.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"

#define MOST_MEBIBYTES 16384

int sim_device_count(void)
{
    const char *text = getenv("CULVERT_SIM_DEVICES");
    if (!text)
        return 1;
    char *end;
    long count = strtol(text, &end, 10);
    if (end != text && !*end && count >= 0 && count <= SIM_DEVICE_LIMIT)
        return (int)count;
    log_once(LOG_WARN, "CULVERT_SIM_DEVICES=%s is ignored: set it to a number from 0 to %d", text,
             SIM_DEVICE_LIMIT);
    return 1;
}

uint64_t sim_device_bytes(void)
{
    const char *text = getenv("CULVERT_SIM_MEBIBYTES");
    char *end = NULL;
    long count = text ? strtol(text, &end, 10) : 0;
    if (count > 0 && count <= MOST_MEBIBYTES && !*end)
        return (uint64_t)count * MIB;
    if (text)
        log_once(LOG_WARN, "CULVERT_SIM_MEBIBYTES=%s is ignored: set it to a number from 1 to %d",
                 text, MOST_MEBIBYTES);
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
