/* The driver beneath the library while a trace is replayed: it hands each request to the replayer. */
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

EXPORT int (*replay_answer)(int fd, unsigned long request, void *argument);

EXPORT int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (replay_answer && _IOC_TYPE(request) == 'F')
        return replay_answer(fd, request, argument);
    return (int)syscall(SYS_ioctl, fd, request, argument);
}
