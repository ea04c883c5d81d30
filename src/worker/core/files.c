#include "worker/core/files.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "os/socket.h"
#include "protocol/account.h"
#include "protocol/control.h"

#define WAITING_FILE_LIMIT 4096
#define ARRIVAL_TIMEOUT_S 10
#define DESCRIPTOR_BIAS 2 // so that neither -1 nor 0 is stored as a null pointer

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t arrival = PTHREAD_COND_INITIALIZER;
static struct handle_map waiting;
static int client;
static atomic_bool files_are_slow;

void files_start(int client_socket)
{
    client = client_socket;
}

void files_expect_delays(void)
{
    files_are_slow = true;
}

// A gateway's files are the server's memory, and no process maps them while they wait.
static void count(int descriptor, int sign)
{
    struct stat facts;
    if (files_are_slow && fcntl(descriptor, F_GET_SEALS) >= 0 && fstat(descriptor, &facts) == 0)
        own_ledger->slots[own_account->terms.ledger_slot].files += (uint64_t)(sign * facts.st_size);
}

void file_arrived(file_id id, int descriptor)
{
    pthread_mutex_lock(&lock);
    bool kept = waiting.count < WAITING_FILE_LIMIT && !handle_map_get(&waiting, id) &&
                handle_map_put(&waiting, id, (void *)((intptr_t)descriptor + DESCRIPTOR_BIAS));
    if (kept)
        count(descriptor, 1);
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&arrival);
    if (!kept && descriptor >= 0)
        close(descriptor);
}

int file_take(file_id id)
{
    struct timespec deadline = {.tv_sec = time(NULL) + ARRIVAL_TIMEOUT_S};
    void *stored = NULL;
    pthread_mutex_lock(&lock);
    while (id && !(stored = handle_map_take(&waiting, id)) &&
           (files_are_slow ? pthread_cond_wait(&arrival, &lock)
                           : pthread_cond_timedwait(&arrival, &lock, &deadline)) == 0)
        ;
    pthread_mutex_unlock(&lock);
    int descriptor = stored ? (int)((intptr_t)stored - DESCRIPTOR_BIAS) : -1;
    count(descriptor, -1);
    return descriptor;
}

CUresult file_give(int descriptor)
{
    struct control control = {.kind = CONTROL_FILE};
    bool sent = socket_send(client, &control, sizeof control, descriptor);
    close(descriptor);
    return sent ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}
