// Changes to random bytes mostly break the framing of packets.c's input. So most changes here take
// one whole record, and drop it, repeat it, or move one of its numbers a little.
#include "../random.h"
#include "net/gateway/common/packet.h"

#define NUMBER_BYTES sizeof(uint32_t)

// NOLINTBEGIN(readability-identifier-naming)
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t capacity);

// With its length. Its size is zero if there is none.
static struct span pick_record(const uint8_t *bytes, size_t size, struct random *dice)
{
    struct span picked = {0};
    uint16_t length;
    for (size_t at = 1, seen = 1; at + sizeof length <= size;
         at += sizeof length + length, seen++) {
        memcpy(&length, bytes + at, sizeof length);
        if (length >= sizeof(struct packet) && at + sizeof length + length <= size &&
            !random_below(dice, seen))
            picked = (struct span){at, sizeof length + length};
    }
    return picked;
}

static void nudge(uint8_t *packet, size_t size, struct random *dice)
{
    static const uint64_t steps[] = {1, 1, 8, PAGE_BYTES, PAGE_BYTES, 128 * KIB, 1ULL << 63};
    size_t at =
        random_below(dice, min_u64(size, sizeof(struct packet) + 16) / NUMBER_BYTES) * NUMBER_BYTES;
    size_t width = min_u64(sizeof(uint64_t), size - at);
    uint64_t number = 0;
    uint64_t step = steps[random_below(dice, COUNT_OF(steps))];
    memcpy(&number, packet + at, width);
    number += random_below(dice, 2) ? step : -step;
    memcpy(packet + at, &number, width);
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed)
{
    struct random dice = {seed};
    struct span record = pick_record(bytes, size, &dice);
    uint8_t *start = bytes + record.start;
    uint64_t choice = random_below(&dice, 8);
    if (!record.size || choice < 2 || size + record.size > capacity)
        return LLVMFuzzerMutate(bytes, size, capacity);
    if (choice == 2) {
        memmove(start, start + record.size, size - record.start - record.size);
        return size - record.size;
    }
    if (choice == 3) {
        memcpy(bytes + size, start, record.size);
        return size + record.size;
    }
    nudge(start + sizeof(uint16_t), record.size - sizeof(uint16_t), &dice);
    return size;
}
// NOLINTEND(readability-identifier-naming)
