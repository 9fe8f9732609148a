#include "hami/shared_region.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/file.h"
#include "util/math.h"

#define OPEN_FLAGS (O_RDWR | O_UNTRUSTED)

enum {
    MAJOR = 1,
    MINOR = 2,
    UPDATE_ATTEMPTS = 8,
};

static int open_or_create(const char *path, mode_t mode)
{
    int fd = file_open(path, OPEN_FLAGS | O_CREAT | O_EXCL, mode);
    if (fd < 0)
        return errno == EEXIST ? file_open(path, OPEN_FLAGS, 0) : -1;
    fchmod(fd, mode); /* whatever the umask */
    return fd;
}

/* A mistyped variable must not overwrite some other file. */
static bool is_a_cache_or_blank(int fd)
{
    struct stat status;
    int32_t magic = 0;
    return fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && pread(fd, &magic, sizeof magic, 0) >= 0 &&
           (magic == HAMI_CACHE_MAGIC || magic == 0);
}

static struct shared_region *allocate_and_map(int fd)
{
    if (!file_allocate(fd, 0, sizeof(struct shared_region)))
        return NULL;
    void *mapping = mmap(NULL, sizeof(struct shared_region), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

/* Processes that start together all write the same, so none has to wait for another. */
static void initialise(struct shared_region *region, int32_t priority)
{
    region->major = MAJOR;
    region->minor = MINOR;
    sem_init(&region->semaphore, 1, 1); /* so that HAMi-core can take the file over again */
    region->utilization_switch = 1;
    region->recent_kernel = RECENTLY_LAUNCHED;
    region->priority = priority;
    region->magic = HAMI_CACHE_MAGIC;
}

struct shared_region *region_open(const char *path, mode_t mode, int32_t priority, struct error *error)
{
    struct shared_region *region = NULL;
    int fd = open_or_create(path, mode);
    if (fd >= 0 && !is_a_cache_or_blank(fd))
        fail(error, "%s is not a HAMi cache file", path);
    else if (fd < 0 || !(region = allocate_and_map(fd)))
        fail(error, "cannot use the cache file %s: %s", path, errno_text(errno));
    else if (region->magic != HAMI_CACHE_MAGIC || region->major != MAJOR)
        initialise(region, priority);
    file_close(fd);
    return region;
}

/* Most words stay as they are, and a store would take their cache line from every other process. */
#define UPDATE(word, value)                                              \
    do {                                                                 \
        if ((word) != (value))                                           \
            atomic_store_explicit(&(word), value, memory_order_release); \
    } while (0)

static uint64_t exit_mark(const struct ledger *ledger, uint32_t slot_index)
{
    return ledger_id(ledger) + ledger_slot_generation(ledger, slot_index);
}

void region_mark_exited(struct shared_region *region, const struct ledger *ledger, uint32_t slot_index)
{
    region->exited[slot_index] = exit_mark(ledger, slot_index);
}

static void write_limits(struct shared_region *region, const struct ledger *ledger, const struct gpu_id *id)
{
    uint64_t limit = ledger_limit(ledger, id, id->size), share = ledger_compute_share(ledger, id);
    uint64_t bytes = limit == NO_LIMIT ? 0 : limit, percent = (share ? share : SHARE_WHOLE) / 100;
    UPDATE(region->limits[id->index], bytes);
    UPDATE(region->sm_limits[id->index], percent);
}

static void write_gpu(struct shared_region *region, const struct ledger *ledger, const struct gpu_id *id)
{
    write_limits(region, ledger, id);
    struct short_text uuid = uuid_text(id->uuid, 32);
    size_t length = strlen(uuid.text);
    char *stored = region->uuids[id->index];
    if (memcmp(stored, uuid.text, length) != 0) {
        memcpy(stored + 1, uuid.text + 1, length);
        __atomic_store_n(stored, uuid.text[0], __ATOMIC_RELEASE); /* the monitor goes by the first byte */
    }
    uint64_t count = region->gpu_count;
    while (count <= (uint64_t)id->index &&
           !atomic_compare_exchange_weak(&region->gpu_count, &count, id->index + 1)) {
    }
}

/* For each slot of the region, 1 + the ledger's slot that holds memory there, or 0. */
typedef uint16_t region_owners[REGION_SLOTS];

static void write_memory(struct shared_region *region, const struct ledger *ledger, int index,
                         const struct holdings *holdings, uint32_t slot_count, region_owners owners)
{
    for (uint32_t slot = 0; slot < slot_count; slot++) {
        uint64_t context = 0, total = 0;
        for (uint32_t slot_index = slot; slot_index <= LEDGER_SLOTS; slot_index += REGION_SLOTS) {
            uint64_t bytes = holdings_bytes(holdings->pages[slot_index]);
            if (!bytes ||
                (slot_index < LEDGER_SLOTS && region->exited[slot_index] == exit_mark(ledger, slot_index)))
                continue;
            context += holdings->pages[slot_index][KIND_CONTEXT] * LEDGER_PAGE;
            total += bytes;
            owners[slot] = owners[slot] ? owners[slot] : slot_index + 1;
        }
        struct region_memory *memory = &region->slots[slot].memory[index];
        if (memory->total == total && memory->context == context && memory->data == total - context)
            continue;
        memory->context = context;
        memory->data = total - context;
        memory->total = total;
        if (!total)
            region->slots[slot].utilization[index].sm = 0;
    }
}

static void write_owner(struct region_slot *slot, const struct ledger *ledger, uint32_t owner)
{
    struct slot_info info = {0};
    if (owner && owner <= LEDGER_SLOTS)
        ledger_slot_info(ledger, owner - 1, &info);
    int32_t pid = info.process.pid, is_live = owner != 0;
    if (slot->pid != pid) {
        for (int index = 0; index < REGION_GPUS; index++)
            slot->utilization[index].sm = 0;
        slot->host_pid = pid && process_namespace_is_the_hosts() ? pid : 0;
        slot->pid = pid;
    }
    UPDATE(slot->is_live, is_live);
}

static void update_once(struct shared_region *region, const struct ledger *ledger, struct holdings *scratch)
{
    region_owners owners = {0};
    uint32_t written_indexes = 0;
    atomic_raise(&region->slot_count, min_u64(ledger_slot_count(ledger), REGION_SLOTS));
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++) {
        struct gpu_id id;
        if (!ledger_gpu_id(ledger, gpu, &id) || (uint32_t)id.index >= REGION_GPUS ||
            written_indexes >> id.index & 1)
            continue;
        written_indexes |= 1U << id.index;
        write_gpu(region, ledger, &id);
        if (!ledger_gpu_is_counted(ledger, gpu))
            continue;
        ledger_holdings(ledger, gpu, scratch);
        if (holdings_bytes(scratch->pages[LEDGER_SLOTS])) /* shared memory that only a descriptor holds */
            atomic_raise(&region->slot_count, LEDGER_SLOTS % REGION_SLOTS + 1);
        write_memory(region, ledger, id.index, scratch, min_u64(region->slot_count, REGION_SLOTS), owners);
    }
    for (uint32_t slot = 0; slot < min_u64(region->slot_count, REGION_SLOTS); slot++)
        write_owner(&region->slots[slot], ledger, owners[slot]);
}

/* Changes with every charge, refund and exit. */
static uint64_t version_of(const struct shared_region *region, const struct ledger *ledger)
{
    uint64_t version = 0;
    for (int gpu = 0; gpu < ledger_gpu_count(ledger); gpu++)
        version += ledger_gpu_version(ledger, gpu);
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        version += region->exited[slot_index];
    return version;
}

/* If the ledger changed meanwhile, we may have written over newer figures, and so write again. */
void region_update(struct shared_region *region, const struct ledger *ledger, struct holdings *scratch)
{
    uint64_t version = version_of(region, ledger);
    for (int attempt = 0; attempt < UPDATE_ATTEMPTS; attempt++) {
        update_once(region, ledger, scratch);
        atomic_thread_fence(memory_order_seq_cst);
        uint64_t written = version;
        if ((version = version_of(region, ledger)) == written)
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

/* HAMi-core may have left figures where region_update never writes, in slots that are ours now. */
static void clear_leftovers(struct shared_region *region, const struct ledger *ledger, int index)
{
    bool is_counted = counts_on(ledger, index);
    for (uint32_t slot = 0; slot < min_u64(region->slot_count, REGION_SLOTS); slot++) {
        struct region_memory *memory = &region->slots[slot].memory[index];
        UPDATE(memory->module, 0);
        UPDATE(memory->offset, 0);
        if (!is_counted && memory->total)
            memory->context = memory->data = memory->total = 0;
    }
}

void region_update_at_start(struct shared_region *region, const struct ledger *ledger)
{
    for (int index = 0; index < REGION_GPUS; index++) {
        clear_leftovers(region, ledger, index);
        if (!region->uuids[index][0])
            write_limits(region, ledger, &(struct gpu_id){.index = index});
    }
    for (uint32_t slot = 0; slot < min_u64(region->slot_count, REGION_SLOTS); slot++)
        if (slot >= ledger_slot_count(ledger) && region->slots[slot].is_live)
            memset(&region->slots[slot], 0, sizeof region->slots[slot]);
}
