/* Starts the observers that serve `explain`, `run --report` and `run --profile`. */
#include <errno.h>

#include "memory/frameworks.h"
#include "memory/profile.h"

__attribute__((constructor)) static void start_observers(void)
{
    int saved_errno = errno;
    frameworks_start();
    profile_start();
    errno = saved_errno;
}
