/* A timeline as one HTML page of stacked plots. It has no script and fetches nothing. */
#include <string.h>

#include "cli/profile/plot.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/math.h"

enum {
    HEIGHT = 260,
    MOST_TICKS = 8
};

static const char head[] =
    "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
    "'unsafe-inline'\">\n"
    "<title>GPU memory profile</title><style>\n"
    ":root{color-scheme:light dark}\n"
    "body{font:15px/1.4 system-ui,sans-serif;max-width:1000px;margin:24px auto;padding:0 16px}\n"
    "h1{font-size:22px;margin:0}h2{font-size:17px;margin:26px 0 0}p{margin:4px 0;overflow-wrap:anywhere}\n"
    "svg{width:100%;font-size:12px}text{fill:currentColor}.grid{stroke:#8884}\n"
    ".limit{fill:none;stroke:#d33;stroke-width:1.5;stroke-dasharray:6 "
    "4}.failure{fill:#d33}.band:hover{opacity:.75}\n"
    "table{border-collapse:collapse;margin-left:7%}td,th{padding:1px 24px 1px 0;text-align:right}\n"
    "td:first-child,th:first-child{text-align:left;overflow-wrap:anywhere}\n"
    "i{display:inline-block;width:12px;height:12px;margin-right:8px}\n"
    "</style></head><body>\n";

static const char *const colours[PLOT_BANDS] = {"#8d99a8", "#3b7dd8", "#f0a02e", "#35a373", "#a566c9",
                                                "#3fbfcf", "#e47aa6", "#9a6b4a", "#b5bd3c", "#555e6b"};

struct page {
    FILE *out;
    const struct timeline *timeline;
    const struct gpu_snapshot *gpu;
    struct plot plot;
    uint64_t top; /* of the axis */
};

static void write_text(FILE *out, const char *text)
{
    for (; *text; text++) {
        if (strchr("<>&\"'", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
    }
}

static double x_of(const struct page *page, int64_t at)
{
    int64_t start = plot_start(page->timeline);
    return at < start ? 0 : (double)(at - start) / (double)(page->timeline->length - start) * PLOT_COLUMNS;
}

static double y_of(const struct page *page, uint64_t bytes)
{
    return HEIGHT - (double)bytes / (double)page->top * HEIGHT;
}

/* A limit far above the peak would flatten the plot, and is left off. */
static bool is_limit_to_draw(const struct page *page, const struct sighting *seen)
{
    return seen->is_limit && seen->subject == (uint32_t)page->gpu->number &&
           seen->value / 4 <= (uint64_t)page->plot.peak;
}

static void draw_axes(struct page *page)
{
    const struct recorder *recorder = page->timeline->recorder;
    uint64_t highest = page->plot.peak, unit = 64 * KIB;
    for (size_t i = 0; i < recorder->count; i++)
        if (is_limit_to_draw(page, &recorder->sightings[i]))
            highest = max_u64(highest, recorder->sightings[i].value);
    while (highest / unit >= MOST_TICKS)
        unit *= 2;
    page->top = highest + highest / 16;
    for (uint64_t bytes = 0; bytes <= page->top; bytes += unit)
        fprintf(page->out,
                "<path class=\"grid\" d=\"M0 %.1fH%d\"/><text x=\"-8\" y=\"%.1f\" "
                "text-anchor=\"end\">%s</text>\n",
                y_of(page, bytes), PLOT_COLUMNS, y_of(page, bytes) + 4, size_text(bytes).text);
    int64_t interval = MILLISECOND, start = plot_start(page->timeline);
    for (int step = 0; (page->timeline->length - start) / interval > MOST_TICKS;
         step++) /* 1, 2, 5, 10, ... */
        interval = step % 3 == 1 ? interval / 2 * 5 : interval * 2;
    for (int64_t at = (start + interval - 1) / interval * interval; at <= page->timeline->length;
         at += interval)
        fprintf(page->out, "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%g s</text>\n", x_of(page, at),
                HEIGHT + 18, (double)at / SECOND);
}

/* Each band is filled down to the axis, and the lower ones are drawn over it. */
static void draw_band(const struct page *page, size_t band)
{
    fprintf(page->out, "<path class=\"band\" fill=\"%s\" d=\"M0 %d", colours[band], HEIGHT);
    int64_t last = 0;
    for (int column = 0; column < PLOT_COLUMNS; column++) {
        int64_t stacked = 0;
        for (size_t i = 0; i <= band; i++)
            stacked += page->plot.columns[column][i];
        if (stacked != last)
            fprintf(page->out, "H%dV%.1f", column, y_of(page, stacked));
        last = stacked;
    }
    fprintf(page->out, "H%dV%dZ\"><title>", PLOT_COLUMNS, HEIGHT);
    write_text(page->out, page->plot.bands[band].name);
    fprintf(page->out, "</title></path>\n");
}

static void draw_limits(const struct page *page)
{
    const struct recorder *recorder = page->timeline->recorder;
    const struct sighting *end = recorder->sightings + recorder->count;
    for (size_t i = 0; i < recorder->count; i++) {
        const struct sighting *seen = &recorder->sightings[i], *next = seen + 1;
        if (!is_limit_to_draw(page, seen))
            continue;
        while (next < end && !(next->is_limit && next->subject == seen->subject))
            next++;
        double from = x_of(page, seen->at - recorder->started_at), y = y_of(page, seen->value);
        fprintf(page->out,
                "<path class=\"limit\" d=\"M%.1f %.1fH%.1f\"/><text x=\"%.1f\" y=\"%.1f\">limit %s</text>\n",
                from, y, next < end ? x_of(page, next->at - recorder->started_at) : PLOT_COLUMNS, from + 4,
                y - 5, size_text(seen->value).text);
    }
}

static void draw_failures(const struct page *page)
{
    const struct quota_snapshot *quota = page->timeline->quota;
    for (size_t i = 0; i < quota->failure_count; i++) {
        const struct failure_facts *facts = &quota->failures[i].facts;
        if (facts->gpu == (uint32_t)page->gpu->number && facts->at >= page->timeline->wall_start)
            fprintf(page->out,
                    "<path class=\"failure\" d=\"M%.1f %.1fl-6 -11h12Z\"><title>%s: %s</title></path>\n",
                    x_of(page, facts->at - page->timeline->wall_start),
                    y_of(page, min_u64(facts->used, page->top)),
                    facts->cause == CAUSE_OVERRUN ? "over the limit" : "refused",
                    size_text(facts->requested).text);
    }
}

static void write_legend(const struct page *page, const char *heading)
{
    fprintf(page->out, "<table><tr><th>%s</th><th>At the peak</th><th>Its own peak</th></tr>\n", heading);
    for (size_t band = page->plot.band_count; band-- > 0;) {
        const struct band *one = &page->plot.bands[band];
        fprintf(page->out, "<tr><td><i style=\"background:%s\"></i>", colours[band]);
        write_text(page->out, one->name);
        fprintf(page->out, "</td><td>%s</td><td>%s</td></tr>\n", size_text(one->at_peak).text,
                size_text(one->own_peak).text);
    }
    fprintf(page->out, "</table>\n");
}

static void write_plot(struct page *page, enum grouping grouping)
{
    FILE *out = page->out;
    fprintf(out, "<h2>%s by %s</h2><p>Peak %s at %.3f s", gpu_label(&page->gpu->id).text,
            grouping == BY_LIBRARY ? "library" : "process", size_text(page->plot.peak).text,
            (double)page->plot.peak_at / SECOND);
    if (page->gpu->limit != NO_LIMIT)
        fprintf(out, ", limit %s", size_text(page->gpu->limit).text);
    if (page->gpu->refusals || page->gpu->driver_failures)
        fprintf(out, ". Red marks are the last refusals");
    fprintf(out, ".</p>\n<svg role=\"img\" aria-label=\"Memory over time\" viewBox=\"-70 -12 %d %d\">\n",
            PLOT_COLUMNS + 100, HEIGHT + 40);
    draw_axes(page);
    for (size_t band = page->plot.band_count; band-- > 0;)
        draw_band(page, band);
    draw_limits(page);
    draw_failures(page);
    fprintf(out, "</svg>\n");
    write_legend(page, grouping == BY_LIBRARY ? "Library" : "Process");
}

bool timeline_as_page(FILE *out, const struct timeline *timeline)
{
    static struct page page;
    const struct quota_snapshot *quota = timeline->quota;
    page.out = out;
    page.timeline = timeline;
    fprintf(out, "%s<h1>GPU memory of ", head);
    write_text(out, quota_name(quota->path).text);
    fprintf(out, "</h1><p><code>");
    write_text(out, quota->command);
    fprintf(out, "</code></p>\n");
    if (timeline->is_cut || !timeline->step_count)
        fprintf(out, "<p>%s</p>\n",
                timeline->is_cut ? "The log was full before the command ended; the plots stop there."
                                 : "No GPU memory was used.");
    for (page.gpu = quota->gpus; page.gpu < quota->gpus + quota->gpu_count; page.gpu++)
        for (enum grouping grouping = BY_LIBRARY; grouping < GROUPINGS; grouping++) {
            if (!plot_make(&page.plot, timeline, page.gpu->number, grouping))
                return false;
            if (page.plot.band_count > (grouping == BY_PROCESS))
                write_plot(&page, grouping);
        }
    fprintf(out, "</body></html>\n");
    return true;
}
