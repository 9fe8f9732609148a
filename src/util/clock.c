#include "util/clock.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "util/file.h"

#define UNKNOWN INT64_MIN

/* The file has a line "monotonic SECONDS NANOSECONDS". It is missing before Linux 5.6. */
static int64_t read_namespace_offset(void)
{
    int saved_errno = errno;
    char text[128];
    char *at =
        file_read("/proc/self/timens_offsets", text, sizeof text) > 0 ? strstr(text, "monotonic") : NULL;
    int64_t offset = at ? strtoll(at + strlen("monotonic"), &at, 10) * SECOND : 0;
    offset += at ? strtoll(at, NULL, 10) : 0;
    errno = saved_errno;
    return offset;
}

int64_t clock_namespace_offset(void)
{
    static _Atomic int64_t offset = UNKNOWN;
    if (offset == UNKNOWN)
        offset = read_namespace_offset();
    return offset;
}

int64_t clock_host_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC) - clock_namespace_offset();
}
