/* A timeline as one web page of stacked plots, with no script and nothing to fetch. The markup is in
 * page.html, which the build embeds. */
#include <stdlib.h>
#include <string.h>

#include "cli/output/text.h"
#include "cli/profile/profile.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/math.h"

enum {
    COLUMNS = 900, /* page.html is drawn for this width and height */
    HEIGHT = 260,
    BANDS_MAX = 10, /* with more series than this, the last band holds the smallest ones together */
    TICKS_MAX = 8
};

static const char template[] = {
#include "page.html.inc"
    '\0'};

static const char *const colours[BANDS_MAX] = {"#8d99a8", "#3b7dd8", "#f0a02e", "#35a373", "#a566c9",
                                               "#3fbfcf", "#e47aa6", "#9a6b4a", "#b5bd3c", "#555e6b"};

struct band {
    const char *name;
    int64_t at_peak, own_peak;
};

/* One GPU's memory in one grouping. */
struct plot {
    FILE *out;
    const struct timeline *timeline;
    const struct gpu_snapshot *gpu;
    enum grouping grouping;
    int64_t start; /* of the time axis */
    uint64_t top;  /* of the size axis */
    int64_t peak, peak_at;
    size_t band_count;
    struct band bands[BANDS_MAX];        /* from the bottom, in order of appearance */
    int64_t columns[COLUMNS][BANDS_MAX]; /* each at its fullest moment, so that no spike is lost */
};

struct series_use {
    int64_t held, peak;
    size_t band;
};

#define WRITE_PART(out, name, ...) write_part(out, "<!-- part " name " -->\n", (const char *[]){__VA_ARGS__})

static void write_part(FILE *out, const char *marker, const char *const *values)
{
    for (const char *at = strstr(template, marker) + strlen(marker); *at && !str_starts_with(at, "<!--");
         at++) {
        if (*at != '$') {
            fputc(*at, out);
            continue;
        }
        for (const char *value = values[*++at - '1']; *value; value++)
            fprintf(out, strchr("<>&\"'", *value) ? "&#%d;" : "%c", *value);
    }
}

static struct short_text decimal(int digits, double value)
{
    struct short_text result;
    str_format(result.text, sizeof result.text, "%.*f", digits, value);
    return result;
}

static struct short_text x_of(const struct plot *plot, int64_t at)
{
    double fraction = (double)(at - plot->start) / (double)(plot->timeline->length - plot->start);
    return decimal(1, at < plot->start ? 0 : fraction * COLUMNS);
}

static struct short_text y_of(const struct plot *plot, uint64_t bytes)
{
    return decimal(1, HEIGHT - (double)bytes / (double)plot->top * HEIGHT);
}

static void choose_bands(struct plot *plot, const struct series_names *names, struct series_use *series)
{
    size_t present = 0;
    for (size_t i = 0; i < names->count; i++)
        present += series[i].peak > 0;
    size_t named = present > BANDS_MAX ? BANDS_MAX - 1 : present;
    for (size_t i = 0; i < names->count; i++) {
        size_t larger = 0;
        for (size_t j = 0; j < names->count && larger < named; j++)
            larger += series[j].peak > series[i].peak || (series[j].peak == series[i].peak && j < i);
        series[i].band = BANDS_MAX - 1;
        if (larger < named) {
            series[i].band = plot->band_count;
            plot->bands[plot->band_count++].name = names->items[i].text;
        }
    }
    if (present > named)
        plot->bands[plot->band_count++].name = "all others";
}

static void fill_columns(struct plot *plot, const struct series_use *series)
{
    const struct timeline *timeline = plot->timeline;
    const struct step *step = timeline->steps, *end = step + timeline->step_count;
    int64_t held[BANDS_MAX] = {0}, total = 0, width = (timeline->length - plot->start) / COLUMNS + 1;
    for (int column = 0; column < COLUMNS; column++) {
        int64_t fullest = total;
        memcpy(plot->columns[column], held, sizeof held);
        for (; step < end && step->at < plot->start + width * (column + 1); step++) {
            if (step->gpu != (uint32_t)plot->gpu->number)
                continue;
            size_t band = series[step->series[plot->grouping]].band;
            held[band] += step->bytes;
            total += step->bytes;
            plot->bands[band].own_peak = max_i64(plot->bands[band].own_peak, held[band]);
            if (total > fullest) {
                fullest = total;
                memcpy(plot->columns[column], held, sizeof held);
            }
            if (total <= plot->peak)
                continue;
            plot->peak = total;
            plot->peak_at = step->at;
            for (size_t i = 0; i < BANDS_MAX; i++)
                plot->bands[i].at_peak = held[i];
        }
    }
}

static bool compute_plot(struct plot *plot)
{
    const struct timeline *timeline = plot->timeline;
    const struct series_names *names = &timeline->series[plot->grouping];
    struct series_use *series = calloc(names->count + 1, sizeof *series);
    if (!series)
        return false;
    /* The axis starts just before the first allocation, since a job can spend most of its time on imports. */
    int64_t first = timeline->step_count ? timeline->steps[0].at : 0;
    plot->start = max_i64(first - (timeline->length - first) / 32 - 1, 0);
    for (const struct step *step = timeline->steps; step < timeline->steps + timeline->step_count; step++) {
        struct series_use *use = &series[step->series[plot->grouping]];
        use->held += step->gpu == (uint32_t)plot->gpu->number ? step->bytes : 0;
        use->peak = max_i64(use->peak, use->held);
    }
    choose_bands(plot, names, series);
    fill_columns(plot, series);
    free(series);
    return true;
}

/* A limit far above the peak would flatten the plot, and is left out. */
static bool is_limit_to_draw(const struct plot *plot, const struct recorded_event *event)
{
    return event->is_limit && event->index == (uint32_t)plot->gpu->number &&
           event->value / 4 <= (uint64_t)plot->peak;
}

static void draw_axes(struct plot *plot)
{
    const struct recorder *recorder = plot->timeline->recorder;
    uint64_t highest = plot->peak, unit = 64 * KIB;
    for (size_t i = 0; i < recorder->count; i++)
        if (is_limit_to_draw(plot, &recorder->events[i]))
            highest = max_u64(highest, recorder->events[i].value);
    while (highest / unit >= TICKS_MAX)
        unit *= 2;
    plot->top = highest + highest / 16;
    for (uint64_t bytes = 0; bytes <= plot->top; bytes += unit)
        WRITE_PART(plot->out, "size-tick", y_of(plot, bytes).text, size_text(bytes).text);

    int64_t interval = MILLISECOND, length = plot->timeline->length;
    for (int step = 0; (length - plot->start) / interval > TICKS_MAX; step++)
        interval = step % 3 == 1 ? interval / 2 * 5 : interval * 2; /* 1, 2, 5, 10, ... */
    for (int64_t at = (plot->start + interval - 1) / interval * interval; at <= length; at += interval) {
        char seconds[24];
        str_format(seconds, sizeof seconds, "%g", (double)at / SECOND);
        WRITE_PART(plot->out, "time-tick", x_of(plot, at).text, seconds);
    }
}

/* Each band is filled down to the axis, and the lower ones are drawn over it. */
static void draw_band(const struct plot *plot, size_t band)
{
    char outline[COLUMNS * 16] = "", *end = outline;
    int64_t last = 0;
    for (int column = 0; column < COLUMNS; column++) {
        int64_t stacked = 0;
        for (size_t i = 0; i <= band; i++)
            stacked += plot->columns[column][i];
        if (stacked != last)
            end += sprintf(end, "H%dV%.8s", column, y_of(plot, stacked).text);
        last = stacked;
    }
    WRITE_PART(plot->out, "band", colours[band], outline, plot->bands[band].name);
}

static void draw_limits(const struct plot *plot)
{
    const struct recorder *recorder = plot->timeline->recorder;
    const struct recorded_event *end = recorder->events + recorder->count;
    for (size_t i = 0; i < recorder->count; i++) {
        const struct recorded_event *event = &recorder->events[i], *next = event + 1;
        if (!is_limit_to_draw(plot, event))
            continue;
        while (next < end && !(next->is_limit && next->index == event->index))
            next++;
        int64_t until = next < end ? next->at - recorder->started_at : plot->timeline->length;
        WRITE_PART(plot->out, "limit", x_of(plot, event->at - recorder->started_at).text,
                   y_of(plot, event->value).text, x_of(plot, until).text, size_text(event->value).text);
    }
}

static void draw_failures(const struct plot *plot)
{
    const struct timeline *timeline = plot->timeline;
    for (size_t i = 0; i < timeline->quota->failure_count; i++) {
        const struct failure_facts *facts = &timeline->quota->failures[i].facts;
        if (facts->gpu == (uint32_t)plot->gpu->number && facts->at >= timeline->wall_start)
            WRITE_PART(plot->out, "failure", x_of(plot, facts->at - timeline->wall_start).text,
                       y_of(plot, min_u64(facts->used, plot->top)).text,
                       facts->cause == CAUSE_OVERRUN ? "over the limit" : "refused",
                       size_text(facts->requested).text);
    }
}

static void write_plot(struct plot *plot)
{
    const struct gpu_snapshot *gpu = plot->gpu;
    bool has_limit = gpu->limit != NO_LIMIT;
    WRITE_PART(plot->out, "plot", gpu_label(&gpu->id).text,
               plot->grouping == BY_LIBRARY ? "library" : "process", size_text(plot->peak).text,
               decimal(3, (double)plot->peak_at / SECOND).text, has_limit ? ", limit " : "",
               (has_limit ? size_text(gpu->limit) : (struct short_text){""}).text,
               gpu->refusals || gpu->driver_failures ? ". Red marks are the last refusals" : "");
    draw_axes(plot);
    for (size_t band = plot->band_count; band-- > 0;)
        draw_band(plot, band);
    draw_limits(plot);
    draw_failures(plot);
    WRITE_PART(plot->out, "legend", plot->grouping == BY_LIBRARY ? "Library" : "Process");
    for (size_t band = plot->band_count; band-- > 0;)
        WRITE_PART(plot->out, "legend-row", colours[band], plot->bands[band].name,
                   size_text(plot->bands[band].at_peak).text, size_text(plot->bands[band].own_peak).text);
    WRITE_PART(plot->out, "legend-end", "");
}

bool timeline_write_html(FILE *out, const struct timeline *timeline)
{
    static struct plot plot;
    const struct quota_snapshot *quota = timeline->quota;
    WRITE_PART(out, "header", quota_name(quota->path).text, quota->command);
    if (quota->has_uncounted)
        WRITE_PART(out, "warning", uncounted_summary(quota), quota->uncounted.reason);
    if (timeline->is_truncated)
        WRITE_PART(out, "notice", "The log was full before the command ended; the plots stop there.");
    else if (!timeline->step_count && !quota->has_uncounted)
        WRITE_PART(out, "notice", "No GPU memory was used.");
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        for (enum grouping grouping = BY_LIBRARY; grouping < GROUPINGS; grouping++) {
            plot = (struct plot){.out = out, .timeline = timeline, .gpu = gpu, .grouping = grouping};
            if (!compute_plot(&plot))
                return false;
            if (plot.band_count > (grouping == BY_PROCESS)) /* a single process gets no plot of its own */
                write_plot(&plot);
        }
    WRITE_PART(out, "footer", "");
    return true;
}
