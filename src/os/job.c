#include "os/job.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/settings.h"
#include "base/text_file.h"

#define UNNAMED_RUN "none" // what torchrun sets without --rdzv-id

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    return hash_bytes(hash, text, strlen(text));
}

// Process ids and loopback ports repeat from one machine or container to the next.
static uint64_t own_pid_namespace(void)
{
    struct stat facts = {0};
    stat("/proc/self/ns/pid", &facts);
    char *boot = text_file_read("/proc/sys/kernel/random/boot_id", PAGE_BYTES);
    uint64_t hash = hash_text(facts.st_ino, boot ? boot : "");
    free(boot);
    return hash;
}

static uint64_t unnamed_run(void)
{
    const char *host = variable("MASTER_ADDR");
    bool is_local = !*host || strcmp(host, "localhost") == 0 || strcmp(host, "127.0.0.1") == 0;
    return hash_text(is_local ? own_pid_namespace() : hash_text(0, host), variable("MASTER_PORT"));
}

uint64_t own_job(void)
{
    const char *name = variable(settings[SETTING_JOB].name);
    const char *slurm_job = variable("SLURM_JOB_ID");
    const char *run = variable("TORCHELASTIC_RUN_ID");
    if (*name)
        return hash_text(0, name) | 1;
    if (*slurm_job)
        return hash_text(1, slurm_job) | 1;
    if (*run)
        return (strcmp(run, UNNAMED_RUN) == 0 ? unnamed_run() : hash_text(2, run)) | 1;
    return hash_word(own_pid_namespace(), (uint64_t)getpgrp()) | 1;
}
