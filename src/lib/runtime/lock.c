/* The runtime lock, and the one path that a forked child takes. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/runtime/private.h"

#ifndef MADV_WIPEONFORK /* Linux 4.14 */
#define MADV_WIPEONFORK 18
#endif

struct line {
    struct line *next;
    char text[1024];
};

unsigned fork_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct line *deferred_lines;

/* In a page that the kernel zeroes in a child, because _Fork and a raw clone run no handlers. */
static bool *is_same_process;

static void notice_fork(void)
{
    static bool without_page;
    if (!is_same_process) {
        void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        is_same_process = page != MAP_FAILED && madvise(page, 1, MADV_WIPEONFORK) == 0 ? page : &without_page;
    } else if (*is_same_process) {
        return;
    } else {
        fork_count++;
        FOR_EACH_MODULE (module)
            if ((*module)->after_fork)
                (*module)->after_fork();
    }
    *is_same_process = true;
}

void runtime_lock(void)
{
    pthread_mutex_lock(&lock);
    notice_fork();
    guard_multi_user_ledger();
}

bool runtime_trylock(void)
{
    if (pthread_mutex_trylock(&lock) != 0)
        return false;
    notice_fork();
    guard_multi_user_ledger();
    return true;
}

/* So that the sanitized tests find a path that lacks the lock. */
static void check_is_locked(void)
{
#ifdef __SANITIZE_ADDRESS__
    if (pthread_mutex_trylock(&lock) == 0)
        abort();
#endif
}

void runtime_unlock(void)
{
    check_is_locked();
    struct line *line = deferred_lines;
    deferred_lines = NULL;
    pthread_mutex_unlock(&lock);
    for (struct line *next; line; line = next) {
        next = line->next;
        log_msg("%s", line->text);
        free(line);
    }
}

void runtime_log(const char *format, ...)
{
    check_is_locked();
    struct line **end = &deferred_lines;
    while (*end)
        end = &(*end)->next;
    if (!(*end = calloc(1, sizeof **end)))
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf((*end)->text, sizeof(*end)->text, format, arguments);
    va_end(arguments);
}

/* Threads that start together may each register the handlers, so only the outermost pair acts. */
static THREAD_LOCAL unsigned fork_depth;

static void before_fork(void)
{
    if (fork_depth++ == 0)
        runtime_lock();
}

static void after_fork_in_parent(void)
{
    if (--fork_depth == 0)
        runtime_unlock();
}

static void after_fork_in_child(void)
{
    if (--fork_depth > 0)
        return;
    *is_same_process = false;
    notice_fork();
    runtime_unlock();
}

void lock_init(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
