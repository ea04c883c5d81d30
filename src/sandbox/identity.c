// The worker's user, groups and capabilities.
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "sandbox/parts.h"

#define GROUP_LIMIT 16
#define NO_CORE_EVEN_TO_A_PIPE 1 // the kernel ignores a limit of zero for a pipe

struct groups {
    gid_t ids[GROUP_LIMIT];
    size_t count;
};

int identity_own_folder(const char *path, uid_t user)
{
    if (mkdir(path, S_IRWXU) != 0 && errno != EEXIST)
        return -1;
    int folder = open(path, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0)
        return -1;
    struct stat facts;
    errno = EPERM;
    if (fstat(folder, &facts) == 0 && !(facts.st_mode & S_IWOTH) &&
        (facts.st_uid == geteuid() ? !user || fchownat(folder, "", user, user, AT_EMPTY_PATH) == 0
                                   : user && facts.st_uid == user))
        return folder;
    close(folder);
    return -1;
}

static void note_group(const char *path, const struct stat *facts, void *argument)
{
    (void)path;
    struct groups *groups = argument;
    mode_t for_group_only = (facts->st_mode >> 3) & ~facts->st_mode & (S_IROTH | S_IWOTH);
    for (size_t i = 0; i < groups->count; i++)
        if (groups->ids[i] == facts->st_gid)
            return;
    if (for_group_only && groups->count < GROUP_LIMIT)
        groups->ids[groups->count++] = facts->st_gid;
}

static bool become(uid_t user, bool uses_gpu)
{
    struct groups groups = {0};
    if (uses_gpu)
        devices_each(note_group, &groups);
    return setgroups(groups.count, groups.ids) == 0 && setresgid(user, user, user) == 0 &&
           setresuid(user, user, user) == 0;
}

bool identity_drop(uid_t user, bool uses_gpu)
{
    // Only a privileged process can empty its bounding set, and no other needs to.
    for (unsigned long capability = 0; prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;)
        capability++;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    umask(S_IRWXG | S_IRWXO);
    return (!user || become(user, uses_gpu)) && syscall(SYS_capset, &header, none) == 0 &&
           prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
}

// A process that is not dumpable can still use its own entries in /proc, as a checkpoint does.
void identity_forbid_dumps(bool hide_from_own_user)
{
    struct rlimit limit = {NO_CORE_EVEN_TO_A_PIPE, NO_CORE_EVEN_TO_A_PIPE};
    if (setrlimit(RLIMIT_CORE, &limit) != 0 || hide_from_own_user) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
    }
}
