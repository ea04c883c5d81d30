// What ends a link, and what must not.
#include "rig.h"

#define GRACE_NS (500 * NS_PER_MS)

static char source[4 * MIB], target[sizeof source];

static void start_talking(int64_t grace_ns, unsigned bulk_subflows)
{
    random_fill(&dice, source, sizeof source);
    rig_start(grace_ns, bulk_subflows);
    send_text(rig.near, "hello");
    await_text(rig.far, "hello");
}

static void transfer(struct link *from, struct link *to)
{
    memset(target, 0, sizeof target);
    uint64_t number = link_send_bulk(from, source, sizeof source);
    link_expect_bulk(to, target, sizeof target);
    RUN_UNTIL(link_bulk_sent(from) == number || link_failure(from));
    EXPECT(link_bulk_received(to) == number && memcmp(source, target, sizeof source) == 0);
}

TEST(a_goodbye_follows_the_last_message_even_over_a_break)
{
    start_talking(60 * NS_PER_S, 2);
    transfer(rig.near, rig.far);
    rig_cut(0);
    send_text(rig.near, "last words");
    rig_close(&rig.near);
    EXPECT(link_peer_said_goodbye(rig.far) && failed_with(rig.far, "closed the session"));
    await_text(rig.far, "last words");
    send_text(rig.far, "to nobody");
    rig_stop();
}

TEST(the_far_end_may_say_goodbye_with_bulk_unfinished)
{
    start_talking(60 * NS_PER_S, 2);
    link_send_bulk(rig.far, source, sizeof source);
    RUN_UNTIL(rig.bytes[1] > KIB && rig.bytes[2] > KIB); // a later first dial would be refused
    rig.refused = true;
    send_text(rig.far, "last words");
    rig_close(&rig.far);
    EXPECT(link_peer_said_goodbye(rig.near) && link_bulk_received(rig.near) == 0);
    await_text(rig.near, "last words");
    rig_stop();
}

TEST(the_shorter_grace_ends_both_ends_and_never_early)
{
    rig_start_unequal((struct link_options){.grace_ns = NEVER, .bulk_subflows = 1},
                      (struct link_options){.grace_ns = GRACE_NS, .bulk_subflows = 1});
    send_text(rig.near, "hello");
    await_text(rig.far, "hello");
    send_text(rig.far, "hello");
    rig.unreachable = true;
    int64_t began = clock_ns();
    send_text(rig.near, "kept");
    link_advance(rig.near, NULL, 0, 0);
    await_text(rig.near, "hello");
    rig_silence(0);
    RUN_UNTIL(link_failure(rig.near) || link_failure(rig.far));
    EXPECT(clock_ns() - began >= GRACE_NS);
    RUN_UNTIL(link_failure(rig.near) && link_failure(rig.far));
    EXPECT(failed_with(rig.near, "the connection was lost for 0.5 seconds"));
    EXPECT(failed_with(rig.far, "the connection was lost for 0.5 seconds"));
    EXPECT(!link_peer_said_goodbye(rig.near) && rig.dials[0] < 30);
    await_text(rig.far, "kept");
    rig_stop();
}

TEST(an_outage_within_the_grace_loses_nothing)
{
    start_talking(60 * NS_PER_S, 2);
    transfer(rig.far, rig.near);
    rig.unreachable = true;
    for (unsigned subflow = 0; subflow <= 2; subflow++)
        rig_cut(subflow);
    send_text(rig.far, "during");
    RUN_UNTIL(rig.dials[0] >= 4);
    rig.unreachable = false;
    transfer(rig.far, rig.near);
    await_text(rig.near, "during");
    rig_stop();
}

TEST(an_owner_may_be_busy_for_most_of_the_grace)
{
    start_talking(2 * NS_PER_S, 1);
    send_text(rig.near, "before");
    link_advance(rig.near, NULL, 0, 1300 * NS_PER_MS);
    link_advance(rig.near, NULL, 0, 0);
    await_text(rig.far, "before");
    send_text(rig.far, "after");
    await_text(rig.near, "after");
    rig_stop();
}

TEST(a_transfer_may_take_longer_than_the_grace)
{
    rig.ns_per_byte = 2 * GRACE_NS / sizeof source;
    start_talking(GRACE_NS, 1);
    transfer(rig.near, rig.far);
    rig_stop();
}

TEST(a_bulk_subflow_that_goes_silent_is_replaced_in_either_direction)
{
    start_talking(NS_PER_S, 2);
    transfer(rig.near, rig.far);
    rig_silence(1);
    transfer(rig.near, rig.far);
    rig_silence(2);
    transfer(rig.far, rig.near);
    EXPECT(rig.dials[1] >= 2 && rig.dials[2] >= 2);
    rig_stop();
}

TEST(bulk_may_wait_longer_than_the_grace_to_be_expected)
{
    start_talking(GRACE_NS, 2);
    link_send_bulk(rig.near, source, sizeof source);
    // Nor does it hold up the other direction.
    transfer(rig.far, rig.near);
    rig_run_for(2 * GRACE_NS);
    link_expect_bulk(rig.far, memset(target, 0, sizeof target), sizeof target);
    RUN_UNTIL(link_bulk_sent(rig.near) || link_failure(rig.near));
    EXPECT(link_bulk_received(rig.far) == 1 && memcmp(source, target, sizeof source) == 0);
    rig_stop();
}

TEST(a_broken_bulk_subflow_ends_the_link_only_if_it_has_work)
{
    start_talking(GRACE_NS, 1);
    transfer(rig.near, rig.far);
    rig.bulk_unreachable = true;
    rig_cut(1);
    rig_run_for(2 * GRACE_NS);
    EXPECT(!link_failure(rig.near) && !link_failure(rig.far));
    int64_t began = clock_ns();
    link_send_bulk(rig.near, source, sizeof source);
    RUN_UNTIL(link_failure(rig.near) && link_failure(rig.far));
    EXPECT(clock_ns() - began >= GRACE_NS);
    EXPECT(failed_with(rig.near, "for bulk data was lost for 0.5 seconds (no route)"));
    EXPECT(failed_with(rig.far, "the peer ended the session after an error"));
    rig_stop();
}

TEST(a_final_refusal_ends_the_link_at_once)
{
    start_talking(NEVER, 1);
    rig.refused = true;
    rig_cut(0);
    while (!link_failure(rig.near))
        link_advance(rig.near, NULL, 0, NEVER);
    EXPECT(failed_with(rig.near, "no such session") && rig.dials[0] == 1);
    rig_stop();
}

TEST(ends_that_disagree_on_a_size_part)
{
    start_talking(NEVER, 2);
    link_send_bulk(rig.near, source, MIB + 1);
    link_expect_bulk(rig.far, target, MIB);
    RUN_UNTIL(link_failure(rig.near) && link_failure(rig.far));
    EXPECT(failed_with(rig.far, "1048577 bytes of bulk data where 1048576 were expected"));
    EXPECT(link_bulk_received(rig.far) == 0 && link_bulk_sent(rig.near) == 0);
    rig_stop();
    EXPECT(target[0] == 0 && memcmp(target, target + 1, sizeof target - 1) == 0);
}
