// culvert-gateway: one end of a session between a client and a server that share no memory.
#include <signal.h>
#include <unistd.h>

#include "base/cores.h"
#include "base/descriptors.h"
#include "base/log.h"
#include "base/settings.h"
#include "gateway/roles.h"
#include "link/link.h"
#include "wire/greeting.h"

#define EXIT_USAGE 2
#define FEWEST_STRANDS 2
#define MOST_STRANDS 8

unsigned bulk_strands(void)
{
    unsigned by_cores = (unsigned)larger(FEWEST_STRANDS, smaller(usable_cores(), MOST_STRANDS));
    return setting_number(SETTING_STRANDS, 1, LINK_STRAND_LIMIT - 1, by_cores);
}

// Ends with _exit, since other threads may still be connecting.
int main(int argc, char **argv)
{
    descriptors_tidy(WORKER_MANAGER_FD);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    bool detached = argc == 4 && strcmp(argv[3], "--detach") == 0;
    if (argc == 3 + detached && strcmp(argv[1], "near") == 0)
        _exit(be_near(argv[2], detached));
    if (argc == 2 && strcmp(argv[1], "far") == 0)
        _exit(be_far());
    if (argc == 2 && strcmp(argv[1], REVOKED_ROLE) == 0)
        _exit(be_ended(false));
    if (argc == 2 && strcmp(argv[1], EXPIRED_ROLE) == 0)
        _exit(be_ended(true));
    log_error("only culvert's server and libraries start this program");
    return EXIT_USAGE;
}
