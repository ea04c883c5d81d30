#include <inttypes.h>
#include <openssl/sha.h>
#include <stdio.h>

#include "base/process_name.h"
#include "manager/control.h"

void control_read_label(const struct hello *hello, struct origin *origin)
{
    struct hello_label label = hello_label(hello);
    origin->party = label.party;
    if (*origin->address)
        memcpy(origin->command, label.command, sizeof origin->command);
    else
        process_name(origin->pid, origin->command);
}

// The party that the hello came with is kept apart, for a chain of servers. A client can choose it,
// so a weak hash would let it aim at another tenant's.
void control_write_label(struct hello *hello, const struct tenant *tenant, bool is_operator)
{
    struct hello_label label = hello_label(hello);
    char name[TENANT_BYTES + 32];
    uint64_t digest[SHA256_DIGEST_LENGTH / sizeof(uint64_t)] = {0};
    snprintf(name, sizeof name, "%s %" PRIu64, tenant->name, label.party);
    SHA256((const uint8_t *)name, strlen(name), (uint8_t *)digest);
    label.party = digest[0] | 1;
    hello_set_label(hello, label);
    if (hello->service == SERVICE_CONTROL && !is_operator)
        hello->inquiry.flags |= INQUIRY_OWN_PARTY;
}
