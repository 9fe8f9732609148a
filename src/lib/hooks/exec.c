/* The hooks that start programs, which put back what lib/hooks/exec_env.h hands down. libc's own calls
 * between these functions pass no hook, so each needs its own. Only system and popen allocate. */
#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/hooks/exec_env.h"
#include "lib/hooks/hooks.h"

#ifndef SYS_execveat /* older than the kernel in glibc 2.17 */
#ifdef __x86_64__
#define SYS_execveat 322
#else
#define SYS_execveat 281
#endif
#endif

#define FUNCTIONS(X) \
    X(execve) X(execv) X(execvp) X(execvpe) X(fexecve) X(posix_spawn) X(posix_spawnp) X(system) X(popen)

enum {
    MOST_ON_THE_STACK = 8192
};

#define POINTER(name) static __typeof__(name) *next_##name;
FUNCTIONS(POINTER)
static int (*next_execveat)(int, const char *, char *const *, char *const *, int);

/* At start-up, since dlsym is not safe where exec is. Again in each hook for another
 * library's constructor. */
void exec_hooks_init(void)
{
    static atomic_bool has_found;
    if (has_found)
        return;
    int saved_errno = errno;
    next_execveat = next_dlsym(RTLD_NEXT, "execveat");
    if (!next_execveat)
        dlerror();
#define FIND(name) next_##name = next_dlsym(RTLD_NEXT, #name);
    FUNCTIONS(FIND)
    has_found = true;
    errno = saved_errno;
}

static size_t room_for(char *const *environment)
{
    exec_hooks_init();
    return is_bypassed ? 0 : exec_env_size(environment);
}

/* An exec that succeeds after vfork leaves the mapping in the parent; only huge environments pay that. */
static void *map_room(size_t size)
{
    void *room = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return room == MAP_FAILED ? NULL : room;
}

/* Returns the call's result, with `mended` standing for the environment. */
#define RETURN_WITH_MENDED(environment, call, failure)                         \
    size_t size = room_for(environment);                                       \
    char *const *mended = (environment);                                       \
    void *room = size > MOST_ON_THE_STACK ? map_room(size) : alloca(size + 1); \
    if (!room)                                                                 \
        return failure;                                                        \
    if (size)                                                                  \
        mended = exec_env_restore(mended, room);                                  \
    int result = (call);                                                       \
    if (size > MOST_ON_THE_STACK)                                              \
        munmap(room, size);                                                    \
    return result

EXPORT int execve(const char *path, char *const argv[], char *const envp[])
{
    RETURN_WITH_MENDED(envp, next_execve(path, argv, mended), -1);
}

EXPORT int execvpe(const char *file, char *const argv[], char *const envp[])
{
    RETURN_WITH_MENDED(envp, next_execvpe(file, argv, mended), -1);
}

EXPORT int fexecve(int fd, char *const argv[], char *const envp[])
{
    RETURN_WITH_MENDED(envp, next_fexecve(fd, argv, mended), -1);
}

EXPORT int execveat(int fd, const char *path, char *const argv[], char *const envp[], int flags);
int execveat(int fd, const char *path, char *const argv[], char *const envp[], int flags)
{
    RETURN_WITH_MENDED(envp,
                       next_execveat ? next_execveat(fd, path, argv, mended, flags)
                                     : (int)syscall(SYS_execveat, fd, path, argv, mended, flags),
                       -1);
}

EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])
{
    RETURN_WITH_MENDED(envp, next_posix_spawn(pid, path, actions, attributes, argv, mended), ENOMEM);
}

EXPORT int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])
{
    RETURN_WITH_MENDED(envp, next_posix_spawnp(pid, file, actions, attributes, argv, mended), ENOMEM);
}

EXPORT int execv(const char *path, char *const argv[])
{
    return room_for(environ) ? execve(path, argv, environ) : next_execv(path, argv);
}

EXPORT int execvp(const char *file, char *const argv[])
{
    return room_for(environ) ? execvpe(file, argv, environ) : next_execvp(file, argv);
}

enum list_form {
    LIST_WITH_PATH,
    LIST_WITH_SEARCH,
    LIST_WITH_ENVIRONMENT,
};

static int exec_list(enum list_form form, const char *file, const char *first, va_list *rest)
{
    size_t count = 1;
    va_list counted;
    va_copy(counted, *rest);
    for (const char *word = first; word; count++)
        word = va_arg(counted, const char *);
    va_end(counted);

    char **argv = alloca(count * sizeof *argv);
    argv[0] = (char *)first;
    for (size_t i = 1; i < count; i++)
        argv[i] = va_arg(*rest, char *);
    if (form == LIST_WITH_ENVIRONMENT)
        return execve(file, argv, va_arg(*rest, char *const *));
    return form == LIST_WITH_SEARCH ? execvp(file, argv) : execv(file, argv);
}

#define DEFINE_LIST_FORM(name, form)                          \
    EXPORT int name(const char *file, const char *first, ...) \
    {                                                         \
        va_list rest;                                         \
        va_start(rest, first);                                \
        int result = exec_list(form, file, first, &rest);     \
        va_end(rest);                                         \
        return result;                                        \
    }
DEFINE_LIST_FORM(execl, LIST_WITH_PATH)
DEFINE_LIST_FORM(execlp, LIST_WITH_SEARCH)
DEFINE_LIST_FORM(execle, LIST_WITH_ENVIRONMENT)

static void put_quoted(FILE *out, const char *word)
{
    fputc('\'', out);
    for (; *word; word++)
        if (*word == '\'')
            fputs("'\\''", out);
        else
            fputc(*word, out);
    fputc('\'', out);
}

static bool is_in_environ(const char *entry)
{
    char **known = environ;
    while (known && *known && *known != entry)
        known++;
    return known && *known;
}

/* system and popen take environ, which other threads may be reading. So the shell mends its own environment,
 * and starts again to have the library itself. NULL without memory. */
static char *mending_command(const char *command, size_t room_size)
{
    char *text = NULL;
    size_t length;
    void *room = malloc(room_size);
    FILE *out = room ? open_memstream(&text, &length) : NULL;
    if (out) {
        for (char **entry = exec_env_restore(environ, room); *entry; entry++)
            if (!is_in_environ(*entry)) {
                fputs("export ", out);
                put_quoted(out, *entry);
                fputs("; ", out);
            }
        fputs("exec /bin/sh -c ", out);
        put_quoted(out, command);
        fputs(" sh", out);
        fclose(out);
    }
    free(room);
    return text;
}

EXPORT int system(const char *command)
{
    size_t size = room_for(environ);
    if (!size || !command)
        return next_system(command);
    char *mending = mending_command(command, size);
    int status = mending ? next_system(mending) : -1;
    free(mending);
    return status;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    size_t size = room_for(environ);
    if (!size)
        return next_popen(command, mode);
    char *mending = mending_command(command, size);
    FILE *pipe = mending ? next_popen(mending, mode) : NULL;
    free(mending);
    return pipe;
}
