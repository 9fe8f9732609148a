#include "util/error.h"

#include <errno.h>
#include <locale.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "util/str.h"

bool fail(struct error *error, const char *format, ...)
{
    int saved_errno = errno;
    struct error fresh;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.text, sizeof fresh.text, format, arguments);
    va_end(arguments);
    *error = fresh;
    errno = saved_errno;
    return false;
}

const char *errno_text(int number)
{
    /* Both glibc and musl return a static object for this locale, so the call cannot fail or leak. */
    return strerror_l(number, newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

/* A write to a pipe without a reader would end the host with SIGPIPE. */
static bool stderr_has_reader(void)
{
    struct pollfd probe = {.fd = STDERR_FILENO, .events = POLLOUT};
    return poll(&probe, 1, 0) <= 0 || !(probe.revents & (POLLERR | POLLHUP | POLLNVAL));
}

void log_msg(const char *format, ...)
{
    int saved_errno = errno;
    char line[1024] = "gpuquota: ";
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);
    str_sanitize(line);
    length = strlen(line);
    line[length++] = '\n';
    while (stderr_has_reader() && write(STDERR_FILENO, line, length) < 0 && errno == EINTR) {
    }
    errno = saved_errno;
}
