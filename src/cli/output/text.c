#include "cli/output/text.h"

#include <inttypes.h>

#include "config/parse.h"
#include "config/settings.h"
#include "util/clock.h"

void print_limits(FILE *out, const struct limits *limits)
{
    fputs(limits_have_memory(limits) ? "memory" : "no memory limit", out);
    if (limits->memory)
        fprintf(out, " %s", limit_value_text(limits->memory).text);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        fprintf(out, " %.12s=%s", selector_text(&limits->gpu_limits[i].gpu).text,
                limit_value_text(limits->gpu_limits[i].amount).text);
    if (limits->headroom)
        fprintf(out, " + %s headroom", size_text(limits->headroom).text);
    if (limits->compute)
        fprintf(out, ", compute %s (%s)", share_text(limits->compute).text,
                option_word(OPTION_COMPUTE_POLICY, limits->options[OPTION_COMPUTE_POLICY]));
    if (limits->options[OPTION_MODE] == MODE_WARN)
        fputs(", only warns", out);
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
    fprintf(out, "  %s%s\n", process->command, remark);
}
