#include "server/state/loop.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/pending.h"

struct event_base *loop;
bool manager_is_private;
bool manager_is_draining;

static struct event *timer;
static int64_t wake_at = NEVER;

static void log_for_libevent(int severity, const char *message)
{
    log_line(severity == EVENT_LOG_ERR ? LOG_ERROR : LOG_DEBUG, "libevent: %s", message);
}

static void only_wake(int descriptor, short events, void *argument)
{
    (void)descriptor, (void)events, (void)argument;
}

bool loop_open(void)
{
    struct event_config *config = loop ? NULL : event_config_new();
    if (config) {
        event_set_log_callback(log_for_libevent);
        event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER | EVENT_BASE_FLAG_IGNORE_ENV);
        loop = event_base_new_with_config(config);
        timer = loop ? evtimer_new(loop, only_wake, NULL) : NULL;
        event_config_free(config);
    }
    if (!timer)
        log_error("the server cannot wait for clients: %m; raise `ulimit -n`");
    return timer;
}

struct event *loop_watch(int descriptor, event_callback_fn on_readable, void *argument)
{
    struct event *event = event_new(loop, descriptor, EV_READ | EV_PERSIST, on_readable, argument);
    if (!event || event_add(event, NULL) != 0) {
        log_error("the server is ending: it has no memory to watch a descriptor");
        _exit(EXIT_FAILURE);
    }
    return event;
}

void loop_wake_by(int64_t deadline)
{
    wake_at = deadline < wake_at ? deadline : wake_at;
}

bool loop_turn(void)
{
    struct timeval left = time_until(wake_at);
    if (wake_at == NEVER)
        evtimer_del(timer);
    else
        evtimer_add(timer, &left);
    wake_at = NEVER;
    bool turned = event_base_loop(loop, EVLOOP_ONCE) >= 0;
    if (!turned)
        log_error("the server cannot wait for clients: %m");
    return turned;
}
