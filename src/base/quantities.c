#include "base/quantities.h"

#include <ctype.h>
#include <strings.h>

#include "base/clock.h"
#include "base/numbers.h"

#define DIGIT_LIMIT 19 // so many always fit in 64 bits

struct unit {
    const char *names; // with a space between them
    uint64_t worth;
};

static const struct unit size_units[] = {{"b byte bytes", 1},       {"k kb ki kib", KIB},
                                         {"m mb mi mib", MIB},      {"g gb gi gib", GIB},
                                         {"t tb ti tib", KIB *GIB}, {0}};

static const struct unit time_units[] = {{"us", NS_PER_US},
                                         {"ms", NS_PER_MS},
                                         {"s sec secs second seconds", NS_PER_S},
                                         {"m min mins minute minutes", 60 * NS_PER_S},
                                         {"h hr hrs hour hours", 3600 * NS_PER_S},
                                         {"d day days", 86400 * NS_PER_S},
                                         {0}};

static const char *after_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static uint64_t worth_of(const struct unit *units, const char *word, size_t length)
{
    for (; units->names; units++)
        for (const char *name = units->names; *name; name = after_spaces(strchrnul(name, ' ')))
            if (strcspn(name, " ") == length && strncasecmp(name, word, length) == 0)
                return units->worth;
    return 0;
}

// Reads a number and its unit, which is worth `bare` if it is missing. Returns the rest, or NULL.
static const char *read_term(const char *text, const struct unit *units, uint64_t bare,
                             uint64_t *value)
{
    uint64_t digits = 0;
    uint64_t divisor = 1;
    unsigned count = 0;
    bool in_fraction = false;
    for (text = after_spaces(text);; text++) {
        if (*text == '.' && !in_fraction) {
            in_fraction = true;
            continue;
        }
        if (!isdigit((unsigned char)*text))
            break;
        if (++count > DIGIT_LIMIT)
            return NULL;
        digits = digits * 10 + (uint64_t)(*text - '0');
        divisor *= in_fraction ? 10 : 1;
    }
    text = after_spaces(text);
    size_t length = 0;
    while (isalpha((unsigned char)text[length]))
        length++;
    uint64_t worth = length ? worth_of(units, text, length) : *text ? 0 : bare;
    unsigned __int128 exact = (unsigned __int128)digits * worth / divisor;
    if (!count || !worth || exact > INT64_MAX)
        return NULL;
    *value = (uint64_t)exact;
    return after_spaces(text + length);
}

bool size_parse(const char *text, uint64_t *bytes)
{
    uint64_t value;
    text = read_term(text, size_units, 1, &value);
    if (!text || *text)
        return false;
    *bytes = value;
    return true;
}

bool duration_parse(const char *text, int64_t *ns)
{
    uint64_t total = 0;
    uint64_t bare = NS_PER_S;
    do {
        uint64_t value;
        text = read_term(text, time_units, bare, &value);
        if (!text || (total += value) > INT64_MAX)
            return false;
        bare = 0; // "1h30" could mean two things
    } while (*text);
    *ns = (int64_t)total;
    return true;
}
