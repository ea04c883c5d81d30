#include "server/state/tenants_file.h"

#include <ctype.h>
#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/config.h"
#include "base/quantities.h"
#include "base/settings.h"
#include "base/text_file.h"

#define POLICY_VERSION 1
#define CLIENT_LIMIT (LEDGER_SLOTS / 2) // each may have an NVML worker too
#define SMALLEST_QUOTA MIB
#define LIST_SEPARATORS ", \t"

enum key {
    KEY_USERS,
    KEY_SOCKET,
    KEY_DEVICES,
    KEY_MEMORY,
    KEY_PINNED,
    KEY_HOST_MEMORY,
    KEY_CACHE,
    KEY_WEIGHTS,
    KEY_THREADS,
    KEY_CLIENTS,
    KEY_SHARE,
    KEY_OPERATOR,
    KEY_COUNT
};

#define FIELD(name) offsetof(struct allowance, name), sizeof((struct allowance *)0)->name

// Those without a field say who the tenant is.
static const struct {
    const char *name;
    size_t offset;
    size_t size;
} keys[KEY_COUNT] = {
    [KEY_USERS] = {"users", 0, 0},
    [KEY_SOCKET] = {"socket", 0, 0},
    [KEY_DEVICES] = {"devices", FIELD(devices)},
    [KEY_MEMORY] = {"memory", FIELD(gpu_memory)},
    [KEY_PINNED] = {"pinned", FIELD(pinned_memory)},
    [KEY_HOST_MEMORY] = {"host_memory", FIELD(host_memory)},
    [KEY_CACHE] = {"cache", FIELD(cache)},
    [KEY_WEIGHTS] = {"weights", FIELD(weights)},
    [KEY_THREADS] = {"threads", FIELD(threads)},
    [KEY_CLIENTS] = {"clients", FIELD(clients)},
    [KEY_SHARE] = {"share", FIELD(share)},
    [KEY_OPERATOR] = {"operator", FIELD(is_operator)},
};

struct reading {
    struct policy *policy;
    struct section *section; // null before the first
    unsigned line;
    struct problem *problem;
};

static uint64_t hash_of(const char *text, bool folds_case)
{
    uint64_t hash = 0;
    for (; *text; text++)
        hash = hash_word(hash, (uint64_t)(folds_case ? tolower((unsigned char)*text) : *text));
    return hash | 1;
}

static struct section *look_up(const struct policy *policy, const struct handle_map *map,
                               uint64_t key)
{
    size_t number = (uintptr_t)handle_map_get(map, key);
    return number ? &policy->sections[number - 1] : NULL;
}

static bool enter(struct reading *reading, struct handle_map *map, uint64_t key)
{
    return handle_map_put(map, key, (void *)(reading->section - reading->policy->sections + 1)) ||
           problem_set(reading->problem, "there is no memory for it; free some");
}

static struct section *find_section(const struct policy *policy, const char *tenant)
{
    struct section *section = look_up(policy, &policy->by_name, hash_of(tenant, false));
    return section && strcmp(section->tenant, tenant) == 0 ? section : NULL;
}

const struct section *policy_socket_owner(const struct policy *policy, const char *path)
{
    const struct section *section = look_up(policy, &policy->by_socket, hash_of(path, false));
    return section && strcmp(section->socket, path) == 0 ? section : NULL;
}

const struct section *policy_user_owner(const struct policy *policy, uid_t user)
{
    return look_up(policy, &policy->by_user, user + 1ULL);
}

static bool whole_number(const char *text, unsigned long most, unsigned *number)
{
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    *number = (unsigned)value;
    return isdigit((unsigned char)*text) && !*end && value <= most;
}

static bool is_unlimited(const char *value)
{
    return !strcasecmp(value, "unlimited") || !strcasecmp(value, "all");
}

// Zero would read as "nothing" to some and as "no limit" to others.
static bool read_quota(const char *value, uint64_t *bytes, struct problem *problem)
{
    *bytes = 0;
    return is_unlimited(value) || (size_parse(value, bytes) && *bytes >= SMALLEST_QUOTA) ||
           problem_set(problem,
                       "'%.60s' is no size of at least 1 MiB; write 8GiB, 512m or unlimited",
                       value);
}

static bool read_count(const char *value, unsigned most, unsigned *count, struct problem *problem)
{
    return (whole_number(value, most, count) && *count) ||
           problem_set(problem, "'%.60s' is no whole number from 1 to %u; write one", value, most);
}

static bool read_users(struct reading *reading, char *value)
{
    struct section *section = reading->section;
    for (char *rest, *name = strtok_r(value, LIST_SEPARATORS, &rest); name;
         name = strtok_r(NULL, LIST_SEPARATORS, &rest)) {
        unsigned user;
        if (!whole_number(name, UINT32_MAX - 1, &user)) {
            const struct passwd *entry = getpwnam(name);
            if (!entry)
                return problem_set(
                    reading->problem,
                    "this machine has no user '%.60s'; check the name, or give an id", name);
            user = entry->pw_uid;
        }
        const struct section *owner = policy_user_owner(reading->policy, user);
        if (owner && owner != section)
            return problem_set(reading->problem, "user %.60s belongs to %s already; keep one", name,
                               owner->tenant);
        if (section->user_count == SECTION_USER_LIMIT)
            return problem_set(reading->problem,
                               "a tenant can have %d users; give it a socket of its own instead",
                               SECTION_USER_LIMIT);
        section->user_count++;
        if (!enter(reading, &reading->policy->by_user, user + 1ULL))
            return false;
    }
    return true;
}

static bool read_socket(struct reading *reading, const char *value)
{
    const char *path = strncasecmp(value, "unix:", 5) == 0 ? value + 5 : value;
    if (*path != '/' || strlen(path) >= sizeof reading->section->socket)
        return problem_set(reading->problem,
                           "'%.120s' is no absolute path of a socket; write it as for --listen",
                           value);
    const struct section *owner = policy_socket_owner(reading->policy, path);
    if (owner)
        return problem_set(reading->problem, "the socket belongs to %s already; keep one",
                           owner->tenant);
    memcpy(reading->section->socket, path, strlen(path) + 1);
    return enter(reading, &reading->policy->by_socket, hash_of(path, false));
}

// Writes it as the driver does: a number, or GPU- or MIG- and lower case.
static bool spell_device(char *name)
{
    unsigned index;
    if (whole_number(name, UINT8_MAX, &index))
        return true;
    if ((strncasecmp(name, "GPU-", 4) != 0 && strncasecmp(name, "MIG-", 4) != 0) || !name[4] ||
        name[4 + strspn(name + 4, "0123456789abcdefABCDEF-")])
        return false;
    for (size_t i = 0; name[i]; i++)
        name[i] = (char)(i < 4 ? toupper((unsigned char)name[i]) : tolower((unsigned char)name[i]));
    return true;
}

static bool read_devices(char *value, char devices[DEVICE_LIST_BYTES], struct problem *problem)
{
    size_t length = 0;
    if (is_unlimited(value))
        return true;
    for (char *rest, *name = strtok_r(value, LIST_SEPARATORS, &rest); name;
         name = strtok_r(NULL, LIST_SEPARATORS, &rest)) {
        if (!spell_device(name))
            return problem_set(problem,
                               "'%.60s' names no GPU; write its index or UUID as `nvidia-smi -L` "
                               "shows it, or all",
                               name);
        length += (size_t)snprintf(devices + length, DEVICE_LIST_BYTES - length, "%s%s",
                                   length ? "," : "", name);
        if (length >= DEVICE_LIST_BYTES)
            return problem_set(problem, "the list is too long; use indices");
    }
    return length || problem_set(problem, "the list is empty; name a GPU, or write all");
}

static bool read_value(struct reading *reading, enum key key, char *value)
{
    struct allowance *allowance = &reading->section->allowance;
    struct problem *problem = reading->problem;
    switch (key) {
    case KEY_USERS:
        return read_users(reading, value);
    case KEY_SOCKET:
        return read_socket(reading, value);
    case KEY_DEVICES:
        return read_devices(value, allowance->devices, problem);
    case KEY_MEMORY:
        return read_quota(value, &allowance->gpu_memory, problem);
    case KEY_PINNED:
        return read_quota(value, &allowance->pinned_memory, problem);
    case KEY_HOST_MEMORY:
        return read_quota(value, &allowance->host_memory, problem);
    case KEY_CACHE:
    case KEY_WEIGHTS:
        return size_parse(value, key == KEY_CACHE ? &allowance->cache : &allowance->weights) ||
               problem_set(problem, "'%.60s' is no size; write 4GiB, or 0 for no cache", value);
    case KEY_THREADS:
        return is_unlimited(value) || read_count(value, THREAD_LIMIT, &allowance->threads, problem);
    case KEY_CLIENTS:
        return is_unlimited(value) || read_count(value, CLIENT_LIMIT, &allowance->clients, problem);
    case KEY_SHARE:
        return read_count(value, SHARE_LIMIT, &allowance->share, problem);
    case KEY_OPERATOR:
        allowance->is_operator = flag_parse(value) > 0;
        return flag_parse(value) >= 0 ||
               problem_set(problem, "'%.60s' is neither yes nor no; write one of them", value);
    case KEY_COUNT:
        break;
    }
    return false;
}

static bool read_setting(struct reading *reading, const char *name, char *value)
{
    struct problem *problem = reading->problem;
    unsigned version;
    if (!reading->section && strcasecmp(name, "version") == 0)
        return (whole_number(value, POLICY_VERSION, &version) && version) ||
               problem_set(problem, "this release reads version %d; use a newer culvert",
                           POLICY_VERSION);
    if (!reading->section)
        return problem_set(problem, "it is in no section; put [default] or [tenant NAME] above it");
    enum key key = 0;
    while (key < KEY_COUNT && strcasecmp(name, keys[key].name) != 0)
        key++;
    if (key == KEY_COUNT)
        return problem_set(
            problem,
            "the key '%.60s' is unknown; use users, socket, devices, memory, pinned, "
            "host_memory, cache, weights, threads, clients, share or operator",
            name);
    if (reading->section->given & 1U << key)
        return problem_set(problem, "this section has %s already; keep one", keys[key].name);
    if (!*value)
        return problem_set(problem, "%s has no value; give one, or remove the line",
                           keys[key].name);
    if (reading->section == &reading->policy->fallback &&
        (key == KEY_USERS || key == KEY_SOCKET || key == KEY_OPERATOR))
        return problem_set(problem, "%s is for one tenant; move it under [tenant NAME]",
                           keys[key].name);
    reading->section->given |= 1U << key;
    return read_value(reading, key, value);
}

static bool add_section(struct reading *reading, const char *tenant)
{
    struct policy *policy = reading->policy;
    if (!tenant_is_valid(tenant))
        return problem_set(reading->problem, "'%.80s' is no tenant's name; use " TENANT_RULE,
                           tenant);
    if (policy->count == SECTION_LIMIT)
        return problem_set(reading->problem, "there can be %d sections; use [default] for the rest",
                           SECTION_LIMIT);
    if (!(policy->count & (policy->count + 1))) {
        struct section *more = realloc(policy->sections, (2 * policy->count + 1) * sizeof *more);
        if (!more)
            return problem_set(reading->problem, "there is no memory for it; free some");
        policy->sections = more;
    }
    reading->section = &policy->sections[policy->count++];
    *reading->section = (struct section){.line = reading->line};
    memcpy(reading->section->tenant, tenant, strlen(tenant));
    return enter(reading, &policy->by_name, hash_of(tenant, false)) &&
           enter(reading, &policy->by_folded_name, hash_of(tenant, true));
}

static bool read_heading(struct reading *reading, char *line)
{
    static const char word[] = "tenant";
    char *end = strchr(line, ']');
    const char *rest = end ? text_trim(end + 1) : "]";
    if (*rest && *rest != '#' && *rest != ';')
        return problem_set(reading->problem, "a heading must end with ']'; write [tenant NAME]");
    *end = '\0';
    char *name = text_trim(line + 1);
    bool is_default = strcasecmp(name, "default") == 0;
    if (!is_default &&
        (strncasecmp(name, word, strlen(word)) != 0 || !isspace((unsigned char)name[strlen(word)])))
        return problem_set(reading->problem,
                           "the section [%.80s] is unknown; write [default] or [tenant NAME]",
                           name);
    const char *tenant = is_default ? NULL : text_trim(name + strlen(word));
    const struct section *named = is_default ? NULL : find_section(reading->policy, tenant);
    unsigned earlier = is_default ? reading->policy->fallback.line : named ? named->line : 0;
    if (earlier)
        return problem_set(reading->problem, "line %u has this section already; join the two",
                           earlier);
    if (!is_default)
        return add_section(reading, tenant);
    reading->policy->fallback.line = reading->line;
    reading->section = &reading->policy->fallback;
    return true;
}

static bool read_line(struct reading *reading, char *line)
{
    char *key;
    char *value;
    if (*line == '[')
        return read_heading(reading, line);
    const char *flaw = config_split(line, &key, &value);
    if (flaw)
        return problem_set(reading->problem, "%s", flaw);
    return !key || read_setting(reading, key, value);
}

bool policy_parse(char *text, struct policy *policy, struct problem *problem)
{
    struct problem flaw;
    struct reading reading = {.policy = policy, .problem = &flaw};
    *policy = (struct policy){0};
    for (char *rest = text; rest;) {
        reading.line++;
        if (!read_line(&reading, text_trim(strsep(&rest, "\n")))) {
            policy_free(policy);
            return problem_set(problem, "line %u: %s", reading.line, flaw.text);
        }
    }
    // A failed export must not lift every limit.
    return reading.section ||
           problem_set(problem, "line 1: it has no section; for no limits, write just [default]");
}

bool policy_read(const char *path, struct policy *policy, struct problem *problem)
{
    char *text = text_file_read(path, POLICY_BYTES_LIMIT);
    if (!text)
        return problem_set(problem, "cannot read %.300s: %s; check the path after --config", path,
                           text_file_error(errno));
    struct problem flaw;
    bool parsed = policy_parse(text, policy, &flaw);
    free(text);
    return parsed || problem_set(problem, "%.200s, %s", path, flaw.text);
}

void policy_free(struct policy *policy)
{
    free(policy->sections);
    handle_map_release(&policy->by_name);
    handle_map_release(&policy->by_folded_name);
    handle_map_release(&policy->by_socket);
    handle_map_release(&policy->by_user);
    *policy = (struct policy){0};
}

static void apply(const struct section *section, unsigned given, struct allowance *allowance)
{
    for (enum key key = 0; key < KEY_COUNT; key++)
        if (given & 1U << key)
            memcpy((char *)allowance + keys[key].offset,
                   (const char *)&section->allowance + keys[key].offset, keys[key].size);
}

struct allowance policy_allowance(const struct policy *policy, const char *tenant,
                                  const struct allowance *defaults)
{
    struct allowance allowance = *defaults;
    apply(&policy->fallback, policy->fallback.given, &allowance);
    const struct section *section = find_section(policy, tenant);
    const struct section *similar = look_up(policy, &policy->by_folded_name, hash_of(tenant, true));
    if (section) {
        apply(section, section->given, &allowance);
    } else if (similar && strcasecmp(similar->tenant, tenant) == 0) {
        log_warn("tenant %s has no section, so it gets the limits of [tenant %s] on line %u, as a "
                 "separate tenant and no operator; write the name in one letter case",
                 tenant, similar->tenant, similar->line);
        apply(similar, similar->given & ~(1U << KEY_OPERATOR), &allowance);
    }
    return allowance;
}
