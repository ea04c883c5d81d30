// libevent speaks HTTP. Its loop runs only when the manager's has seen one of its sockets fire.
#include "manager/metrics.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "access/crowd.h"
#include "base/log.h"
#include "manager/control_view.h"
#include "manager/manager.h"
#include "manager/metrics_text.h"
#include "manager/suspension.h"

#define REQUEST_BYTES (8 * KIB)
#define VISIT_NS (10 * NS_PER_S)
#define ACCEPT_PAUSE_NS (100 * NS_PER_MS)
#define SCHEME_LENGTH (sizeof "tcp://" - 1)

// libevent limits neither the number of connections nor their whole time. Shutting one down makes
// it let go.
struct visit {
    int socket;
    ino_t inode; // since numbers are reused
    uint64_t source;
    int64_t deadline;
};

struct scrape {
    struct evhttp_request *request;
    int64_t asked;
};

static struct address place;
static struct event_base *base;
static struct evhttp *http;
static struct evconnlistener *entrance;
static int64_t paused_until;
static struct visit visits[METRICS_SEATS]; // the oldest first
static size_t visit_count;
static struct scrape scrapes[METRICS_SEATS]; // waiting for the survey of the GPUs
static size_t scrape_count;
static struct bufferevent *newcomer; // accepted in this turn
static unsigned watched_from;
static unsigned watched_to;

static void reply(struct evhttp_request *request, int status, const char *type, const char *text)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", type);
    evhttp_add_header(headers, "Connection", "close");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), text, strlen(text));
    evhttp_send_reply(request, status, NULL, NULL);
}

static void reply_briefly(struct evhttp_request *request, int status, const char *text)
{
    reply(request, status, "text/plain; charset=utf-8", text);
}

static void answer_scrape(struct evhttp_request *request)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    bool written = out && metrics_write(out) && !ferror(out);
    if (out && fclose(out) == 0 && written)
        reply(request, HTTP_OK, METRICS_CONTENT_TYPE, text);
    else
        reply_briefly(request, HTTP_SERVUNAVAIL, "the server is out of memory; try again later\n");
    free(text);
}

static void take_request(struct evhttp_request *request, void *unused)
{
    (void)unused;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    bool asks_ready = path && strcmp(path, "/readyz") == 0;
    if (asks_ready && manager_is_draining())
        reply_briefly(request, HTTP_SERVUNAVAIL, "draining\n");
    else if (asks_ready || (path && strcmp(path, "/healthz") == 0))
        reply_briefly(request, HTTP_OK, "ok\n");
    else if (!path || strcmp(path, "/metrics") != 0)
        reply_briefly(request, HTTP_NOTFOUND, "try /metrics, /healthz or /readyz\n");
    else if (scrape_count == METRICS_SEATS)
        answer_scrape(request);
    else
        scrapes[scrape_count++] = (struct scrape){request, clock_ns()};
}

// One connection a turn, so that a flood cannot keep the manager in libevent.
static struct bufferevent *take_connection(struct event_base *own_base, void *unused)
{
    (void)unused;
    evconnlistener_disable(entrance);
    if ((newcomer = bufferevent_socket_new(own_base, -1, 0))) {
        bufferevent_setwatermark(newcomer, EV_READ, 0, 2 * REQUEST_BYTES);
        bufferevent_incref(newcomer);
    }
    return newcomer;
}

// The connection stays queued, so watching the socket again at once would spin.
static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    log_once(LOG_WARN, "cannot accept readers of the metrics for now: %m");
    evconnlistener_disable(listener);
    paused_until = clock_ns() + ACCEPT_PAUSE_NS;
}

static void log_for_libevent(int severity, const char *message)
{
    log_line(severity == EVENT_LOG_ERR ? LOG_ERROR : LOG_DEBUG, "libevent: %s", message);
}

const char *metrics_parse(const char *text, struct address *address)
{
    char whole[2 * sizeof address->text];
    snprintf(whole, sizeof whole, "tcp://%s%s", *text == ':' ? "*" : "", text);
    return strchr(text, '/') || address_parse(whole, TO_LISTEN, address)
               ? "write it as HOST:PORT, such as 127.0.0.1:9464, [::1]:9464 or *:9464"
               : NULL;
}

bool metrics_open(const struct address *address)
{
    struct listener listener;
    if (!listener_open(&listener, address, 0, true))
        return false;
    event_set_log_callback(log_for_libevent);
    base = event_base_new();
    http = base ? evhttp_new(base) : NULL;
    struct evhttp_bound_socket *bound =
        http ? evhttp_accept_socket_with_handle(http, listener.socket) : NULL;
    if (!bound) {
        log_error("cannot serve metrics: %m; check `ulimit -n`");
        listener_close(&listener);
        metrics_close();
        return false;
    }
    entrance = evhttp_bound_socket_get_listener(bound);
    evconnlistener_set_error_cb(entrance, pause_accepting);
    evhttp_set_allowed_methods(http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(http, REQUEST_BYTES);
    evhttp_set_max_body_size(http, 0);
    evhttp_set_bevcb(http, take_connection, NULL);
    evhttp_set_gencb(http, take_request, NULL);
    place = listener.address;
    return true;
}

void metrics_announce(void)
{
    if (base)
        printf("metrics at http://%s/metrics\n", place.text + SCHEME_LENGTH);
}

void metrics_close(void)
{
    while (scrape_count)
        reply_briefly(scrapes[--scrape_count].request, HTTP_SERVUNAVAIL, "stopping\n");
    if (http)
        evhttp_free(http);
    if (base)
        event_base_free(base);
    http = NULL;
    base = NULL;
}

static int watch_event(const struct event_base *own_base, const struct event *event, void *argument)
{
    (void)own_base;
    struct watch *watch = argument;
    int wanted = event_pending(event, EV_READ | EV_WRITE, NULL);
    if (wanted && watch->count < watched_from + METRICS_WATCHES) {
        watch_descriptor(watch, event_get_fd(event));
        watch->entries[watch->count - 1].events =
            (short)((wanted & EV_READ ? POLLIN : 0) | (wanted & EV_WRITE ? POLLOUT : 0));
    }
    return 0;
}

void metrics_watch(struct watch *watch)
{
    if (!base)
        return;
    watched_from = watch->count;
    event_base_foreach_event(base, watch_event, watch);
    watched_to = watch->count;
    if (event_base_get_num_events(base, EVENT_BASE_COUNT_ACTIVE))
        watch_until(watch, 0);
    if (paused_until)
        watch_until(watch, paused_until);
    if (visit_count)
        watch_until(watch, visits[0].deadline);
    if (scrape_count)
        watch_until(watch, view_due(scrapes[0].asked));
}

static ino_t inode_of(int socket)
{
    struct stat facts;
    return fstat(socket, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

static void forget_visit(size_t seat)
{
    visit_count--;
    memmove(&visits[seat], &visits[seat + 1], (visit_count - seat) * sizeof *visits);
}

static void end_visit(size_t seat)
{
    shutdown(visits[seat].socket, SHUT_RDWR);
    forget_visit(seat);
}

static void seat_newcomer(void)
{
    int socket = bufferevent_getfd(newcomer);
    bufferevent_decref(newcomer);
    newcomer = NULL;
    if (!inode_of(socket))
        return;
    if (visit_count == METRICS_SEATS) {
        uint64_t sources[METRICS_SEATS];
        for (size_t i = 0; i < visit_count; i++)
            sources[i] = visits[i].source;
        end_visit(crowd_pick(sources, visit_count));
    }
    visits[visit_count++] =
        (struct visit){socket, inode_of(socket), peer_of(socket).source, clock_ns() + VISIT_NS};
}

// The loop turns often while a suspension is under way.
static void count_suspensions(void)
{
    for (struct client *client = clients_first(); client; client = client->next) {
        bool is_suspended = suspension_view(client).activity >= ACTIVITY_SUSPENDED;
        client->tenant->suspensions += is_suspended && !client->was_suspended;
        client->was_suspended = is_suspended;
    }
}

void metrics_serve(const struct watch *watch)
{
    if (!base)
        return;
    count_suspensions();
    bool fired = event_base_get_num_events(base, EVENT_BASE_COUNT_ACTIVE);
    for (unsigned i = watched_from; i < watched_to; i++)
        fired |= watch->entries[i].revents != 0;
    if (fired)
        event_base_loop(base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    for (size_t seat = visit_count; seat--;) {
        if (inode_of(visits[seat].socket) != visits[seat].inode)
            forget_visit(seat);
        else if (clock_ns() >= visits[seat].deadline)
            end_visit(seat);
    }
    if (newcomer)
        seat_newcomer();
    if (clock_ns() >= paused_until) {
        paused_until = 0;
        evconnlistener_enable(entrance);
    }
    while (scrape_count && view_is_ready(scrapes[0].asked)) {
        answer_scrape(scrapes[0].request);
        memmove(scrapes, scrapes + 1, --scrape_count * sizeof *scrapes);
    }
}
