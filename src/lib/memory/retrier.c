/* The driver serves requests in their order of arrival. One that arrives while memory is being freed is
 * therefore ahead of any that is made afterwards, and on a full card it gets that memory. So the request that
 * is meant to get it is repeated on a second thread for as long as the free takes. */
#include <sched.h>

#include "lib/memory/reserve.h"

/* Returns whether it has succeeded. Attempts never overlap. */
static bool attempt_once(struct retrier *retrier)
{
    while (atomic_exchange(&retrier->is_attempting, true))
        sched_yield();
    retrier->has_succeeded = retrier->has_succeeded || retrier->attempt(retrier->context);
    bool has_succeeded = retrier->has_succeeded;
    retrier->is_attempting = false;
    return has_succeeded;
}

static void *repeat(void *argument)
{
    struct retrier *retrier = argument;
    for (retrier->is_running = true; !retrier->must_stop && !attempt_once(retrier);)
        sched_yield();
    return NULL;
}

void retrier_start(struct retrier *retrier, bool (*attempt)(void *context), void *context)
{
    *retrier = (struct retrier){.attempt = attempt, .context = context};
    if (runtime_create_thread(&retrier->thread, repeat, retrier) != 0)
        return;
    while (!retrier->is_running)
        sched_yield();
}

void retrier_finish(struct retrier *retrier)
{
    retrier->must_stop = true;
    attempt_once(retrier);
}

void retrier_join(struct retrier *retrier)
{
    if (retrier->is_running)
        pthread_join(retrier->thread, NULL);
}
