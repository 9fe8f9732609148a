#include "cli/output/http.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <microhttpd.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/file.h"
#include "util/str.h"

#define MICROHTTPD_LIBRARY "libmicrohttpd.so.12"
/* clang-format off */
#define MHD_FUNCTIONS(F) \
    F(start_daemon) F(stop_daemon) F(get_fdset2) F(get_timeout) F(run) F(get_connection_info) \
    F(create_response_from_buffer) F(add_response_header) F(queue_response) F(destroy_response)
/* clang-format on */

/* For the whole request and the whole response. libmicrohttpd's own timeout restarts with every byte. */
#define REQUEST_TIMEOUT (2 * SECOND)
#define RESPONSE_TIMEOUT (10 * SECOND)

enum {
    REQUEST_BYTES_MAX = 16384,
    ACTIVE_CLIENTS_MAX = 64, /* one more disconnects the oldest, so idle clients cannot block a scraper */
    CLIENTS_MAX = 2 * ACTIVE_CLIENTS_MAX,
};

struct http_client {
    struct MHD_Connection *connection; /* NULL if the slot is free */
    int fd;
    int64_t connected_at, deadline;
    bool is_disconnected;
};

struct server {
    const struct http_page *page;
    struct MHD_Daemon *daemon;
    struct MHD_Response *answer; /* shared by the requests of one round */
    struct http_client clients[CLIENTS_MAX];
};

static struct {
#define F(name) __typeof__(MHD_##name) *name; // NOLINT(bugprone-macro-parentheses)
    MHD_FUNCTIONS(F)
#undef F
} mhd;

typedef __typeof__(MHD_run(NULL)) mhd_result; /* an int before release 0.9.71, an enum since */

static volatile sig_atomic_t must_stop;

bool http_parse_address(const char *text, struct http_address *address, struct error *error)
{
    char host[64];
    const char *colon = strrchr(text, ':'), *digits = colon ? colon + 1 : text;
    size_t length = strlen(digits);
    if (length == 0 || length > 5 || strspn(digits, "0123456789") != length ||
        strtoul(digits, NULL, 10) > UINT16_MAX)
        return fail(error, "the address \"%.100s\" must end in a port up to 65535, as in 127.0.0.1:9395",
                    text);
    uint16_t port = htons((uint16_t)strtoul(digits, NULL, 10));
    str_format(host, sizeof host, "%.*s", colon ? (int)(colon - text) : 0, text);
    bool is_valid;
    if (host[0] == '[' && str_ends_with(host, "]")) {
        host[strlen(host) - 1] = '\0';
        *address = (struct http_address){.v6 = {.sin6_family = AF_INET6, .sin6_port = port},
                                         .size = sizeof address->v6};
        is_valid = inet_pton(AF_INET6, host + 1, &address->v6.sin6_addr) == 1;
    } else {
        bool is_local = !*host || strcmp(host, "localhost") == 0;
        *address = (struct http_address){.v4 = {.sin_family = AF_INET, .sin_port = port},
                                         .size = sizeof address->v4};
        is_valid = inet_pton(AF_INET, is_local ? "127.0.0.1" : host, &address->v4.sin_addr) == 1;
    }
    return is_valid ||
           fail(error,
                "the address \"%.100s\" must start with an IP address, as in 127.0.0.1:9395 or [::1]:9395",
                text);
}

struct address_text {
    char text[INET6_ADDRSTRLEN + sizeof "[]:65535"];
};

static struct address_text address_text(const struct http_address *address)
{
    char host[INET6_ADDRSTRLEN];
    struct address_text result;
    if (address->any.sa_family == AF_INET6)
        str_format(result.text, sizeof result.text, "[%s]:%u",
                   inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof host),
                   ntohs(address->v6.sin6_port));
    else
        str_format(result.text, sizeof result.text, "%s:%u",
                   inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof host), ntohs(address->v4.sin_port));
    return result;
}

static bool load_library(struct error *error)
{
    void *library = dlopen(MICROHTTPD_LIBRARY, RTLD_NOW);
    bool is_loaded = library != NULL;
#define F(name) is_loaded = is_loaded && (mhd.name = dlsym(library, "MHD_" #name)) != NULL;
    MHD_FUNCTIONS(F)
#undef F
    return is_loaded || fail(error,
                             "--listen needs libmicrohttpd (%s); install the package libmicrohttpd12 or "
                             "libmicrohttpd, or leave --listen out and write the text to a file",
                             dlerror());
}

/* Fills in the port, if it was 0. */
static int listen_on(struct http_address *address, struct error *error)
{
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(fd, &address->any, address->size) == 0 && listen(fd, SOMAXCONN) == 0 &&
        getsockname(fd, &address->any, &address->size) == 0)
        return fd;
    fail(error, "cannot listen on %s: %s", address_text(address).text, strerror(errno));
    file_close(fd);
    return -1;
}

static struct http_client *client_of(struct server *server, const void *connection)
{
    for (size_t i = 0; i < CLIENTS_MAX; i++)
        if (server->clients[i].connection == connection)
            return &server->clients[i];
    return NULL;
}

/* libmicrohttpd then sees the end of the stream, and closes the descriptor itself. */
static void disconnect(struct http_client *client)
{
    shutdown(client->fd, SHUT_RDWR);
    client->is_disconnected = true;
}

static void disconnect_oldest_if_full(struct server *server)
{
    struct http_client *oldest = NULL;
    size_t served = 0;
    for (struct http_client *client = server->clients; client < server->clients + CLIENTS_MAX; client++) {
        if (!client->connection || client->is_disconnected)
            continue;
        served++;
        if (!oldest || client->connected_at < oldest->connected_at)
            oldest = client;
    }
    if (served >= ACTIVE_CLIENTS_MAX)
        disconnect(oldest);
}

static void on_connection(void *context, struct MHD_Connection *connection, void **own_context,
                          enum MHD_ConnectionNotificationCode event)
{
    (void)own_context;
    bool is_new = event == MHD_CONNECTION_NOTIFY_STARTED;
    struct http_client *client = client_of(context, is_new ? NULL : connection);
    if (client && is_new) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        int fd = mhd.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        disconnect_oldest_if_full(context);
        *client = (struct http_client){connection, fd, now, now + REQUEST_TIMEOUT, false};
    } else if (client) {
        client->connection = NULL;
    }
}

static struct MHD_Response *new_response(const char *text, size_t size, const char *type)
{
    struct MHD_Response *response =
        mhd.create_response_from_buffer(size, (char *)text, MHD_RESPMEM_MUST_COPY);
    if (response) {
        mhd.add_response_header(response, "Content-Type", type);
        mhd.add_response_header(response, "X-Content-Type-Options", "nosniff");
        mhd.add_response_header(response, "Allow", "GET, HEAD");
        mhd.add_response_header(response, "Connection", "close");
    }
    return response;
}

static mhd_result refuse(struct MHD_Connection *connection, unsigned status, const char *text)
{
    struct MHD_Response *response = new_response(text, strlen(text), "text/plain");
    if (!response)
        return MHD_NO;
    mhd_result result = mhd.queue_response(connection, status, response);
    mhd.destroy_response(response);
    return result;
}

static struct MHD_Response *write_answer(const struct http_page *page)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    bool written = page->write(out, page->context) && !ferror(out);
    struct MHD_Response *response = fclose(out) == 0 && written ? new_response(text, size, page->type) : NULL;
    free(text);
    return response;
}

/* Called when the headers are in. Answering at once means that no body is ever read. */
static mhd_result answer(void *context, struct MHD_Connection *connection, const char *path,
                         const char *method, const char *version, const char *upload, size_t *upload_size,
                         void **request)
{
    (void)version, (void)upload, (void)upload_size, (void)request;
    struct server *server = context;
    char hint[64];
    str_format(hint, sizeof hint, "The only page is %s.\n", server->page->path);
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return refuse(connection, 405, "Only GET and HEAD are served.\n");
    if (strcmp(path, server->page->path) != 0)
        return refuse(connection, 404, hint);
    if (!server->answer && !(server->answer = write_answer(server->page)))
        return refuse(connection, 500, "There is no memory for the page.\n");
    struct http_client *client = client_of(server, connection);
    if (client)
        client->deadline = clock_ns(CLOCK_MONOTONIC) + RESPONSE_TIMEOUT;
    return mhd.queue_response(connection, 200, server->answer);
}

/* Disconnects the clients whose deadline had passed at that instant. Returns the time until the next one. */
static int64_t enforce_deadlines(struct server *server, int64_t instant)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC), wait = 3600 * SECOND;
    for (struct http_client *client = server->clients; client < server->clients + CLIENTS_MAX; client++) {
        if (!client->connection || client->is_disconnected)
            continue;
        if (client->deadline <= instant)
            disconnect(client);
        else if (client->deadline - now < wait)
            wait = client->deadline > now ? client->deadline - now : 0;
    }
    return wait;
}

static bool serve_round(struct server *server, const sigset_t *waiting_mask, struct error *error)
{
    /* Taken first, so that the time which the page takes to write counts against no client. */
    int64_t began_at = clock_ns(CLOCK_MONOTONIC);
    mhd.run(server->daemon);
    if (server->answer)
        mhd.destroy_response(server->answer);
    server->answer = NULL;
    int64_t wait = enforce_deadlines(server, began_at);

    fd_set sets[3];
    int highest = 0;
    unsigned long long milliseconds;
    memset(sets, 0, sizeof sets);
    if (mhd.get_fdset2(server->daemon, &sets[0], &sets[1], &sets[2], &highest, FD_SETSIZE) == MHD_NO)
        return fail(error, "libmicrohttpd cannot wait for its connections");
    if (mhd.get_timeout(server->daemon, &milliseconds) != MHD_NO &&
        milliseconds < (uint64_t)wait / MILLISECOND)
        wait = (int64_t)milliseconds * MILLISECOND;
    struct timespec pause = {wait / SECOND, wait % SECOND};
    return pselect(highest + 1, &sets[0], &sets[1], &sets[2], &pause, waiting_mask) >= 0 || errno == EINTR ||
           fail(error, "cannot wait for requests: %s", strerror(errno));
}

static void on_stop_signal(int number)
{
    must_stop = number;
}

/* With handlers, since PID 1 has no default actions. Returns the mask to wait with. */
static sigset_t catch_stop_signals(void)
{
    sigset_t stops, other;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigprocmask(SIG_BLOCK, &stops, &other);
    signal(SIGINT, on_stop_signal);
    signal(SIGTERM, on_stop_signal);
    signal(SIGPIPE, SIG_IGN);
    return other;
}

bool http_serve(const struct http_address *address, const struct http_page *page, struct error *error)
{
    struct server server = {.page = page};
    struct http_address bound = *address;
    int fd = load_library(error) ? listen_on(&bound, error) : -1;
    if (fd < 0)
        return false;
    sigset_t waiting_mask = catch_stop_signals();
    server.daemon = mhd.start_daemon(0, 0, NULL, NULL, answer, &server, MHD_OPTION_LISTEN_SOCKET, fd,
                                     MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)REQUEST_BYTES_MAX,
                                     MHD_OPTION_CONNECTION_LIMIT, (unsigned)CLIENTS_MAX,
                                     MHD_OPTION_NOTIFY_CONNECTION, on_connection, &server, MHD_OPTION_END);
    if (!server.daemon)
        return fail(error, "libmicrohttpd cannot serve on %s", address_text(&bound).text);
    log_msg("serving http://%s%s", address_text(&bound).text, page->path);
    bool ok = true;
    while (ok && !must_stop)
        ok = serve_round(&server, &waiting_mask, error);
    mhd.stop_daemon(server.daemon);
    return ok;
}
