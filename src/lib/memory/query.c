#include "lib/memory/query.h"

#include <stdlib.h>
#include <string.h>

#include "ledger/snapshot.h"
#include "lib/memory/memory.h"
#include "lib/runtime/handles.h"
#include "nvidia/rm_rewrite.h"
#include "util/clock.h"
#include "util/math.h"

/* The last answer to a thread, and what it rested on. */
struct answer {
    uint32_t client, object;
    unsigned handles_epoch;
    int depth;
    int64_t good_until; /* 0 if it is not to be repeated; INT64_MAX if there is nobody else who could die */
    uint64_t total, free_bytes; /* a free figure of NO_LIMIT leaves the driver's answer alone */
    struct ledger_watch watches[LEVELS_MAX];
};

static _Thread_local struct answer last_answer __attribute__((tls_model("initial-exec")));

/* CUDA programs ask in their inner loops, so theirs is the one query that does not always sweep. Returns for
 * how long the next need not. */
static int64_t sweep_for_query(const struct request *request, struct gpu *gpu)
{
    const struct handle *client = handle_find(request->client, request->client);
    bool is_lazy = client && client->account && client->account->is_seated, is_alone = true;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        const struct ledger *ledger = &session.hierarchy.levels[level];
        is_lazy &= gpu->numbers[level] >= 0 && !ledger_shared_mem_count(ledger, gpu->numbers[level]);
        is_alone &= is_lazy && ledger_has_one_holder(ledger, gpu->numbers[level]);
    }
    if (is_alone)
        return INT64_MAX;
    gpu_reap(gpu, request->fd, is_lazy ? REAP_IF_DUE : REAP_IF_CHEAP);
    return is_lazy ? gpu_next_sweep(gpu) : 0;
}

static void give_answer(const struct request *request, const struct answer *answer)
{
    call_context.total = answer->total;
    if (answer->free_bytes != NO_LIMIT)
        rm_rewrite_memory(request, answer->total, answer->free_bytes);
}

/* A partitioned GPU holds nothing itself: its use is that of its instances, as its list of processes is. */
static uint64_t use_of_instances(const struct ledger *ledger, const struct gpu_id *whole)
{
    uint64_t used = 0;
    for (int number = 0; !whole->instance && number < ledger_gpu_count(ledger); number++) {
        struct gpu_id id;
        struct totals totals;
        if (ledger_gpu_id(ledger, number, &id) && id.instance &&
            memcmp(id.uuid, whole->uuid, sizeof whole->uuid) == 0 && ledger_totals(ledger, number, &totals))
            used += totals.used;
    }
    return used;
}

static void show_memory(const struct request *request, struct gpu *gpu)
{
    struct answer answer = {.client = request->client,
                            .object = request->object,
                            .handles_epoch = handles_epoch,
                            .depth = session.hierarchy.depth,
                            .free_bytes = NO_LIMIT};
    /* Noted first, so that a change from here on makes the answer stale. */
    for (int level = 0; level < answer.depth; level++)
        answer.watches[level] = ledger_watch_start(&session.hierarchy.levels[level], gpu->numbers[level]);
    answer.good_until = sweep_for_query(request, gpu);
    uint64_t level_limits[LEVELS_MAX];
    answer.total = min_u64(gpu_limits(gpu, level_limits), gpu->id.size);
    for (int level = 0; level < answer.depth; level++) {
        struct totals totals = {0};
        if (level_limits[level] == NO_LIMIT)
            continue;
        uint64_t limit = min_u64(level_limits[level], gpu->id.size);
        bool sound = gpu->numbers[level] < 0 ||
                     ledger_totals(&session.hierarchy.levels[level], gpu->numbers[level], &totals);
        uint64_t used =
            totals.used + totals.pending + use_of_instances(&session.hierarchy.levels[level], &gpu->id);
        answer.free_bytes = min_u64(answer.free_bytes, sound ? saturating_sub(limit, used) : 0);
    }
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

/* The innermost quota that limits this GPU, or -1. One inside it that only measures hides nobody. */
static int limiting_level(const struct gpu *gpu)
{
    uint64_t level_limits[LEVELS_MAX];
    gpu_limits(gpu, level_limits);
    for (int level = 0; level < session.hierarchy.depth; level++)
        if (level_limits[level] != NO_LIMIT ||
            ledger_compute_share(&session.hierarchy.levels[level], &gpu->id))
            return level;
    return -1;
}

static struct process_snapshot *list_processes(const struct ledger *ledger, const struct gpu_id *asked,
                                               int fd, size_t *count)
{
    int numbers[LEDGER_GPUS];
    size_t gpu_count = 0;
    for (int number = 0; number < ledger_gpu_count(ledger); number++) {
        /* A question about a partitioned GPU as a whole covers its instances. */
        struct gpu_id id;
        if (!ledger_gpu_is_counted(ledger, number) || !ledger_gpu_id(ledger, number, &id) ||
            memcmp(id.uuid, asked->uuid, sizeof asked->uuid) != 0 ||
            (asked->instance && asked->instance != id.instance))
            continue;
        struct gpu *gpu = gpu_register(&id);
        if (gpu)
            gpu_reap(gpu, fd, REAP_NOW);
        numbers[gpu_count++] = number;
    }
    return ledger_list_processes(ledger, numbers, gpu_count, NULL, count);
}

static void show_processes(const struct request *request, const struct gpu *gpu)
{
    int level = limiting_level(gpu);
    if (level < 0)
        return;
    size_t count, visible = 0;
    struct process_snapshot *all =
        list_processes(&session.hierarchy.levels[level], &gpu->id, request->fd, &count);
    runtime_unlock();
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
    runtime_lock();
}

void query_dispatch(struct request *request)
{
    if (request_forward(request) != REQUEST_DONE || !session.is_open)
        return;
    runtime_lock();
    guard_ledgers();
    struct gpu *gpu = object_gpu(asker_of(request), request->object);
    if (gpu && request->kind == REQUEST_MEMORY_INFO)
        show_memory(request, gpu);
    else if (gpu)
        show_processes(request, gpu);
    runtime_unlock();
}

uint64_t memory_total(const uint8_t uuid[16])
{
    struct gpu *gpu;
    uint64_t level_limits[LEVELS_MAX], total = 0;
    runtime_lock();
    if (objects_find_user(uuid, &gpu))
        total = min_u64(gpu_limits(gpu, level_limits), gpu->id.size);
    runtime_unlock();
    return total;
}
