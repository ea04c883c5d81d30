#include "worker/policy/suspend/queue.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#include "protocol/account.h"
#include "sandbox/sandbox.h"

// Any user can take the lock, so it must not keep a client out for good. No restore takes as long.
#define LONGEST_QUEUE_NS (120 * NS_PER_S)

static int file = -1;
static int64_t waiting_since;

const char *queue_open(const char *driver_path)
{
    static const char *path;
    void *library = path ? NULL : dlopen(driver_path, RTLD_NOW | RTLD_NOLOAD);
    Dl_info place;
    if (library && dladdr(dlsym(library, "cuInit"), &place))
        path = sandbox_path_to(place.dli_fname);
    if (path && file < 0)
        file = open(path, O_RDONLY | O_CLOEXEC);
    return file < 0 ? NULL : path;
}

bool queue_try_enter(void)
{
    if (!waiting_since)
        waiting_since = clock_ns();
    return flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK ||
           clock_ns() - waiting_since > LONGEST_QUEUE_NS;
}

void queue_leave(void)
{
    if (!waiting_since)
        return;
    waiting_since = 0;
    fcntl(file, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    flock(file, LOCK_UN);
}

static struct flock sign_of(unsigned device, short type)
{
    const struct account_swap *swap = &own_account->swap;
    uint64_t hash = hash_bytes(swap->server, swap->gpus[device].uuid, SWAP_UUID_BYTES);
    return (struct flock){.l_type = type, .l_start = (off_t)(hash >> 2), .l_len = 1};
}

void queue_show_lack(unsigned device, bool lacks)
{
    struct flock sign = sign_of(device, lacks ? F_RDLCK : F_UNLCK);
    fcntl(file, F_OFD_SETLK, &sign);
}

bool queue_another_lacks(unsigned device)
{
    struct flock sign = sign_of(device, F_WRLCK);
    return fcntl(file, F_OFD_GETLK, &sign) == 0 && sign.l_type != F_UNLCK;
}
