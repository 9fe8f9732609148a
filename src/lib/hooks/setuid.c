/* A command under root's `run` that permanently becomes another user keeps its quota: just before the change,
 * that one user is added to the ledger's access control list. Safe after vfork. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "lib/hooks/exec_env.h"
#include "lib/hooks/hooks.h"
#include "quota/keeper_socket.h"

static __typeof__(setuid) *next_setuid;
static __typeof__(setreuid) *next_setreuid;
static __typeof__(setresuid) *next_setresuid;

void setuid_hooks_init(void)
{
    if (next_setresuid)
        return;
    next_setuid = next_dlsym(RTLD_NEXT, "setuid");
    next_setreuid = next_dlsym(RTLD_NEXT, "setreuid");
    next_setresuid = next_dlsym(RTLD_NEXT, "setresuid");
}

static void grant_access(const char *path, void *user)
{
    grant_ledger_access(path, *(const uid_t *)user);
}

/* A change of the effective user alone is temporary: sshd and sudo make one for their own checks. */
static void before_user_change(uid_t real, uid_t effective)
{
    int saved_errno = errno, cancel_state;
    setuid_hooks_init();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (real == effective && real != 0 && real != (uid_t)-1 && geteuid() == 0)
        exec_env_visit_ledgers(grant_access, &real);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
}

EXPORT int setuid(uid_t user)
{
    before_user_change(user, user);
    return next_setuid(user);
}

EXPORT int setreuid(uid_t real, uid_t effective)
{
    before_user_change(real, effective);
    return next_setreuid(real, effective);
}

EXPORT int setresuid(uid_t real, uid_t effective, uid_t saved)
{
    before_user_change(real, effective);
    return next_setresuid(real, effective, saved);
}
