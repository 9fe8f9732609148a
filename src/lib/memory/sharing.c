#include "lib/memory/sharing.h"

#include <stdlib.h>

#include "ledger/ledger.h"
#include "lib/memory/observers.h"
#include "util/filelock.h"
#include "util/hash.h"
#include "util/math.h"

/* A client that imports what it holds already gets the same block again. */
struct tagged {
    struct hashtable_node node; /* member << 32 | tag */
    struct allocation *block;
};

/* What this process last wrote to a slot of an export descriptor; the next write drops it. */
struct export_slot {
    struct hashtable_node node; /* descriptor << 32 | slot */
    uint32_t tag;
};

static struct hashtable tagged_blocks, export_slots;

static uint64_t tag_key(const struct account *account, uint32_t tag)
{
    return (uint64_t)account->slots[0].slot_index << 32 | tag;
}

static struct allocation *find_tagged(const struct account *account, uint32_t tag)
{
    const struct tagged *entry = hashtable_find(&tagged_blocks, tag_key(account, tag));
    return entry && entry->block->account == account ? entry->block : NULL;
}

void sharing_forget(const struct allocation *block)
{
    struct tagged *entry = hashtable_find(&tagged_blocks, tag_key(block->account, block->tag));
    if (entry && entry->block == block) {
        hashtable_remove(&tagged_blocks, &entry->node);
        free(entry);
    }
}

static struct gpu *gpu_of_tag(uint32_t tag)
{
    for (int level = 0; level < session.hierarchy.depth; level++) {
        const struct ledger *ledger = &session.hierarchy.levels[level];
        int number = shared_mem_find_gpu(ledger, tag);
        struct gpu_id id;
        if (number >= 0 && ledger_gpu_id(ledger, number, &id))
            return gpu_register(&id);
    }
    return NULL;
}

static uint32_t unused_tag(void)
{
    uint32_t tag;
    do
        tag = (uint32_t)random_u64();
    while (!tag || gpu_of_tag(tag));
    return tag;
}

static struct shared_mem_claim claim_of(const struct allocation *block)
{
    return (struct shared_mem_claim){block->tag, block->bytes, block->is_imported ? -1 : (int)block->kind};
}

static bool warn_of_no_share(const char *reason)
{
    static bool has_warned;
    if (!has_warned)
        log_msg(
            "warning: %s. Each holder now pays for shared memory in full, and what only a descriptor holds "
            "goes uncounted",
            reason);
    has_warned = true;
    return false;
}

static bool hold_at_level(const struct allocation *block, int level, const struct ctl_file *ctl)
{
    struct ledger *ledger = &session.hierarchy.levels[level];
    const struct ledger_slot *slot = &block->account->slots[level];
    int gpu = block->gpu->numbers[level];
    struct shared_mem_claim claim = claim_of(block);
    struct error error;
    if (!block->tag || !block->account->liveness_lock)
        return false;
    if (!ledger_prepare_shared_mem(ledger, gpu, &error))
        return warn_of_no_share(error.text);
    if (!shared_mem_hold(ledger, gpu, slot, ctl, &claim)) {
        /* Closing a descriptor tells us nothing, so a full table may be full of shares that have ended. */
        gpu_reap(block->gpu, ctl->fd, REAP_NOW);
        if (!shared_mem_hold(ledger, gpu, slot, ctl, &claim)) {
            fail(&error,
                 "the ledger %s has room for %d pieces of shared memory on %s, and they are all in use",
                 ledger->path, LEDGER_SHARED_MEM_MAX, gpu_label(&block->gpu->id).text);
            return warn_of_no_share(error.text);
        }
    }
    return true;
}

/* Where there can be no share, each holder pays in full: too much rather than too little. */
static void hold(struct allocation *block, uint32_t tag, int fd)
{
    struct ctl_file ctl = ctl_file_of(fd);
    block->tag = tag;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        if (hold_at_level(block, level, &ctl))
            block->shared_levels |= 1U << level;
        else if (block->is_imported)
            ledger_commit(&session.hierarchy.levels[level], block->gpu->numbers[level],
                          &block->account->slots[level], 0, block->kind, block->bytes);
    }
    uint64_t key = tag_key(block->account, tag);
    struct tagged *entry = tag && !hashtable_find(&tagged_blocks, key) ? malloc(sizeof *entry) : NULL;
    if (entry) {
        entry->block = block;
        hashtable_insert(&tagged_blocks, &entry->node, key);
    }
}

void sharing_let_go(const struct allocation *block, int level, const struct account *writer, int fd)
{
    struct ctl_file ctl = ctl_file_of(fd);
    struct shared_mem_claim claim = claim_of(block);
    shared_mem_release(&session.hierarchy.levels[level], block->gpu->numbers[level], &writer->slots[level],
                       &block->account->slots[level], &ctl, &claim);
}

static struct allocation *block_at(uint32_t client, uint32_t handle)
{
    const struct handle *object = handle_find(client, handle);
    return object && object->type == OBJECT_MEMORY ? object->block : NULL;
}

/* Returns the memory's tag, or 0 if it is not video memory or takes no tag. */
static uint32_t make_shared(struct rm_client rm, uint32_t handle)
{
    struct allocation *block = block_at(rm.client, handle);
    if (!block || block->tag || block->is_imported || !account_is_ours(block->account))
        return block ? block->tag : 0;
    /* Threads that export one block at once must propose the same tag. */
    uint32_t proposal = block->proposed_tag ? block->proposed_tag : unused_tag();
    block->proposed_tag = proposal;
    block->references++;
    runtime_unlock();
    uint32_t tag = rm_get_or_set_tag(rm, handle, proposal);
    runtime_lock();
    if (tag && !block->tag)
        hold(block, tag, rm.fd);
    allocation_release(block, rm.fd);
    return tag;
}

static struct allocation *import_block(struct account *account, struct gpu *gpu, int fd, uint32_t tag,
                                       uint64_t bytes)
{
    struct error error;
    if (!account_prepare(account, gpu, fd, &error)) {
        runtime_cannot_count(error.text);
        return NULL;
    }
    struct allocation *block = tag ? find_tagged(account, tag) : NULL;
    if (block) {
        block->references++;
    } else if ((block = allocation_new(account, gpu, KIND_DATA))) {
        block->is_imported = true;
        block->bytes = bytes;
        hold(block, tag, fd);
        observers_tell(block, true);
    }
    return block;
}

/* A tag set on our copy would reach no other importer. So memory that comes without one is named after its
 * origin, on which all importers agree. Origins are reused: a client that meets one again has met
 * new memory. */
static uint32_t tag_from_origin(struct rm_client rm, uint64_t origin, uint64_t bytes)
{
    uint64_t parts[] = {origin, bytes}, hash = hash_bytes(parts, sizeof parts);
    uint32_t tag = (uint32_t)(hash ^ hash >> 32);
    const struct account *account = client_account(rm);
    return origin && tag && account && !find_tagged(account, tag) ? tag : unused_tag();
}

static void import_handle(struct rm_client rm, uint32_t parent_handle, uint32_t handle, uint64_t origin)
{
    runtime_unlock();
    uint64_t bytes = rm_video_memory_size(rm, handle);
    runtime_lock();
    if (!bytes)
        return;
    uint32_t proposal = tag_from_origin(rm, origin, bytes);
    runtime_unlock();
    uint32_t tag = rm_get_or_set_tag(rm, handle, proposal);
    runtime_lock();
    /* A peer mapping hangs under one GPU while the memory is on another; only the share knows which. */
    struct gpu *gpu = tag ? gpu_of_tag(tag) : NULL;
    if (!gpu && (gpu = object_gpu(rm, parent_handle)))
        gpu_reap(gpu, rm.fd, REAP_IF_CHEAP); /* it may set a new peak */
    struct handle *parent = handle_find(rm.client, parent_handle);
    struct account *account = gpu && parent ? client_account(rm) : NULL;
    struct allocation *block = account ? import_block(account, gpu, rm.fd, tag, bytes) : NULL;
    if (block)
        object_add_memory(rm, parent, handle, block);
}

/* A forked child's table says what its parent's clients held at the fork, which may be long out of date. */
static bool source_is_followed(const struct request *request)
{
    const struct handle *client = handle_find(request->source_client, request->source_client);
    return client && (request->source_client == request->client || client->type != OBJECT_CLIENT ||
                      !client->account || account_is_ours(client->account));
}

void serve_duplicate(struct request *request)
{
    struct rm_client rm = asker_of(request);
    bool needs_import = !source_is_followed(request);
    struct allocation *block = needs_import ? NULL : block_at(request->source_client, request->source);
    if (block) {
        block->references++;
        /* A copy on another control file can outlive the first one's anchor, so it goes the way of an import.
         * The same descriptor number may be another file by now, so what is shared already always does. */
        needs_import =
            request->source_client != request->client &&
            (block->tag ||
             (block->account->fd != request->fd &&
              make_shared((struct rm_client){block->account->fd, request->source_client}, request->source)));
    }
    bool is_done = serve_forward(request) == REQUEST_DONE;
    if (is_done && needs_import)
        import_handle(rm, request->object, request_handle(request, 0),
                      (uint64_t)request->source_client << 32 | request->source);
    struct handle *parent = is_done && !needs_import ? handle_find(request->client, request->object) : NULL;
    if (block && parent)
        object_add_memory(rm, parent, request_handle(request, 0), block);
    else if (block)
        allocation_release(block, request->fd);
}

void serve_share(struct request *request)
{
    /* Tagged first: others can take a copy the moment the driver agrees. */
    make_shared(asker_of(request), request->object);
    serve_forward(request);
}

static void anchor_slot(int export_fd, uint32_t slot, uint32_t tag, bool held)
{
    for (int level = 0; tag && level < session.hierarchy.depth; level++)
        shared_mem_lock_export(&session.hierarchy.levels[level], export_fd, slot, tag, held);
}

static void fill_slot(int export_fd, uint32_t slot, uint32_t tag)
{
    uint64_t key = (uint64_t)(uint32_t)export_fd << 32 | slot;
    struct export_slot *entry = hashtable_find(&export_slots, key);
    anchor_slot(export_fd, slot, tag, true);
    if (entry && entry->tag != tag)
        anchor_slot(export_fd, slot, entry->tag, false);
    if (!entry && tag && (entry = malloc(sizeof *entry)))
        hashtable_insert(&export_slots, &entry->node, key);
    if (entry)
        entry->tag = tag;
}

void serve_export(struct request *request)
{
    /* Tagged first: the descriptor gets a copy of the handle, with the tag that it has at that moment. */
    for (uint32_t i = 0; i < request->handle_count; i++)
        make_shared(asker_of(request), request_handle(request, i));
    if (serve_forward(request) != REQUEST_DONE)
        return;
    for (uint32_t i = 0; i < request->handle_count; i++)
        fill_slot(request->export_fd, request->first_slot + i,
                  make_shared(asker_of(request), request_handle(request, i)));
}

void serve_import(struct request *request)
{
    if (serve_forward(request) != REQUEST_DONE)
        return;
    uint64_t description = file_description_name(request->export_fd);
    for (uint32_t i = 0; i < request->handle_count; i++)
        if (request_handle(request, i))
            import_handle(asker_of(request), request->object, request_handle(request, i),
                          description ? description << 16 | (request->first_slot + i) : 0);
}
