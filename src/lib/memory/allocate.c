/* A request for video memory: it is charged first, and then either refused or passed to the driver. */
#include "config/env.h"
#include "config/parse.h"
#include "lib/memory/allocation.h"
#include "nvidia/rm_ioctl.h"
#include "quota/apply_limits.h"
#include "quota/paths.h"

/* Set once the driver has accepted a request that we could not decode: the handle tree may now be wrong. */
static atomic_bool driver_is_unreadable;

static enum admission admit_unreadable(int fd)
{
    struct error reason;
    unsigned release = driver_release(fd);
    fail(&reason, "NVIDIA driver %u makes requests that this gpuquota cannot read (it knows %d to %d)",
         release, OLDEST_KNOWN_DRIVER, NEWEST_KNOWN_DRIVER);
    return admit_uncounted(release ? reason.text : "the NVIDIA driver's version cannot be found out");
}

static void on_unreadable(struct request *request)
{
    struct error reported;
    runtime_start(request->fd, &reported);
    bool is_nvidias = driver_owns(request->fd);
    if (is_nvidias && request->may_allocate && admit_unreadable(request->fd) == REFUSED)
        request_refuse(request);
    else if (request_forward(request) == REQUEST_DONE && is_nvidias)
        driver_is_unreadable = true;
}

static void refuse_or_forward(struct request *request, enum admission admission)
{
    if (admission == REFUSED)
        request_refuse(request);
    else
        request_forward(request);
}

static void free_and_refuse(struct request *request)
{
    rm_free(rm_client_of(request), request_handle(request, 0));
    request_refuse(request);
}

/* Most such requests name a wrong handle or another device, and should get that device's own answer. */
static void allocate_on_unknown_gpu(struct request *request)
{
    if (request_forward(request) == REQUEST_DONE && driver_owns(request->fd) &&
        admit_uncounted("memory was requested on a GPU that the library did not see being opened") == REFUSED)
        free_and_refuse(request);
}

static enum admission charge(struct allocation *allocation, int fd, uint64_t bytes)
{
    enum admission admission;
    while ((admission = allocation_charge(allocation, fd, bytes)) == REFUSED && swap_awaits_room()) {
    }
    return admission;
}

/* True if the memory now exists and is charged. */
static bool charge_and_forward(struct request *request, struct allocation *allocation)
{
    enum admission admission = charge(allocation, request->fd, request->bytes);
    if (admission != ADMITTED) {
        refuse_or_forward(request, admission);
        return false;
    }
    enum request_result result;
    bool is_full;
    do {
        result = reserve_forward_allocation(allocation->account, request);
        is_full = result == REQUEST_CARD_FULL || result == REQUEST_CGROUP_FULL;
    } while (is_full && swap_awaits_room());
    if (is_full && !memory_swap_phase)
        oom_driver_failed(allocation, request,
                          result == REQUEST_CARD_FULL ? CAUSE_CARD_FULL : CAUSE_DRIVER_LIMIT);
    if (result != REQUEST_DONE)
        return false;
    /* The driver may have rounded the size up further than expected. */
    if (charge(allocation, request->fd, request_allocated(request)) == REFUSED) {
        free_and_refuse(request);
        return false;
    }
    allocation_commit(allocation, request_allocated(request));
    return true;
}

static bool matches_any(const struct gpu_selector *selector, const struct gpu_id *gpus, size_t count)
{
    bool matches = false;
    for (size_t i = 0; i < count; i++)
        matches |= gpu_selector_matches(selector, &gpus[i]);
    return matches;
}

/* A limit for a GPU that is not there was probably meant for the one that is being used without any. */
__attribute__((cold, noinline)) static void
warn_of_unmatched_limit(const struct hierarchy *hierarchy, struct rm_client rm, const struct gpu *gpu)
{
    for (const struct ledger *ledger = hierarchy->levels; ledger < hierarchy->levels + hierarchy->depth;
         ledger++) {
        struct limits limits;
        struct gpu_id gpus[NV_MAX_DEVICES];
        ledger_read_limits(ledger, &limits);
        if (!limits.gpu_limit_count || ledger_limit(ledger, &gpu->id, gpu->id.size) != NO_LIMIT)
            continue;
        if (ledger == hierarchy->hami) {
            log_msg("warning: the scheduler's quota has limits for single GPUs, but none for %s",
                    gpu_label(&gpu->id).text);
            return;
        }
        char linked[LEDGER_PATH];
        if (ledger < hierarchy->levels + hierarchy->own_depth && environment_get("CUDA_VISIBLE_DEVICES") &&
            !quota_of_loaded_library(linked)) { /* `run` has warned */
            log_msg("warning: the quota %s has no memory limit on %s. Limits number GPUs as nvidia-smi does, "
                    "whatever CUDA_VISIBLE_DEVICES says",
                    quota_label(ledger->path).text, gpu_label(&gpu->id).text);
            return;
        }
        size_t count = rm_list_gpus(rm, gpus);
        for (uint32_t i = 0; count && i < limits.gpu_limit_count; i++)
            if (!matches_any(&limits.gpu_limits[i].gpu, gpus, count)) {
                log_msg(
                    "warning: the quota %s has no memory limit on %s, and its limit for GPU %s matches none "
                    "that this process can use",
                    quota_label(ledger->path).text, gpu_label(&gpu->id).text,
                    selector_text(&limits.gpu_limits[i].gpu).text);
                return;
            }
    }
}

static void allocate_on_gpu(struct request *request, struct gpu *gpu)
{
    struct error error;
    enum kind kind = request->is_data || call_context.is_data ? KIND_DATA : KIND_CONTEXT;
    runtime_lock();
    struct handle_ref parent = handle_ref(handle_find(request->client, request->object));
    struct client *client = parent.serial ? client_find(rm_client_of(request)) : NULL;
    bool is_known = client && (client->fd == request->fd || client->node == ctl_file_of(request->fd).node);
    struct allocation *allocation = is_known ? allocation_new(client, gpu, request->fd, kind, &error) : NULL;
    runtime_unlock();

    if (!is_known) {
        allocate_on_unknown_gpu(request);
    } else if (!allocation) {
        refuse_or_forward(request, admit_uncounted(error.text));
    } else {
        bool exists = charge_and_forward(request, allocation);
        runtime_lock();
        if (exists)
            allocation_attach(allocation, rm_client_of(request), handle_deref(parent),
                              request_handle(request, 0));
        allocation_release(allocation, request->fd);
        runtime_unlock();
    }
}

static void on_allocate(struct request *request)
{
    struct error error;
    struct hierarchy *hierarchy = runtime_start(request->fd, &error);
    if (!hierarchy || driver_is_unreadable) {
        if (!driver_owns(request->fd))
            request_forward(request);
        else
            refuse_or_forward(request,
                              hierarchy ? admit_unreadable(request->fd) : admit_uncounted(error.text));
        return;
    }
    struct gpu *gpu = gpu_of_handle(rm_client_of(request), request->object);
    if (!gpu) {
        allocate_on_unknown_gpu(request);
        return;
    }
    if (!gpu->has_been_used && !atomic_exchange(&gpu->has_been_used, true)) {
        warn_of_unmatched_limit(hierarchy, rm_client_of(request), gpu);
        for (int level = 0; level < hierarchy->own_depth; level++)
            warn_of_oversized_limit(&hierarchy->levels[level], &gpu->id);
    }
    allocate_on_gpu(request, gpu);
}

static void on_allocate_system(struct request *request)
{
    /* One form of this request goes to the GPU's device node, but locks and controls need the control file.
     */
    runtime_lock();
    const struct client *client = client_find(rm_client_of(request));
    if (client && client->fd != request->fd && client->node != ctl_file_of(request->fd).node)
        request->fd = client->fd;
    runtime_unlock();
    const struct gpu *gpu = gpu_of_handle(rm_client_of(request), request->object);
    if (gpu && gpu->is_unified)
        on_allocate(request);
    else
        request_forward(request);
}

static void after_fork(void)
{
    oom_after_fork();
    refund_tokens_after_fork();
    reserve_after_fork();
}

const struct module memory_module = {
    .handlers =
        {
            [REQUEST_ALLOCATE] = on_allocate,
            [REQUEST_ALLOCATE_SYSTEM] = on_allocate_system,
            [REQUEST_FREE] = reserve_on_free,
            [REQUEST_UNREADABLE] = on_unreadable,
            [REQUEST_DUPLICATE] = sharing_on_duplicate,
            [REQUEST_SHARE] = sharing_on_share,
            [REQUEST_EXPORT] = sharing_on_export,
            [REQUEST_IMPORT] = sharing_on_import,
            [REQUEST_MEMORY_INFO] = query_on_memory,
            [REQUEST_PROCESS_LIST] = query_on_processes,
            [REQUEST_PROCESS_MEMORY] = query_on_processes,
            [REQUEST_PROCESS_SAMPLES] = query_on_processes,
        },
    .start = reserve_start,
    .forward = reserve_forward,
    .tick = reserve_tick,
    .after_fork = after_fork,
};
