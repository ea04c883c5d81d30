// Addresses, sizes and durations as people write them.
#include "protocol/address.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/quantities.h"
#include "unit.h"

static bool reads_as(const char *text, enum address_use use, const char *usual)
{
    struct address address;
    return !address_parse(text, use, &address) && strcmp(address.text, usual) == 0;
}

TEST(an_address_has_one_usual_spelling)
{
    EXPECT(reads_as("UNIX:/a B", TO_CONNECT, "unix:/a B"));
    EXPECT(reads_as("unix:///a", TO_CONNECT, "unix:/a"));
    EXPECT(reads_as("unix://///a", TO_CONNECT, "unix:/a"));
    EXPECT(reads_as(" TLS://Gpu-1.Lab:0443/\r\n", TO_CONNECT, "tls://gpu-1.lab:443"));
    EXPECT(reads_as("tcp:[FE80::1%Eth0]:65535", TO_CONNECT, "tcp://[fe80::1%Eth0]:65535"));
    EXPECT(reads_as("VSock://host:70000", TO_CONNECT, "vsock:2:70000"));
    EXPECT(reads_as("vsock:any:0", TO_LISTEN, "vsock:*:0"));
    EXPECT(reads_as("tls://:0", TO_LISTEN, "tls://*:0"));
}

TEST(a_bad_address_comes_with_a_remedy)
{
    const char *bad[] = {"",
                         "/a",
                         "a:1",
                         "unix:",
                         "tls://a",
                         "tls://a:",
                         "tls://a:0",
                         "tls://*:1",
                         "tls://a:65536",
                         "tls://a:-1",
                         "tls://::1:1",
                         "tls://[::1]",
                         "tls://[a]:1",
                         "tls://a b:1",
                         "tls://u@a:1",
                         "vsock:1",
                         "vsock:*:1",
                         "vsock:4294967296:1"};
    struct address address;
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        const char *flaw = address_parse(bad[i], TO_CONNECT, &address);
        EXPECT(flaw && strstr(flaw, "; "));
    }
    char longest[200] = "unix:";
    memset(longest + strlen(longest), 'a', sizeof address.place.sun_path - 1);
    EXPECT(reads_as(longest, TO_CONNECT, longest));
    longest[strlen(longest)] = 'a';
    EXPECT(address_parse(longest, TO_CONNECT, &address));
}

PROPERTY(an_accepted_address_reads_back_the_same)
{
    const char *starts[] = {"tls://", "TCP:", "vsock:"};
    const char *pieces[] = {":", ":7", "1", "0", "[", "]", "[::1]", "*", "/", "A", ".", "%", " "};
    for (int round = 0; round < 20000; round++) {
        char text[64];
        struct address address;
        char *end = stpcpy(text, starts[random_below(&dice, COUNT_OF(starts))]);
        for (uint64_t left = random_below(&dice, 7); left; left--)
            end = stpcpy(end, pieces[random_below(&dice, COUNT_OF(pieces))]);
        if (!address_parse(text, TO_LISTEN, &address))
            EXPECT(reads_as(address.text, TO_LISTEN, address.text));
    }
}

static uint64_t size_of(const char *text)
{
    uint64_t bytes;
    return size_parse(text, &bytes) ? bytes : UINT64_MAX;
}

static int64_t duration_of(const char *text)
{
    int64_t ns;
    return duration_parse(text, &ns) ? ns : -1;
}

TEST(sizes_and_durations_are_read_as_people_type_them)
{
    EXPECT(size_of("8g") == 8 * GIB && size_of(" 8 GiB\r\n") == 8 * GIB && size_of("0") == 0);
    EXPECT(size_of("1.5MB") == 1536 * KIB && size_of("4Ki") == 4096 && size_of("7") == 7);
    EXPECT(duration_of("5m") == 300 * NS_PER_S && duration_of("60") == 60 * NS_PER_S);
    EXPECT(duration_of("1H 30 min") == 5400 * NS_PER_S && duration_of(".25s") == 250 * NS_PER_MS);
    const char *bad[] = {"",      ".",  "m",    "-1",  "1,5m",
                         "1.2.3", "1x", "1m30", "1e3", "9999999999999m"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        EXPECT(size_of(bad[i]) == UINT64_MAX && duration_of(bad[i]) == -1);
}

PROPERTY(a_size_is_exact_or_refused)
{
    for (int round = 0; round < 10000; round++) {
        char text[32];
        uint64_t number = random_size(&dice, 63);
        unsigned unit = (unsigned)random_below(&dice, 5);
        snprintf(text, sizeof text, "%" PRIu64 "%c", number, "bkmgt"[unit]);
        uint64_t exact = mul_sat(number, (uint64_t)1 << 10 * unit);
        EXPECT(size_of(text) == (exact > INT64_MAX ? UINT64_MAX : exact));
    }
}
