/* Memory that leaves its client or arrives from another. On export an allocation gets a tag, and its charge
 * moves from the client's slot to an entry of shared memory in the ledger. An importer reads the tag and
 * joins that entry, or makes one if the memory comes from outside the quota. Nothing here is ever refused. */
#include <stdlib.h>

#include "lib/memory/allocation.h"
#include "util/filelock.h"
#include "util/hash.h"

#define NO_TAGS "the driver does not let memory be tagged (gVisor does not)"

/* A client that imports what it holds already gets the same allocation again. */
struct tagged {
    struct hashtable_node node; /* slot index << 32 | tag */
    struct allocation *allocation;
};

/* What this process last wrote to a position in an export descriptor; the next write there drops it. */
struct export_entry {
    struct hashtable_node node; /* descriptor << 32 | position */
    uint32_t tag;
};

static struct hashtable tagged_allocations, exports;

/* ---- Locked */

static uint64_t tag_key(const struct client *client, uint32_t tag)
{
    return (uint64_t)client->slots[0].slot_index << 32 | tag;
}

static struct allocation *find_tagged(const struct client *client, uint32_t tag)
{
    const struct tagged *entry = hashtable_find(&tagged_allocations, tag_key(client, tag));
    return entry && entry->allocation->account->client == client ? entry->allocation : NULL;
}

void sharing_forget(const struct allocation *allocation)
{
    struct tagged *entry =
        hashtable_find(&tagged_allocations, tag_key(allocation->account->client, allocation->tag));
    if (entry && entry->allocation == allocation) {
        hashtable_remove(&tagged_allocations, &entry->node);
        free(entry);
    }
}

static struct gpu *gpu_of_tag(const struct hierarchy *hierarchy, uint32_t tag)
{
    for (int level = 0; level < hierarchy->depth; level++) {
        struct gpu_id id;
        int index = shared_mem_find_gpu(&hierarchy->levels[level], tag);
        if (index >= 0 && ledger_gpu_id(&hierarchy->levels[level], index, &id))
            return gpu_register(&id);
    }
    return NULL;
}

static uint32_t unused_tag(const struct hierarchy *hierarchy)
{
    uint32_t tag;
    do
        tag = (uint32_t)random_u64();
    while (!tag || gpu_of_tag(hierarchy, tag));
    return tag;
}

/* A tag set on our copy would reach no other importer. So memory that comes without one is tagged after its
 * origin, on which all importers agree. Origins are reused: a client that meets one again has met new memory.
 */
static uint32_t tag_from_origin(const struct hierarchy *hierarchy, struct rm_client rm, uint64_t origin,
                                uint64_t bytes)
{
    uint64_t parts[] = {origin, bytes}, hash = hash_bytes(parts, sizeof parts);
    uint32_t tag = (uint32_t)(hash ^ hash >> 32);
    const struct client *client = client_find(rm);
    return origin && tag && client && !find_tagged(client, tag) ? tag : unused_tag(hierarchy);
}

static bool warn_of_unshared(const char *reason)
{
    static bool has_warned;
    if (!has_warned)
        runtime_log("warning: %s. Each holder now pays for shared memory in full, and what only a descriptor "
                    "holds goes uncounted",
                    reason);
    has_warned = true;
    return false;
}

static bool hold_at_level(const struct allocation *allocation, const struct level *level,
                          const struct ctl_file *ctl)
{
    const struct account *account = allocation->account;
    struct shared_mem_claim claim = claim_of(allocation);
    struct error error;
    if (!allocation->tag || !account->client->liveness_lock)
        return false;
    if (!ledger_prepare_shared_mem(level->ledger, level->gpu, &error))
        return warn_of_unshared(error.text);
    if (shared_mem_hold(level->ledger, level->gpu, level->slot, ctl, &claim))
        return true;
    /* We do not see a descriptor being closed, so a full table may be full of entries that have ended. */
    gpu_reap(account->client->hierarchy, account->gpu, ctl->fd, REAP_NOW);
    if (shared_mem_hold(level->ledger, level->gpu, level->slot, ctl, &claim))
        return true;
    fail(&error, "the ledger %s has room for %d pieces of shared memory on %s, and they are all in use",
         level->ledger->path, LEDGER_SHARED_MEM_MAX, gpu_label(&account->gpu->id).text);
    return warn_of_unshared(error.text);
}

/* Where there can be no shared entry, each holder pays in full: too much rather than too little. */
static void hold(struct allocation *allocation, uint32_t tag, int fd)
{
    struct ctl_file ctl = ctl_file_of(fd);
    allocation->tag = tag;
    FOR_EACH_LEVEL (level, allocation->account) {
        if (hold_at_level(allocation, level, &ctl))
            allocation->shared_levels |= 1U << (level - allocation->account->levels);
        else if (allocation->is_imported)
            ledger_commit(level->ledger, level->gpu, level->slot, 0, allocation->kind, allocation->bytes);
    }
    uint64_t key = tag_key(allocation->account->client, tag);
    struct tagged *entry = tag && !hashtable_find(&tagged_allocations, key) ? malloc(sizeof *entry) : NULL;
    if (entry) {
        entry->allocation = allocation;
        hashtable_insert(&tagged_allocations, &entry->node, key);
    }
}

/* A new reference to the allocation behind a handle, or NULL. */
static struct allocation *reference_to(uint32_t client, uint32_t number)
{
    const struct handle *handle = handle_find(client, number);
    struct allocation *allocation = handle && handle->type == OBJECT_MEMORY ? handle->data : NULL;
    if (allocation)
        allocation->references++;
    return allocation;
}

/* A new reference to imported memory, which is charged if it is new to the client; or NULL. */
static struct allocation *charge_import(struct client *client, struct gpu *gpu, int fd, uint32_t tag,
                                        uint64_t bytes, const struct caller_name *caller)
{
    struct error error;
    struct allocation *allocation = tag ? find_tagged(client, tag) : NULL;
    if (allocation) {
        allocation->references++;
    } else if ((allocation = allocation_new(client, gpu, fd, KIND_DATA, &error))) {
        allocation->is_imported = true;
        allocation->bytes = bytes;
        hold(allocation, tag, fd);
        allocation_announce(allocation, caller);
    } else {
        runtime_cannot_count(error.text);
    }
    return allocation;
}

/* A forked child's tree says what its parent's clients held at the fork, which may be long out of date. */
static bool source_is_tracked(const struct request *request)
{
    const struct handle *handle = handle_find(request->source_client, request->source_client);
    return handle && (request->source_client == request->client || handle->type != OBJECT_CLIENT ||
                      !handle->client || client_is_ours(handle->client));
}

static void lock_export(const struct hierarchy *hierarchy, int fd, uint32_t position, uint32_t tag, bool held)
{
    for (int level = 0; tag && level < hierarchy->depth; level++)
        shared_mem_lock_export(&hierarchy->levels[level], fd, position, tag, held);
}

static void note_export(const struct hierarchy *hierarchy, int fd, uint32_t position, uint32_t tag)
{
    uint64_t key = (uint64_t)(uint32_t)fd << 32 | position;
    struct export_entry *entry = hashtable_find(&exports, key);
    lock_export(hierarchy, fd, position, tag, true);
    if (entry && entry->tag != tag)
        lock_export(hierarchy, fd, position, entry->tag, false);
    if (!entry && tag && (entry = malloc(sizeof *entry)))
        hashtable_insert(&exports, &entry->node, key);
    if (entry)
        entry->tag = tag;
}

/* ---- Unlocked */

/* Returns the memory's tag, or 0 if it is not video memory or takes no tag. */
static uint32_t make_shared(struct rm_client rm, uint32_t handle)
{
    runtime_lock();
    struct allocation *allocation = reference_to(rm.client, handle);
    uint32_t tag = allocation ? allocation->tag : 0;
    if (allocation && !tag && !allocation->is_imported && client_is_ours(allocation->account->client)) {
        /* Threads that export one allocation at once must propose the same tag. */
        if (!allocation->proposed_tag)
            allocation->proposed_tag = unused_tag(allocation->account->client->hierarchy);
        runtime_unlock();
        tag = rm_get_or_set_tag(rm, handle, allocation->proposed_tag);
        runtime_lock();
        if (tag && !allocation->tag)
            hold(allocation, tag, rm.fd);
        if (!tag && handle_find(rm.client, handle))
            warn_of_unshared(NO_TAGS);
    }
    if (allocation)
        allocation_release(allocation, rm.fd);
    runtime_unlock();
    return tag;
}

static void import(struct rm_client rm, uint32_t parent_number, uint32_t number, uint64_t origin)
{
    struct error reported;
    struct hierarchy *hierarchy = runtime_start(rm.fd, &reported);
    struct gpu *parent_gpu = hierarchy ? gpu_of_handle(rm, parent_number) : NULL;
    uint64_t bytes = hierarchy ? rm_video_memory_size(rm, number, parent_gpu && parent_gpu->is_unified) : 0;
    if (!bytes)
        return;
    runtime_lock();
    uint32_t proposal = tag_from_origin(hierarchy, rm, origin, bytes);
    runtime_unlock();
    uint32_t tag = rm_get_or_set_tag(rm, number, proposal);
    struct caller_name caller;
    profile_find_caller(hierarchy, &caller);

    runtime_lock();
    /* A peer mapping hangs under one GPU while the memory is on another; only the shared entry knows which.
     */
    struct gpu *gpu = tag ? gpu_of_tag(hierarchy, tag) : NULL;
    if (!gpu && (gpu = parent_gpu))
        gpu_reap(hierarchy, gpu, rm.fd, REAP_IF_CHEAP); /* it may set a new peak */
    struct handle *parent = handle_find(rm.client, parent_number);
    struct client *client = gpu && parent ? client_find(rm) : NULL;
    struct allocation *allocation = client ? charge_import(client, gpu, rm.fd, tag, bytes, &caller) : NULL;
    if (allocation && !tag)
        warn_of_unshared(NO_TAGS);
    if (allocation)
        allocation_attach(allocation, rm, parent, number);
    runtime_unlock();
    if (!allocation)
        return;
    frameworks_note(allocation);
    runtime_lock();
    allocation_release(allocation, rm.fd);
    runtime_unlock();
}

void sharing_on_duplicate(struct request *request)
{
    struct rm_client rm = rm_client_of(request);
    runtime_lock();
    bool is_import = !source_is_tracked(request);
    struct allocation *allocation = is_import ? NULL : reference_to(request->source_client, request->source);
    bool has_tag = allocation && allocation->tag;
    runtime_unlock();
    /* A copy on another control file can outlive the first one's liveness lock, so it is treated as an
     * import. So is memory that is shared already, because the same descriptor number may be another file by
     * now. */
    if (allocation && request->source_client != request->client) {
        struct rm_client source = {allocation->account->client->fd, request->source_client};
        is_import = has_tag || (source.fd != request->fd && make_shared(source, request->source));
    }

    bool is_done = request_forward(request) == REQUEST_DONE;
    if (is_done && is_import)
        import(rm, request->object, request_handle(request, 0),
               (uint64_t)request->source_client << 32 | request->source);
    if (!allocation)
        return;
    runtime_lock();
    if (is_done && !is_import)
        allocation_attach(allocation, rm, handle_find(rm.client, request->object),
                          request_handle(request, 0));
    allocation_release(allocation, rm.fd);
    runtime_unlock();
}

void sharing_on_share(struct request *request)
{
    /* Tagged first: others can take a copy the moment the driver agrees. */
    make_shared(rm_client_of(request), request->object);
    request_forward(request);
}

void sharing_on_export(struct request *request)
{
    /* Tagged first: the descriptor gets a copy of the handle, with the tag that it has at that moment. */
    for (uint32_t i = 0; i < request->handle_count; i++)
        make_shared(rm_client_of(request), request_handle(request, i));
    const struct hierarchy *hierarchy = runtime_hierarchy();
    if (request_forward(request) != REQUEST_DONE || !hierarchy)
        return;
    for (uint32_t i = 0; i < request->handle_count; i++) {
        uint32_t tag = make_shared(rm_client_of(request), request_handle(request, i));
        runtime_lock();
        note_export(hierarchy, request->export_fd, request->first_slot + i, tag);
        runtime_unlock();
    }
}

void sharing_on_import(struct request *request)
{
    if (request_forward(request) != REQUEST_DONE)
        return;
    uint64_t description = file_description_name(request->export_fd);
    for (uint32_t i = 0; i < request->handle_count; i++)
        if (request_handle(request, i))
            import(rm_client_of(request), request->object, request_handle(request, i),
                   description ? description << 16 | (request->first_slot + i) : 0);
}
