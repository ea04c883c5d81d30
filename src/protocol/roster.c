#include "protocol/roster.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"

int roster_create(void)
{
    return memfd_create("culvert-roster", MFD_CLOEXEC);
}

void roster_write(int roster, size_t slot, struct roster_entry entry)
{
    if (entry.client && !entry.realm)
        entry.place = pid_depth_of(entry.client);
    if (pwrite(roster, &entry, sizeof entry, (off_t)(slot * sizeof entry)) < 0)
        log_once(LOG_WARN, "NVML's process lists will show workers in place of clients: %s",
                 strerror(errno));
}

void roster_make_read_only(int roster)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", roster);
    int reader = fchmod(roster, S_IRUSR) == 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (reader < 0) {
        close(roster);
        return;
    }
    dup2(reader, roster);
    close(reader);
}

bool roster_find(int roster, pid_t worker, struct roster_entry *entry)
{
    struct roster_entry entries[512];
    ssize_t got;
    for (off_t at = 0; worker > 0 && (got = pread(roster, entries, sizeof entries, at)) > 0;
         at += got) {
        for (size_t i = 0; i < (size_t)got / sizeof entries[0]; i++) {
            if (entries[i].worker == worker) {
                *entry = entries[i];
                return true;
            }
        }
    }
    return false;
}

pid_t peer_process(int socket)
{
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer.pid;
}
