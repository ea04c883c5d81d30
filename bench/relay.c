// The relay's command line, and the commands on its standard input.
#include "relay.h"

#include <errno.h>
#include <getopt.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"

#define BYTES_PER_MEGABIT 125e3
#define DAY_S 86400

static const char usage[] =
    "Usage: relay --listen HOST:PORT --upstream HOST:PORT [OPTION]...\n"
    "       relay --measure [OPTION]...\n"
    "Forwards TCP connections as a slower or less reliable network would. It prints the address\n"
    "that it listens on, and each cut. Up to 256 connections have up to 256 MiB in flight each "
    "way.\n"
    "\n"
    "  --rtt MS           the time to add to a round trip, half of it each way\n"
    "  --mbit RATE        a cap in Mbit/s for each way, which all connections share\n"
    "  --cut-every BYTES  reset a random connection, or one time in eight all of them, after a\n"
    "                     random number of bytes with this mean\n"
    "  --seed NUMBER      for the cuts (default: 0)\n"
    "  --commands         obey standard input, answer each line with `ok`, and end when it does:\n"
    "                       cut-one, cut-all, cut-every BYTES (0 for never),\n"
    "                       silence SECONDS (forward nothing; 0 ends it),\n"
    "                       refuse SECONDS (cut all, and accept nothing; 0 ends it)\n"
    "  --measure          print the round trip and the rate on loopback, relayed and plain\n"
    "  --streams COUNT    the connections for the relayed rate (default: 9; 0 skips the rates)\n"
    "  --seconds TIME     the length of each measurement (default: 1)\n";

struct arguments {
    const char *listen;
    const char *upstream;
    bool commands;
    bool measure;
    unsigned streams;
    double seconds;
};

static struct endpoint address;
static int listener = -1;
static int64_t refusing_until;

static double number(const char *name, const char *text, double least, double most)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= least && value <= most))
        fail("%s takes a number from %g to %g, not '%s'", name, least, most, text);
    return value;
}

static void cut_every(const char *text)
{
    relay_cut_every((uint64_t)number("cut-every", text, 0, 1e15));
}

static struct arguments read_arguments(int count, char **words)
{
    static const struct option options[] = {
        {"listen", required_argument, NULL, 'l'},
        {"upstream", required_argument, NULL, 'u'},
        {"rtt", required_argument, NULL, 'r'},
        {"mbit", required_argument, NULL, 'b'},
        {"cut-every", required_argument, NULL, 'c'},
        {"seed", required_argument, NULL, 's'},
        {"commands", no_argument, NULL, 'i'},
        {"measure", no_argument, NULL, 'm'},
        {"streams", required_argument, NULL, 'n'},
        {"seconds", required_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct arguments arguments = {.streams = 9, .seconds = 1};
    const char *cut_bytes = "0";
    for (int option; (option = getopt_long(count, words, "", options, NULL)) != -1;) {
        if (option == 'l')
            arguments.listen = optarg;
        else if (option == 'u')
            arguments.upstream = optarg;
        else if (option == 'r')
            network.round_trip_ns = (int64_t)(number("--rtt", optarg, 0, 60000) * NS_PER_MS);
        else if (option == 'b')
            network.bytes_per_second = number("--mbit", optarg, 0.01, 1e6) * BYTES_PER_MEGABIT;
        else if (option == 'c')
            cut_bytes = optarg;
        else if (option == 's')
            network.seed = (uint64_t)number("--seed", optarg, 0, 1e15);
        else if (option == 'i')
            arguments.commands = true;
        else if (option == 'm')
            arguments.measure = true;
        else if (option == 'n')
            arguments.streams = (unsigned)number("--streams", optarg, 0, 64);
        else if (option == 't')
            arguments.seconds = number("--seconds", optarg, 0.01, 600);
        else if (option == 'h')
            exit(fputs(usage, stdout) == EOF);
        else
            fail("see --help");
    }
    if (optind < count)
        fail("'%s' is no option; see --help", words[optind]);
    if (!arguments.measure && !(arguments.listen && arguments.upstream))
        fail("give --listen and --upstream, or --measure; see --help");
    cut_every(arguments.measure ? "0" : cut_bytes);
    return arguments;
}

static void open_or_close_listener(void)
{
    bool refusing = clock_ns() < refusing_until;
    if (refusing && listener >= 0) {
        close(listener);
        listener = -1;
        relay_cut(true);
    } else if (!refusing && listener < 0) {
        listener = endpoint_listen(&address);
    }
}

static void obey(const char *line)
{
    char verb[32];
    char value[32] = "";
    if (sscanf(line, "%31s %31s", verb, value) < 1)
        return;
    if (!strcmp(verb, "cut-one") || !strcmp(verb, "cut-all"))
        relay_cut(!strcmp(verb, "cut-all"));
    else if (!strcmp(verb, "cut-every"))
        cut_every(value);
    else if (!strcmp(verb, "silence"))
        relay_silence((int64_t)(number(verb, value, 0, DAY_S) * NS_PER_S));
    else if (!strcmp(verb, "refuse"))
        refusing_until = clock_ns() + (int64_t)(number(verb, value, 0, DAY_S) * NS_PER_S);
    else
        fail("'%s' is no command; see --help", verb);
    open_or_close_listener();
    puts("ok");
}

static void print_address(void)
{
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
    int error = getnameinfo((struct sockaddr *)&address.address, address.size, host, sizeof host,
                            port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    if (error)
        fail("cannot tell the address: %s", gai_strerror(error));
    printf(strchr(host, ':') ? "listening on [%s]:%s\n" : "listening on %s:%s\n", host, port);
}

static void serve(bool commands)
{
    for (;;) {
        struct pollfd events[] = {{listener, POLLIN, 0}, {commands ? STDIN_FILENO : -1, POLLIN, 0}};
        poll(events, COUNT_OF(events), listener < 0 ? 10 : -1);
        int socket = events[0].revents ? accept(listener, NULL, NULL) : -1;
        if (socket >= 0)
            relay_take(socket);
        else if (events[0].revents && errno != ECONNABORTED)
            fail("cannot accept a connection: %s", strerror(errno));
        char line[100];
        if (events[1].revents) {
            if (!fgets(line, sizeof line, stdin))
                return;
            obey(line);
        }
        open_or_close_listener();
    }
}

int main(int count, char **words)
{
    setvbuf(stdin, NULL, _IONBF, 0); // poll() cannot see into a buffer
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct arguments arguments = read_arguments(count, words);
    if (arguments.measure) {
        relay_measure(arguments.streams, arguments.seconds);
        return 0;
    }
    network.upstream = endpoint_parse(arguments.upstream);
    address = endpoint_parse(arguments.listen);
    endpoint_bind(&address);
    open_or_close_listener();
    print_address();
    serve(arguments.commands);
    return 0;
}
