// Whether memory grows with the number of launches, and whether calls slow down with the number of
// live allocations, of one size or of mixed sizes.
//
//   scaling [LAUNCHES [ALLOCATIONS]]    the defaults are 10000000 and 100000
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#define CHECK(call) check(call, #call)

constexpr size_t BLOCK_BYTES = 512;
constexpr int BURST_CALLS = 200;
constexpr int BURSTS = 51;

extern "C" __global__ void store_word(unsigned *word, unsigned value)
{
    *word = value;
}

static void check(cudaError_t error, const char *call)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s: %s\n", call, cudaGetErrorString(error));
        exit(EXIT_FAILURE);
    }
}

static void metric(const std::string &name, double value, const char *unit)
{
    printf("metric %s %.4f %s\n", name.c_str(), value, unit);
}

static double resident_mib(pid_t pid)
{
    double size = 0, resident = 0;
    std::ifstream("/proc/" + std::to_string(pid) + "/statm") >> size >> resident;
    return resident * sysconf(_SC_PAGESIZE) / (1 << 20);
}

// The workers of the server in CULVERT_SERVER. None natively, or from another pid namespace.
static std::vector<pid_t> find_workers()
{
    const char *address = getenv("CULVERT_SERVER");
    sockaddr_un place = {AF_UNIX, ""};
    ucred server = {};
    socklen_t size = sizeof server;
    int probe = socket(AF_UNIX, SOCK_STREAM, 0);
    if (address && sscanf(address, "unix:%107[^\n]", place.sun_path) == 1 &&
        connect(probe, (sockaddr *)&place, sizeof place) == 0)
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &server, &size);
    close(probe);
    std::string pid = std::to_string(server.pid);
    std::ifstream children("/proc/" + pid + "/task/" + pid + "/children");
    std::vector<pid_t> workers;
    for (pid_t worker; children >> worker;)
        workers.push_back(worker);
    return workers;
}

static double resident_mib(const std::vector<pid_t> &processes)
{
    double total = 0;
    for (pid_t pid : processes)
        total += resident_mib(pid);
    return total;
}

static void launch_many(unsigned *word, unsigned launches)
{
    for (unsigned done = 0; done < launches; done++)
        store_word<<<1, 1>>>(word, done + 1);
    CHECK(cudaGetLastError());
    unsigned last;
    CHECK(cudaMemcpy(&last, word, sizeof last, cudaMemcpyDeviceToHost));
    if (last != launches) {
        fprintf(stderr, "the last kernel to run was number %u of %u\n", last, launches);
        exit(EXIT_FAILURE);
    }
}

static void measure_growth(unsigned launches)
{
    unsigned *word;
    CHECK(cudaMalloc(&word, sizeof *word));
    launch_many(word, launches / 100); // touches the whole of every queue
    std::vector<pid_t> workers = find_workers();
    double own = resident_mib(getpid()), theirs = resident_mib(workers);
    launch_many(word, launches);
    metric("resident_memory", own, "MiB");
    metric("resident_growth", resident_mib(getpid()) - own, "MiB");
    if (!workers.empty())
        metric("worker_resident_growth", resident_mib(workers) - theirs, "MiB");
    CHECK(cudaFree(word));
}

// The median microseconds of a call, each on another block, so that no cache of one entry helps.
template <class Call> static double time_call(const std::vector<void *> &blocks, Call call)
{
    std::mt19937 random;
    std::vector<void *> chosen(BURST_CALLS);
    std::vector<double> times;
    for (int burst = 0; burst < BURSTS; burst++) {
        for (void *&block : chosen)
            block = blocks[random() % blocks.size()];
        auto start = std::chrono::steady_clock::now();
        for (void *block : chosen)
            call(block);
        std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
        times.push_back(taken.count() / BURST_CALLS);
        CHECK(cudaDeviceSynchronize());
    }
    std::sort(times.begin(), times.end());
    return times[BURSTS / 2];
}

static const struct {
    const char *name;
    void (*call)(void *block);
} calls[] = {
    {"launch", [](void *block) { store_word<<<1, 1>>>((unsigned *)block, 1); }},
    {"memset", [](void *block) { CHECK(cudaMemsetAsync(block, 0, BLOCK_BYTES)); }},
    {"copy",
     [](void *block) { CHECK(cudaMemcpyAsync(block, (char *)block + 64, 64, cudaMemcpyDefault)); }},
    {"pointer_query",
     [](void *block) {
         cudaPointerAttributes attributes;
         CHECK(cudaPointerGetAttributes(&attributes, block));
     }},
    {"allocate_and_free",
     [](void *block) {
         CHECK(cudaMalloc(&block, BLOCK_BYTES));
         CHECK(cudaFree(block));
     }},
};

static std::vector<double> time_calls(const std::vector<void *> &blocks, const std::string &prefix)
{
    std::vector<double> times;
    for (const auto &each : calls) {
        times.push_back(time_call(blocks, each.call));
        metric(prefix + each.name + "_among_" + std::to_string(blocks.size()), times.back(), "us");
    }
    return times;
}

static void measure_slowdown(unsigned allocations, unsigned different_sizes,
                             const std::string &prefix)
{
    std::mt19937 random;
    std::vector<void *> blocks;
    auto time_among = [&](size_t live) {
        while (blocks.size() < live) {
            blocks.push_back(nullptr);
            CHECK(cudaMalloc(&blocks.back(), BLOCK_BYTES + random() % different_sizes));
        }
        return time_calls(blocks, prefix);
    };
    std::vector<double> few = time_among(allocations / 10);
    std::vector<double> many = time_among(allocations);
    for (size_t i = 0; i < few.size(); i++)
        metric(prefix + calls[i].name + "_slowdown", many[i] / few[i], "times");
    for (void *block : blocks)
        CHECK(cudaFree(block));
}

static unsigned count_argument(int argc, char **argv, int index, unsigned fallback)
{
    if (index >= argc)
        return fallback;
    char *end;
    long count = strtol(argv[index], &end, 10);
    if (*end || count < 100 || count > 1000000000) {
        fprintf(stderr, "usage: scaling [LAUNCHES [ALLOCATIONS]], each from 100 to 1000000000\n");
        exit(2);
    }
    return count;
}

int main(int argc, char **argv)
{
    unsigned launches = count_argument(argc, argv, 1, 10000000);
    unsigned allocations = count_argument(argc, argv, 2, 100000);
    measure_growth(launches);
    measure_slowdown(allocations, 1, "");
    measure_slowdown(allocations, 3 * BLOCK_BYTES, "mixed_");
}
