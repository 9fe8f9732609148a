#include "hami/region_update.h"

#include <string.h>

#include "util/math.h"

enum {
    MOST_ATTEMPTS = 8
};

/* Most words stay as they are, and a store would take their cache line from every other process. */
#define UPDATE(word, value)                                              \
    do {                                                                 \
        if ((word) != (value))                                           \
            atomic_store_explicit(&(word), value, memory_order_release); \
    } while (0)

static uint64_t farewell_of(const struct ledger *ledger, uint32_t slot_index)
{
    return ledger_id(ledger) + ledger_slot_generation(ledger, slot_index);
}

void reflect_farewell(struct cache *cache, const struct ledger *ledger, uint32_t slot_index)
{
    cache->farewells[slot_index] = farewell_of(ledger, slot_index);
}

static void show_limits(struct cache *cache, const struct ledger *ledger, const struct gpu_id *id)
{
    uint64_t limit = ledger_limit(ledger, id, id->size), share = ledger_compute_share(ledger, id);
    uint64_t bytes = limit == NO_LIMIT ? 0 : limit, percent = (share ? share : SHARE_WHOLE) / 100;
    UPDATE(cache->limits[id->index], bytes);
    UPDATE(cache->sm_limits[id->index], percent);
}

static void show_gpu(struct cache *cache, const struct ledger *ledger, const struct gpu_id *id)
{
    show_limits(cache, ledger, id);
    struct short_text uuid = uuid_text(id->uuid, 32);
    size_t length = strlen(uuid.text);
    char *shown = cache->uuids[id->index];
    if (memcmp(shown, uuid.text, length) != 0) {
        memcpy(shown + 1, uuid.text + 1, length);
        __atomic_store_n(shown, uuid.text[0], __ATOMIC_RELEASE); /* the monitor goes by the first byte */
    }
    uint64_t count = cache->gpu_count;
    while (count <= (uint64_t)id->index &&
           !atomic_compare_exchange_weak(&cache->gpu_count, &count, id->index + 1)) {
    }
}

/* For each slot, 1 + the member that holds something there, or 0. */
typedef uint16_t tenants[CACHE_SLOTS];

static void show_memory(struct cache *cache, const struct ledger *ledger, int index,
                        const struct holdings *holdings, uint32_t slot_count, tenants found)
{
    for (uint32_t slot = 0; slot < slot_count; slot++) {
        uint64_t context = 0, total = 0;
        for (uint32_t slot_index = slot; slot_index <= LEDGER_SLOTS; slot_index += CACHE_SLOTS) {
            uint64_t bytes = holdings_bytes(holdings->pages[slot_index]);
            if (!bytes || (slot_index < LEDGER_SLOTS &&
                           cache->farewells[slot_index] == farewell_of(ledger, slot_index)))
                continue;
            context += holdings->pages[slot_index][KIND_CONTEXT] * LEDGER_PAGE;
            total += bytes;
            found[slot] = found[slot] ? found[slot] : slot_index + 1;
        }
        struct cache_memory *memory = &cache->slots[slot].memory[index];
        if (memory->total == total && memory->context == context && memory->data == total - context)
            continue;
        memory->context = context;
        memory->data = total - context;
        memory->total = total;
        if (!total)
            cache->slots[slot].utilization[index].sm = 0;
    }
}

static void show_tenant(struct cache_slot *slot, const struct ledger *ledger, uint32_t tenant)
{
    struct slot_info info = {0};
    if (tenant && tenant <= LEDGER_SLOTS)
        ledger_slot_info(ledger, tenant - 1, &info);
    int32_t pid = info.process.pid, is_live = tenant != 0;
    if (slot->pid != pid) {
        for (int index = 0; index < CACHE_GPUS; index++)
            slot->utilization[index].sm = 0;
        slot->host_pid = pid && process_namespace_is_the_hosts() ? pid : 0;
        slot->pid = pid;
    }
    UPDATE(slot->is_live, is_live);
}

static void reflect_once(struct cache *cache, const struct ledger *ledger, struct holdings *scratch)
{
    tenants found = {0};
    uint32_t shown_indexes = 0;
    atomic_raise(&cache->slot_count, min_u64(ledger_slot_count(ledger), CACHE_SLOTS));
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++) {
        struct gpu_id id;
        if (!ledger_gpu_id(ledger, gpu, &id) || (uint32_t)id.index >= CACHE_GPUS ||
            shown_indexes >> id.index & 1)
            continue;
        shown_indexes |= 1U << id.index;
        show_gpu(cache, ledger, &id);
        if (!ledger_gpu_is_counted(ledger, gpu))
            continue;
        ledger_holdings(ledger, gpu, scratch);
        if (holdings_bytes(scratch->pages[LEDGER_SLOTS])) /* shared memory that only a descriptor holds */
            atomic_raise(&cache->slot_count, LEDGER_SLOTS % CACHE_SLOTS + 1);
        show_memory(cache, ledger, id.index, scratch, min_u64(cache->slot_count, CACHE_SLOTS), found);
    }
    for (uint32_t slot = 0; slot < min_u64(cache->slot_count, CACHE_SLOTS); slot++)
        show_tenant(&cache->slots[slot], ledger, found[slot]);
}

/* Changes with every charge, refund and farewell. */
static uint64_t version_of(const struct cache *cache, const struct ledger *ledger)
{
    uint64_t version = 0;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++)
        version += ledger_gpu_version(ledger, gpu);
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        version += cache->farewells[slot_index];
    return version;
}

/* If the ledger moved meanwhile, we may have written over newer figures, and so write again. */
void reflect(struct cache *cache, const struct ledger *ledger, struct holdings *scratch)
{
    uint64_t version = version_of(cache, ledger);
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        reflect_once(cache, ledger, scratch);
        atomic_thread_fence(memory_order_seq_cst);
        uint64_t reflected = version;
        if ((version = version_of(cache, ledger)) == reflected)
            return;
    }
}

static bool counts_on(const struct ledger *ledger, int index)
{
    struct gpu_id id;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++)
        if (ledger_gpu_is_counted(ledger, gpu) && ledger_gpu_id(ledger, gpu, &id) && id.index == index)
            return true;
    return false;
}

/* HAMi-core may have left figures where reflect() never writes, in slots that are ours now. */
static void clear_leftovers(struct cache *cache, const struct ledger *ledger, int index)
{
    bool is_counted = counts_on(ledger, index);
    for (uint32_t slot = 0; slot < min_u64(cache->slot_count, CACHE_SLOTS); slot++) {
        struct cache_memory *memory = &cache->slots[slot].memory[index];
        UPDATE(memory->module, 0);
        UPDATE(memory->offset, 0);
        if (!is_counted && memory->total)
            memory->context = memory->data = memory->total = 0;
    }
}

void reflect_at_start(struct cache *cache, const struct ledger *ledger)
{
    for (int index = 0; index < CACHE_GPUS; index++) {
        clear_leftovers(cache, ledger, index);
        if (!cache->uuids[index][0])
            show_limits(cache, ledger, &(struct gpu_id){.index = index});
    }
    for (uint32_t slot = 0; slot < min_u64(cache->slot_count, CACHE_SLOTS); slot++)
        if (slot >= ledger_slot_count(ledger) && cache->slots[slot].is_live)
            memset(&cache->slots[slot], 0, sizeof cache->slots[slot]);
}
