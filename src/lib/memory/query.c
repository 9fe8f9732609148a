/* The view from inside: total and free memory are the quota's, and its processes are the only ones.
 * A quota that only measures changes no answer. */
#include <stdlib.h>
#include <string.h>

#include "ledger/snapshot.h"
#include "lib/memory/allocation.h"
#include "nvidia/rm_rewrite.h"
#include "util/clock.h"
#include "util/math.h"

/* The last answer to a thread's memory query, and what it rested on. */
struct answer {
    uint32_t client, object;
    unsigned handles_epoch;
    int depth;
    int64_t good_until; /* 0 if it is not to be repeated; INT64_MAX if there is nobody else who could die */
    uint64_t total, free_bytes; /* a free figure of NO_LIMIT leaves the driver's answer alone */
    struct ledger_watch watches[LEVELS_MAX];
};

static THREAD_LOCAL struct answer last_answer;
THREAD_LOCAL uint64_t memory_queried_total;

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
    if (is_alone)
        return INT64_MAX;
    gpu_reap(hierarchy, gpu, request->fd, is_lazy ? REAP_IF_DUE : REAP_IF_CHEAP);
    return is_lazy ? gpu_next_reap(gpu) : 0;
}

static void give_answer(const struct request *request, const struct answer *answer)
{
    memory_queried_total = answer->total;
    if (answer->free_bytes != NO_LIMIT)
        rm_rewrite_memory(request, answer->total, answer->free_bytes);
}

/* NULL if the driver's answer stands. */
static struct gpu *forward_query(struct request *request, struct hierarchy **hierarchy)
{
    *hierarchy = runtime_hierarchy();
    return request_forward(request) == REQUEST_DONE && *hierarchy
               ? gpu_of_handle(rm_client_of(request), request->object)
               : NULL;
}

void query_on_memory(struct request *request)
{
    struct hierarchy *hierarchy;
    unsigned epoch = handles_epoch;
    struct gpu *gpu = forward_query(request, &hierarchy);
    if (!gpu)
        return;
    struct answer answer = {.client = request->client,
                            .object = request->object,
                            .handles_epoch = epoch,
                            .depth = hierarchy->depth,
                            .free_bytes = NO_LIMIT};
    /* First, so that any change from here on makes the answer stale. */
    for (int level = 0; level < hierarchy->depth; level++)
        answer.watches[level] = ledger_watch_start(&hierarchy->levels[level],
                                                   ledger_find_gpu(&hierarchy->levels[level], &gpu->id));
    runtime_lock();
    answer.good_until = reap_for_query(hierarchy, request, gpu);
    runtime_unlock();

    uint64_t limits[LEVELS_MAX];
    answer.total = min_u64(gpu_limits(hierarchy, gpu, limits), gpu->id.size);
    for (int level = 0; level < hierarchy->depth; level++)
        if (limits[level] != NO_LIMIT)
            answer.free_bytes =
                min_u64(answer.free_bytes, free_in_quota(&hierarchy->levels[level], &gpu->id,
                                                         min_u64(limits[level], gpu->id.size)));
    last_answer = answer;
    give_answer(request, &answer);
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

uint64_t memory_total(const uint8_t uuid[16])
{
    struct hierarchy *hierarchy = runtime_hierarchy();
    struct gpu *gpu;
    uint64_t limits[LEVELS_MAX];
    if (!hierarchy)
        return 0;
    runtime_lock();
    bool is_in_use = client_using_gpu(uuid, &gpu) != NULL;
    runtime_unlock();
    return is_in_use ? min_u64(gpu_limits(hierarchy, gpu, limits), gpu->id.size) : 0;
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

void query_on_processes(struct request *request)
{
    struct hierarchy *hierarchy;
    struct gpu *gpu = forward_query(request, &hierarchy);
    const struct ledger *ledger = gpu ? limiting_ledger(hierarchy, gpu) : NULL;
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
