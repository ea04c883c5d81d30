// The live view. A thread does the asking, so keys and signals work while a server is silent.
#include <errno.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <termios.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/common/asking.h"
#include "cli/common/listing.h"
#include "os/socket.h"
#include "os/thread.h"

#define SHORTEST_INTERVAL_NS (100 * NS_PER_MS)
#define LONGEST_INTERVAL_NS (3600 * NS_PER_S)

#define ENTER_SCREEN "\033[?1049h\033[?25l" // the alternate one, with no cursor
#define LEAVE_SCREEN "\033[?25h\033[?1049l"
#define HOME "\033[H"
#define ERASE_BELOW "\033[J"

struct frame {
    struct answer *answer; // NULL if there is a problem
    struct problem problem;
    time_t taken;
};

static struct target target;
static int64_t interval_ns = NS_PER_S;
static unsigned frame_limit; // zero is none
static int frames[2];        // from the thread
static struct termios saved_modes;
static bool has_keyboard;

static void take_frame(struct frame *frame)
{
    frame->answer = inquire(target.address.text, VERB_LIST, 0, &frame->problem);
    frame->taken = time(NULL);
}

static void pause_between_frames(void)
{
    nanosleep(&(struct timespec){interval_ns / NS_PER_S, interval_ns % NS_PER_S}, NULL);
}

static int by_memory(const void *a, const void *b)
{
    const struct client_row *left = a;
    const struct client_row *right = b;
    if (left->usage.gpu != right->usage.gpu)
        return left->usage.gpu > right->usage.gpu ? -1 : 1;
    return (left->id > right->id) - (left->id < right->id);
}

static void print_frame(struct page *page, const struct frame *frame)
{
    const struct answer *answer = frame->answer;
    char when[16];
    strftime(when, sizeof when, "%T", localtime_r(&frame->taken, &(struct tm){0}));
    page_line(page, "%s  %s%s%s", when, target.address.text,
              answer && answer->flags & ANSWER_DRAINING ? "  draining" : "",
              has_keyboard ? "  (q quits)" : "");
    page_line(page, "%s", answer ? "" : frame->problem.text);
    if (!answer)
        return;
    if (answer->gpu_count) {
        list_gpus(page, answer);
        page_line(page, "%s", "");
    }
    // However many tenants there are, a screen keeps half of its room for the clients.
    size_t kept = page->lines_left / 2;
    page->lines_left -= kept;
    list_tenants(page, answer);
    if (page->is_screen && !page->lines_left && kept)
        putchar('\n');
    page->lines_left += kept;
    page_line(page, "%s", "");
    qsort(answer_clients(answer), answer->client_count, sizeof(struct client_row), by_memory);
    kept = answer->swap_size ? page->lines_left / 2 : 0;
    page->lines_left -= kept;
    list_clients(page, answer);
    if (page->is_screen && !page->lines_left && kept)
        putchar('\n');
    page->lines_left += kept;
    list_swap(page, answer);
}

static int print_plainly(struct frame *frame)
{
    for (unsigned count = 1;; count++) {
        print_frame(&(struct page){0}, frame);
        bool answered = frame->answer;
        free(frame->answer);
        if (fflush(stdout) != 0)
            return EXIT_FAILURE;
        if (count == frame_limit)
            return answered ? EXIT_SUCCESS : EXIT_FAILURE;
        pause_between_frames();
        take_frame(frame);
        putchar('\n');
    }
}

static void *keep_asking(void *unused)
{
    struct frame frame = {0};
    do {
        pause_between_frames();
        take_frame(&frame);
    } while (socket_send(frames[1], &frame, sizeof frame, -1));
    return unused;
}

static void enter_screen(void)
{
    has_keyboard = tcgetattr(STDIN_FILENO, &saved_modes) == 0;
    struct termios modes = saved_modes;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    fputs(ENTER_SCREEN, stdout);
}

static void leave_screen(void)
{
    fputs(LEAVE_SCREEN, stdout);
    fflush(stdout);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &saved_modes);
}

static bool draw(const struct frame *frame)
{
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    struct page page = {true, size.ws_col ? size.ws_col : 80, size.ws_row ? size.ws_row : 24};
    fputs(HOME, stdout);
    print_frame(&page, frame);
    if (page.lines_left)
        fputs(ERASE_BELOW, stdout);
    return fflush(stdout) == 0;
}

// Lets the signal stop or end the program, with the terminal as it was found.
static void yield_to(int signal_number)
{
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signal_number);
    leave_screen();
    raise(signal_number);
    pthread_sigmask(SIG_UNBLOCK, &one, NULL);
    pthread_sigmask(SIG_BLOCK, &one, NULL);
    enter_screen();
}

static bool key_quits(void)
{
    char key;
    return read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q';
}

static void show_frames(struct frame *frame, int signals)
{
    for (unsigned count = 1; draw(frame);) {
        struct pollfd watched[] = {{signals, POLLIN, 0},
                                   {has_keyboard ? STDIN_FILENO : -1, POLLIN, 0},
                                   {frames[0], POLLIN, 0}};
        poll(watched, COUNT_OF(watched), -1);
        struct signalfd_siginfo received;
        if (watched[0].revents && read(signals, &received, sizeof received) > 0 &&
            received.ssi_signo != SIGWINCH && received.ssi_signo != SIGCONT)
            yield_to((int)received.ssi_signo);
        else if (watched[1].revents && key_quits())
            return;
        if (watched[2].revents) {
            free(frame->answer);
            if (!socket_receive(frames[0], frame, sizeof *frame, NULL) || count++ == frame_limit)
                return;
        }
    }
}

// Ends with _exit, since the thread may be waiting for the server.
static _Noreturn void show_live(struct frame *frame)
{
    static const int taken[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(taken); i++)
        sigaddset(&set, taken[i]);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    int signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, frames) != 0 ||
        !thread_start("ask", keep_asking, NULL)) {
        log_error("cannot start the live view: %s; check `ulimit -n` and `ulimit -u`",
                  strerror(errno));
        _exit(EXIT_FAILURE);
    }
    static char whole_frame[64 * KIB];
    setvbuf(stdout, whole_frame, _IOFBF, sizeof whole_frame);
    enter_screen();
    show_frames(frame, signals);
    leave_screen();
    _exit(EXIT_SUCCESS);
}

static int top(char **arguments)
{
    struct options options = {&top_command, arguments};
    while (options_remain(&options))
        if (!asking_option(&options, &target) &&
            !option_duration(&options, "--interval", LONGEST_INTERVAL_NS, &interval_ns) &&
            !option_number(&options, "--count", 1, INT32_MAX, &frame_limit))
            option_unknown(&options);
    options_expect_end(&options);
    if (interval_ns < SHORTEST_INTERVAL_NS)
        usage_error(&top_command, "--interval needs a duration of at least 100ms");
    if (!asking_prepare(&top_command, &target))
        return EXIT_FAILURE;
    setlocale(LC_CTYPE, "");
    struct frame frame;
    take_frame(&frame);
    if (!frame.answer) {
        log_error("%s", frame.problem.text);
        return EXIT_FAILURE;
    }
    const char *terminal = getenv("TERM");
    if (isatty(STDOUT_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0))
        show_live(&frame);
    return print_plainly(&frame);
}

const struct command top_command = {
    .name = "top",
    .arguments = ASKING_ARGUMENTS " [--interval DURATION] [--count N]",
    .summary = "Watch a server's GPUs, tenants and clients, until q is pressed",
    .options = ASKING_OPTIONS "  --interval DURATION\n"
                              "                 ask this often (default: 1s)\n"
                              "  --count N      end after N views\n",
    .run = top,
};
