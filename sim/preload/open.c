/* Opening the driver's files, and ioctl on them. */
#include "next.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <unistd.h>

#ifndef O_TMPFILE
#define O_TMPFILE (020000000 | O_DIRECTORY)
#endif

EXPORT int __open_2(const char *path, int flags);
EXPORT int __open64_2(const char *path, int flags);
EXPORT int __openat_2(int folder, const char *path, int flags);
EXPORT int __openat64_2(int folder, const char *path, int flags);

/* Read locks need a readable descriptor, and a device is neither made nor emptied by opening it. */
static int open_substitute(const char *path, int flags)
{
    flags &= ~(O_CREAT | O_TRUNC);
    if ((flags & O_ACCMODE) == O_WRONLY)
        flags = (flags & ~O_ACCMODE) | O_RDWR;
    int fd = NEXT(open)(path, flags);
    int node = fd < 0 ? NODE_NONE : gpusim_node_of_fd(fd), saved = errno;
    if (node != NODE_NONE)
        gpusim_opened(fd, node);
    errno = saved;
    return fd;
}

#define OPEN_OR(otherwise)                                  \
    char buffer[PATH_MAX];                                  \
    const char *substitute = gpusim_redirect(path, buffer); \
    return substitute != path ? open_substitute(substitute, flags) : (otherwise)

#define READ_MODE()                                            \
    mode_t mode = 0;                                           \
    if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) { \
        va_list rest;                                          \
        va_start(rest, flags);                                 \
        mode = va_arg(rest, mode_t);                           \
        va_end(rest);                                          \
    }

#define DEFINE_OPENS(open, openat, fopen)                                                \
    EXPORT int open(const char *path, int flags, ...)                                    \
    {                                                                                    \
        READ_MODE()                                                                      \
        OPEN_OR(NEXT(open)(path, flags, mode));                                          \
    }                                                                                    \
    EXPORT int openat(int folder, const char *path, int flags, ...)                      \
    {                                                                                    \
        READ_MODE()                                                                      \
        OPEN_OR(NEXT(openat)(folder, path, flags, mode));                                \
    }                                                                                    \
    EXPORT int __##open##_2(const char *path, int flags)                                 \
    {                                                                                    \
        OPEN_OR(NEXT(__##open##_2)(path, flags));                                        \
    }                                                                                    \
    EXPORT int __##openat##_2(int folder, const char *path, int flags)                   \
    {                                                                                    \
        OPEN_OR(NEXT(__##openat##_2)(folder, path, flags));                              \
    }                                                                                    \
    EXPORT FILE *(fopen)(const char *path, const char *mode)                             \
    {                                                                                    \
        char buffer[PATH_MAX];                                                           \
        return NEXT(fopen)(mode[0] == 'r' ? gpusim_redirect(path, buffer) : path, mode); \
    }

DEFINE_OPENS(open, openat, fopen)
DEFINE_OPENS(open64, openat64, fopen64)

/* Linux serves these itself, whatever the file. */
static bool is_generic(unsigned long request)
{
    return request == FIOCLEX || request == FIONCLEX || request == FIONBIO || request == FIOASYNC;
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int node = is_generic(request) ? NODE_NONE : gpusim_node_of_fd(fd);
    if (node == NODE_NONE)
        return NEXT(ioctl)(fd, request, argument);
    return gpusim_ioctl(fd, node, (uint32_t)request, argument);
}
