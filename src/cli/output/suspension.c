#include "cli/output/suspension.h"

#include <inttypes.h>

#include "node/records.h"
#include "node/scan.h"

static void print_state(FILE *out, const struct quota_snapshot *quota)
{
    char outer[QUOTA_LABEL_MAX];
    if (quota->awaits_resume)
        fputs(quota->is_suspended ? "  suspended until gpuquota resume\n" : "  being suspended\n", out);
    else if (quota->is_suspended && find_suspended_ancestor(quota->path, outer))
        fprintf(out, "  suspended until the quota %s around it is resumed\n", outer);
    else if (has_member_in_state(quota, MEMBER_WAITING, MEMBER_WAITING))
        fputs("  waiting for room to wake\n", out);
    else if (quota->is_waking)
        fputs("  waking\n", out);
    else if (quota->is_suspended)
        fputs("  suspended until its next CUDA call\n", out);
}

static void print_swaps(FILE *out, const char *verb, struct swaps swaps)
{
    if (swaps.count == 1)
        fprintf(out, "%s once, in %.2f s", verb, (double)swaps.last_ns / SECOND);
    else if (swaps.count)
        fprintf(out, "%s %" PRIu64 " times, in %.2f s (the last in %.2f s)", verb, swaps.count,
                (double)swaps.total_ns / SECOND, (double)swaps.last_ns / SECOND);
}

void print_suspension(FILE *out, const struct quota_snapshot *quota)
{
    const struct suspend_refusal *refusal = &quota->suspend_refusal;
    print_state(out, quota);
    if (quota->suspends.count) {
        print_swaps(out, "  moved to the host", quota->suspends);
        print_swaps(out, "; moved back", quota->wakes);
        fputc('\n', out);
    }
    if (refusal->at)
        fprintf(out, "  could not be suspended %s ago: %s\n",
                duration_text(clock_ns(CLOCK_REALTIME) - refusal->at).text, refusal->reason);
}

struct short_text suspension_remark(const struct process_snapshot *process)
{
    struct short_text remark = {""};
    if (process->member_state >= MEMBER_SUSPENDED)
        str_format(remark.text, sizeof remark.text, " (%s, %s on the host)",
                   process->member_state == MEMBER_SUSPENDED ? "suspended" : "waking",
                   size_text(process->suspended).text);
    return remark;
}
