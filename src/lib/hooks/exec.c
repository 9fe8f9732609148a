/* Hooks the functions that start programs, to restore the environment as exec_env.h describes. Calls between
 * these functions inside libc bypass our hooks, so each needs its own. Only system and popen allocate. */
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
#include "util/error.h"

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
    STACK_BUFFER_MAX = 8192
};

#define POINTER(name) static __typeof__(name) *next_##name;
FUNCTIONS(POINTER)
static int (*next_execveat)(int, const char *, char *const *, char *const *, int);

/* Each hook calls this too, because another library's constructor may run before ours. */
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

static size_t size_needed(char *const *environment)
{
    exec_hooks_init();
    if (is_bypassed)
        return 0;
    exec_env_check_preload();
    return exec_env_size(environment);
}

/* An exec that succeeds after vfork leaves the mapping in the parent; only huge environments pay that. */
static void *map_buffer(size_t size)
{
    void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return buffer == MAP_FAILED ? NULL : buffer;
}

/* Returns the call's result, with `restored` naming the restored environment. */
#define RETURN_WITH_RESTORED(environment, call, failure)                          \
    size_t size = size_needed(environment);                                       \
    char *const *restored = (environment);                                        \
    void *buffer = size > STACK_BUFFER_MAX ? map_buffer(size) : alloca(size + 1); \
    if (!buffer)                                                                  \
        return failure;                                                           \
    if (size)                                                                     \
        restored = exec_env_restore(restored, buffer);                            \
    int result = (call);                                                          \
    if (size > STACK_BUFFER_MAX)                                                  \
        munmap(buffer, size);                                                     \
    return result

EXPORT int execve(const char *path, char *const argv[], char *const envp[])
{
    RETURN_WITH_RESTORED(envp, next_execve(path, argv, restored), -1);
}

EXPORT int execvpe(const char *file, char *const argv[], char *const envp[])
{
    RETURN_WITH_RESTORED(envp, next_execvpe(file, argv, restored), -1);
}

EXPORT int fexecve(int fd, char *const argv[], char *const envp[])
{
    RETURN_WITH_RESTORED(envp, next_fexecve(fd, argv, restored), -1);
}

EXPORT int execveat(int fd, const char *path, char *const argv[], char *const envp[], int flags);
int execveat(int fd, const char *path, char *const argv[], char *const envp[], int flags)
{
    RETURN_WITH_RESTORED(envp,
                         next_execveat ? next_execveat(fd, path, argv, restored, flags)
                                       : (int)syscall(SYS_execveat, fd, path, argv, restored, flags),
                         -1);
}

EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])
{
    RETURN_WITH_RESTORED(envp, next_posix_spawn(pid, path, actions, attributes, argv, restored), ENOMEM);
}

EXPORT int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const argv[], char *const envp[])
{
    RETURN_WITH_RESTORED(envp, next_posix_spawnp(pid, file, actions, attributes, argv, restored), ENOMEM);
}

EXPORT int execv(const char *path, char *const argv[])
{
    return size_needed(environ) ? execve(path, argv, environ) : next_execv(path, argv);
}

EXPORT int execvp(const char *file, char *const argv[])
{
    return size_needed(environ) ? execvpe(file, argv, environ) : next_execvp(file, argv);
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

/* system and popen take environ, which other threads may be reading. So the shell restores its own
 * environment, and executes itself again to load the library. Returns NULL if out of memory. */
static char *write_command(const char *command, size_t size, bool executes_again)
{
    char *text = NULL;
    size_t length;
    void *buffer = malloc(size);
    FILE *out = buffer ? open_memstream(&text, &length) : NULL;
    if (out) {
        for (char **entry = exec_env_restore(environ, buffer); *entry; entry++)
            if (!is_in_environ(*entry)) {
                fputs("export ", out);
                put_quoted(out, *entry);
                fputs("; ", out);
            }
        if (executes_again) {
            fputs("exec /bin/sh -c ", out);
            put_quoted(out, command);
            fputs(" sh", out);
        } else {
            fputs(command, out);
        }
        fclose(out);
    }
    free(buffer);
    return text;
}

/* Quoting can make a command longer than an argument may be. It then runs in the first shell, which lacks the
 * library but passes it on. */
static char *wrap_command(const char *command, size_t size)
{
    size_t argument_max = 32 * (size_t)getpagesize(); /* the kernel's MAX_ARG_STRLEN */
    char *text = write_command(command, size, true);
    if (!text || strlen(text) < argument_max)
        return text;
    free(text);
    text = write_command(command, size, false);
    if (text && strlen(text) >= argument_max && strlen(command) < argument_max)
        log_msg("a shell command of %zu bytes cannot start, because it leaves no room to restore the quota's "
                "variables",
                strlen(command));
    return text;
}

EXPORT int system(const char *command)
{
    size_t size = size_needed(environ);
    if (!size || !command)
        return next_system(command);
    char *wrapped = wrap_command(command, size);
    int status = wrapped ? next_system(wrapped) : -1;
    free(wrapped);
    return status;
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    size_t size = size_needed(environ);
    if (!size)
        return next_popen(command, mode);
    char *wrapped = wrap_command(command, size);
    FILE *pipe = wrapped ? next_popen(wrapped, mode) : NULL;
    free(wrapped);
    return pipe;
}
