/* Tells steady growth of a process's memory, which suggests a leak, from start-up and from a sudden rise. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GROWTH_SAMPLES = 64
};

struct growth_sample {
    int64_t at;
    uint64_t bytes;
    uint32_t launches; /* a count that rises if any kernel was launched since the last sample */
};

/* The times at which the use reached a new high, thinned out as they add up. A zeroed one is empty. */
struct growth {
    uint64_t high, last_steps[2];
    size_t equal_steps; /* how many in a row were as large as the last but one */
    int64_t interval;
    size_t count;
    struct growth_sample samples[GROWTH_SAMPLES];
};

/* After each allocation. True if it has kept the sample. */
bool growth_add(struct growth *growth, struct growth_sample now);

/* The bytes of the longest steady growth that lasts until now, with its duration; or 0. */
uint64_t growth_if_steady(const struct growth *growth, struct growth_sample now, int64_t *duration);
