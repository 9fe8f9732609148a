/* Time, in nanoseconds. */
#pragma once
#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* CLOCK_MONOTONIC as it reads outside any time namespace. Use it for instants that processes share. */
int64_t clock_host_ns(void);
int64_t clock_namespace_offset(void); /* CLOCK_MONOTONIC minus clock_host_ns */

/* For poll: rounded up, and 0 once the CLOCK_MONOTONIC deadline has passed. */
static inline int milliseconds_until(int64_t deadline)
{
    int64_t left = deadline - clock_ns(CLOCK_MONOTONIC);
    return left > 0 ? (int)((left + MILLISECOND - 1) / MILLISECOND) : 0;
}

/* A signal may end the sleep early. */
static inline void sleep_ns(int64_t duration)
{
    struct timespec pause = {.tv_sec = duration / SECOND, .tv_nsec = duration % SECOND};
    nanosleep(&pause, NULL);
}
