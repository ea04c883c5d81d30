// The driver opens an IPC handle for whoever has its bytes, and those can be guessed.
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/log.h"
#include "protocol/account.h"
#include "worker/policy/guard/hooks.h"

#define PRIME_BITS 61
#define PRIME (((uint64_t)1 << PRIME_BITS) - 1)
#define BEING_WRITTEN UINT64_MAX

static uint64_t key;

void guard_choose_key(void)
{
    uint64_t chosen;
    if (getrandom(&chosen, sizeof chosen, 0) != sizeof chosen) {
        log_error("a worker is ending: the kernel gives no random numbers: %m");
        _exit(EXIT_FAILURE);
    }
    atomic_compare_exchange_strong(&own_ledger->exports.key, &(uint64_t){0}, chosen | 1);
    key = own_ledger->exports.key & PRIME;
}

// The bytes are the coefficients of a polynomial, which is evaluated at the key modulo a prime. Two
// of one length agree at no more points than they have coefficients.
uint64_t guard_digest(uint64_t start, const void *bytes, size_t size)
{
    uint64_t sum = start;
    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t word = 0;
        if (size - at >= sizeof word)
            memcpy(&word, (const char *)bytes + at, sizeof word);
        else
            for (size_t i = at; i < size; i++)
                word = word << CHAR_BIT | ((const uint8_t *)bytes)[i];
        __uint128_t product = (__uint128_t)(sum + word) * key;
        sum = (uint64_t)(product & PRIME) + (uint64_t)(product >> PRIME_BITS);
        sum = (sum & PRIME) + (sum >> PRIME_BITS);
    }
    return sum + 1;
}

// Once its worker has ended, another tenant's process may come to export the same bytes.
static bool is_live(uint64_t stamp)
{
    uint64_t first = own_ledger->slots[stamp % LEDGER_SLOTS].first_export;
    return stamp != BEING_WRITTEN && first && stamp / LEDGER_SLOTS >= first;
}

CUresult admit_import(const void *handle, size_t size)
{
    if (!handle)
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t digest = guard_digest(0, handle, size);
    const struct export_entry *set = own_ledger->exports.sets[hash_word(0, digest) % EXPORT_SETS];
    for (size_t way = 0; way < EXPORT_WAYS; way++)
        if (is_live(set[way].stamp) && set[way].digest == digest)
            return CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_VALUE;
}

// False if another thread or worker took the entry first.
static bool try_to_enter(uint64_t digest, uint64_t stamp)
{
    struct export_entry *set = own_ledger->exports.sets[hash_word(0, digest) % EXPORT_SETS];
    struct export_entry *victim = NULL;
    uint64_t victim_stamp = 0;
    uint64_t lowest_rank = BEING_WRITTEN;
    for (size_t way = 0; way < EXPORT_WAYS; way++) {
        uint64_t seen = set[way].stamp;
        bool live = is_live(seen);
        if (live && seen % LEDGER_SLOTS == stamp % LEDGER_SLOTS && set[way].digest == digest)
            return atomic_compare_exchange_strong(&set[way].stamp, &seen, max_u64(seen, stamp));
        uint64_t rank = live || seen == BEING_WRITTEN ? seen : 0;
        if (rank < lowest_rank) {
            victim = &set[way];
            victim_stamp = seen;
            lowest_rank = rank;
        }
    }
    if (!victim) // only if that many workers were killed in the next three lines
        return true;
    if (!atomic_compare_exchange_strong(&victim->stamp, &victim_stamp, BEING_WRITTEN))
        return false;
    victim->digest = digest;
    victim->stamp = stamp;
    return true;
}

void note_export(const void *handle, size_t size)
{
    uint32_t slot = own_account->terms.ledger_slot % LEDGER_SLOTS;
    atomic_compare_exchange_strong(&own_ledger->slots[slot].first_export, &(uint64_t){0},
                                   own_ledger->exports.count + 1);
    uint64_t stamp = ++own_ledger->exports.count * LEDGER_SLOTS + slot;
    while (!try_to_enter(guard_digest(0, handle, size), stamp))
        ;
}
