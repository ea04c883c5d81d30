#include "cli/common/child.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct outcome {
    bool returned;
    char data[];
};

static _Noreturn void be_child(void (*work)(void *data), void *data, size_t size,
                               unsigned timeout_s, struct outcome *outcome)
{
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGALRM, SIG_DFL);
    alarm(timeout_s);
    work(data);
    memcpy(outcome->data, data, size);
    outcome->returned = true;
    _exit(0);
}

static void describe_end(int status, unsigned timeout_s, char problem[PROBLEM_BYTES])
{
    if (!WIFSIGNALED(status))
        snprintf(problem, PROBLEM_BYTES, "it exited with status %d", WEXITSTATUS(status));
    else if (WTERMSIG(status) == SIGALRM)
        snprintf(problem, PROBLEM_BYTES, "it did not finish within %u seconds", timeout_s);
    else
        snprintf(problem, PROBLEM_BYTES, "it was killed by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
}

bool child_call(void (*work)(void *data), void *data, size_t size, unsigned timeout_s,
                char problem[PROBLEM_BYTES])
{
    struct outcome *outcome = mmap(NULL, sizeof *outcome + size, PROT_READ | PROT_WRITE,
                                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (outcome == MAP_FAILED) {
        snprintf(problem, PROBLEM_BYTES, "there is no memory for it: %s", strerror(errno));
        return false;
    }
    fflush(NULL);
    signal(SIGCHLD, SIG_DFL);
    pid_t child = fork();
    if (child == 0)
        be_child(work, data, size, timeout_s, outcome);
    int status = 0;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
        ;
    bool returned = outcome->returned;
    if (returned)
        memcpy(data, outcome->data, size);
    else if (child < 0)
        snprintf(problem, PROBLEM_BYTES, "its process did not start: %s", strerror(errno));
    else
        describe_end(status, timeout_s, problem);
    munmap(outcome, sizeof *outcome + size);
    return returned;
}
