#include "net/gateway/client_side/choice.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "net/gateway/client_side/dial.h"
#include "net/gateway/client_side/probe.h"

#define ENDING_BYTES 160 // of a failure, after its list
#define CAUSE_BYTES 200
#define NAMES_FOR_A_CAUSE 4

static struct candidate candidates[CANDIDATE_LIMIT];
static size_t count;
static struct question question;

__attribute__((format(printf, 2, 3))) static bool fail(struct choice *choice, const char *format,
                                                       ...)
{
    size_t used = strlen(choice->failure);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(choice->failure + used, sizeof choice->failure - used, format, arguments);
    va_end(arguments);
    return false;
}

static bool take(struct choice *choice, const struct candidate *candidate)
{
    choice->address = candidate->address;
    choice->endpoints[0] = candidate->endpoint;
    choice->endpoint_count = 1;
    log_info("chose the server at %s", choice->address.text);
    return true;
}

static int descending(uint64_t left, uint64_t right)
{
    return (left < right) - (left > right);
}

// Nothing here differs between the processes of a job, such as the order of a name's addresses.
static int by_merit(const void *a, const void *b)
{
    const struct candidate *left = a;
    const struct candidate *right = b;
    const struct offer *first = &left->answer.offer;
    const struct offer *second = &right->answer.offer;
    int order = descending(left->has_answered, right->has_answered);
    order = order ? order : descending(first->presence, second->presence);
    order = order ? order : descending(first->rank, second->rank);
    order = order ? order
                  : descending(hash_word(question.job, first->server),
                               hash_word(question.job, second->server));
    return order ? order : descending(right->place, left->place);
}

static const char *blocker_of(const struct candidate *candidate)
{
    return candidate->has_answered ? candidate->answer.lack : candidate->silence.text;
}

static size_t cause_length(const char *text)
{
    return min_u64(strcspn(text, ";"), CAUSE_BYTES);
}

static bool have_one_cause(const struct candidate *a, const struct candidate *b)
{
    size_t length = cause_length(blocker_of(a));
    return length == cause_length(blocker_of(b)) && !memcmp(blocker_of(a), blocker_of(b), length);
}

// Servers with one cause are named together.
static bool explain(struct choice *choice)
{
    bool is_told[CANDIDATE_LIMIT] = {0};
    size_t left_out = 0;
    if (question.memory)
        fail(choice, "none can take a program of %" PRIu64 " MiB: ", question.memory / MIB);
    else
        fail(choice, "none can take the program: ");
    for (size_t i = 0; i < count; i++) {
        if (is_told[i])
            continue;
        size_t before = strlen(choice->failure);
        size_t alike = 0;
        for (size_t k = i; k < count; k++) {
            if (!have_one_cause(&candidates[i], &candidates[k]))
                continue;
            is_told[k] = true;
            if (++alike <= NAMES_FOR_A_CAUSE)
                fail(choice, "%s%s", k ? ", " : "", candidates[k].address.text);
        }
        if (alike > NAMES_FOR_A_CAUSE)
            fail(choice, " and %zu more", alike - NAMES_FOR_A_CAUSE);
        const char *blocker = blocker_of(&candidates[i]);
        fail(choice, " (%.*s)", (int)cause_length(blocker), blocker);
        if (strlen(choice->failure) > sizeof choice->failure - ENDING_BYTES) {
            choice->failure[before] = '\0';
            left_out += alike;
        }
    }
    if (left_out)
        fail(choice, ", and %zu others that CULVERT_LOG=info lists", left_out);
    return fail(choice, "; %s",
                candidates[0].has_answered ? "ask for less with --memory, or try again later"
                                           : "run `culvert doctor --server ADDR` with one of them");
}

// Another job may have taken the room since the offer, or left it.
static bool claim(struct candidate *candidate)
{
    if (question.verb != VERB_OFFER)
        candidate->has_answered = dial_question(&candidate->address, &candidate->endpoint,
                                                &question, &candidate->answer, &candidate->silence);
    return candidate->has_answered && !*candidate->answer.lack;
}

static bool place_job(struct choice *choice)
{
    for (struct candidate *at = candidates; at < candidates + count && at->has_answered; at++) {
        bool runs_there = at->answer.offer.presence == JOB_RUNS_HERE;
        if (!*at->answer.lack && claim(at))
            return take(choice, at);
        if (runs_there && question.verb == VERB_CLAIM)
            return fail(choice,
                        "the rest of this job is at %s, and %.*s; start a new job, or give this "
                        "process another CULVERT_JOB",
                        at->address.text, (int)cause_length(blocker_of(at)), blocker_of(at));
        if (runs_there && at->has_answered)
            return take(choice, at);
    }
    // NVML needs no room.
    for (size_t i = 0; question.verb == VERB_CHOOSE && i < count; i++)
        if (candidates[i].has_answered)
            return take(choice, &candidates[i]);
    return explain(choice);
}

// A client's ID means something at one server only.
static bool find_only_server(struct choice *choice)
{
    if (!candidates[0].has_answered)
        return explain(choice);
    for (size_t i = 1; i < count && candidates[i].has_answered; i++)
        if (candidates[i].answer.offer.server != candidates[0].answer.offer.server)
            return fail(
                choice,
                "it stands for several servers, such as %s and %s; give --server one of them",
                candidates[0].address.text, candidates[i].address.text);
    return take(choice, candidates);
}

static bool choose_among(const char *servers, const struct hello *hello, struct choice *choice)
{
    uint32_t verb = hello->service == SERVICE_CUDA     ? VERB_CLAIM
                    : hello->service == SERVICE_NVML   ? VERB_CHOOSE
                    : hello->inquiry.verb == VERB_ROOM ? VERB_OFFER
                                                       : hello->inquiry.verb;
    bool places = verb_is_for_placement(verb);
    question = (struct question){.verb = VERB_OFFER,
                                 .job = places ? hello_number(hello, SETTING_JOB) : 0,
                                 .memory = hello_number(hello, SETTING_MEMORY)};
    count = probe(servers, &question, !places || verb == VERB_CHOOSE, candidates);
    qsort(candidates, count, sizeof *candidates, by_merit);
    for (const struct candidate *at = candidates; at < candidates + count; at++)
        log_info("%s: %s", at->address.text, *blocker_of(at) ? blocker_of(at) : "it has room");
    question.verb = verb;
    return places ? place_job(choice) : find_only_server(choice);
}

bool choose_server(const char *servers, const struct hello *hello, struct choice *choice)
{
    struct problem problem;
    const char *flaw = address_list_parse(servers, &choice->address, &choice->was_among_several);
    if (flaw)
        return fail(choice, "%s", flaw);
    if (!choice->was_among_several) {
        if (!(choice->endpoint_count = dial_look_up(&choice->address, choice->endpoints, &problem)))
            return fail(choice, "%s", problem.text);
        choice->was_among_several =
            endpoints_are_several(choice->endpoints, choice->endpoint_count);
    }
    return !choice->was_among_several || choose_among(servers, hello, choice);
}
