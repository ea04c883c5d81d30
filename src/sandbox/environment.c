// A worker keeps only the server's variables that are meant for it or for the driver.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "sandbox/parts.h"

#define DRIVERS_CACHE_LIMIT (4 * GIB)

static const char *const kept_prefixes[] = {
    "CUDA_",         "NVIDIA_",       "__NV",           "CULVERT_",        "TZ=",
    "ASAN_OPTIONS=", "TSAN_OPTIONS=", "UBSAN_OPTIONS=", "GLIBC_TUNABLES=", "LD_LIBRARY_PATH=",
};

static const char *const secret_words[] = {"TOKEN", "KEY", "SECRET", "PASSW", "CREDENTIAL"};

static bool is_kept(const char *assignment)
{
    size_t name_length = strcspn(assignment, "=");
    for (size_t i = 0; i < COUNT_OF(secret_words); i++)
        if (memmem(assignment, name_length, secret_words[i], strlen(secret_words[i])))
            return false;
    for (size_t i = 0; i < COUNT_OF(kept_prefixes); i++)
        if (strncmp(assignment, kept_prefixes[i], strlen(kept_prefixes[i])) == 0)
            return true;
    return false;
}

// unsetenv would leave the text on the stack.
void environment_scrub(void)
{
    char **kept = environ;
    for (char **at = environ; *at; at++) {
        if (is_kept(*at))
            *kept++ = *at;
        else
            explicit_bzero(*at, strlen(*at));
    }
    *kept = NULL;
    setenv("HOME", "/nonexistent", true); // the driver looks for profiles there
}

// The cache is also the current folder, which is the way in if the tenant may not pass its parents.
void environment_name_cache(const char *folder, uint64_t limit)
{
    char size[32];
    const char *own = getenv("CUDA_CACHE_MAXSIZE"); // the operator's
    snprintf(size, sizeof size, "%" PRIu64,
             min_u64(min_u64(limit, DRIVERS_CACHE_LIMIT), own ? strtoull(own, NULL, 10) : limit));
    setenv("CUDA_CACHE_MAXSIZE", size, true);
    if (!folder || !limit)
        setenv("CUDA_CACHE_DISABLE", "1", true);
    else if (*folder == '/' && access(folder, W_OK) == 0)
        setenv("CUDA_CACHE_PATH", folder, true);
    else
        setenv("CUDA_CACHE_PATH", "/proc/self/cwd", true);
}
