/* Carries out each kind of request. A handler is entered and left with the session lock held. */
#include "lib/runtime/dispatch.h"

#include "config/parse.h"
#include "lib/memory/memory.h"
#include "lib/memory/oom.h"
#include "lib/memory/query.h"
#include "lib/memory/sharing.h"
#include "nvidia/rm_ioctl.h"
#include "quota/paths.h"

_Thread_local struct call_context call_context __attribute__((tls_model("initial-exec")));

/* Set once the driver has accepted a request that we could not read: our tables may now be wrong. */
static bool driver_is_unreadable;

enum request_result serve_forward(struct request *request)
{
    runtime_unlock();
    enum request_result outcome = request_forward(request);
    runtime_lock();
    return outcome;
}

static bool is_the_drivers(int fd)
{
    runtime_unlock();
    bool owned = driver_owns(fd);
    runtime_lock();
    return owned;
}

static enum admission admit_unreadable(int fd)
{
    struct error reason;
    runtime_unlock();
    unsigned release = driver_release(fd);
    runtime_lock();
    fail(&reason, "NVIDIA driver %u makes requests that this gpuquota cannot read (it knows %d to %d)",
         release, OLDEST_KNOWN_DRIVER, NEWEST_KNOWN_DRIVER);
    return admit_uncounted(release ? reason.text : "the NVIDIA driver's version cannot be found out");
}

static void serve_unreadable(struct request *request)
{
    bool is_ours = is_the_drivers(request->fd);
    if (is_ours && request->may_allocate && admit_unreadable(request->fd) == REFUSED)
        request_refuse(request);
    else if (serve_forward(request) == REQUEST_DONE && is_ours)
        driver_is_unreadable = true;
}

static void add_client(const struct request *request)
{
    static bool has_warned;
    struct rm_client rm = {request->fd, request_handle(request, 0)};
    runtime_unlock();
    unsigned release = driver_release(rm.fd);
    runtime_lock();
    if (release > NEWEST_KNOWN_DRIVER && !has_warned)
        log_msg(
            "warning: NVIDIA driver %u is newer than this gpuquota knows (%d); going by the latest layouts",
            release, NEWEST_KNOWN_DRIVER);
    has_warned = true;
    objects_drop_orphans(rm.fd);
    if (handle_add(rm, NULL, rm.client, OBJECT_CLIENT))
        client_account(rm);
}

static void add_engine(const struct request *request)
{
    struct account *account = client_account(asker_of(request));
    if (account)
        account_add_engine(account,
                           request->type == OBJECT_COMPUTE_ENGINE ? ENGINE_COMPUTE : ENGINE_GRAPHICS);
}

static void add_device_part(const struct request *request)
{
    uint32_t handle = request_handle(request, 0);
    /* A device's parent may be given as 0. */
    struct handle *parent =
        handle_find(request->client, request->type == OBJECT_DEVICE ? request->client : request->object);
    struct handle *device =
        parent ? object_device(handle_add(asker_of(request), parent, handle, request->type)) : NULL;
    if (device && request->type == OBJECT_DEVICE) {
        device->device.instance = request->instance;
        device->device.inquiries_before = identity_inquiries(request->instance);
    }
    if (device && request->type == OBJECT_SUBDEVICE)
        device->device.subdevice = handle;
    if (device && request->type == OBJECT_PARTITION) {
        device->device.partition = request->instance + 1;
        device->device.gpu = NULL;
    }
}

static void serve_create(struct request *request)
{
    if (serve_forward(request) != REQUEST_DONE)
        return;
    if (request->type == OBJECT_CLIENT)
        add_client(request);
    else if (request->type == OBJECT_COMPUTE_ENGINE || request->type == OBJECT_GRAPHICS_ENGINE)
        add_engine(request);
    else if (request->type != OBJECT_CHANNEL_GROUP && request->type != OBJECT_CHANNEL)
        add_device_part(request);
}

static void take_back(struct request *request)
{
    runtime_unlock();
    rm_free(asker_of(request), request_handle(request, 0));
    runtime_lock();
    request_refuse(request);
}

/* Most such requests name a wrong handle or another device, and deserve that device's own answer. */
static void allocate_on_unknown_gpu(struct request *request)
{
    if (serve_forward(request) == REQUEST_DONE && is_the_drivers(request->fd) &&
        admit_uncounted("memory was requested on a GPU that the library did not see being opened") == REFUSED)
        take_back(request);
}

static void report_driver_outcome(const struct request *request, const struct allocation *block,
                                  enum request_result outcome)
{
    const struct handle *device = object_device(handle_find(request->client, request->object));
    if (!device || (outcome != REQUEST_CARD_FULL && outcome != REQUEST_CGROUP_FULL))
        return;
    uint32_t handle = (uint32_t)device->node.key, subdevice = device->device.subdevice;
    uint64_t size, card_free = NO_LIMIT;
    runtime_unlock();
    rm_gpu_memory(asker_of(request), handle, subdevice, &size, &card_free);
    runtime_lock();
    gpu_reap(block->gpu, request->fd, REAP_NOW);
    report_driver_failure(block, outcome == REQUEST_CARD_FULL ? CAUSE_CARD_FULL : CAUSE_DRIVER_LIMIT,
                          card_free);
}

static void allocate_promised(struct request *request, struct allocation *block, uint64_t parent_serial)
{
    enum request_result outcome = serve_forward(request);
    if (outcome != REQUEST_DONE) {
        report_driver_outcome(request, block, outcome);
    } else if (!allocation_commit(block, request->fd, request_allocated(request))) {
        take_back(request);
    } else {
        /* If another thread has freed the parent meanwhile, the memory went with it. */
        struct handle *parent = object_find_again(request->client, request->object, parent_serial);
        if (parent) {
            object_add_memory(asker_of(request), parent, request_handle(request, 0), block);
            return;
        }
    }
    allocation_release(block, request->fd);
}

static bool matches_any(const struct gpu_selector *selector, const struct gpu_id *gpus, size_t count)
{
    bool matches = false;
    for (size_t i = 0; i < count; i++)
        matches |= gpu_selector_matches(selector, &gpus[i]);
    return matches;
}

/* A limit for a GPU that is not there was probably meant for the one that is being used without any. */
__attribute__((cold, noinline)) static void warn_of_idle_rules(struct rm_client rm, struct gpu *gpu)
{
    gpu->has_been_used = true;
    for (int level = 0; level < session.hierarchy.depth; level++) {
        struct limits limits;
        struct gpu_id gpus[NV_MAX_DEVICES];
        ledger_read_limits(&session.hierarchy.levels[level], &limits);
        if (!limits.gpu_limit_count ||
            ledger_limit(&session.hierarchy.levels[level], &gpu->id, gpu->id.size) != NO_LIMIT)
            continue;
        runtime_unlock();
        size_t count = rm_list_gpus(rm, gpus);
        runtime_lock();
        for (uint32_t i = 0; count && i < limits.gpu_limit_count; i++)
            if (!matches_any(&limits.gpu_limits[i].gpu, gpus, count)) {
                log_msg(
                    "warning: the quota %s has no memory limit on %s, and its limit for GPU %s matches none "
                    "that this process can use",
                    quota_name(session.hierarchy.levels[level].path).text, gpu_label(&gpu->id).text,
                    selector_text(&limits.gpu_limits[i].gpu).text);
                return;
            }
    }
}

static void serve_allocate(struct request *request)
{
    enum admission admission;
    struct allocation *block = NULL;
    uint64_t parent_serial = 0;
    struct account *account = NULL;
    if (!session.is_open || driver_is_unreadable) {
        admission = !is_the_drivers(request->fd) ? UNCOUNTED
                    : session.is_open            ? admit_unreadable(request->fd)
                                                 : admit_uncounted(session.trouble.text);
    } else {
        struct gpu *gpu = object_gpu(asker_of(request), request->object);
        if (gpu && !gpu->has_been_used)
            warn_of_idle_rules(asker_of(request), gpu);
        const struct handle *parent = handle_find(request->client, request->object);
        if (gpu && parent)
            account = client_account(asker_of(request));
        if (!account || (account->fd != request->fd && account->node != ctl_file_of(request->fd).node)) {
            allocate_on_unknown_gpu(request);
            return;
        }
        parent_serial = parent->serial;
        enum kind kind = request->is_data || call_context.is_data ? KIND_DATA : KIND_CONTEXT;
        admission = allocation_charge(&block, account, gpu, request->fd, kind, request->bytes);
    }
    if (admission == ADMITTED)
        allocate_promised(request, block, parent_serial);
    else if (admission == REFUSED)
        request_refuse(request);
    else
        serve_forward(request);
}

static void serve_free(struct request *request)
{
    struct handle *object = handle_find(request->client, request->object);
    uint64_t serial = object ? object->serial : 0;
    if (serve_forward(request) != REQUEST_DONE || !serial)
        return;
    object = object_find_again(request->client, request->object, serial);
    if (object)
        handle_drop(object, request->fd);
}

void runtime_dispatch(struct request *request)
{
    static void (*const handlers[])(struct request *) = {
        [REQUEST_CREATE] = serve_create, [REQUEST_ALLOCATE] = serve_allocate,
        [REQUEST_FREE] = serve_free,     [REQUEST_DUPLICATE] = serve_duplicate,
        [REQUEST_SHARE] = serve_share,   [REQUEST_EXPORT] = serve_export,
        [REQUEST_IMPORT] = serve_import, [REQUEST_UNREADABLE] = serve_unreadable,
    };
    if (request->kind >= REQUEST_MEMORY_INFO && request->kind <= REQUEST_PROCESS_SAMPLES) {
        query_dispatch(request);
        return;
    }
    runtime_lock();
    guard_ledgers();
    if (runtime_start() || request->kind == REQUEST_ALLOCATE || request->kind == REQUEST_UNREADABLE)
        handlers[request->kind](request);
    else
        serve_forward(request);
    runtime_unlock();
}

void memory_after_fork(void)
{
    accounts_after_fork();
    refusals_after_fork();
}
