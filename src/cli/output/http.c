#include "cli/output/http.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/output/microhttpd.h"
#include "util/clock.h"
#include "util/str.h"

/* For the whole request and the whole answer. The library's own timeout starts again with every byte. */
#define TIME_TO_ASK (2 * SECOND)
#define TIME_TO_READ (10 * SECOND)

enum {
    LARGEST_REQUEST = 16384,
    CLIENTS_SERVED = 64, /* one more pushes the oldest out, so idlers cannot keep a scraper waiting */
    CLIENTS_MOST = 2 * CLIENTS_SERVED,
};

struct client {
    void *connection; /* NULL if the slot is free */
    int fd;
    int64_t came_at, deadline;
    bool is_cut_off;
};

struct server {
    const struct http_page *page;
    void *daemon;
    void *answer; /* shared by the requests of one round */
    struct client clients[CLIENTS_MOST];
};

static struct microhttpd mhd;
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
    bool is_understood;
    if (host[0] == '[' && str_ends_with(host, "]")) {
        host[strlen(host) - 1] = '\0';
        *address = (struct http_address){.v6 = {.sin6_family = AF_INET6, .sin6_port = port},
                                         .size = sizeof address->v6};
        is_understood = inet_pton(AF_INET6, host + 1, &address->v6.sin6_addr) == 1;
    } else {
        bool is_local = !*host || strcmp(host, "localhost") == 0;
        *address = (struct http_address){.v4 = {.sin_family = AF_INET, .sin_port = port},
                                         .size = sizeof address->v4};
        is_understood = inet_pton(AF_INET, is_local ? "127.0.0.1" : host, &address->v4.sin_addr) == 1;
    }
    return is_understood ||
           fail(error,
                "the address \"%.100s\" must start with an IP address, as in 127.0.0.1:9395 or [::1]:9395",
                text);
}

static struct error address_text(const struct http_address *address)
{
    char host[INET6_ADDRSTRLEN];
    struct error result;
    if (address->any.sa_family == AF_INET6)
        fail(&result, "[%s]:%u", inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof host),
             ntohs(address->v6.sin6_port));
    else
        fail(&result, "%s:%u", inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof host),
             ntohs(address->v4.sin_port));
    return result;
}

static bool load_library(struct error *error)
{
    void *library = dlopen(MICROHTTPD_LIBRARY, RTLD_NOW);
    bool is_whole = library != NULL;
#define F(result, name, parameters) is_whole = is_whole && (mhd.name = dlsym(library, "MHD_" #name)) != NULL;
    MHD_FUNCTIONS(F)
#undef F
    return is_whole || fail(error,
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
    if (fd >= 0)
        close(fd);
    return -1;
}

static struct client *client_of(struct server *server, const void *connection)
{
    for (size_t i = 0; i < CLIENTS_MOST; i++)
        if (server->clients[i].connection == connection)
            return &server->clients[i];
    return NULL;
}

/* The library then sees the end of the stream, and closes the descriptor itself. */
static void cut_off(struct client *client)
{
    shutdown(client->fd, SHUT_RDWR);
    client->is_cut_off = true;
}

static void make_room(struct server *server)
{
    struct client *oldest = NULL;
    size_t served = 0;
    for (struct client *client = server->clients; client < server->clients + CLIENTS_MOST; client++) {
        if (!client->connection || client->is_cut_off)
            continue;
        served++;
        if (!oldest || client->came_at < oldest->came_at)
            oldest = client;
    }
    if (served >= CLIENTS_SERVED)
        cut_off(oldest);
}

static void note_connection(void *context, void *connection, void **own_context, int event)
{
    (void)own_context;
    bool has_come = event == MHD_CONNECTION_NOTIFY_STARTED;
    struct client *client = client_of(context, has_come ? NULL : connection);
    if (client && has_come) {
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        int fd = *mhd.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
        make_room(context);
        *client = (struct client){connection, fd, now, now + TIME_TO_ASK, false};
    } else if (client) {
        client->connection = NULL;
    }
}

static void *new_response(const char *text, size_t size, const char *type)
{
    void *response = mhd.create_response_from_buffer(size, text, MHD_RESPMEM_MUST_COPY);
    if (response) {
        mhd.add_response_header(response, "Content-Type", type);
        mhd.add_response_header(response, "X-Content-Type-Options", "nosniff");
        mhd.add_response_header(response, "Allow", "GET, HEAD");
        mhd.add_response_header(response, "Connection", "close");
    }
    return response;
}

static int refuse(void *connection, unsigned status, const char *text)
{
    void *response = new_response(text, strlen(text), "text/plain");
    if (!response)
        return MHD_NO;
    int result = mhd.queue_response(connection, status, response);
    mhd.destroy_response(response);
    return result;
}

static void *write_answer(const struct http_page *page)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    bool written = page->write(out, page->context) && !ferror(out);
    void *response = fclose(out) == 0 && written ? new_response(text, size, page->type) : NULL;
    free(text);
    return response;
}

/* Called when the headers are in. Answering at once means that no body is ever read. */
static int answer(void *context, void *connection, const char *path, const char *method, const char *version,
                  const char *upload, size_t *upload_size, void **request)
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
    struct client *client = client_of(server, connection);
    if (client)
        client->deadline = clock_ns(CLOCK_MONOTONIC) + TIME_TO_READ;
    return mhd.queue_response(connection, 200, server->answer);
}

/* Cuts off those whose time was up at that instant. Returns how long the next one has. */
static int64_t enforce_deadlines(struct server *server, int64_t instant)
{
    int64_t now = clock_ns(CLOCK_MONOTONIC), wait = 3600 * SECOND;
    for (struct client *client = server->clients; client < server->clients + CLIENTS_MOST; client++) {
        if (!client->connection || client->is_cut_off)
            continue;
        if (client->deadline <= instant)
            cut_off(client);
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
    if (mhd.get_fdset(server->daemon, &sets[0], &sets[1], &sets[2], &highest) == MHD_NO)
        return fail(error, "libmicrohttpd cannot wait for its connections");
    if (mhd.get_timeout(server->daemon, &milliseconds) != MHD_NO &&
        milliseconds < (uint64_t)wait / MILLISECOND)
        wait = (int64_t)milliseconds * MILLISECOND;
    struct timespec pause = {wait / SECOND, wait % SECOND};
    return pselect(highest + 1, &sets[0], &sets[1], &sets[2], &pause, waiting_mask) >= 0 || errno == EINTR ||
           fail(error, "cannot wait for requests: %s", strerror(errno));
}

static void note_stop(int number)
{
    must_stop = number;
}

/* With handlers, since PID 1 has no default actions. Returns the mask to wait with. */
static sigset_t catch_stop_signals(void)
{
    sigset_t stops, others;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigprocmask(SIG_BLOCK, &stops, &others);
    signal(SIGINT, note_stop);
    signal(SIGTERM, note_stop);
    signal(SIGPIPE, SIG_IGN);
    return others;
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
                                     MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)LARGEST_REQUEST,
                                     MHD_OPTION_CONNECTION_LIMIT, (unsigned)CLIENTS_MOST,
                                     MHD_OPTION_NOTIFY_CONNECTION, note_connection, &server, MHD_OPTION_END);
    if (!server.daemon)
        return fail(error, "libmicrohttpd cannot serve on %s", address_text(&bound).text);
    log_msg("serving http://%s%s", address_text(&bound).text, page->path);
    bool is_well = true;
    while (is_well && !must_stop)
        is_well = serve_round(&server, &waiting_mask, error);
    mhd.stop_daemon(server.daemon);
    return is_well;
}
