#include "cli/output/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/env.h"
#include "config/parse.h"
#include "config/settings.h"
#include "node/quotas.h"
#include "util/clock.h"
#include "util/math.h"

void print_amounts(FILE *out, const struct limits *limits)
{
    bool has_general = limits->memory & ~LIMIT_NONE;
    if (has_general)
        fputs(limit_value_text(limits->memory).text, out);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        fprintf(out, "%s%.12s=%s", i || has_general ? " " : "",
                selector_text(&limits->gpu_limits[i].gpu).text,
                limit_value_text(limits->gpu_limits[i].amount).text);
}

void print_limits(FILE *out, const struct limits *limits)
{
    bool has_amounts = limits->memory & ~LIMIT_NONE || limits->gpu_limit_count;
    fputs(has_amounts || limits->total ? "memory " : "no memory limit", out);
    print_amounts(out, limits);
    if (limits->total)
        fprintf(out, "%s%s on all GPUs together", has_amounts ? ", " : "",
                limit_value_text(limits->total).text);
    if (limits->headroom)
        fprintf(out, " + %s headroom", size_text(limits->headroom).text);
    if (limits->allowed.is_given)
        fprintf(out, ", allowed GPUs %s", allowed_gpus_text(&limits->allowed).text);
    struct limits reserved = reserve_as_limits(&limits->reserve);
    if (reserved.memory & ~LIMIT_NONE || reserved.gpu_limit_count)
        fputs(", reserve ", out);
    print_amounts(out, &reserved);
    if (limits->compute)
        fprintf(out, ", compute %s (%s)", share_text(limits->compute).text,
                option_word(OPTION_COMPUTE_POLICY, limits->options[OPTION_COMPUTE_POLICY]));
    if (limits->options[OPTION_PRIORITY])
        fprintf(out, ", priority %s", priority_word(limits->options[OPTION_PRIORITY]));
    if (limits->idle_suspend)
        fprintf(out, ", idle suspend %s", exact_duration_text(limits->idle_suspend).text);
    if (limits->options[OPTION_MODE] == MODE_WARN)
        fputs(", only warns", out);
}

void print_reservation(FILE *out, const struct gpu_snapshot *gpu)
{
    uint64_t shortfall = reservation_shortfall(gpu->reserved, gpu->used, gpu->held);
    fprintf(out, "%s reserved, %s of it held", size_text(gpu->reserved).text, size_text(gpu->held).text);
    if (shortfall)
        fprintf(out, ", %s short until there is room", size_text(shortfall).text);
}

void print_wait(FILE *out, const struct quota_snapshot *quota, const struct record_list *records)
{
    int64_t now = clock_host_ns();
    size_t place = 0;
    for (const struct record *record = records->items;
         record < records->items + records->count && record_is_queued(&record->header); record++) {
        bool is_stopped = record_is_stopped(&record->header, now);
        place += !is_stopped;
        if (record->header.quota != quota->identity || record->owner != quota->owner)
            continue;
        fprintf(out, "  has waited %s for %s; ", duration_text(now - record->header.queued_at).text,
                record_wish(&record->header, record->gpus).text);
        if (is_stopped)
            fputs("stopped, and so passed over\n", out);
        else
            fprintf(out, "place %zu in the queue\n", place);
    }
}

const char *uncounted_summary(const struct quota_snapshot *quota)
{
    return quota->uncounted.was_refused
               ? "GPU memory was refused because it could not be counted"
               : "some GPU memory went uncounted and unlimited, so these figures may be too low";
}

void print_uncounted(FILE *out, const struct quota_snapshot *quota)
{
    if (quota->has_uncounted)
        fprintf(out, "  warning: %s: %s\n", uncounted_summary(quota), quota->uncounted.reason);
}

int screen_columns(void)
{
    const char *columns = environment_get("COLUMNS");
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    int64_t width = columns ? strtol(columns, NULL, 10) : 0;
    return width > 0 ? (int)min_i64(width, UINT16_MAX) : size.ws_col;
}

struct short_text wait_status_text(int wait_status)
{
    struct short_text result;
    str_format(result.text, sizeof result.text, "%s %d", WIFSIGNALED(wait_status) ? "signal" : "exit code",
               WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : WEXITSTATUS(wait_status));
    return result;
}

struct short_text number_text(int number)
{
    struct short_text result = {"-"};
    if (number >= 0)
        str_format(result.text, sizeof result.text, "%d", number);
    return result;
}

struct short_text pid_text(const struct process_snapshot *process)
{
    struct short_text result = number_text(process->pid ? process->pid : -1);
    if (!process->pid && process->id.pid)
        str_format(result.text, sizeof result.text, "(%d)", process->id.pid);
    return result;
}

const char *command_cut_mark(const struct process_snapshot *process)
{
    return process->has_cut_command ? "..." : CUT_MARK(process->command);
}

void print_process(struct process_table *table, const struct process_snapshot *process, const char *remark)
{
    FILE *out = table->out;
    if (!table->has_heading)
        fprintf(out, "%*s%s%s%s  COMMAND\n", table->indent + 8, "PID",
                table->columns & COLUMN_RANK ? " RANK" : "",
                table->columns & COLUMN_USE ? "       USED    CONTEXT       DATA     SHARED    MANAGED" : "",
                table->columns & COLUMN_HISTORY ? "       PEAK  REFUSED   GPU TIME" : "");
    table->has_heading = true;
    fprintf(out, "%*s", table->indent + 8, pid_text(process).text);
    if (table->columns & COLUMN_RANK)
        fprintf(out, " %4s", number_text(rank_of(process->rank, process->local_rank)).text);
    if (table->columns & COLUMN_USE)
        fprintf(out, " %10s %10s %10s %10s %10s", size_text(process->used).text,
                size_text(process->bytes[KIND_CONTEXT]).text, size_text(process->bytes[KIND_DATA]).text,
                size_text(process->bytes[KIND_SHARED]).text, size_text(process->bytes[KIND_MANAGED]).text);
    if (table->columns & COLUMN_HISTORY)
        fprintf(out, " %10s %8" PRIu64 " %8.2f s", size_text(process->peak).text, process->refusals,
                (double)process->gpu_ns / SECOND);
    fprintf(out, "  %s%s%s\n", process->command, command_cut_mark(process), remark);
}
