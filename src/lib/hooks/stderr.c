/* Notes when the program redirects stderr. The kernel's state cannot tell that from a data file which was
 * opened while descriptor 2 was free, and our messages must go to the first and never to the second. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "lib/hooks/hooks.h"
#include "util/file.h"

#define FUNCTIONS(X) X(dup) X(dup2) X(dup3) X(freopen) X(freopen64)

#define POINTER(name) static __typeof__(name) *next_##name;
FUNCTIONS(POINTER)

/* Each hook calls this too, because another library's constructor may run before ours. */
void stderr_hooks_init(void)
{
    static atomic_bool has_found;
    if (has_found)
        return;
    int saved_errno = errno;
#define FIND(name) next_##name = next_dlsym(RTLD_NEXT, #name);
    FUNCTIONS(FIND)
    if (!next_freopen64) { /* musl */
        dlerror();
        next_freopen64 = next_freopen;
    }
    log_accept_stderr(0);
    has_found = true;
    errno = saved_errno;
}

/* Returns the file that stderr is before the call, if the call replaces it. */
static uint64_t before_call(int target)
{
    stderr_hooks_init();
    int saved_errno = errno;
    uint64_t previous = target == STDERR_FILENO ? file_identity(target) : 0;
    errno = saved_errno;
    return previous;
}

static int after_call(int fd, uint64_t previous)
{
    if (fd == STDERR_FILENO)
        log_accept_stderr(previous);
    return fd;
}

EXPORT int dup(int fd)
{
    uint64_t previous = before_call(-1);
    return after_call(next_dup(fd), previous);
}

EXPORT int dup2(int fd, int target)
{
    uint64_t previous = before_call(target);
    return after_call(next_dup2(fd, target), previous);
}

EXPORT int dup3(int fd, int target, int flags)
{
    uint64_t previous = before_call(target);
    return after_call(next_dup3(fd, target, flags), previous);
}

static FILE *after_freopen(FILE *stream)
{
    if (stream && stream == stderr)
        after_call(fileno(stream), 0);
    return stream;
}

EXPORT FILE *freopen(const char *path, const char *mode, FILE *stream)
{
    stderr_hooks_init();
    return after_freopen(next_freopen(path, mode, stream));
}

EXPORT FILE *freopen64(const char *path, const char *mode, FILE *stream)
{
    stderr_hooks_init();
    return after_freopen(next_freopen64(path, mode, stream));
}
