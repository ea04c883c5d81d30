#include "protocol/answer.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "os/socket.h"
#include "protocol/greeting.h"

#define QUERY_TIMEOUT_S 30
#define ACTION_TIMEOUT_S 330 // a manager gives up first

#define END_STRING(array) ((array)[sizeof(array) - 1] = '\0')

_Static_assert(sizeof(struct answer) == 512 && sizeof(struct gpu_row) == 216 &&
                   sizeof(struct tenant_row) == 200 && sizeof(struct client_row) == 576,
               "another layout needs another INQUIRY_VERSION");

size_t answer_size(const struct answer *answer)
{
    return sizeof *answer + answer->gpu_count * sizeof(struct gpu_row) +
           answer->tenant_count * sizeof(struct tenant_row) +
           answer->client_count * sizeof(struct client_row);
}

static void end_strings(const struct answer *answer)
{
    for (size_t i = 0; i < answer->gpu_count; i++) {
        END_STRING(answer_gpus(answer)[i].uuid);
        END_STRING(answer_gpus(answer)[i].name);
    }
    for (size_t i = 0; i < answer->tenant_count; i++)
        END_STRING(answer_tenants(answer)[i].name);
    for (size_t i = 0; i < answer->client_count; i++) {
        struct client_row *row = &answer_clients(answer)[i];
        END_STRING(row->tenant);
        END_STRING(row->command);
        END_STRING(row->address);
        END_STRING(row->state);
        END_STRING(row->blocker);
        END_STRING(row->swap_blocker);
    }
}

static bool receive(int socket, void *bytes, size_t size, struct problem *problem)
{
    return socket_receive(socket, bytes, size, NULL) ||
           problem_set(problem, "the server %s; see its log",
                       errno == EAGAIN ? "did not answer in time"
                                       : "closed the connection before it had answered");
}

static bool check_header(struct answer *header, struct problem *problem)
{
    if (header->version != INQUIRY_VERSION || header->gpu_count > ANSWER_GPU_LIMIT ||
        header->tenant_count > ANSWER_ROW_LIMIT || header->client_count > ANSWER_ROW_LIMIT)
        return problem_set(problem, "the server's answer is malformed; use the same release of "
                                    "culvert on both sides");
    END_STRING(header->refusal);
    return !*header->refusal || problem_set(problem, "%s", header->refusal);
}

struct answer *answer_receive(int socket, struct problem *problem)
{
    struct answer header;
    if (!receive(socket, &header, sizeof header, problem) || !check_header(&header, problem))
        return NULL;
    size_t size = answer_size(&header);
    struct answer *answer = malloc(size);
    if (!answer) {
        problem_set(problem, "there is no memory for the server's answer; free some");
        return NULL;
    }
    *answer = header;
    if (!receive(socket, answer + 1, size - sizeof header, problem)) {
        free(answer);
        return NULL;
    }
    end_strings(answer);
    return answer;
}

struct answer *inquire(const char *address, enum verb verb, uint32_t client,
                       struct problem *problem)
{
    struct hello hello = {.service = SERVICE_CONTROL};
    hello.inquiry = (struct inquiry){.version = INQUIRY_VERSION, .verb = verb, .client = client};
    int attached;
    int socket =
        greeting_connect_to(address, &hello, &attached, problem->text, sizeof problem->text);
    if (socket < 0)
        return NULL;
    if (attached >= 0)
        close(attached);
    bool is_query = verb == VERB_LIST || verb == VERB_ROOM;
    struct timeval limit = {.tv_sec = is_query ? QUERY_TIMEOUT_S : ACTION_TIMEOUT_S};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    struct answer *answer = answer_receive(socket, problem);
    close(socket);
    return answer;
}
