// Sockets and the greeting.
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "os/socket.h"
#include "protocol/greeting.h"
#include "protocol/layout.h"
#include "unit.h"

TEST(a_record_carries_its_descriptor_and_ends_with_the_peer)
{
    int ends[2];
    int pipe_ends[2];
    int received;
    char text[8];
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && pipe(pipe_ends) == 0);
    EXPECT(socket_send(ends[0], "abc", 3, pipe_ends[1]) && socket_send(ends[0], "defg", 4, -1));
    EXPECT(socket_receive(ends[1], text, 5, &received) && memcmp(text, "abcde", 5) == 0);
    EXPECT(write(received, "x", 1) == 1 && read(pipe_ends[0], text, 1) == 1 && text[0] == 'x');
    EXPECT(!socket_peer_is_gone(ends[1]));
    close(ends[0]);
    EXPECT(socket_peer_is_gone(ends[1]));
    EXPECT(!socket_receive(ends[1], text, 5, &received) && errno == ECONNRESET && received == -1);
    EXPECT(!socket_send(ends[1], "a", 1, -1)); // and no SIGPIPE
}

TEST(only_listed_variables_reach_a_worker)
{
    EXPECT(variable_is_forwarded("CUDA_VISIBLE_DEVICES=1"));
    EXPECT(variable_is_forwarded("CUDA_VISIBLE_DEVICES="));
    EXPECT(!variable_is_forwarded("CUDA_VISIBLE_DEVICES") && !variable_is_forwarded("=1"));
    EXPECT(!variable_is_forwarded("CUDA_VISIBLE=1") && !variable_is_forwarded("LD_PRELOAD=a"));
    EXPECT(!variable_is_forwarded("CUDA_VISIBLE_DEVICES2=1"));
    EXPECT(!variable_is_forwarded("CUDA_INJECTION64_PATH=a"));
}

TEST(a_hello_is_valid_only_within_its_bounds)
{
    const struct hello good = {.service = SERVICE_CUDA, .own_span_count = HELLO_OWN_SPANS};
    struct hello bad[] = {good, good, good, good};
    bad[0].service = 0;
    bad[1].window = WINDOW_COUNT;
    bad[2].own_span_count++;
    memset(bad[3].environment, 'a', sizeof good.environment - 1);
    EXPECT(hello_is_valid(&good));
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        EXPECT(!hello_is_valid(&bad[i]));
}
