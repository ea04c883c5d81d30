// culvert-gateway: one end of a session between a client and a server that share no memory.
#include <signal.h>
#include <unistd.h>

#include "base/log.h"
#include "net/gateway/common/roles.h"
#include "os/process.h"
#include "protocol/greeting.h"

#define EXIT_USAGE 2

// Ends with _exit, since other threads may still be connecting.
int main(int argc, char **argv)
{
    descriptors_tidy(WORKER_MANAGER_FD);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    bool detached = argc == 4 && strcmp(argv[3], "--detach") == 0;
    if (argc == 3 + detached && strcmp(argv[1], "client-side") == 0)
        _exit(run_client_side(argv[2], detached));
    if (argc == 2 && strcmp(argv[1], "server-side") == 0)
        _exit(run_server_side());
    log_error("only culvert's server and libraries start this program");
    return EXIT_USAGE;
}
