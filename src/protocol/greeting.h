// How a connection starts: the client sends a hello, the manager hands it and the socket to a
// worker, and the worker, or the manager if it refuses, answers with a welcome.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"
#include "base/settings.h"
#include "protocol/inquiry.h"

#define PROTOCOL_MAGIC 0x76756c63U
#define REFERRAL_MAGIC 0x72766c63U
#define PROTOCOL_VERSION 2U

// A worker finds its socket to the manager here. It receives one `struct hello` on it, with the
// client's socket attached. A warm worker first sends one byte when it is ready.
#define WORKER_MANAGER_FD 3

#define HELLO_OWN_SPANS 32
#define HELLO_ENVIRONMENT_BYTES 8192

// The same in every version of the protocol, so that a mismatch can be named.
struct preamble {
    uint32_t magic;
    uint32_t version;
};

enum service {
    SERVICE_CUDA = 1,
    SERVICE_NVML = 2,
    SERVICE_CONTROL = 3 // the manager itself answers
};

struct hello {
    struct preamble preamble;
    uint32_t service;
    // For SERVICE_CUDA: where the worker may put its mappings (see protocol/layout.h).
    uint32_t window;
    uint64_t own_span_count;
    union {
        struct span own_spans[HELLO_OWN_SPANS]; // the program's mappings in the low band
        struct inquiry inquiry;                 // for SERVICE_CONTROL
    };
    // NAME=VALUE strings, each ending in a zero byte, then an empty one.
    char environment[HELLO_ENVIRONMENT_BYTES];
    // What a gateway or a server with --upstream says about the client that it passes on.
    char command[16];
    uint64_t party; // the same for all the clients of one tenant of such a server; else zero
};

// The preamble and `refusal` keep their places in every version.
struct welcome {
    struct preamble preamble;
    char refusal[504]; // the cause and the remedy; empty if the client is admitted
};

// Connects to the server that CULVERT_SERVER or the config file names, and exchanges greetings. If
// memory cannot be shared with it, a gateway is started and stands in for it. Returns the socket,
// with any file that came with the welcome in `attached`; or -1, with one sentence in `problem`.
int greeting_connect(struct hello *hello, int *attached, char *problem, size_t capacity);

// The same with the server at `server`, unless that is NULL.
int greeting_connect_to(const char *server, struct hello *hello, int *attached, char *problem,
                        size_t capacity);

// Adds the memory that a client asks for, and its job, to a hello's variables. Returns where they
// went, or NULL if there is no room.
char *hello_add_requests(struct hello *hello, uint64_t memory, uint64_t job);

// How long either end of a new connection waits for the other to identify itself.
int64_t greeting_timeout_ns(void);

bool greeting_admit(int socket, int attached);
__attribute__((format(printf, 2, 3))) void greeting_refuse(int socket, const char *format, ...);

// For a client-side gateway: a refusal that may be longer than a welcome holds, whose rest follows
// it.
#define LONG_REFUSAL_BYTES 850
void greeting_refuse_at_length(int socket, const char *refusal);

// For a client-side gateway that chose a Unix socket from a list: has the client greet that one
// itself. It sends a welcome with REFERRAL_MAGIC, and the address in place of a refusal.
void greeting_refer(int socket, const char *address);

// Whether the counts and strings of a received hello are within their bounds.
bool hello_is_valid(const struct hello *hello);

// Whether a client may set this NAME=VALUE in its worker.
bool variable_is_forwarded(const char *assignment);

// Writes this process's such variables as a hello's environment.
void hello_list_variables(char environment[HELLO_ENVIRONMENT_BYTES]);

// Whether a worker started before this hello was known can serve it.
bool hello_is_default(const struct hello *hello);

// The value of one of the client's variables, or NULL.
const char *hello_variable(const struct hello *hello, const char *name);

// Zero if it is absent. SETTING_MEMORY is in bytes, and SETTING_JOB is a hash.
uint64_t hello_number(const struct hello *hello, enum setting setting);

bool memory_limit_parse(const char *text, uint64_t *bytes);
#define MEMORY_LIMIT_FLAW "no size of at least 1 MiB; write one such as 8GiB or 512m"
