// Hooks that come late, or cannot be installed. Each test chooses its own settings.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "support.h"

#define SIZE (4 * MIB)

static void choose(const char *cache, const char *hooks)
{
    OK(setenv("CULVERT_MEM_CACHE", cache, true) || setenv("CULVERT_MEM_HOOKS", hooks, true));
}

// As systemd's MemoryDenyWriteExecute does. Unlike PR_SET_MDWE, it works on any kernel.
static void forbid_new_code(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mprotect, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT_OF(steps), steps};
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)
        skip("this system has no seccomp filters");
}

static bool is_one_line_with(const char *text, const char *part)
{
    return strstr(text, part) && strchr(text, '\n') == text + strlen(text) - 1;
}

static void ignore_event(void *user, enum culvert_mem_event event, void *start, size_t size)
{
}

static void expect_right_answers_without_hooks(void)
{
    EXPECT(culvert_mem_hooks_in_use() == CULVERT_MEM_HOOKS_NONE);
    EXPECT(culvert_mem_subscribe(ignore_event, NULL) == CULVERT_MEM_NO_HOOKS);
    void *start;
    OK(cudaMalloc(&start, SIZE));
    EXPECT(checked_type((uintptr_t)start) == CULVERT_MEM_DEVICE);
    OK(cudaFree(start));
    EXPECT(checked_type((uintptr_t)start) == CULVERT_MEM_HOST);
}

static void expect_events_from_the_runtime(void *older)
{
    record_events();
    void *start;
    OK(cudaMalloc(&start, SIZE));
    EXPECT_EVENT(CULVERT_MEM_ALLOCATED, start, SIZE);
    OK(cudaFree(start));
    EXPECT_EVENT(CULVERT_MEM_RELEASING, start, SIZE);
    if (!older)
        return;
    EXPECT(checked_type((uintptr_t)older) == CULVERT_MEM_DEVICE);
    OK(cudaDeviceReset());
    EXPECT_EVENT(CULVERT_MEM_RELEASING, older, SIZE);
    EXPECT(checked_type((uintptr_t)older) == CULVERT_MEM_HOST);
}

static void *start_the_runtime(void)
{
    void *start;
    OK(cudaMalloc(&start, SIZE));
    return start;
}

TEST(try_falls_back_and_says_so_once)
{
    choose("try", "bistro");
    forbid_new_code();
    capture_begin();
    OK(culvert_mem_init());
    OK(culvert_mem_init());
    expect_right_answers_without_hooks();
    EXPECT(is_one_line_with(capture_end(), "not cached: bistro: the system forbids"));
}

TEST(yes_names_the_cause)
{
    choose("yes", "bistro");
    forbid_new_code();
    capture_begin();
    for (int round = 0; round < 2; round++) {
        EXPECT(culvert_mem_init() == CULVERT_MEM_NO_HOOKS);
        EXPECT(
            strstr(culvert_mem_error(), "Operation not permitted); set CULVERT_MEM_HOOKS=reloc"));
    }
    expect_right_answers_without_hooks();
    EXPECT(is_one_line_with(capture_end(), "not cached"));
}

TEST(next_mode_is_tried)
{
    choose("yes", " Bistro , reloc");
    forbid_new_code();
    EXPECT(culvert_mem_hooks_in_use() == CULVERT_MEM_HOOKS_RELOC);
    expect_events_from_the_runtime(NULL);
}

TEST(none_is_silent)
{
    choose("try", "none,bistro");
    OK(culvert_mem_init());
    expect_right_answers_without_hooks();
}

TEST(events_work_without_the_type_cache)
{
    choose("no", "bistro");
    EXPECT(checked_type((uintptr_t)start_the_runtime()) == CULVERT_MEM_DEVICE);
    expect_events_from_the_runtime(NULL);
}

TEST(bad_mode_is_reported)
{
    choose("try", "reloc,magic");
    capture_begin();
    EXPECT(culvert_mem_hooks_in_use() == CULVERT_MEM_HOOKS_BISTRO);
    EXPECT(is_one_line_with(capture_end(), "=reloc,magic is ignored: set it to bistro, reloc"));
}

TEST(bad_cache_setting_is_reported)
{
    choose("yes no", "none");
    capture_begin();
    OK(culvert_mem_init());
    EXPECT(is_one_line_with(capture_end(), "CULVERT_MEM_CACHE=yes no is ignored"));
}

TEST(reloc_refuses_after_the_runtime)
{
    choose("yes", "reloc");
    start_the_runtime();
    capture_begin();
    EXPECT(culvert_mem_init() == CULVERT_MEM_NO_HOOKS);
    EXPECT(is_one_line_with(capture_end(), "has already resolved cu"));
    expect_right_answers_without_hooks();
}

TEST(bistro_follows_a_refused_reloc)
{
    choose("yes", "reloc,bistro");
    expect_events_from_the_runtime(start_the_runtime());
    EXPECT(culvert_mem_hooks_in_use() == CULVERT_MEM_HOOKS_BISTRO);
}

static bool runtime_is_shared(void)
{
    return dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
}

TEST(runtime_hooks_let_reloc_come_late)
{
    choose("yes", "reloc,bistro");
    OK(setenv("CULVERT_MEM_RUNTIME_HOOKS", "yes", true));
    expect_events_from_the_runtime(start_the_runtime());
    EXPECT(culvert_mem_hooks_in_use() ==
           (runtime_is_shared() ? CULVERT_MEM_HOOKS_RELOC : CULVERT_MEM_HOOKS_BISTRO));
}

static atomic_uint threads_started;
static atomic_bool installed;

static void install_or_keep_calling(unsigned number)
{
    use_primary_context();
    threads_started++;
    while (number == 0 && threads_started < 4)
        sched_yield();
    if (number == 0) {
        OK(culvert_mem_init());
        installed = true;
    }
    while (!installed) {
        OK(cuMemFree(0));
        OK(cuMemFreeHost(NULL));
        OK(cuMemFree(allocate(PAGE_BYTES)));
    }
}

TEST(threads_keep_calling_during_patching)
{
    choose("yes", "bistro");
    run_on_threads(4, install_or_keep_calling);
    expect_events_from_the_runtime(NULL);
}
