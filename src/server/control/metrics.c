#include "server/control/metrics.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/pending.h"
#include "server/control/metrics_text.h"
#include "server/control/view.h"
#include "server/sharing/suspension.h"
#include "server/state/loop.h"

#define REQUEST_BYTES (8 * KIB)
#define READER_LIMIT 32
#define READER_TIMEOUT_NS (10 * NS_PER_S)
#define ACCEPT_PAUSE_NS (100 * NS_PER_MS)
#define SCHEME_LENGTH (sizeof "tcp://" - 1)

struct scrape {
    struct evhttp_request *request;
    int64_t asked;
};

static struct address place;
static struct evhttp *http;
static struct evconnlistener *entrance;
static int64_t paused_until;
static struct scrape scrapes[READER_LIMIT]; // waiting for the survey of the GPUs
static size_t scrape_count;
static struct bufferevent *newcomer; // accepted in this turn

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
    if (asks_ready && manager_is_draining)
        reply_briefly(request, HTTP_SERVUNAVAIL, "draining\n");
    else if (asks_ready || (path && strcmp(path, "/healthz") == 0))
        reply_briefly(request, HTTP_OK, "ok\n");
    else if (!path || strcmp(path, "/metrics") != 0)
        reply_briefly(request, HTTP_NOTFOUND, "try /metrics, /healthz or /readyz\n");
    else if (scrape_count == READER_LIMIT)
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
    http = loop_open() ? evhttp_new(loop) : NULL;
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
    if (http)
        printf("metrics at http://%s/metrics\n", place.text + SCHEME_LENGTH);
}

static bool is_connected(void *record)
{
    return poll(&(struct pollfd){((struct pending *)record)->socket, POLLRDHUP, 0}, 1, 0) == 0;
}

static void end_reader(void *record, enum pending_end why)
{
    if (why != PENDING_DONE)
        shutdown(((struct pending *)record)->socket, SHUT_RDWR);
    close(((struct pending *)record)->socket);
}

// libevent limits neither the number of connections nor their whole time. So a copy of each socket
// is kept here; shutting that down makes libevent let go.
static struct pending_table readers = {READER_LIMIT, is_connected, .end = end_reader};

static void track_newcomer(void)
{
    int socket = fcntl(bufferevent_getfd(newcomer), F_DUPFD_CLOEXEC, 0);
    if (socket < 0)
        shutdown(bufferevent_getfd(newcomer), SHUT_RDWR);
    bufferevent_decref(newcomer);
    newcomer = NULL;
    readers.loop = loop;
    if (socket >= 0)
        pending_add(&readers,
                    &(struct pending){socket, peer_of(socket).source,
                                      clock_ns() + READER_TIMEOUT_NS, .events = EV_CLOSED},
                    sizeof(struct pending));
}

void metrics_close(void)
{
    while (scrape_count)
        reply_briefly(scrapes[--scrape_count].request, HTTP_SERVUNAVAIL, "stopping\n");
    pending_end_all(&readers);
    if (http)
        evhttp_free(http);
    http = NULL;
}

// The loop turns often while a suspension is under way.
static void count_suspensions(void)
{
    for (struct client *client = clients_first(); client; client = client->next) {
        bool is_suspended = suspension_view(client).is_suspended;
        client->tenant->suspensions += is_suspended && !client->was_suspended;
        client->was_suspended = is_suspended;
    }
}

void metrics_step(void)
{
    if (!http)
        return;
    count_suspensions();
    if (newcomer)
        track_newcomer();
    if (clock_ns() >= paused_until)
        evconnlistener_enable(entrance);
    else
        loop_wake_by(paused_until);
    while (scrape_count && view_is_ready(scrapes[0].asked)) {
        answer_scrape(scrapes[0].request);
        memmove(scrapes, scrapes + 1, --scrape_count * sizeof *scrapes);
    }
    if (scrape_count)
        loop_wake_by(view_due(scrapes[0].asked));
}
