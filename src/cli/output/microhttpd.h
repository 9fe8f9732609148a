/* The little of libmicrohttpd's ABI (soname 12) that gpuquota uses, declared here so that it
 * builds without. */
#pragma once
#include <stddef.h>
#include <sys/select.h>

#define MICROHTTPD_LIBRARY "libmicrohttpd.so.12"

enum {
    MHD_NO = 0,
    MHD_OPTION_END = 0,
    MHD_OPTION_CONNECTION_MEMORY_LIMIT = 1,
    MHD_OPTION_CONNECTION_LIMIT = 2,
    MHD_OPTION_LISTEN_SOCKET = 12,
    MHD_OPTION_NOTIFY_CONNECTION = 27,
    MHD_CONNECTION_NOTIFY_STARTED = 0,
    MHD_CONNECTION_INFO_CONNECTION_FD = 6,
    MHD_RESPMEM_MUST_COPY = 2,
};

typedef int mhd_handler(void *context, void *connection, const char *path, const char *method,
                        const char *version, const char *upload, size_t *upload_size, void **request);

/* The daemon, its connections and responses are all opaque. */
#define MHD_FUNCTIONS(F)                                                                            \
    F(void *, start_daemon, (unsigned, unsigned short, void *, void *, mhd_handler *, void *, ...)) \
    F(void, stop_daemon, (void *))                                                                  \
    F(int, get_fdset, (void *, fd_set *, fd_set *, fd_set *, int *))                                \
    F(int, get_timeout, (void *, unsigned long long *))                                             \
    F(int, run, (void *))                                                                           \
    F(const int *, get_connection_info, (void *, int, ...))                                         \
    F(void *, create_response_from_buffer, (size_t, const void *, int))                             \
    F(int, add_response_header, (void *, const char *, const char *))                               \
    F(int, queue_response, (void *, unsigned, void *))                                              \
    F(void, destroy_response, (void *))

struct microhttpd {
#define F(result, name, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    MHD_FUNCTIONS(F)
#undef F
};
