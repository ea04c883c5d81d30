#include "sandbox/support.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"

#define ASK_FOR_VERSION 1

int landlock_version(void)
{
    long version = syscall(SYS_landlock_create_ruleset, NULL, 0, ASK_FOR_VERSION);
    return version < 0 ? 0 : (int)version;
}

void sandbox_report(void)
{
    int version = landlock_version();
    if (prctl(PR_GET_SECCOMP) < 0)
        log_warn("this kernel has no seccomp, so every client will be refused; use --no-confine");
    else if (!version && geteuid() == 0)
        log_warn("this kernel has no Landlock, so workers can use the files that any user can; "
                 "use Linux 5.13 or later, with landlock in its lsm= list");
    else if (!version)
        log_warn(
            "this kernel has no Landlock and the server is not root, so it cannot keep tenants "
            "apart, and serves only its own user; run it "
            "as root, or use Linux 5.13 or later, with landlock in its lsm= list");
    else if (version < LANDLOCK_WITH_TRUNCATION && geteuid() != 0)
        log_warn("this kernel's Landlock is version %d, so workers can empty this user's files "
                 "among those that they may read; use Linux 6.2 or later",
                 version);
    else if (version < LANDLOCK_WITH_SCOPES)
        log_info("this kernel's Landlock is version %d, so seccomp alone restricts %ssignals and "
                 "abstract sockets",
                 version, version < LANDLOCK_WITH_TCP ? "TCP, " : "");
}
