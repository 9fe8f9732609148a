/* A preload that counts F_GETLK calls. Each walks the kernel's list of locks on the file. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>

#define EXPORT __attribute__((visibility("default")))

EXPORT long lock_tests;

EXPORT int fcntl(int fd, int command, ...)
{
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    lock_tests += command == F_GETLK;
    return ((__typeof__(fcntl) *)dlsym(RTLD_NEXT, "fcntl"))(fd, command, argument);
}
