#include "cli/output/metrics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/output/prometheus.h"
#include "config/env.h"
#include "node/history.h"
#include "node/proc.h"
#include "node/quotas.h"
#include "util/clock.h"
#include "util/math.h"

/* What a series is about. */
enum scope {
    BUILD,
    MACHINE,
    CARD,
    QUOTA,
    QUOTA_GPU,
    HAMI_CARD,
    HAMI_CONTAINER_GPU,
};

struct series {
    enum scope scope;
    struct labels labels;
    const struct overview *overview;
    const struct gpu_state *card;
    const struct quota_snapshot *quota;
    const struct gpu_snapshot *gpu;
    double busy_percent;
    int64_t last_launch;
    bool is_top_level;
};

static double known(uint64_t figure)
{
    return figure == UINT64_MAX ? NAN : (double)figure;
}

static bool only_warns(const struct series *s)
{
    return s->quota->limits.options[OPTION_MODE] == MODE_WARN;
}

static double excess(const struct series *s)
{
    return only_warns(s) && s->gpu->limit != NO_LIMIT ? (double)saturating_sub(s->gpu->peak, s->gpu->limit)
                                                      : NAN;
}

static double total_limit(const struct series *s)
{
    return s->quota->limits.total ? (double)(s->quota->limits.total + s->quota->limits.headroom) : NAN;
}

static double idle_seconds(const struct series *s)
{
    int64_t active_at = snapshot_active_at(s->quota);
    return active_at > 0 ? (double)max_i64(clock_ns(CLOCK_REALTIME) - active_at, 0) / SECOND : NAN;
}

static double live_processes(const struct series *s)
{
    size_t count = 0;
    for (size_t i = 0; i < s->gpu->process_count; i++)
        count += s->gpu->processes[i].alive;
    return (double)count;
}

static double utilization(const struct series *s)
{
    return s->card->utilization < 0 ? NAN : (double)s->card->utilization;
}

static double if_listed(const struct series *s, uint64_t figure)
{
    return s->card->hides_processes ? NAN : (double)figure;
}

static double since_last_launch(const struct series *s)
{
    return s->last_launch ? (double)saturating_sub(clock_ns(CLOCK_REALTIME) / SECOND, s->last_launch) : NAN;
}

static double queue_length(const struct series *s)
{
    size_t count = 0;
    for (size_t i = 0; i < s->overview->records.count; i++)
        count += record_is_queued(&s->overview->records.items[i].header);
    return (double)count;
}

static double longest_wait(const struct series *s)
{
    int64_t now = clock_host_ns(), longest = 0;
    for (size_t i = 0; i < s->overview->records.count; i++) {
        const struct record_header *header = &s->overview->records.items[i].header;
        if (record_is_queued(header) && !record_is_stopped(header, now))
            longest = max_i64(longest, now - header->queued_at);
    }
    return (double)longest / SECOND;
}

/* Scope, name, the value for a series s, help text. */
/* clang-format off */
#define METRICS(M) \
    M(QUOTA, gpuquota_active, s->quota->active, "1 while a process is in the quota, 0 once it has ended.") \
    M(QUOTA, gpuquota_waiting, s->quota->is_waiting, "1 while the quota's command waits in the queue.") \
    M(QUOTA, gpuquota_suspended, s->quota->is_suspended, "1 while the quota is suspended, or waits to wake.") \
    M(QUOTA, gpuquota_waking, s->quota->is_waking, "1 while it waits for the room to wake, or is being restored.") \
    M(QUOTA, gpuquota_idle_seconds, idle_seconds(s), "Time since the quota last used a GPU.") \
    M(QUOTA, gpuquota_suspends_total, s->quota->suspends.count, "Times that the quota was moved to the host.") \
    M(QUOTA, gpuquota_suspend_seconds_total, (double)s->quota->suspends.total_ns / SECOND, \
      "Time spent on moving it to the host.") \
    M(QUOTA, gpuquota_wakes_total, s->quota->wakes.count, "Times that the quota was moved back.") \
    M(QUOTA, gpuquota_wake_seconds_total, (double)s->quota->wakes.total_ns / SECOND, \
      "Time spent on moving it back.") \
    M(QUOTA, gpuquota_top_level, s->is_top_level, \
      "1 if no quota but the machine's encloses it, so that a sum by owner counts each byte once.") \
    M(QUOTA, gpuquota_total_memory_limit_bytes, total_limit(s), "The quota's limit on all GPUs together.") \
    M(QUOTA, gpuquota_warn_mode, only_warns(s), "1 if the quota only warns, and refuses nothing.") \
    M(QUOTA, gpuquota_priority, priority_number(s->quota->limits.options[OPTION_PRIORITY]), \
      "The quota's priority: -1 for low, 0 for normal and 1 for high.") \
    M(QUOTA, gpuquota_counting_failed, s->quota->has_uncounted, \
      "1 if GPU memory was refused or let through because it could not be counted.") \
    M(QUOTA_GPU, gpuquota_memory_limit_bytes, known(s->gpu->limit), "The quota's memory limit on the GPU.") \
    M(QUOTA_GPU, gpuquota_memory_used_bytes, s->gpu->used, "Memory that the quota holds on the GPU.") \
    M(QUOTA_GPU, gpuquota_memory_peak_bytes, s->gpu->peak, "The most that it has held.") \
    M(QUOTA_GPU, gpuquota_memory_reserved_bytes, s->gpu->reserved, "Memory that is promised to the quota.") \
    M(QUOTA_GPU, gpuquota_memory_held_bytes, s->gpu->held, "The unused part of that, which is kept for it.") \
    M(QUOTA_GPU, gpuquota_memory_shortfall_bytes, reservation_shortfall(s->gpu->reserved, s->gpu->used, s->gpu->held), \
      "The part of the reservation that another program has taken.") \
    M(QUOTA_GPU, gpuquota_memory_suspended_bytes, s->gpu->suspended, \
      "Memory that the quota's suspended processes have moved from the GPU to the host.") \
    M(QUOTA_GPU, gpuquota_memory_context_bytes, s->gpu->bytes[KIND_CONTEXT], \
      "The part in use for contexts and the runtime.") \
    M(QUOTA_GPU, gpuquota_memory_data_bytes, s->gpu->bytes[KIND_DATA], "The part in use for data.") \
    M(QUOTA_GPU, gpuquota_memory_shared_bytes, s->gpu->bytes[KIND_SHARED], \
      "The part that is shared between processes.") \
    M(QUOTA_GPU, gpuquota_memory_managed_bytes, s->gpu->bytes[KIND_MANAGED], \
      "The part that is managed memory.") \
    M(QUOTA_GPU, gpuquota_memory_excess_bytes, excess(s), "In warn mode, how far the peak is over the limit.") \
    M(QUOTA_GPU, gpuquota_refusals_total, s->gpu->refusals, "Requests to the driver that a limit refused.") \
    M(QUOTA_GPU, gpuquota_overruns_total, s->gpu->overruns, "Requests that warn mode let past the limit.") \
    M(QUOTA_GPU, gpuquota_driver_failures_total, s->gpu->driver_failures, \
      "Requests within the limit for which the driver had no memory.") \
    M(QUOTA_GPU, gpuquota_compute_limit_ratio, share_on_gpu(s->gpu), \
      "The quota's share of the GPU's time, from 0 to 1.") \
    M(QUOTA_GPU, gpuquota_gpu_seconds_total, (double)s->gpu->gpu_ns / SECOND, \
      "GPU time used, where it is measured.") \
    M(QUOTA_GPU, gpuquota_wait_seconds_total, (double)s->gpu->wait_ns / SECOND, \
      "Time for which launches waited for the compute share.") \
    M(QUOTA_GPU, gpuquota_processes, live_processes(s), "The quota's processes on the GPU.") \
    M(CARD, gpuquota_card_memory_size_bytes, s->card->device.id.size, "Memory that the card can hand out.") \
    M(CARD, gpuquota_card_memory_used_bytes, known(gpu_state_used(s->card)), "Memory in use on the card.") \
    M(CARD, gpuquota_card_memory_committed_bytes, s->card->committed, \
      "The sum of the limits of the active quotas that use the card, without nested and suspended ones.") \
    M(CARD, gpuquota_card_memory_reserved_bytes, s->card->reservations.reserved, \
      "The sum of all users' reservations, with nested ones counted once.") \
    M(CARD, gpuquota_card_memory_held_bytes, s->card->reservations.held, \
      "Their unused part, which the driver counts as used and lists under no process.") \
    M(CARD, gpuquota_card_waiting_jobs, s->card->reservations.waiting, "Queued jobs that the card would suit.") \
    M(CARD, gpuquota_card_memory_unmetered_bytes, if_listed(s, gpu_state_unmetered_bytes(s->card)), \
      "Memory of the processes that no quota counts.") \
    M(CARD, gpuquota_card_unmetered_processes, if_listed(s, s->card->unmetered_count), \
      "Processes that the driver lists and no quota counts.") \
    M(CARD, gpuquota_card_utilization_ratio, utilization(s) / 100, "How busy the card is, from 0 to 1.") \
    M(BUILD, gpuquota_build_info, ((void)s, 1), "1, with the exporter's version as a label.") \
    M(MACHINE, gpuquota_driver_up, !*s->overview->driver_error.text, "1 if NVML lists the GPUs.") \
    M(MACHINE, gpuquota_queue_jobs, queue_length(s), "Jobs of all users that wait for room.") \
    M(MACHINE, gpuquota_queue_longest_wait_seconds, longest_wait(s), \
      "How long the oldest of them has waited, not counting stopped ones.") \
    M(MACHINE, gpuquota_unreadable_ledgers, s->overview->scan.unreadable, \
      "Files that are named like ledgers and cannot be read as such.") \
    M(MACHINE, gpuquota_truncated_tenants, s->overview->scan.truncated_count, \
      "Users and containers that have more ledgers than one search reads.") \
    M(HAMI_CARD, hami_host_gpu_memory_used_bytes, known(gpu_state_used(s->card)), "Memory in use on the card.") \
    M(HAMI_CARD, hami_host_gpu_utilization_ratio, utilization(s), "How busy the card is, from 0 to 100.") \
    M(HAMI_CONTAINER_GPU, hami_vgpu_memory_used_bytes, s->gpu->used, "Memory that the container holds.") \
    M(HAMI_CONTAINER_GPU, hami_vgpu_memory_limit_bytes, s->gpu->limit == NO_LIMIT ? 0 : s->gpu->limit, \
      "The container's memory limit; 0 for none.") \
    M(HAMI_CONTAINER_GPU, hami_vgpu_memory_context_bytes, s->gpu->bytes[KIND_CONTEXT], \
      "The part in use for contexts and the runtime, kernel code included.") \
    M(HAMI_CONTAINER_GPU, hami_vgpu_memory_buffer_bytes, s->gpu->used - s->gpu->bytes[KIND_CONTEXT], \
      "The rest of what is in use.") \
    M(HAMI_CONTAINER_GPU, hami_container_device_memory_bytes, s->gpu->used, \
      "Memory that the container holds.") \
    M(HAMI_CONTAINER_GPU, hami_container_device_utilization_ratio, s->busy_percent, \
      "The container's GPU time since the last scrape, from 0 to 100.") \
    M(HAMI_CONTAINER_GPU, hami_container_last_kernel_elapsed_seconds, since_last_launch(s), \
      "Time since the container last launched a kernel, on any GPU.")
/* clang-format on */

#define DEFINE_READER(scope, name, figure, help)      \
    static double read_##name(const struct series *s) \
    {                                                 \
        return (double)(figure);                      \
    }
METRICS(DEFINE_READER)

static const struct metric {
    enum scope scope;
    const char *name, *help;
    double (*read)(const struct series *series);
} metrics[] = {
#define DEFINE_ROW(scope, name, figure, help) {scope, #name, help, read_##name},
    METRICS(DEFINE_ROW)};

struct series_list {
    const struct overview *overview;
    size_t count;
    struct series *items;
};

static struct series *add_series(struct series_list *list, enum scope scope)
{
    struct series *series = &list->items[list->count++];
    *series = (struct series){.scope = scope, .overview = list->overview};
    return series;
}

/* Escapes the path without loss, so that two ledgers never get the same label. */
static void label_ledger(struct labels *labels, const char *name, const char *path)
{
    char text[3 * LEDGER_PATH], *end = text;
    for (const unsigned char *at = (const unsigned char *)path; *at; at++) {
        if (*at > ' ' && *at < 0x7F && *at != '=')
            *end++ = (char)*at;
        else
            end += sprintf(end, "=%02X", *at);
    }
    *end = '\0';
    labels_add(labels, name, text);
}

static void label_container(struct labels *labels, const struct container *container)
{
    labels_add(labels, "namespace", container->namespace);
    labels_add(labels, "pod", container->pod);
    labels_add(labels, "container", container->name);
}

static void label_gpu(struct labels *labels, const struct gpu_id *id, const struct gpu_state *card)
{
    labels_add_number(labels, "gpu", card ? card->device.id.index : -1);
    labels_add(labels, "uuid", uuid_text(id->uuid, 32).text);
    labels_add_number(labels, "mig_instance", (int64_t)id->instance - 1);
}

static void add_quota(struct series_list *list, const struct found_quota *quota,
                      const struct gpu_snapshot *gpu)
{
    struct series *series = add_series(list, gpu ? QUOTA_GPU : QUOTA);
    struct labels *labels = &series->labels;
    series->quota = &quota->snapshot;
    series->gpu = gpu;
    series->is_top_level =
        !is_machine_quota(&quota->snapshot) && (!quota->parent || is_machine_quota(&quota->parent->snapshot));
    labels_add(labels, "quota", quota->name.text);
    labels_add(labels, "owner", user_text(quota->snapshot.owner).text);
    label_ledger(labels, "ledger", quota->snapshot.path);
    if (quota->parent)
        label_ledger(labels, "parent", quota->parent->snapshot.path);
    label_container(labels, &quota->container);
    if (gpu)
        label_gpu(labels, &gpu->id, overview_gpu(list->overview, &gpu->id));
}

/* HAMi's labels do not name the ledger, so two ledgers could give the same series. */
static void drop_last_if_duplicate(struct series_list *list)
{
    struct series *last = &list->items[list->count - 1];
    for (const struct series *other = list->items; last->labels.text && other < last; other++)
        if (other->scope == last->scope && other->labels.text &&
            !strcmp(other->labels.text, last->labels.text)) {
            labels_free(&last->labels);
            list->count--;
            return;
        }
}

static void add_hami_container(struct series_list *list, const struct found_quota *quota,
                               const struct gpu_snapshot *gpu)
{
    struct series *series = add_series(list, HAMI_CONTAINER_GPU);
    series->quota = &quota->snapshot;
    series->gpu = gpu;
    series->last_launch = quota->last_launch;
    series->busy_percent = history_busy_percent(history_get(quota->snapshot.path, &gpu->id, 0), gpu->gpu_ns);
    label_container(&series->labels, &quota->container);
    labels_add_number(&series->labels, "vdevice_index", gpu->id.index);
    labels_add(&series->labels, "device_uuid", uuid_text(gpu->id.uuid, 32).text);
    drop_last_if_duplicate(list);
}

static void add_card(struct series_list *list, const struct gpu_state *card, bool with_hami_names)
{
    struct series *series = add_series(list, CARD);
    series->card = card;
    label_gpu(&series->labels, &card->device.id, card);
    labels_add(&series->labels, "model", card->device.name);
    if (!with_hami_names || card->device.id.instance)
        return;
    char host[256] = "";
    const char *node = environment_get("NODE_NAME");
    gethostname(host, sizeof host - 1);
    series = add_series(list, HAMI_CARD);
    series->card = card;
    labels_add(&series->labels, "node", node ? node : host);
    labels_add_number(&series->labels, "device_index", card->device.id.index);
    labels_add(&series->labels, "device_uuid", card->device.uuid);
    labels_add(&series->labels, "device_type", card->device.name);
}

static bool gather(struct series_list *list, bool with_hami_names)
{
    const struct overview *overview = list->overview;
    const struct scan *scan = &overview->scan;
    size_t max = 2 + 2 * overview->gpu_count;
    for (size_t i = 0; i < scan->count; i++)
        max += 1 + 2 * scan->quotas[i]->snapshot.gpu_count;
    if (!(list->items = calloc(max, sizeof *list->items)))
        return false;
    labels_add(&add_series(list, BUILD)->labels, "version", GPUQUOTA_VERSION);
    add_series(list, MACHINE);
    for (size_t i = 0; i < overview->gpu_count; i++)
        if (overview->gpus[i].is_listed)
            add_card(list, &overview->gpus[i], with_hami_names);
    for (size_t i = 0; i < scan->count; i++) {
        const struct found_quota *quota = scan->quotas[i];
        bool has_hami_names = with_hami_names && quota->is_container_quota && *quota->container.pod &&
                              scan_container_quota(scan, i) == quota;
        add_quota(list, quota, NULL);
        for (size_t j = 0; j < quota->snapshot.gpu_count; j++) {
            add_quota(list, quota, &quota->snapshot.gpus[j]);
            if (has_hami_names)
                add_hami_container(list, quota, &quota->snapshot.gpus[j]);
        }
    }
    history_prune();
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].labels.is_incomplete)
            return false;
    return true;
}

static void write_all(FILE *out, const struct series_list *list, struct metrics_format style)
{
    struct metric_writer writer = metric_writer_start(out, style.as_json);
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        if (metric->scope >= HAMI_CARD && !style.with_hami_names)
            continue;
        metric_writer_family(&writer, metric->name, metric->help);
        for (size_t i = 0; i < list->count; i++)
            if (list->items[i].scope == metric->scope)
                metric_writer_sample(&writer, &list->items[i].labels, metric->read(&list->items[i]));
    }
    metric_writer_end(&writer);
}

bool metrics_write(FILE *out, const struct overview *overview, struct metrics_format style)
{
    struct series_list list = {.overview = overview};
    bool gathered = gather(&list, style.with_hami_names);
    if (gathered)
        write_all(out, &list, style);
    for (size_t i = 0; i < list.count; i++)
        labels_free(&list.items[i].labels);
    free(list.items);
    return gathered;
}
