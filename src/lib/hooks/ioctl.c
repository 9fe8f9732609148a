/* The ioctl hook: every request to the kernel driver passes here. */
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#include "lib/hooks/hooks.h"
#include "lib/memory/memory.h"
#include "nvidia/rm_ioctl.h"
#include "util/bypass.h"

atomic_bool is_bypassed;

/* Called early only because a later dlsym would clear the program's dlerror. */
void ioctl_hook_init(void)
{
    if (!__atomic_load_n(&next_ioctl, __ATOMIC_RELAXED))
        __atomic_store_n(&next_ioctl, next_dlsym(RTLD_NEXT, "ioctl"), __ATOMIC_RELAXED);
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
    ioctl_hook_init();
    if ((_IOC_TYPE(number) == DRIVER_IOCTL_TYPE || (number < UVM_REQUESTS && memory_may_be_reserved)) &&
        !is_bypassed)
        return runtime_dispatch(fd, number, argument);
    if (number != BYPASS_REQUEST || fd != -1)
        return next_ioctl(fd, number, argument);
    is_bypassed = true;
    next_ioctl(fd, number, argument);
    return 0;
}
