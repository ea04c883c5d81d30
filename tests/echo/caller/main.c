// echo-caller list              prints each symbol that has generated trials, and its area
//             area NAME         runs the trials of one file of api/cuda, or of `all`
//             case NAME         runs a hand-written case
//             refused SYMBOL... calls each twice, and prints the results
#include <dlfcn.h>
#include <stdlib.h>

#include "caller/cases.h"
#include "caller/subjects.h"

#define ROUNDS 5
#define VARIED_ROUNDS 16

extern const struct echo_case __start_echo_cases[], __stop_echo_cases[];

// None of these sticks to a context.
static const CUresult failures[] = {CUDA_ERROR_ILLEGAL_STATE, CUDA_ERROR_NOT_FOUND,
                                    CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NOT_READY};

static void run(const struct subject *subject, unsigned round, CUresult result, int omitted,
                enum notes_shown notes)
{
    printf("try %s round %u, error %d, null %d\n", subject->symbol, round, result, omitted);
    trial_begin(subject->symbol, subject->reaches, round, result);
    trial.omitted = omitted;
    trial.notes = notes;
    subject->try(subject->entry);
}

static void run_waiting(const struct subject *subject, unsigned rounds, enum notes_shown notes)
{
    for (unsigned round = 0; round < rounds; round++) {
        run(subject, round, CUDA_SUCCESS, NONE_OMITTED, notes);
        run(subject, round, failures[round % COUNT_OF(failures)], NONE_OMITTED, notes);
    }
    bool by_hand = subject->traits & SUBJECT_HAND_WRITTEN;
    for (int pointer = 0; pointer < subject->pointer_count; pointer++) {
        bool refused = by_hand && !(subject->optional_pointers >> pointer & 1);
        run(subject, 0, refused ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS, pointer,
            by_hand ? NOTES_NONE : notes);
    }
}

// The second call is the one that may be remembered or deferred. Neither fails, since a deferred
// failure would end the run.
static void run_with_shortcuts(const struct subject *subject, unsigned rounds,
                               enum notes_shown notes)
{
    if (subject->traits & SUBJECT_LOCAL)
        return;
    for (unsigned i = 0; i < 2 * rounds; i++)
        run(subject, i / 2, CUDA_SUCCESS, NONE_OMITTED,
            subject->traits & SUBJECT_REMEMBERED ? NOTES_NONE : notes);
}

static void run_area(const char *area)
{
    trials_start();
    for (const struct subject *subject = subjects; subject->symbol; subject++)
        if (strcmp(area, subject->area) == 0 || strcmp(area, "all") == 0)
            (getenv("CULVERT_SYNC") ? run_waiting : run_with_shortcuts)(
                subject, subject->traits & SUBJECT_VARIED ? VARIED_ROUNDS : ROUNDS,
                subject->traits & SUBJECT_QUIET ? NOTES_PRESENCE : NOTES_WHOLE);
}

static void run_case(const char *name)
{
    const struct echo_case *found = __start_echo_cases;
    while (found < __stop_echo_cases && strcmp(found->name, name) != 0)
        found++;
    CHECK(found < __stop_echo_cases);
    trials_start();
    trial_begin(name, "", 0, CUDA_SUCCESS);
    found->run();
}

static void call_refused(char **symbols)
{
    for (; *symbols; symbols++) {
        CUresult (*refusal)(void) = dlsym(RTLD_DEFAULT, *symbols);
        CHECK(refusal);
        printf("%s %d %d\n", *symbols, refusal(), refusal());
    }
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    if (strcmp(argv[1], "area") == 0 && argc == 3)
        run_area(argv[2]);
    else if (strcmp(argv[1], "case") == 0 && argc == 3)
        run_case(argv[2]);
    else if (strcmp(argv[1], "refused") == 0)
        call_refused(argv + 2);
    else
        for (const struct subject *subject = subjects; subject->symbol; subject++)
            printf("%s %s\n", subject->symbol, subject->area);
    return EXIT_SUCCESS;
}
