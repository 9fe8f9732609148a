#include "cli/explain/explain.h"

#include "cli/output/suspension.h"
#include "cli/output/text.h"
#include "util/clock.h"
#include "util/math.h"

enum {
    ACTIONS_SHOWN = 5
};

/* Less than this, beyond the neighbours, is the driver's own. */
#define UNSEEN_MIN (256 * MIB)

static void print_wrapped(const struct page *page, const char *label, const char *text)
{
    FILE *out = page->out;
    int indent = fprintf(out, "%s", label), column = indent;
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column > indent && column + 1 + length > page->width)
            column = fprintf(out, "\n%*s", indent, "") - 1;
        column += fprintf(out, "%s%.*s", column > indent ? " " : "", length, text);
        text += length + strspn(text + length, " ");
    }
    fprintf(out, "\n");
}

void print_paragraph(const struct page *page, const char *label, const char *text)
{
    if (*text && fputc('\n', page->out) != EOF)
        print_wrapped(page, label, text);
}

static void print_heading(const struct page *page, const struct quota_snapshot *quota)
{
    FILE *out = page->out;
    fprintf(out, "Quota %s (%s", quota_label(quota->path).text,
            quota->active && !quota->is_waiting && !quota->is_suspended ? "active" : quota_state_name(quota));
    if (quota->run_ended_at)
        fprintf(out, ", %s", wait_status_text(quota->wait_status).text);
    fprintf(out, ")%s%s%s\n", *quota->command ? ": " : "", quota->command, CUT_MARK(quota->command));
    if (!page->is_live)
        return;
    struct record_list records;
    records_read_with_pids(&records);
    print_suspension(out, quota);
    print_wait(out, quota, &records);
    records_free(&records);
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++)
        if (gpu->reserved) {
            fprintf(out, "  %s: ", gpu_label(&gpu->id).text);
            print_reservation(out, gpu);
            fprintf(out, "\n");
        }
}

static void print_outcome(FILE *out, const struct diagnosis *diagnosis, const struct advice *advice)
{
    char when[40] = "";
    struct tm local;
    time_t at = diagnosis->failure ? diagnosis->failure->facts.at / SECOND : 0;
    if (diagnosis->reason == REASON_CANNOT_COUNT)
        at = diagnosis->quota->uncounted.at / SECOND;
    if (localtime_r(&at, &local))
        strftime(when, sizeof when, "%F %T", &local);
    if (diagnosis->quota->is_waiting)
        fprintf(out,
                "\nIts command has not started. gpuquota top shows who has the memory, and who is ahead.\n");
    else if (diagnosis->outcome == OUTCOME_HEALTHY &&
             (diagnosis->quota->has_uncounted || refused_inside(diagnosis->quota)))
        fprintf(out, "\nThis quota's limit has refused nothing, but see the note below.\n");
    else if (diagnosis->outcome == OUTCOME_HEALTHY)
        fprintf(out, "\nNo request for GPU memory has failed.%s\n",
                diagnosis->quota->gpu_count ? "" : " No process has opened a GPU under this quota.");
    else if (diagnosis->outcome == OUTCOME_RECOVERED)
        fprintf(out, "\n%s program recovered from its last refusal, at %s.",
                *advice->fix ? "The" : "Nothing to fix: the", when);
    else if (diagnosis->outcome == OUTCOME_OVER_LIMIT)
        fprintf(out, "\nOver the limit, last at %s. The quota only warns, so it refused nothing.", when);
    else if (at)
        fprintf(out, "\nOut of memory at %s.", when);
}

static void print_holder(struct process_table *table, const struct holder *holder, bool has_ended)
{
    char remark[120];
    str_format(remark, sizeof remark, "%s%s%s%s%s", holder->asked ? "  <- asked" : "",
               holder->home ? "  <- stray from " : "", holder->home ? gpu_label(&holder->home->id).text : "",
               holder->process.id.pid ? "" : "(an exported descriptor)", has_ended ? "  (has ended)" : "");
    print_process(table, &holder->process, remark);
}

/* After a failure, only the GPU where it happened is shown, unless the limit was for all together. The JSON
 * has the others. */
static void print_holders(const struct page *page, const struct diagnosis *diagnosis)
{
    const struct holders *holders = &diagnosis->holders;
    const struct gpu_snapshot *last = NULL;
    struct process_table table = {page->out, 2, .columns = COLUMN_RANK | COLUMN_USE};
    bool has_foreign = false;
    for (const struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        if ((diagnosis->failure && !diagnosis->failure->facts.is_total && holder->gpu != diagnosis->gpu) ||
            (holder->is_outside && diagnosis->neighbour_count))
            continue;
        if (holder->gpu != last) {
            fprintf(page->out, "\nHeld on %s %s:\n", gpu_label(&holder->gpu->id).text,
                    diagnosis->failure ? "at that moment" : "now");
            table.has_heading = false;
        }
        last = holder->gpu;
        has_foreign |= holder->process.id.pid && !holder->process.pid;
        print_holder(&table, holder,
                     page->is_live && diagnosis->quota->active && holder->process.pid &&
                         !is_still_running(&holder->process.id));
    }
    if (has_foreign)
        fprintf(page->out, "  A PID in parentheses is the one that the process had inside its container.\n");
    if (holders->left_out)
        fprintf(page->out, "  The record had no room for %zu more holders, on this GPU or others.\n",
                holders->left_out);
}

static const char *or_dash(const char *text)
{
    return *text ? text : "-";
}

static void print_neighbours(const struct page *page, const struct diagnosis *diagnosis)
{
    static const char row[] = "%10s  %-*s  %-*s %10s  %s%s\n";
    const struct failure_neighbour *first = diagnosis->neighbours, *end = first + diagnosis->neighbour_count;
    int user_width = (int)strlen("USER"), quota_width = (int)strlen("QUOTA");
    uint64_t unseen = diagnosis->others;
    if (first == end)
        return;
    for (const struct failure_neighbour *neighbour = first; neighbour < end; neighbour++) {
        user_width = (int)max_u64(user_width, strlen(neighbour_user(neighbour).text));
        quota_width = (int)max_u64(quota_width, strlen(neighbour_quota(neighbour).text));
        unseen = saturating_sub(unseen, neighbour->bytes);
    }
    fprintf(page->out, "\nHeld by others %s at that moment:\n",
            diagnosis->failure->facts.cause == CAUSE_CARD_FULL ? "on the card"
                                                               : "in the quota that was full");
    fprintf(page->out, row, "PID", user_width, "USER", quota_width, "QUOTA", "USED", "COMMAND", "");
    for (const struct failure_neighbour *neighbour = first; neighbour < end; neighbour++) {
        struct process_snapshot process = {neighbour->process, .pid = visible_pid(&neighbour->process)};
        fprintf(page->out, row, pid_text(&process).text, user_width, or_dash(neighbour_user(neighbour).text),
                quota_width, or_dash(neighbour_quota(neighbour).text), SIZE(neighbour->bytes),
                neighbour->flags & NEIGHBOUR_IS_RESERVATION ? "(reserved and unused)"
                : neighbour->flags & NEIGHBOUR_HAD_ENDED    ? "(had ended; kept by a process that it forked)"
                                                            : or_dash(neighbour->command),
                neighbour->flags & NEIGHBOUR_HAD_ENDED ? "" : CUT_MARK(neighbour->command));
    }
    if (diagnosis->details->neighbours_left_out)
        fprintf(page->out, "  The record had no room for %u smaller ones.\n",
                diagnosis->details->neighbours_left_out);
    else if (unseen >= UNSEEN_MIN)
        fprintf(page->out, "  The job could not see who held the other %s.\n", SIZE(unseen));
}

static bool is_same_job(const struct failure_neighbour *one, const struct failure_neighbour *other)
{
    return one->flags == NEIGHBOUR_IS_JOB && other->flags == NEIGHBOUR_IS_JOB &&
           one->process.uid == other->process.uid && strcmp(one->quota, other->quota) == 0;
}

void print_actions(const struct page *page, const struct failure_neighbour *neighbours, size_t count,
                   const struct quota_list *ancestors)
{
    const struct failure_neighbour *shown[ACTIONS_SHOWN];
    size_t shown_count = 0;
    for (size_t i = 0; i < count && shown_count < ACTIONS_SHOWN; i++) {
        char action[PARAGRAPH_MAX];
        neighbour_action(action, &neighbours[i], ancestors);
        for (size_t j = 0; j < shown_count; j++)
            if (is_same_job(shown[j], &neighbours[i]))
                *action = '\0';
        if (!*action)
            continue;
        char *command = str_ends_with(action, ".") ? NULL : strrchr(action, ':');
        if (command) /* it gets a line of its own, to be copied */
            *++command = '\0';
        (shown_count ? print_wrapped : print_paragraph)(page, shown_count ? "       " : "Now:   ", action);
        if (command)
            fprintf(page->out, "           %s\n", command + 1);
        shown[shown_count++] = &neighbours[i];
    }
    if (count && !shown_count)
        print_paragraph(page, "Now:   ", "none of the others above is running here any more.");
}

/* The quota's own processes need an action only if the PID that is named no longer holds the memory. */
static void print_all_actions(const struct page *page, const struct diagnosis *diagnosis)
{
    const struct holders *holders = &diagnosis->holders;
    struct failure_neighbour list[ACTIONS_SHOWN + LEDGER_FAILURE_NEIGHBOURS];
    size_t count = 0;
    for (size_t i = 0; i < holders->count && count < ACTIONS_SHOWN; i++) {
        const struct holder *holder = &holders->items[i];
        if (holder->is_outside || !holder->process.pid ||
            !find_forked_holder(diagnosis->ancestors, &holder->process.id))
            continue;
        list[count++] = (struct failure_neighbour){.process = holder->process.id};
    }
    for (size_t i = 0; diagnosis->outcome == OUTCOME_OUT_OF_MEMORY && i < diagnosis->neighbour_count; i++)
        list[count++] = diagnosis->neighbours[i];
    print_actions(page, list, count, diagnosis->ancestors);
}

static void print_peaks(FILE *out, const struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        uint64_t excess = excess_on(quota, gpu);
        if (excess)
            fprintf(out, "  %s: the limit would have been exceeded by %s (peak %s)\n",
                    gpu_label(&gpu->id).text, size_text(excess).text, size_text(gpu->peak).text);
        else if (gpu->peak && diagnosis->outcome == OUTCOME_HEALTHY)
            fprintf(
                out, "  %s: peak %s of %s\n", gpu_label(&gpu->id).text, size_text(gpu->peak).text,
                size_text(min_u64(ancestors_limit(diagnosis->ancestors, 0, &gpu->id), gpu->id.size)).text);
    }
}

void print_explanation(const struct page *page, const struct diagnosis *diagnosis,
                       const struct advice *advice)
{
    print_heading(page, diagnosis->quota);
    print_outcome(page->out, diagnosis, advice);
    print_paragraph(page, "", advice->event);
    print_peaks(page->out, diagnosis);
    print_holders(page, diagnosis);
    print_neighbours(page, diagnosis);
    print_paragraph(page, "Cause: ", advice->cause);
    if (!*advice->cause) /* the fix is then the note's */
        print_paragraph(page, "Note:  ", advice->note);
    print_paragraph(page, "Fix:   ", advice->fix);
    if (*advice->cause)
        print_paragraph(page, "Note:  ", advice->note);
    if (page->is_live)
        print_all_actions(page, diagnosis);
}
