#include "cli/run/waiting.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "config/env.h"
#include "node/proc.h"
#include "util/math.h"

#define WAKE_SILENCE (300 * MILLISECOND) /* a wake that finds room also passes through the queue */

enum {
    HOLDERS_SHOWN = 6
};

/* A script's background jobs are in its foreground process group too, but the shell makes them ignore SIGINT.
 */
static bool owns_the_terminal(void)
{
    const char *kind = environment_get("TERM");
    struct sigaction action;
    return tcgetpgrp(STDERR_FILENO) == getpgrp() && kind && *kind && strcmp(kind, "dumb") != 0 &&
           sigaction(SIGINT, NULL, &action) == 0 && action.sa_handler != SIG_IGN;
}

static bool is_due(struct waiting_line *line, int64_t waited)
{
    int64_t now = clock_host_ns();
    if (now < line->due)
        return false;
    line->due = now + SECOND - waited % SECOND;
    if (owns_the_terminal() || !line->was_shown)
        return true;
    return line->is_on_screen = false;
}

static void show(struct waiting_line *line, const char *name, const char *text, int64_t waited)
{
    line->was_shown = true;
    line->is_on_screen = owns_the_terminal();
    if (!line->is_on_screen) {
        log_msg("%s is %s", name, text);
        return;
    }
    char whole[300];
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    str_format(whole, sizeof whole, "gpuquota: %s (%s)", text, duration_text(waited).text);
    fprintf(stderr, "\r%.*s\033[K", size.ws_col ? size.ws_col - 1 : 79,
            whole); /* a wrapped line would scroll */
}

void waiting_line_show(struct waiting_line *line, struct queue *queue)
{
    const struct own_record *record = queue->record;
    int64_t waited = clock_host_ns() - record->header.queued_at;
    if (!is_due(line, waited))
        return;
    char text[256];
    str_format(text, sizeof text, "waiting for %s; place %zu in the queue",
               record_wish(&record->header, record->gpus).text, queue->place);
    show(line, record->header.name, text, waited);
    if (line->is_on_screen)
        queue_keep_place_current(queue);
}

static bool has_waiting_wake(const struct record_list *records)
{
    for (const struct record *record = records->items; record < records->items + records->count; record++)
        if (record->header.flags & RECORD_IS_WAKING && record->header.state == RECORD_WAITING)
            return true;
    return false;
}

/* The record in the queue may be that of a quota around this one, or inside it. */
void waiting_line_show_wake(struct waiting_line *line, const char *name, uint64_t identity, int64_t waited)
{
    if (waited < WAKE_SILENCE || !is_due(line, waited))
        return;
    struct record_list records;
    size_t place;
    char text[256] = "waiting for room to wake";
    records_read_node_dir(&records);
    const struct record *record = find_waking_record(&records, identity, &place);
    if (record)
        str_format(text, sizeof text, "waiting for %s; place %zu in the queue",
                   record_wish(&record->header, record->gpus).text, place);
    if (record ? record->header.state == RECORD_WAITING
               : waited > 10 * WAKE_SILENCE && has_waiting_wake(&records))
        show(line, name, text, waited);
    records_free(&records);
}

void waiting_line_end(struct waiting_line *line)
{
    if (line->is_on_screen && owns_the_terminal())
        fputs("\r\033[K", stderr);
    line->is_on_screen = false;
}

struct holder_list {
    char text[640];
    unsigned count;
};

__attribute__((format(printf, 2, 3))) static void add_holder(struct holder_list *list, const char *format,
                                                             ...)
{
    char item[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(item, sizeof item, format, arguments);
    va_end(arguments);
    if (++list->count <= HOLDERS_SHOWN)
        str_append(list->text, sizeof list->text, "; %s", item);
}

static void add_quotas(struct holder_list *list, const struct record_list *records, const struct gpu_id *id)
{
    const struct record *last = NULL;
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        const struct record_gpu *gpu = record_occupies(record, id);
        if (!gpu || record->header.flags & RECORD_OF_PROCESS || record_is_same_quota(record, last))
            continue;
        last = record;
        struct short_text user = user_text(record->owner);
        if (gpu->flags & RECORD_GPU_EXCLUSIVE)
            add_holder(list, "%s's %s has it to itself", user.text, record->header.name);
        else
            add_holder(list, "%s's %s %s %s", user.text, record->header.name,
                       gpu->reserved >= max_u64(gpu->used, 1) ? "has reserved" : "uses",
                       size_text(max_u64(gpu->reserved, gpu->used)).text);
    }
}

static void add_other_processes(struct holder_list *list, const struct record_list *records,
                                const struct nvml_gpu *device)
{
    static struct nvml_process processes[NVML_PROCESSES_MAX];
    size_t count;
    nvml_list_processes(device, processes, &count);
    for (const struct nvml_process *process = processes; process < processes + count; process++) {
        const struct record *record = record_of_process(records, process->pid);
        if (record && !(record->header.flags & RECORD_OF_PROCESS) && record_occupies(record, &device->id))
            continue;
        char command[32];
        uint32_t user = process_user(process->pid);
        process_command_sanitized(process->pid, command, sizeof command);
        add_holder(list, "%s%sprocess %d%s%s%s uses %s", user == UNKNOWN_USER ? "" : user_text(user).text,
                   user == UNKNOWN_USER ? "" : "'s ", process->pid, *command ? " (" : "", command,
                   *command ? ")" : "",
                   process->bytes == UINT64_MAX ? "some" : size_text(process->bytes).text);
    }
}

static size_t count_waiters_ahead(const struct queue *queue, const struct record_list *records,
                                  const struct gpu_id *id)
{
    size_t count = 0;
    for (const struct record *record = records->items; record < records->items + records->count; record++)
        count += queue_is_waiting_ahead(queue, record, clock_host_ns()) && record_gpu(record, id);
    return count;
}

void report_no_room(const struct queue *queue, const struct nvml_gpu *const *devices, int64_t timeout)
{
    const struct own_record *own = queue->record;
    struct wish_text wish = record_wish(&own->header, own->gpus);
    if (timeout % SECOND && timeout < 60 * SECOND)
        log_msg("gave up waiting for %s after %gs", wish.text, (double)timeout / SECOND);
    else if (timeout)
        log_msg("gave up waiting for %s after %s", wish.text, duration_text(timeout).text);
    else
        log_msg("there is no room for %s now; add --wait to queue for it", wish.text);
    struct record_list records;
    records_read_with_pids(&records);
    for (size_t i = 0; i < own->header.gpu_count; i++) {
        const struct gpu_id *id = &own->gpus[i].id;
        struct holder_list list = {{0}, 0};
        char more[48] = "", waiters[64] = "";
        add_quotas(&list, &records, id);
        add_other_processes(&list, &records, devices[i]);
        size_t ahead = count_waiters_ahead(queue, &records, id);
        if (list.count > HOLDERS_SHOWN)
            str_format(more, sizeof more, "; and %u more", list.count - HOLDERS_SHOWN);
        if (ahead)
            str_format(waiters, sizeof waiters, "; %zu earlier job%s for it", ahead,
                       ahead == 1 ? " waits" : "s wait");
        log_msg("  %s has %s of %s free%s%s%s%s", gpu_label(id).text,
                size_text(nvml_free_bytes(devices[i])).text, size_text(id->size).text, list.text, more,
                waiters,
                own->gpus[i].flags & RECORD_GPU_OWN_LIMIT
                    ? "; your other jobs have used up an enclosing quota or what you may reserve"
                    : "");
    }
    records_free(&records);
}
