/* A timeline as one web page, with nothing to fetch. This writes the text and the data, from which the page's
 * script draws the plots. The markup and the script are in page/, which the build embeds. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "cli/explain/explain.h"
#include "cli/output/text.h"
#include "cli/profile/profile.h"
#include "quota/paths.h"
#include "util/clock.h"
#include "util/math.h"

static const char template[] = {
#include "page.html.inc"
    '\0'};

static const char script[] = {
#include "page.js.inc"
    '\0'};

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

static void write_paragraph(FILE *out, const char *label, const char *text)
{
    if (*text)
        WRITE_PART(out, "paragraph", label, text);
}

static const char *verdict(const struct diagnosis *diagnosis)
{
    if (diagnosis->outcome == OUTCOME_OUT_OF_MEMORY)
        return "Out of memory";
    if (diagnosis->outcome == OUTCOME_OVER_LIMIT)
        return "Over the limit, which only warns";
    if (diagnosis->outcome == OUTCOME_RECOVERED)
        return "Recovered from a failed request";
    return diagnosis->quota->has_uncounted || refused_inside(diagnosis->quota)
               ? "This quota's limit refused nothing"
               : "No request for GPU memory failed";
}

static bool write_diagnosis(FILE *out, const struct timeline *timeline)
{
    struct diagnosis diagnosis;
    struct run_result result = {timeline->has_failed ? RUN_FAILED : RUN_SUCCEEDED, timeline->wall_start};
    bool done = diagnose(&diagnosis, timeline->ancestors, result);
    if (done) {
        struct advice advice;
        advise(&advice, &diagnosis);
        WRITE_PART(out, "diagnosis", diagnosis.outcome == OUTCOME_OUT_OF_MEMORY ? "failed" : "",
                   verdict(&diagnosis));
        write_paragraph(out, "", advice.event);
        write_paragraph(out, "Cause: ", advice.cause);
        write_paragraph(out, "Fix: ", advice.fix);
        write_paragraph(out, "Note: ", advice.note);
        WRITE_PART(out, "diagnosis-end", "");
    }
    diagnosis_free(&diagnosis);
    return done;
}

/* ---- The data, as page/series.js describes it. A part is NULL if memory has run out. ---- */

static json_int_t page_time(int64_t nanoseconds)
{
    return nanoseconds / MICROSECOND;
}

/* Takes over both. */
static json_t *append(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static json_t *limit_data(uint64_t limit, const struct gpu_snapshot *gpu)
{
    return limit == NO_LIMIT ? json_null() : json_integer((json_int_t)min_u64(limit, gpu->id.size));
}

static json_t *limits_data(const struct recorder *recorder, const struct gpu_snapshot *gpu)
{
    json_t *limits = json_array();
    for (size_t i = 0; i < recorder->count; i++) {
        const struct recorded_event *event = &recorder->events[i];
        if (event->is_limit && event->index == (uint32_t)gpu->number)
            limits = append(limits, json_pack("[Io]", page_time(event->at - recorder->started_at),
                                              limit_data(event->value, gpu)));
    }
    return limits;
}

static json_t *failures_data(const struct timeline *timeline, const struct gpu_snapshot *gpu)
{
    json_t *failures = json_array();
    for (size_t i = 0; i < timeline->quota->failure_count; i++) {
        const struct failure_facts *facts = &timeline->quota->failures[i].facts;
        if (facts->gpu != (uint32_t)gpu->number || facts->at < timeline->wall_start)
            continue;
        const char *what = facts->cause == CAUSE_OVERRUN     ? "over the limit"
                           : facts->cause == CAUSE_CARD_FULL ? "no room on the card"
                                                             : "refused";
        failures = append(failures, json_pack("{sI sf ss}", "at", page_time(facts->at - timeline->wall_start),
                                              "requested", (double)facts->requested, "what", what));
    }
    return failures;
}

static json_t *steps_data(const struct timeline *timeline, const struct gpu_snapshot *gpu)
{
    json_t *steps = json_array();
    for (const struct step *step = timeline->steps; step < timeline->steps + timeline->step_count; step++)
        if (step->gpu == (uint32_t)gpu->number)
            steps = append(steps, json_pack("[IIii]", page_time(step->at), (json_int_t)step->bytes,
                                            (int)step->series[BY_LIBRARY], (int)step->series[BY_PROCESS]));
    return steps;
}

static json_t *names_data(const struct series_names *names)
{
    json_t *texts = json_array();
    for (size_t i = 0; i < names->count; i++)
        texts = append(texts, json_string(names->items[i].text));
    return texts;
}

static json_t *marks_data(const struct timeline *timeline)
{
    json_t *marks = json_array();
    for (size_t i = 0; i < timeline->mark_count; i++) {
        const struct mark *mark = &timeline->marks[i];
        marks = append(marks, json_pack("[Isii]", page_time(mark->at), mark->label, mark->pid, mark->rank));
    }
    return marks;
}

/* Writes the section of a GPU on which something happened, and appends its data. */
static json_t *add_gpu(FILE *out, json_t *gpus, const struct timeline *timeline,
                       const struct gpu_snapshot *gpu)
{
    int64_t total = 0, peak = 0, peak_at = 0;
    for (const struct step *step = timeline->steps; step < timeline->steps + timeline->step_count; step++) {
        total += step->gpu == (uint32_t)gpu->number ? step->bytes : 0;
        if (total > peak) {
            peak = total;
            peak_at = step->at;
        }
    }
    if (!peak && !gpu->refusals && !gpu->driver_failures)
        return gpus;
    uint64_t outer = ancestors_limit(timeline->ancestors, 1, &gpu->id), limit = min_u64(gpu->limit, outer);
    char seconds[24];
    str_format(seconds, sizeof seconds, "%.3f", (double)peak_at / SECOND);
    WRITE_PART(out, "gpu", gpu_label(&gpu->id).text, size_text(peak).text, seconds,
               limit == NO_LIMIT ? "no limit" : "limit ",
               (limit == NO_LIMIT ? (struct short_text){""} : size_text(limit)).text,
               size_text(gpu->id.size).text);
    return append(gpus, json_pack("{ss sI so so so so}", "name", gpu_label(&gpu->id).text, "size",
                                  (json_int_t)gpu->id.size, "outerLimit", limit_data(outer, gpu), "limits",
                                  limits_data(timeline->recorder, gpu), "failures",
                                  failures_data(timeline, gpu), "steps", steps_data(timeline, gpu)));
}

bool timeline_write_html(FILE *out, const struct timeline *timeline)
{
    const struct quota_snapshot *quota = timeline->quota;
    WRITE_PART(out, "header", quota_label(quota->path).text, quota->command);
    if (!write_diagnosis(out, timeline))
        return false;
    if (timeline->is_truncated)
        write_paragraph(out, "", "The log was full before the command ended; the plots stop there.");
    else if (!timeline->step_count && !quota->has_uncounted)
        write_paragraph(out, "", "No GPU memory was used.");
    WRITE_PART(out, "toolbar", "");

    json_t *gpus = json_array();
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        gpus = add_gpu(out, gpus, timeline, gpu);
    json_t *data =
        json_pack("{sI so so so so}", "length", page_time(timeline->length), "library",
                  names_data(&timeline->series[BY_LIBRARY]), "process",
                  names_data(&timeline->series[BY_PROCESS]), "marks", marks_data(timeline), "gpus", gpus);
    char *text = json_dumps(data, JSON_COMPACT);
    json_decref(data);
    if (!text)
        return false;
    WRITE_PART(out, "data", text);
    free(text);
    fputs(script, out);
    WRITE_PART(out, "footer", "");
    return true;
}
