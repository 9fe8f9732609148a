/* The view from inside: total and free memory are the quota's, and its processes are the only ones.
 * A quota that only measures changes no answer. */
#include <stdlib.h>
#include <string.h>

#include "ledger/snapshot.h"
#include "lib/memory/allocation.h"
#include "nvidia/rm_ioctl.h"
#include "nvidia/rm_rewrite.h"
#include "quota/total.h"
#include "util/clock.h"
#include "util/math.h"

#define CUDA_ROUNDING (2 * MIB) /* by how much libcuda's figures may differ from those that it was given */

/* The last answer to a thread's memory query, and what it rested on. */
struct answer {
    uint32_t client, object;
    unsigned handles_epoch;
    int depth;
    int64_t good_until; /* 0 if it is not to be repeated; INT64_MAX if there is nobody else who could die */
    const struct gpu *gpu;
    uint64_t total, free_bytes; /* the quota's; the second is NO_LIMIT if there is no limit */
    uint64_t held;              /* by its reservations, which counts as free */
    uint64_t shown_free;        /* which the card's own figure may have lowered */
    bool may_be_capped;         /* the driver has cgroup limits */
    struct ledger_watch watches[LEVELS_MAX];
};

static THREAD_LOCAL struct answer last_answer;
THREAD_LOCAL bool memory_was_queried;

/* A question about a partitioned GPU as a whole covers its instances. */
static bool entry_is_covered(const struct ledger *ledger, int entry, const struct gpu_id *asked,
                             struct gpu_id *id)
{
    return ledger_gpu_is_counted(ledger, entry) && ledger_gpu_id(ledger, entry, id) &&
           memcmp(id->uuid, asked->uuid, sizeof id->uuid) == 0 &&
           (!asked->instance || asked->instance == id->instance);
}

static uint64_t free_in_quota(const struct ledger *ledger, const struct gpu_id *asked, uint64_t limit)
{
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++) {
        struct gpu_id id;
        struct totals totals;
        if (entry_is_covered(ledger, entry, asked, &id))
            limit = ledger_totals(ledger, entry, &totals)
                        ? saturating_sub(limit, totals.used + totals.pending)
                        : 0;
    }
    return limit;
}

/* CUDA programs ask in their inner loops, so theirs is the one query that does not always reap. Returns until
 * when the next need not. */
static int64_t reap_for_query(struct hierarchy *hierarchy, const struct request *request, struct gpu *gpu)
{
    const struct handle *handle = handle_find(request->client, request->client);
    bool is_lazy = handle && handle->client && handle->client->hierarchy, is_alone = true;
    for (int level = 0; level < hierarchy->depth; level++) {
        const struct ledger *ledger = &hierarchy->levels[level];
        int entry = ledger_find_gpu(ledger, &gpu->id);
        is_lazy &= entry >= 0 && !ledger_shared_mem_count(ledger, entry);
        is_alone &= is_lazy && ledger_has_one_holder(ledger, entry);
    }
    if (hierarchy_has_total(hierarchy)) {
        struct ctl_file ctl = ctl_file_of(request->fd);
        hierarchy_reap_totals(hierarchy, &ctl);
        is_lazy = is_alone = false; /* the other GPUs are not watched */
    }
    if (is_alone)
        return INT64_MAX;
    gpu_reap(hierarchy, gpu, request->fd, is_lazy ? REAP_IF_DUE : REAP_IF_CHEAP);
    return is_lazy ? gpu_next_reap(gpu) : 0;
}

static void give_answer(const struct request *request, struct answer *answer)
{
    memory_was_queried = true;
    if (answer->gpu->shown_totals[0]) /* there is a limit, or there was one */
        answer->shown_free = rm_rewrite_memory(request, answer->total, answer->free_bytes, answer->held);
}

/* NULL if the driver's answer stands. */
static struct gpu *forward_query(struct request *request)
{
    return request_forward(request) == REQUEST_DONE && runtime_hierarchy()
               ? gpu_of_handle(rm_client_of(request), request->object)
               : NULL;
}

/* The hierarchy to answer a query from, or NULL. A ledger that another user could truncate is replaced by a
 * copy. */
static struct hierarchy *begin_query(void)
{
    struct hierarchy *live = runtime_hierarchy();
    if (!live)
        return NULL;
    int top = live->depth - 1;
    struct hierarchy *safe = live->levels[top].is_multi_user ? calloc(1, sizeof *safe) : NULL;
    if (!safe || !ledger_copy(&safe->levels[top], &live->levels[top])) {
        free(safe);
        return live;
    }
    safe->depth = live->depth;
    for (int level = 0; level < top; level++)
        safe->levels[level] = live->levels[level];
    return safe;
}

static void end_query(struct hierarchy *hierarchy)
{
    struct ledger *top = &hierarchy->levels[hierarchy->depth - 1];
    if (top->is_copy) {
        ledger_close(top);
        free(hierarchy);
    }
}

uint64_t memory_free_in_hierarchy(struct hierarchy *hierarchy, struct gpu *gpu, uint64_t *total)
{
    uint64_t limits[LEVELS_MAX], free_bytes = NO_LIMIT;
    *total = min_u64(gpu_limits(hierarchy, gpu, limits), gpu->id.size);
    for (int level = 0; level < hierarchy->depth; level++)
        if (limits[level] != NO_LIMIT)
            free_bytes = min_u64(
                free_bytes, free_in_quota(&hierarchy->levels[level], &gpu->id,
                                          saturating_sub(min_u64(limits[level], gpu->id.size),
                                                         reserve_promised_inside(hierarchy, gpu, level))));
    return min_u64(free_bytes, hierarchy_total_room(hierarchy, &gpu->id, runtime_node_dir()));
}

static void note_shown_total(struct gpu *gpu, uint64_t total)
{
    for (size_t i = 0; i < COUNT_OF(gpu->shown_totals); i++) {
        uint64_t noted = 0;
        if (atomic_compare_exchange_strong(&gpu->shown_totals[i], &noted, total) || noted == total)
            return;
    }
}

void query_on_memory(struct request *request)
{
    unsigned epoch = handles_epoch;
    struct gpu *gpu = forward_query(request);
    struct hierarchy *hierarchy = gpu ? begin_query() : NULL;
    if (!hierarchy)
        return;
    struct answer answer = {.client = request->client,
                            .object = request->object,
                            .handles_epoch = epoch,
                            .depth = hierarchy->depth,
                            .gpu = gpu,
                            .may_be_capped = driver_release(request->fd) >= FIRST_DRIVER_WITH_CGROUP_LIMIT};
    /* First, so that any change from here on makes the answer stale. */
    for (int level = 0; level < hierarchy->depth; level++)
        answer.watches[level] = ledger_watch_start(&hierarchy->levels[level],
                                                   ledger_find_gpu(&hierarchy->levels[level], &gpu->id));
    runtime_lock();
    answer.good_until = reap_for_query(hierarchy, request, gpu);
    runtime_unlock();

    answer.free_bytes = memory_free_in_hierarchy(hierarchy, gpu, &answer.total);
    for (int level = 0; level < hierarchy->depth; level++) {
        const struct ledger *ledger = &hierarchy->levels[level];
        int entry = ledger_wants_reserve(ledger) ? ledger_find_gpu(ledger, &gpu->id) : -1;
        answer.held = max_u64(answer.held, entry >= 0 ? ledger_held(ledger, entry) : 0);
        if (entry >= 0 || ledger_has_inner_reservations(ledger))
            answer.good_until = 0; /* these change without a charge */
    }
    end_query(hierarchy);
    if (answer.free_bytes != NO_LIMIT)
        note_shown_total(gpu, max_u64(answer.total, 1));
    last_answer = answer;
    give_answer(request, &last_answer);
}

bool memory_can_repeat_answer(const struct request *request)
{
    const struct answer *answer = &last_answer;
    if (!answer->good_until || answer->client != request->client || answer->object != request->object ||
        answer->handles_epoch != handles_epoch)
        return false;
    for (int level = 0; level < answer->depth; level++)
        if (ledger_watch_has_changed(&answer->watches[level]))
            return false;
    return answer->good_until == INT64_MAX || clock_ns(CLOCK_MONOTONIC) <= answer->good_until;
}

void memory_repeat_answer(const struct request *request)
{
    if (request_succeeded(request))
        give_answer(request, &last_answer);
}

/* libcuda keeps the total that it saw at start-up, but a limit can change. So a total that came from us is
 * replaced. Any other is libcuda's own, which may be the driver's cgroup limit, and is only ever lowered. */
static uint64_t corrected_total(const struct gpu *gpu, uint64_t cudas, uint64_t now, bool has_limit)
{
    for (size_t i = 0; i < COUNT_OF(gpu->shown_totals); i++)
        if (gpu->shown_totals[i] && gpu->shown_totals[i] - cudas < CUDA_ROUNDING)
            return now;
    return has_limit ? min_u64(cudas, now) : cudas;
}

/* NULL unless the process is in a quota and uses this GPU. */
static struct gpu *gpu_in_use(const uint8_t uuid[16], int *fd)
{
    struct gpu *gpu;
    runtime_lock();
    const struct client *client = runtime_hierarchy() ? client_using_gpu(uuid, &gpu) : NULL;
    *fd = client ? client->fd : -1;
    runtime_unlock();
    return client ? gpu : NULL;
}

/* The driver has no figures for a unified GPU, so libcuda gives the machine's. */
__attribute__((cold)) static void correct_unified_info(size_t *free_bytes, size_t *total)
{
    CUcontext context;
    uint8_t uuid[16];
    int fd;
    struct caller_state caller = runtime_enter();
    struct gpu *gpu = cuda_current_gpu(&context, uuid) ? gpu_in_use(uuid, &fd) : NULL;
    struct hierarchy *hierarchy = gpu && gpu->is_unified ? begin_query() : NULL;
    if (hierarchy) {
        runtime_lock();
        gpu_reap(hierarchy, gpu, fd, REAP_IF_CHEAP);
        runtime_unlock();
        uint64_t limit, left = memory_free_in_hierarchy(hierarchy, gpu, &limit);
        end_query(hierarchy);
        if (free_bytes)
            *free_bytes = min_u64(*free_bytes, left);
        if (total && left != NO_LIMIT)
            *total = min_u64(*total, limit);
    }
    runtime_leave(caller);
}

void memory_correct_info(size_t *free_bytes, size_t *total)
{
    const struct answer *answer = &last_answer;
    if (!memory_was_queried || answer->gpu->is_unified) {
        correct_unified_info(free_bytes, total);
    } else if (total && *total != answer->total) {
        uint64_t corrected =
            corrected_total(answer->gpu, *total, answer->total, answer->free_bytes != NO_LIMIT);
        /* A raised limit may have passed the cgroup's. libcuda then shows less free memory than it was given,
         * and all that is known of the cgroup's limit is that it is no less than that. */
        if (corrected > *total && answer->may_be_capped &&
            (!free_bytes || *free_bytes + CUDA_ROUNDING < answer->shown_free))
            corrected = max_u64(*total, free_bytes ? *free_bytes : 0);
        *total = corrected;
    }
}

/* What cuMemGetInfo shows if this GPU is the current context's, and otherwise the fallback. */
static uint64_t total_by_query(const uint8_t uuid[16], uint64_t fallback)
{
    CUcontext context;
    uint8_t current[16];
    size_t free_bytes, total;
    if (!cuda_current_gpu(&context, current) || memcmp(current, uuid, sizeof current) != 0)
        return fallback;
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    memory_was_queried = false;
    CUresult result = cuda()->cuMemGetInfo_v2(&free_bytes, &total);
    cuda()->cuThreadExchangeStreamCaptureMode(&mode);
    if (result != CUDA_SUCCESS)
        return fallback;
    memory_correct_info(&free_bytes, &total);
    return total;
}

void memory_correct_total(size_t *total, CUdevice device)
{
    uint8_t uuid[16];
    int fd;
    struct caller_state caller = runtime_enter();
    struct gpu *gpu =
        total && cuda()->cuDeviceGetUuid(uuid, device) == CUDA_SUCCESS ? gpu_in_use(uuid, &fd) : NULL;
    struct hierarchy *hierarchy = gpu ? begin_query() : NULL;
    if (hierarchy) {
        uint64_t limits[LEVELS_MAX], limit = gpu_limits(hierarchy, gpu, limits);
        end_query(hierarchy);
        uint64_t corrected = corrected_total(gpu, *total, min_u64(limit, gpu->id.size), limit != NO_LIMIT);
        bool may_pass_cap = corrected > *total && driver_release(fd) >= FIRST_DRIVER_WITH_CGROUP_LIMIT;
        *total = may_pass_cap ? total_by_query(uuid, *total) : corrected;
    }
    runtime_leave(caller);
}

/* The innermost quota that limits this GPU, or NULL. One inside it that only measures hides nobody. */
static const struct ledger *limiting_ledger(struct hierarchy *hierarchy, const struct gpu *gpu)
{
    uint64_t limits[LEVELS_MAX];
    gpu_limits(hierarchy, gpu, limits);
    for (int level = 0; level < hierarchy->depth; level++)
        if (limits[level] != NO_LIMIT || ledger_compute_share(&hierarchy->levels[level], &gpu->id))
            return &hierarchy->levels[level];
    return NULL;
}

static void show_processes(const struct request *request, struct hierarchy *hierarchy, const struct gpu *gpu)
{
    const struct ledger *ledger = limiting_ledger(hierarchy, gpu);
    if (!ledger)
        return;
    int entries[LEDGER_GPUS];
    size_t entry_count = 0, count, visible = 0;
    runtime_lock();
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++) {
        struct gpu_id id;
        if (!entry_is_covered(ledger, entry, &gpu->id, &id))
            continue;
        entries[entry_count++] = entry;
        struct gpu *covered = gpu_register(&id);
        if (covered)
            gpu_reap(hierarchy, covered, request->fd, REAP_NOW);
    }
    runtime_unlock();

    struct process_snapshot *all = ledger_list_processes(ledger, entries, entry_count, NULL, &count);
    processes_find_pids(all, count);
    struct listed_process *listed = calloc(count + 1, sizeof *listed);
    for (size_t i = 0; listed && i < count; i++)
        if (all[i].used && all[i].pid)
            listed[visible++] = (struct listed_process){.pid = all[i].pid,
                                                        .bytes = all[i].used,
                                                        .computes = all[i].engines & ENGINE_COMPUTE,
                                                        .draws = all[i].engines & ENGINE_GRAPHICS};
    rm_rewrite_processes(request, listed, visible);
    free(listed);
    free(all);
}

void query_on_processes(struct request *request)
{
    const struct gpu *gpu = forward_query(request);
    struct hierarchy *hierarchy = gpu ? begin_query() : NULL;
    if (!hierarchy)
        return;
    show_processes(request, hierarchy, gpu);
    end_query(hierarchy);
}
