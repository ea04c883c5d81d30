#include <cupti_activity.h>
#include <dlfcn.h>
#include <errno.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/common/target.h"
#include "cli/doctor/findings.h"
#include "cli/doctor/gpu.h"
#include "cli/doctor/host.h"
#include "cli/doctor/link.h"
#include "net/auth/credentials.h"
#include "protocol/gateway_launch.h"
#include "protocol/install.h"
#include "protocol/memory_commands.h"

#define TRIAL_TIMEOUT_S 60
#define PINNED_TRIAL_MIB 64
#define DISTANT_PINNED_TRIAL_MIB 1 // the link may be slow

#define CUDA_VERSION_PARTS(version) (version) / 1000, (version) % 1000 / 10

struct trial {
    char library[PATH_MAX];
    size_t pinned_mib;
    struct gpu_facts facts;
    bool opened;
    bool ran_kernel;
    bool pinned;
    bool can_profile;
};

static void run_trial(void (*work)(void *trial), struct trial *trial)
{
    child_call(work, trial, sizeof *trial, TRIAL_TIMEOUT_S, trial->facts.problem);
}

static bool is_remote(const struct target *target)
{
    return !target->is_private && target->address.scheme != SCHEME_UNIX;
}

// Each such problem ends with its remedy.
static bool found_problem(const char *check, char *problem)
{
    char *remedy = strrchr(problem, ';');
    if (remedy)
        *remedy = '\0';
    return found_failure(check, remedy && remedy[1] ? remedy + 2 : "see the server's log", "%s",
                         problem);
}

static bool check_file(const char *relative)
{
    char path[PATH_MAX];
    if (install_path(relative, path) && access(path, R_OK) == 0)
        return true;
    return found_failure("files",
                         "build or install culvert again; keep bin, lib and libexec side by side",
                         "%s: %s", path, strerror(errno));
}

static bool check_files(const struct target *target)
{
    bool whole = check_file(CLIENT_FOLDER "/" DRIVER_SONAME) &&
                 check_file(CLIENT_FOLDER "/" NVML_SONAME) &&
                 check_file(CLIENT_FOLDER "/" DEVICE_NODE_SHIM) &&
                 check_file(CLIENT_FOLDER "/" CUPTI_SHIM) &&
                 (!target->is_private || (check_file(CUDA_WORKER) && check_file(NVML_WORKER))) &&
                 (!is_remote(target) || check_file(GATEWAY_PROGRAM)) &&
                 (!target->sim || check_file(SIM_FOLDER "/" DRIVER_SONAME));
    if (whole)
        found_ok("files", "culvert " CULVERT_VERSION " is complete");
    return whole;
}

static void try_driver(void *data)
{
    struct trial *trial = data;
    struct gpu gpu;
    trial->opened = gpu_open(&gpu, trial->library, &trial->facts);
}

static bool check_driver(const struct target *target)
{
    if (target->sim || !target->is_private) {
        found_ok("driver",
                 target->sim ? "simulated, as asked" : "the server's; none is needed here");
        return true;
    }
    struct trial trial = {.library = DRIVER_SONAME};
    run_trial(try_driver, &trial);
    if (!trial.opened)
        return found_failure("driver",
                             "install NVIDIA's driver and check that nvidia-smi shows a GPU; or "
                             "name a server with --server; or try --sim",
                             "%s", trial.facts.problem);
    if (trial.facts.cuda_version < OLDEST_DRIVER)
        return found_failure("driver", "install NVIDIA's driver 550 or later",
                             "it supports only CUDA %d.%d",
                             CUDA_VERSION_PARTS(trial.facts.cuda_version));
    found_ok("driver", "NVIDIA's, for CUDA %d.%d", CUDA_VERSION_PARTS(trial.facts.cuda_version));
    return true;
}

static bool check_token(const struct target *target)
{
    if (!is_remote(target))
        return true;
    if (!credentials_export(target->token_file, target->insecure))
        return found_failure("token", "mend the error above", "its file cannot be used");
    struct credentials credentials;
    struct problem problem;
    if (!credentials_find(&target->address, &credentials, &problem))
        return found_problem("token", problem.text);
    found_ok("token", credentials.token_count ? "found, and well formed; the server judges it next"
                                              : "none; the server may ask for one");
    found_ok_unless(!credentials_use_tls(&credentials, &target->address), "encryption",
                    "use tls://, unless a tunnel or the machine itself protects the way", "%s",
                    credentials_use_tls(&credentials, &target->address)
                        ? "TLS 1.3, only with the server whose key the token names"
                        : "none; the token and the data travel in clear");
    return true;
}

// A local address can lead to a remote worker too, as with `culvert serve --upstream`.
static bool check_server(struct target *target, bool *remote)
{
    if (!target_open(target))
        return found_failure("server", "mend the error above, or name a server with --server",
                             target->is_private ? "a private one did not start" : "not tried");
    struct hello hello = {.service = SERVICE_CUDA};
    char problem[1200];
    int attached;
    int socket = greeting_connect(&hello, &attached, problem, sizeof problem);
    if (socket < 0)
        return found_problem("server", problem);
    struct stat page;
    *remote = fstat(attached, &page) == 0 && (size_t)page.st_size >= sizeof(struct remote_page);
    close(socket);
    if (attached >= 0)
        close(attached);
    found_ok("server", "%s%s speaks protocol version %u, as this client does",
             target->is_private ? "a private one at " : "",
             target->has_several ? "the one chosen from the list" : target->address.text,
             PROTOCOL_VERSION);
    return true;
}

static bool pinned_memory_works(struct gpu *gpu, size_t size)
{
    const uint8_t pattern = 0xa5;
    void *host;
    CUdeviceptr device;
    if (!GPU_CALL(gpu, cuMemHostAlloc, &host, size, 0) ||
        !GPU_CALL(gpu, cuMemAlloc_v2, &device, size) ||
        !GPU_CALL(gpu, cuMemcpyHtoD_v2, device, memset(host, pattern, size), size) ||
        !GPU_CALL(gpu, cuMemcpyDtoH_v2, memset(host, 0, size), device, size))
        return false;
    const uint8_t *bytes = host;
    return (bytes[0] == pattern && memcmp(bytes, bytes + 1, size - 1) == 0) ||
           gpu_fail(gpu, "the bytes that came back from the GPU are not those sent");
}

static bool profiling_works(void)
{
    char path[PATH_MAX];
    void *shim = install_path(CLIENT_FOLDER "/" CUPTI_SHIM, path) ? dlopen(path, RTLD_LAZY) : NULL;
    __typeof__(cuptiActivityEnable) *enable = shim ? dlsym(shim, "cuptiActivityEnable") : NULL;
    return enable && enable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS;
}

static void try_client(void *data)
{
    struct trial *trial = data;
    struct gpu gpu;
    trial->opened = gpu_open(&gpu, trial->library, &trial->facts);
    trial->ran_kernel = trial->opened && gpu_first_kernel(&gpu);
    trial->pinned = trial->ran_kernel && pinned_memory_works(&gpu, trial->pinned_mib * MIB);
    trial->can_profile = trial->pinned && profiling_works();
}

// Returns the number of devices, or 0 if CUDA does not start.
static int check_cuda(bool remote)
{
    struct trial trial = {.pinned_mib = remote ? DISTANT_PINNED_TRIAL_MIB : PINNED_TRIAL_MIB};
    const struct gpu_facts *facts = &trial.facts;
    install_path(CLIENT_FOLDER "/" DRIVER_SONAME, trial.library);
    run_trial(try_client, &trial);
    if (!trial.opened) {
        found_failure("CUDA",
                      "check CUDA_VISIBLE_DEVICES here and at the server, and run `culvert doctor` "
                      "on the server",
                      "%s", facts->problem);
        return 0;
    }
    found_ok("CUDA", "version %d.%d, %d device%s; the first is %s",
             CUDA_VERSION_PARTS(facts->cuda_version), facts->device_count,
             facts->device_count == 1 ? "" : "s", facts->name);
    if (!trial.ran_kernel) {
        found_failure("kernel",
                      "check the GPU's free memory and compute mode with nvidia-smi at the server, "
                      "and see its log",
                      "%s", facts->problem);
        return facts->device_count;
    }
    found_ok("kernel", "ran, with the right result");
    if (trial.pinned)
        found_ok("pinned memory", "%zu MiB went to the GPU and back", trial.pinned_mib);
    else
        found_failure("pinned memory", "raise the limits above, here and at the server", "%s",
                      facts->problem);
    if (trial.pinned)
        found_ok_unless(!trial.can_profile, "profilers", CUPTI_REMEDY, "will %sshow the GPU's work",
                        trial.can_profile ? "" : "not ");
    if (trial.pinned && remote)
        check_link();
    return facts->device_count;
}

static void try_nvml(void *data)
{
    struct trial *trial = data;
    struct gpu_facts *facts = &trial->facts;
    void *library = dlopen(trial->library, RTLD_LAZY);
    __typeof__(nvmlInit_v2) *init = library ? dlsym(library, "nvmlInit_v2") : NULL;
    __typeof__(nvmlDeviceGetCount_v2) *count =
        init ? dlsym(library, "nvmlDeviceGetCount_v2") : NULL;
    __typeof__(nvmlErrorString) *explain = count ? dlsym(library, "nvmlErrorString") : NULL;
    if (!explain) {
        snprintf(facts->problem, sizeof facts->problem, "%s", dlerror());
        return;
    }
    unsigned devices = 0;
    nvmlReturn_t outcome = init();
    if (!outcome)
        outcome = count(&devices);
    facts->device_count = (int)devices;
    trial->opened = outcome == NVML_SUCCESS;
    snprintf(facts->problem, sizeof facts->problem, "%s", explain(outcome));
}

static void check_nvml(int cuda_devices)
{
    struct trial trial = {0};
    install_path(CLIENT_FOLDER "/" NVML_SONAME, trial.library);
    run_trial(try_nvml, &trial);
    int devices = trial.facts.device_count;
    if (!trial.opened)
        found_failure("NVML", "make nvidia-smi work on the server, outside culvert", "%s",
                      trial.facts.problem);
    else if (cuda_devices && devices != cuda_devices && !getenv("CUDA_VISIBLE_DEVICES"))
        found_warning("NVML", "start the server with CUDA_VISIBLE_DEVICES naming the GPUs to offer",
                      "it counts %d devices, and CUDA %d", devices, cuda_devices);
    else
        found_ok("NVML", "%d device%s", devices, devices == 1 ? "" : "s");
}

static int doctor(char **arguments)
{
    struct options options = {&doctor_command, arguments};
    struct target target = {0};
    while (options_remain(&options))
        if (!target_option(&options, &target))
            option_unknown(&options);
    options_expect_end(&options);
    target_choose(&doctor_command, &target);

    bool remote = false;
    check_host(is_remote(&target));
    if (check_files(&target) && check_driver(&target) && check_token(&target) &&
        check_server(&target, &remote))
        check_nvml(check_cuda(remote));
    else
        puts("\nThe later checks need this one, so they were not made.");
    return failures_found() ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .arguments = TARGET_ARGUMENTS,
    .summary = "Check the limits, the driver, the server and the link, and say what to mend",
    .options = TARGET_OPTIONS,
    .run = doctor,
};
