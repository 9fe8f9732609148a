/* One GPU's timeline, reduced to what a stacked plot can show. */
#pragma once
#include "cli/profile/timeline.h"

enum {
    PLOT_COLUMNS = 900,
    PLOT_BANDS = 10, /* if there are more labels, the last band holds the smallest together */
};

struct band {
    const char *name;
    int64_t at_peak, own_peak;
};

struct plot {
    size_t band_count;
    struct band bands[PLOT_BANDS]; /* from the bottom, in order of appearance */
    int64_t peak, peak_at;
    int64_t columns[PLOT_COLUMNS][PLOT_BANDS]; /* each at its fullest moment, so that no spike is lost */
};

/* Just before the first memory was taken: a job can spend most of its time on imports. */
static inline int64_t plot_start(const struct timeline *timeline)
{
    int64_t first = timeline->step_count ? timeline->steps[0].at : 0,
            lead = (timeline->length - first) / 32 + 1;
    return first > lead ? first - lead : 0;
}

/* False without memory. */
bool plot_make(struct plot *plot, const struct timeline *timeline, uint32_t gpu, enum grouping grouping);
