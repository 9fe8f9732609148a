#include "node/records.h"

#include <stdlib.h>
#include <string.h>

#include "node/proc.h"
#include "node/quotas.h"
#include "util/math.h"

void records_read_node_dir(struct record_list *list)
{
    char directory[LEDGER_PATH];
    node_dir_path(&ctx->config.environment, directory);
    records_read(list, directory);
}

void records_read_with_pids(struct record_list *list)
{
    records_read_node_dir(list);
    records_find_pids(list);
}

void record_command(const struct record *record, char *text, size_t size)
{
    char line[1024] = "";
    if (record->pid)
        process_command_sanitized(record->pid, line, sizeof line);
    const char *separator = record->header.flags & RECORD_OF_PROCESS ? NULL : strstr(line, " -- ");
    str_copy(text, size, separator ? separator + strlen(" -- ") : line);
    str_sanitize(text);
}

struct quota_name record_label(const struct record *record)
{
    return quota_label_of_name(record->owner, record->header.name);
}

bool record_is_named(const struct record *record, const char *name)
{
    return lookup_includes(record->owner) &&
           (strcmp(name, record->header.name) == 0 || strcmp(name, record_label(record).text) == 0);
}

const char *record_state_name(const struct record *record)
{
    return record_is_queued(&record->header)            ? "waiting"
           : record->header.flags & RECORD_IS_SUSPENDED ? "suspended"
                                                        : "running";
}

int64_t record_active_at(const struct record *record)
{
    int64_t latest = 0;
    for (const struct record_gpu *gpu = record->gpus; gpu < record->gpus + record->header.gpu_count; gpu++) {
        if (gpu->used && !gpu->active_at)
            return 0;
        latest = max_i64(latest, gpu->active_at * SECOND);
    }
    return latest;
}

const struct record *find_waking_record(const struct record_list *list, uint64_t identity, size_t *place)
{
    int64_t now = clock_host_ns();
    *place = 0;
    for (const struct record *record = list->items;
         record < list->items + list->count && record_is_queued(&record->header); record++) {
        if (record_is_stopped(&record->header, now))
            continue;
        ++*place;
        if (record->header.flags & RECORD_IS_WAKING && record->header.quota == identity)
            return record;
    }
    return NULL;
}

struct wish_text record_wish(const struct record_header *header, const struct record_gpu *gpus)
{
    struct wish_text wish;
    struct short_text where = header->gpu_count ? gpu_label(&gpus->id) : (struct short_text){"no GPU"};
    uint64_t most = 0;
    bool is_exclusive = false, varies = false, is_waking = header->flags & RECORD_IS_WAKING;
    for (size_t i = 0; i < header->gpu_count; i++) {
        most = max_u64(most, saturating_sub(gpus[i].reserved, is_waking ? gpus[i].used : 0));
        varies |= gpus[i].reserved != gpus->reserved;
        is_exclusive |= gpus[i].flags & RECORD_GPU_EXCLUSIVE;
    }
    if (header->gpu_count > 1 && header->gpus_wanted >= header->gpu_count)
        str_format(where.text, sizeof where.text, "each of %u GPUs", header->gpu_count);
    else if (header->gpu_count > 1)
        str_format(where.text, sizeof where.text, "%u of %u GPUs", header->gpus_wanted, header->gpu_count);
    if (is_exclusive)
        str_format(wish.text, sizeof wish.text, "sole use of %s", where.text);
    else
        str_format(wish.text, sizeof wish.text, "%s%s on %s%s", varies ? "up to " : "",
                   most ? size_text(most).text : "a place", where.text, is_waking ? " to wake" : "");
    return wish;
}

struct short_text duration_text(int64_t nanoseconds)
{
    struct short_text result;
    long seconds = (long)(max_i64(nanoseconds, 0) / SECOND), minutes = seconds / 60, hours = minutes / 60;
    if (!minutes)
        str_format(result.text, sizeof result.text, "%lds", seconds);
    else if (!hours)
        str_format(result.text, sizeof result.text, "%ldm%02lds", minutes, seconds % 60);
    else if (hours < 24)
        str_format(result.text, sizeof result.text, "%ldh%02ldm", hours, minutes % 60);
    else
        str_format(result.text, sizeof result.text, "%ldd%02ldh", hours / 24, hours % 24);
    return result;
}
