#include "memory/picture.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "driver/answers.h"
#include "memory/memory.h"
#include "memory/objects.h"

struct roll_call {
    struct holdings holdings;
    size_t count;
    struct process_id ids[LEDGER_MEMBERS];
    const struct process_id *pointers[LEDGER_MEMBERS];
    int32_t pids[LEDGER_MEMBERS];
    struct listed_process processes[LEDGER_MEMBERS];
};

/* CUDA programs ask in their inner loops, so theirs is the one query that does not always sweep. */
static void sweep_for_query(const struct request *request, struct gpu *gpu)
{
    const struct object *client = object_find(request->client, request->client);
    bool asks_as_holder = client && client->account && client->account->is_seated, is_alone = true,
         shares = false;
    for (int level = 0; level < session.chain.depth; level++) {
        if (gpu->numbers[level] < 0)
            continue;
        is_alone &= ledger_has_one_holder(&session.chain.levels[level], gpu->numbers[level]);
        shares |= ledger_share_count(&session.chain.levels[level], gpu->numbers[level]) > 0;
    }
    if (!asks_as_holder || !is_alone)
        gpu_sweep(gpu, request->fd, asks_as_holder && !shares ? SWEEP_IF_DUE : SWEEP_IF_CHEAP);
}

static void show_memory(const struct request *request, struct gpu *gpu)
{
    uint64_t limits[CHAIN_LEVELS], tightest = gpu_limits(gpu, limits);
    uint64_t total = min_u64(tightest, gpu->id.size), free_bytes = total;
    intent.total = total;
    if (tightest == NO_LIMIT)
        return;
    sweep_for_query(request, gpu);
    for (int level = 0; level < session.chain.depth; level++) {
        struct totals totals;
        if (limits[level] == NO_LIMIT || gpu->numbers[level] < 0)
            continue;
        uint64_t limit = min_u64(limits[level], gpu->id.size);
        bool sound = ledger_totals(&session.chain.levels[level], gpu->numbers[level], &totals);
        free_bytes = min_u64(free_bytes, sound ? subtract_to_zero(limit, totals.used + totals.pending) : 0);
    }
    answer_memory(request, total, free_bytes);
}

/* The innermost quota that limits this GPU, or -1. One inside it that only measures hides nobody. */
static int limiting_level(const struct gpu *gpu)
{
    uint64_t limits[CHAIN_LEVELS];
    gpu_limits(gpu, limits);
    for (int level = 0; level < session.chain.depth; level++)
        if (limits[level] != NO_LIMIT || ledger_compute_share(&session.chain.levels[level], &gpu->id))
            return level;
    return -1;
}

/* A process with several clients has several seats, and is listed once. */
static void add_member(struct roll_call *call, const struct ledger_member *member, uint64_t bytes)
{
    size_t i = 0;
    while (i < call->count &&
           (call->ids[i].pid != member->process.pid || call->ids[i].namespace != member->process.namespace))
        i++;
    if (i == LEDGER_MEMBERS)
        return;
    if (i == call->count) {
        call->ids[i] = member->process;
        call->pointers[i] = &call->ids[i];
        call->processes[call->count++] = (struct listed_process){0};
    }
    uint32_t engines = member->engines;
    call->processes[i].bytes += bytes;
    call->processes[i].computes |= engines != ENGINE_GRAPHICS;
    call->processes[i].draws |= (engines & ENGINE_GRAPHICS) != 0;
}

static void call_the_roll(struct roll_call *call, const struct ledger *ledger, const struct gpu_id *asked,
                          int fd)
{
    call->count = 0;
    for (int number = 0; number < LEDGER_GPUS; number++) {
        /* A question about a partitioned GPU as a whole covers its instances. */
        const struct ledger_gpu *entry = &ledger->file->gpus[number];
        if (!entry->has_rows || memcmp(entry->id.uuid, asked->uuid, sizeof asked->uuid) != 0 ||
            (asked->instance && asked->instance != entry->id.instance))
            continue;
        struct gpu *gpu = gpu_register(&entry->id);
        if (gpu)
            gpu_sweep(gpu, fd, SWEEP_NOW);
        ledger_holdings(ledger, number, &call->holdings);
        for (uint32_t member = 0; member < ledger_member_count(ledger); member++)
            if (holdings_bytes(call->holdings.pages[member]))
                add_member(call, &ledger->file->members[member],
                           holdings_bytes(call->holdings.pages[member]));
    }
}

static void show_processes(const struct request *request, const struct gpu *gpu)
{
    int level = limiting_level(gpu);
    if (level < 0)
        return;
    struct roll_call *call = malloc(sizeof *call);
    size_t visible = 0;
    if (call) {
        call_the_roll(call, &session.chain.levels[level], &gpu->id, request->fd);
        session_unlock();
        process_translate(call->pointers, call->pids, call->count);
        for (size_t i = 0; i < call->count; i++) {
            call->processes[visible] = call->processes[i];
            call->processes[visible].pid = call->pids[i];
            visible += call->pids[i] != 0;
        }
    } else {
        session_unlock();
    }
    answer_processes(request, call ? call->processes : NULL, visible);
    session_lock();
    free(call);
}

void picture_serve(struct request *request)
{
    if (request_forward(request) != OUTCOME_DONE || !session.is_open)
        return;
    session_lock();
    struct gpu *gpu = object_gpu(asker_of(request), request->object);
    if (gpu && request->kind == REQUEST_MEMORY_INFO)
        show_memory(request, gpu);
    else if (gpu)
        show_processes(request, gpu);
    session_unlock();
}

uint64_t memory_total(const uint8_t uuid[16])
{
    struct gpu *gpu;
    uint64_t limits[CHAIN_LEVELS], total = 0;
    session_lock();
    if (objects_find_user(uuid, &gpu))
        total = min_u64(gpu_limits(gpu, limits), gpu->id.size);
    session_unlock();
    return total;
}
