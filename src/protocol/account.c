#include "protocol/account.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static struct account private_account;
static struct ledger private_ledger;

static bool has_doorbell;

struct account *own_account = &private_account;
struct ledger *own_ledger = &private_ledger;

static void *map_and_close(int file, size_t size)
{
    struct stat facts;
    void *memory = fstat(file, &facts) == 0 && (size_t)facts.st_size >= size
                       ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                       : MAP_FAILED;
    close(file);
    return memory == MAP_FAILED ? NULL : memory;
}

bool own_account_open(void)
{
    struct stat facts;
    if (fstat(WORKER_ACCOUNT_FD, &facts) != 0)
        return true;
    struct account *account = map_and_close(WORKER_ACCOUNT_FD, sizeof *account);
    struct ledger *ledger = map_and_close(WORKER_LEDGER_FD, sizeof *ledger);
    if (!account || !ledger || account->terms.version != ACCOUNT_VERSION ||
        account->terms.ledger_slot >= LEDGER_SLOTS)
        return false;
    has_doorbell = fstat(WORKER_DOORBELL_FD, &facts) == 0;
    own_account = account;
    own_ledger = ledger;
    return true;
}

bool own_ledger_open(int file)
{
    struct ledger *ledger = map_and_close(file, sizeof *ledger);
    own_ledger = ledger ? ledger : own_ledger;
    return ledger;
}

// If the pipe is full, the manager has been rung already, or is gone.
void doorbell_ring(void)
{
    if (has_doorbell)
        (void)!write(WORKER_DOORBELL_FD, "", 1);
}
