#include "net/gateway/common/image_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "net/gateway/common/session.h"
#include "os/disk.h"
#include "protocol/account.h"

#define NAME_BYTES (2 * IMAGE_HASH_BYTES + 32)

struct entry {
    struct timespec used;
    uint64_t size;
    char name[NAME_BYTES];
};

// Weights are read from first to last, so making room by the latest use would leave none of a model
// that is larger than the cache. Its first parts stay instead.
#define WEIGHTS_STAY_S 600
#define FULL_PAUSE_NS (10 * NS_PER_S)

static const char *const endings[] = {[IMAGE_MODULE] = ".v1", [IMAGE_WEIGHTS] = ".w1"};

static int folder = -1;
static const char *folder_path;

struct image_hash image_hash_of(const uint8_t *image, size_t size)
{
    struct image_hash hash = {{0}};
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    bool sound = state && EVP_DigestInit_ex(state, EVP_sha256(), NULL);
    for (size_t at = 0; sound && at < size; at += LONG_WORK_BYTES) {
        if (at)
            session_keep_alive();
        sound = EVP_DigestUpdate(state, image + at, min_u64(LONG_WORK_BYTES, size - at));
    }
    if (!sound || !EVP_DigestFinal_ex(state, hash.bytes, NULL))
        session_fail("OpenSSL cannot compute SHA-256");
    EVP_MD_CTX_free(state);
    return hash;
}

void image_cache_open(const char *path)
{
    folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    folder_path = path;
    if (folder < 0)
        log_warn("modules are not cached: cannot open %s: %m", path);
}

static void name_for(enum image_kind kind, const struct image_hash *hash, char name[NAME_BYTES])
{
    for (size_t i = 0; i < IMAGE_HASH_BYTES; i++)
        name += sprintf(name, "%02x", hash->bytes[i]);
    strcpy(name, endings[kind]);
}

// A crash can leave a file with its name and size but not its bytes.
static bool holds(int file, const struct image_hash *hash, size_t size)
{
    struct stat facts;
    void *image = fstat(file, &facts) == 0 && (size_t)facts.st_size == size
                      ? mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0)
                      : MAP_FAILED;
    if (image == MAP_FAILED)
        return false;
    struct image_hash found = image_hash_of(image, size);
    munmap(image, size);
    return memcmp(&found, hash, sizeof found) == 0;
}

int image_cache_find(enum image_kind kind, const struct image_hash *hash, size_t size)
{
    char name[NAME_BYTES];
    name_for(kind, hash, name);
    int file = folder < 0 ? -1 : openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (file >= 0 && !holds(file, hash, size)) {
        close(file);
        return -1;
    }
    if (file >= 0)
        futimens(file, NULL);
    return file;
}

static int by_use(const void *left, const void *right)
{
    struct timespec a = ((const struct entry *)left)->used;
    struct timespec b = ((const struct entry *)right)->used;
    return a.tv_sec != b.tv_sec ? (a.tv_sec > b.tv_sec) - (a.tv_sec < b.tv_sec)
                                : (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

// Files that a killed gateway left half written count too, and go in their turn. Returns
// the size of what is left.
static uint64_t trim(enum image_kind kind, uint64_t limit, time_t unless_used_after)
{
    struct dirent **names;
    int found = scandirat(folder, ".", &names, NULL, NULL);
    struct entry *entries = found > 0 ? calloc((size_t)found, sizeof *entries) : NULL;
    size_t count = 0;
    uint64_t total = 0;
    for (int i = 0; i < found; i++) {
        struct stat facts;
        const char *name = names[i]->d_name;
        if (entries && strlen(name) < NAME_BYTES &&
            strspn(name, "0123456789abcdef") == (size_t)2 * IMAGE_HASH_BYTES &&
            strncmp(name + 2 * IMAGE_HASH_BYTES, endings[kind], strlen(endings[kind])) == 0 &&
            fstatat(folder, name, &facts, AT_SYMLINK_NOFOLLOW) == 0) {
            entries[count] = (struct entry){facts.st_mtim, round_up(facts.st_size, PAGE_BYTES), ""};
            memcpy(entries[count].name, name, strlen(name));
            total += entries[count++].size;
        }
        free(names[i]);
    }
    if (found >= 0)
        free(names);
    if (count)
        qsort(entries, count, sizeof *entries, by_use);
    for (size_t i = 0; i < count && total > limit && entries[i].used.tv_sec <= unless_used_after;
         total -= entries[i++].size)
        unlinkat(folder, entries[i].name, 0);
    free(entries);
    return total;
}

static bool write_all(int file, const uint8_t *bytes, size_t size)
{
    for (ssize_t written; size; bytes += written, size -= (size_t)written) {
        if ((written = write(file, bytes, min_u64(size, LONG_WORK_BYTES))) <= 0)
            return false;
        session_keep_alive();
    }
    return true;
}

static _Atomic uint64_t *bytes_used(enum image_kind kind)
{
    return kind == IMAGE_WEIGHTS ? &own_ledger->weight_bytes
                                 : &own_ledger->cache_bytes[CACHE_MODULES];
}

bool image_cache_keeps(enum image_kind kind)
{
    return folder >= 0 &&
           (kind == IMAGE_WEIGHTS ? own_ledger->weight_limit : own_ledger->cache_limit);
}

void image_cache_empty(enum image_kind kind)
{
    if (folder >= 0)
        *bytes_used(kind) = trim(kind, 0, NEVER);
}

// Weights take at most half of the disk's space that they and nothing else would have.
static uint64_t limit_of(enum image_kind kind, uint64_t used)
{
    uint64_t room = used + min_u64(disk_room_for_cache(folder_path), TIB);
    return kind == IMAGE_WEIGHTS ? min_u64(own_ledger->weight_limit, room / 2)
                                 : min_u64(own_ledger->cache_limit, room);
}

// The folder is read only at first and when it is full. Then an eighth goes, so that this is rare.
static bool make_room(enum image_kind kind, uint64_t size)
{
    static int64_t full_until;
    _Atomic uint64_t *used = bytes_used(kind);
    if (!*used)
        *used = trim(kind, UINT64_MAX, 0);
    uint64_t limit = limit_of(kind, *used);
    if (size > limit)
        return false;
    if (*used + size > limit && (kind == IMAGE_MODULE || clock_ns() >= full_until)) {
        *used = trim(kind, sub_sat(limit - limit / 8, size),
                     kind == IMAGE_WEIGHTS ? time(NULL) - WEIGHTS_STAY_S : NEVER);
        if (*used + size > limit)
            full_until = clock_ns() + FULL_PAUSE_NS;
    }
    if (*used + size > limit)
        return false;
    *used += size;
    return true;
}

void image_cache_add(enum image_kind kind, const struct image_hash *hash, const uint8_t *image,
                     size_t size)
{
    if (folder < 0 || !make_room(kind, round_up(size, PAGE_BYTES)))
        return;
    char name[NAME_BYTES];
    char draft[2 * NAME_BYTES];
    name_for(kind, hash, name);
    snprintf(draft, sizeof draft, "%s.%d", name, getpid());
    int file = openat(folder, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR);
    if (file < 0 || !write_all(file, image, size) || renameat(folder, draft, folder, name) != 0) {
        log_once(LOG_WARN, "cannot add to a tenant's cache: %m; check the state folder's disk");
        unlinkat(folder, draft, 0);
    }
    if (file >= 0)
        close(file);
}
