/* A timeline in the JSON trace format that Perfetto and chrome://tracing open. Each GPU appears as a process,
 * with a counter for its total, its limit, each library and each real process. */
#include <stdlib.h>

#include "cli/output/json.h"
#include "cli/profile/profile.h"
#include "util/clock.h"

static void begin_event(struct json *json, const struct gpu_snapshot *gpu, const char *phase,
                        const char *name, int64_t at)
{
    json_begin(json, NULL, '{');
    json_text(json, "name", name);
    json_text(json, "ph", phase);
    json_count(json, "pid", gpu ? gpu->number + 1 : 0);
    json_count(json, "tid", gpu ? gpu->number + 1 : 0);
    json_number(json, "ts", (double)at / MICROSECOND);
    if (*phase == 'i')
        json_text(json, "s", gpu ? "p" : "g");
    json_begin(json, "args", '{');
}

static void end_event(struct json *json)
{
    json_end(json, '}');
    json_end(json, '}');
}

static void write_bytes(struct json *json, const struct gpu_snapshot *gpu, const char *phase,
                        const char *name, int64_t at, uint64_t bytes)
{
    begin_event(json, gpu, phase, name, at);
    json_count(json, "bytes", bytes);
    end_event(json);
}

static bool write_counters(struct json *json, const struct timeline *timeline, const struct gpu_snapshot *gpu,
                           enum grouping grouping)
{
    const struct series_names *series = &timeline->series[grouping];
    int64_t *held = calloc(series->count + 1, sizeof *held), total = 0;
    if (!held)
        return false;
    for (const struct step *step = timeline->steps; step < timeline->steps + timeline->step_count; step++) {
        if (step->gpu != (uint32_t)gpu->number)
            continue;
        char name[sizeof(struct series_name) + 16];
        uint32_t series_index = step->series[grouping];
        str_format(name, sizeof name, "%s: %s", grouping == BY_LIBRARY ? "library" : "process",
                   series->items[series_index].text);
        held[series_index] += step->bytes;
        total += step->bytes;
        write_bytes(json, gpu, "C", name, step->at, held[series_index]);
        if (grouping == BY_LIBRARY)
            write_bytes(json, gpu, "C", "total", step->at, total);
    }
    free(held);
    return true;
}

static void write_limits_and_failures(struct json *json, const struct timeline *timeline,
                                      const struct gpu_snapshot *gpu)
{
    const struct recorder *recorder = timeline->recorder;
    for (size_t i = 0; i < recorder->count; i++) {
        const struct recorded_event *event = &recorder->events[i];
        if (event->is_limit && event->index == (uint32_t)gpu->number && event->value != NO_LIMIT)
            write_bytes(json, gpu, "C", "limit", event->at - recorder->started_at, event->value);
    }
    for (size_t i = 0; i < timeline->quota->failure_count; i++) {
        const struct failure_facts *facts = &timeline->quota->failures[i].facts;
        if (facts->gpu == (uint32_t)gpu->number && facts->at >= timeline->wall_start)
            write_bytes(json, gpu, "i", facts->cause == CAUSE_OVERRUN ? "over the limit" : "refused",
                        facts->at - timeline->wall_start, facts->requested);
    }
}

/* They belong to no GPU, so their scope is global. */
static void write_marks(struct json *json, const struct timeline *timeline)
{
    for (size_t i = 0; i < timeline->mark_count; i++) {
        const struct mark *mark = &timeline->marks[i];
        begin_event(json, NULL, "i", mark->label, mark->at);
        json_index(json, "pid", mark->pid);
        json_index(json, "rank", mark->rank);
        end_event(json);
    }
}

bool timeline_write_trace(FILE *out, const struct timeline *timeline)
{
    const struct quota_snapshot *quota = timeline->quota;
    struct json json = {.out = out};
    bool done = true;
    json_begin(&json, NULL, '{');
    json_begin(&json, "traceEvents", '[');
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        if (!gpu->peak && !gpu->process_count)
            continue;
        begin_event(&json, gpu, "M", "process_name", 0);
        json_text(&json, "name", gpu_label(&gpu->id).text);
        end_event(&json);
        write_limits_and_failures(&json, timeline, gpu);
        done &= write_counters(&json, timeline, gpu, BY_LIBRARY) &&
                write_counters(&json, timeline, gpu, BY_PROCESS);
    }
    write_marks(&json, timeline);
    json_end(&json, ']');
    json_begin(&json, "otherData", '{');
    json_text(&json, "command", quota->command);
    json_bool(&json, "cut_short", timeline->is_truncated);
    json_end(&json, '}');
    json_end(&json, '}');
    return done;
}
