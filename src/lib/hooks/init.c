/* The library's constructor, and the list of its modules. */
#include <errno.h>

#include "config/embedded_defaults.h"
#include "config/env.h"
#include "hami/env.h"
#include "lib/compute/compute.h"
#include "lib/hooks/exec_env.h"
#include "lib/hooks/hooks.h"
#include "lib/memory/memory.h"
#include "lib/priority/priority.h"
#include "lib/suspend/suspend.h"
#include "nvidia/rm_ioctl.h"
#include "quota/container_start.h"

__asm__(".ident \"" VERSION_MARK GPUQUOTA_VERSION "\"");

extern const struct module hami_module;

const struct module *const modules[] = {&memory_module,  &compute_module, &priority_module,
                                        &suspend_module, &hami_module,    NULL};

/* This does only what cannot wait for the first request to the driver (lib/runtime/start.c), because every
 * process pays for it. Another library's constructor may run first, so no limit relies on it. */
__attribute__((constructor)) static void init(void)
{
    int saved_errno = errno;
    ioctl_hook_init();
    dlsym_hooks_init();
    exec_hooks_init();
    stderr_hooks_init();
    setuid_hooks_init();
    environment_remember(hami_is_variable);
    container_start_record();
    exec_env_init(next_ioctl);
    exec_env_visit_ledgers(profile_prepare, NULL);
    errno = saved_errno;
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
