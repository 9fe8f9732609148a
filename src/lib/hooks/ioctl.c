/* The ioctl hook, and the library's start. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#include "config/env.h"
#include "lib/compute/compute.h"
#include "lib/hami_sync.h"
#include "lib/hooks/exec_env.h"
#include "lib/hooks/hooks.h"
#include "lib/memory/frameworks.h"
#include "lib/memory/memory.h"
#include "lib/memory/profile.h"
#include "lib/runtime/state.h"
#include "nvidia/rm_ioctl.h"
#include "util/bypass.h"

atomic_bool is_bypassed;

static void find_next_ioctl(void)
{
    if (!__atomic_load_n(&next_ioctl, __ATOMIC_RELAXED))
        __atomic_store_n(&next_ioctl, next_dlsym(RTLD_NEXT, "ioctl"), __ATOMIC_RELAXED);
}

/* Another library's constructor may come first, so no limit relies on this one. It looks the next ioctl up
 * early only because doing so later would clear the program's dlerror. */
__attribute__((constructor)) static void start(void)
{
    int saved_errno = errno;
    find_next_ioctl();
    dlsym_hooks_init();
    exec_hooks_init();
    setuid_hooks_init();
    environment_remember();
    exec_env_init(next_ioctl);
    exec_env_visit_ledgers(profile_prepare, NULL);
    frameworks_start();
    profile_start();
    errno = saved_errno;
}

static void after_fork_in_child(void)
{
    session_after_fork();
    memory_after_fork();
    compute_after_fork();
    runtime_unlock();
}

static void take_charge(void)
{
    next_ioctl(-1, BYPASS_REQUEST, NULL);
    pthread_atfork(runtime_lock, runtime_unlock, after_fork_in_child);
}

static int serve(int fd, unsigned long number, void *argument)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    /* ioctl is no cancellation point, and ours must not be one either. */
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_once(&once, take_charge);
    struct request request;
    request_decode(&request, fd, number, argument);
    if (request.kind == REQUEST_OTHER)
        request_forward(&request);
    else
        runtime_dispatch(&request);
    if (request.kind != REQUEST_OTHER && session.is_open)
        mirror_start(fd);
    pthread_setcancelstate(cancel_state, NULL);
    errno = request.result < 0 ? request.error_number : saved_errno;
    return request.result;
}

EXPORT int ioctl(int fd, unsigned long number, ...)
{
    va_list arguments;
    va_start(arguments, number);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

    struct request query;
    if (request_decode_plain_query(&query, fd, number, argument) && !is_bypassed &&
        memory_can_repeat_answer(&query)) {
        /* Called from right here: after a system call, the way back through each frame is mispredicted. */
        query.result = next_ioctl(fd, number, argument);
        memory_repeat_answer(&query);
        return query.result;
    }
    find_next_ioctl();
    if (_IOC_TYPE(number) == DRIVER_IOCTL_TYPE && !is_bypassed)
        return serve(fd, number, argument);
    if (number != BYPASS_REQUEST || fd != -1)
        return next_ioctl(fd, number, argument);
    is_bypassed = true;
    next_ioctl(fd, number, argument);
    return 0;
}

/* gcc's ASan runtime aborts if it is not the first library, which a preload makes impossible. */
EXPORT const char *__asan_default_options(void);
EXPORT __attribute__((no_sanitize("address"))) const char *__asan_default_options(void)
{
#ifdef __SANITIZE_ADDRESS__ /* a sanitized library brings the runtime into shells, which leak by design */
    return "verify_asan_link_order=0:detect_leaks=0";
#else
    return "verify_asan_link_order=0";
#endif
}
