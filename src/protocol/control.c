#include "protocol/control.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void heartbeat_start(struct status *status)
{
    static struct robust_list entry;
    static struct robust_list_head head;
    entry.next = &head.list;
    head.list.next = &entry;
    head.futex_offset = (long)((uintptr_t)&status->heartbeat - (uintptr_t)&entry);
    status->heartbeat = (uint32_t)getpid();
    syscall(SYS_set_robust_list, &head, sizeof head);
}
