/* Serves one page over HTTP. libmicrohttpd does the protocol, and is loaded only when it is needed. */
#pragma once
#include <netinet/in.h>
#include <stdio.h>

#include "util/error.h"

struct http_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
};

struct http_page {
    const char *path, *type;
    bool (*write)(FILE *out, void *context);
    void *context;
};

/* "IP:PORT" or "[IPv6]:PORT". Without a host, or with "localhost", it is the loopback. */
bool http_parse_address(const char *text, struct http_address *address, struct error *error);

/* Returns true after SIGINT or SIGTERM, and false if it cannot serve. */
bool http_serve(const struct http_address *address, const struct http_page *page, struct error *error);
