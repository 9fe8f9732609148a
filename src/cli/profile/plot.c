#include "cli/profile/plot.h"

#include <stdlib.h>
#include <string.h>

struct series {
    int64_t held, peak;
    size_t band;
};

static void choose_bands(struct plot *plot, const struct labels *labels, struct series *series)
{
    size_t present = 0;
    for (size_t i = 0; i < labels->count; i++)
        present += series[i].peak > 0;
    size_t named = present > PLOT_BANDS ? PLOT_BANDS - 1 : present;
    for (size_t i = 0; i < labels->count; i++) {
        size_t larger = 0;
        for (size_t j = 0; j < labels->count && larger < named; j++)
            larger += series[j].peak > series[i].peak || (series[j].peak == series[i].peak && j < i);
        series[i].band = PLOT_BANDS - 1;
        if (larger < named) {
            series[i].band = plot->band_count;
            plot->bands[plot->band_count++].name = labels->items[i].text;
        }
    }
    if (present > named)
        plot->bands[plot->band_count++].name = "all others";
}

static void fill_columns(struct plot *plot, const struct timeline *timeline, uint32_t gpu,
                         enum grouping grouping, const struct series *series)
{
    const struct step *step = timeline->steps, *end = step + timeline->step_count;
    int64_t held[PLOT_BANDS] = {0}, total = 0;
    for (int column = 0; column < PLOT_COLUMNS; column++) {
        int64_t fullest = total,
                until = plot_start(timeline) +
                        ((timeline->length - plot_start(timeline)) / PLOT_COLUMNS + 1) * (column + 1);
        memcpy(plot->columns[column], held, sizeof held);
        for (; step < end && step->at < until; step++) {
            if (step->gpu != gpu)
                continue;
            size_t band = series[step->labels[grouping]].band;
            held[band] += step->bytes;
            total += step->bytes;
            if (held[band] > plot->bands[band].own_peak)
                plot->bands[band].own_peak = held[band];
            if (total > fullest) {
                fullest = total;
                memcpy(plot->columns[column], held, sizeof held);
            }
            if (total <= plot->peak)
                continue;
            plot->peak = total;
            plot->peak_at = step->at;
            for (size_t i = 0; i < PLOT_BANDS; i++)
                plot->bands[i].at_peak = held[i];
        }
    }
}

bool plot_make(struct plot *plot, const struct timeline *timeline, uint32_t gpu, enum grouping grouping)
{
    const struct labels *labels = &timeline->labels[grouping];
    struct series *series = calloc(labels->count + 1, sizeof *series);
    if (!series)
        return false;
    memset(plot, 0, sizeof *plot);
    for (const struct step *step = timeline->steps; step < timeline->steps + timeline->step_count; step++) {
        struct series *one = &series[step->labels[grouping]];
        one->held += step->gpu == gpu ? step->bytes : 0;
        if (one->held > one->peak)
            one->peak = one->held;
    }
    choose_bands(plot, labels, series);
    fill_columns(plot, timeline, gpu, grouping, series);
    free(series);
    return true;
}
