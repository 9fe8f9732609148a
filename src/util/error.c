#include "util/error.h"

#include <errno.h>
#include <locale.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/file.h"
#include "util/math.h"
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

static atomic_bool checks_stderr;
static _Atomic uint64_t stderr_files[2];

void log_accept_stderr(uint64_t previous)
{
    stderr_files[stderr_files[0] == previous] = file_identity(STDERR_FILENO);
    checks_stderr = true;
}

static bool is_really_stderr(void)
{
    uint64_t file = file_identity(STDERR_FILENO);
    return !checks_stderr || file == stderr_files[0] || file == stderr_files[1] ||
           file == file_identity(STDOUT_FILENO) || isatty(STDERR_FILENO);
}

/* SIGPIPE or SIGXFSZ would kill the program. */
static bool write_raises_signal(void)
{
    struct pollfd probe = {.fd = STDERR_FILENO, .events = POLLOUT};
    struct rlimit limit;
    struct stat status;
    return (poll(&probe, 1, 0) > 0 && probe.revents & (POLLERR | POLLHUP)) ||
           (getrlimit(RLIMIT_FSIZE, &limit) == 0 && fstat(STDERR_FILENO, &status) == 0 &&
            S_ISREG(status.st_mode) &&
            (rlim_t)max_i64(status.st_size, lseek(STDERR_FILENO, 0, SEEK_CUR)) >= limit.rlim_cur);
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
    while (is_really_stderr() && !write_raises_signal() && write(STDERR_FILENO, line, length) < 0 &&
           errno == EINTR) {
    }
    errno = saved_errno;
}
