/* Tests on the real driver that memory is counted and refused.
 *
 * Inside a quota, a first child starts CUDA with the environment unchanged, and shows what total CUDA
 * reports. A second child allocates in a temporary quota nested in the real one. The real quota is charged,
 * but only the temporary one refuses, so no failure is recorded for the job. That child makes no context,
 * which would take half a gigabyte from a job that is just starting. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/doctor/checks.h"
#include "cli/doctor/cuda_child.h"
#include "cli/output/text.h"
#include "config/env.h"
#include "hami/read.h"
#include "node/overview.h"
#include "node/quotas.h"
#include "nvidia/rm_ioctl.h"
#include "util/clock.h"
#include "util/math.h"

#define CHECK "enforcement"
#define ROOM_FOR_BLOCKS (4 * TEST_BLOCK)
#define ROOM_FOR_CONTEXT (2 * GIB)

enum {
    ROUNDS = 50 /* other jobs change the GPU's figure, so a reading may have to be repeated */
};

struct selftest {
    struct cuda_child child;
    struct hierarchy own; /* the quotas that doctor is in */
    struct ledger temporary;
    struct nvml_gpu_list gpus;
    int ordinal;
    struct nvml_gpu gpu; /* the GPU under test */
    struct short_text label;
};

/* What a ledger says of the GPU under test. */
struct gpu_usage {
    bool is_known, only_warns, ignores_managed;
    uint64_t used, child_used, refusals;
};

static struct gpu_usage read_usage(const struct selftest *self, const char *path)
{
    static struct quota_snapshot snapshot;
    struct error ignored;
    struct gpu_usage usage = {0};
    if (!snapshot_read(&snapshot, locate_ledger(path), control_file(), 0, &ignored))
        return usage;
    const struct gpu_snapshot *gpu = snapshot_gpu(&snapshot, &self->gpu.id);
    const uint32_t *options = snapshot.limits.options;
    /* A MIG instance gets its entry only with its first allocation. */
    usage = (struct gpu_usage){.is_known = gpu || self->gpu.id.instance,
                               .only_warns = options[OPTION_MODE] == MODE_WARN,
                               .ignores_managed = options[OPTION_MANAGED] == MANAGED_IGNORE,
                               .used = gpu ? gpu->used : 0,
                               .refusals = gpu ? gpu->refusals : 0};
    for (size_t i = 0; gpu && i < gpu->process_count; i++)
        usage.child_used += gpu->processes[i].pid == self->child.pid ? gpu->processes[i].used : 0;
    snapshot_free(&snapshot);
    return usage;
}

static bool is_near(uint64_t a, uint64_t b)
{
    return max_u64(a, b) - min_u64(a, b) < MIB;
}

/* Adds the library's last message in the child, if there is one, since that names the cause. */
__attribute__((format(printf, 3, 4))) static bool report_failure(struct selftest *self, const char *check,
                                                                 const char *format, ...)
{
    char what[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    const char *message = cuda_child_last_message(&self->child);
    return report_check(check, CHECK_FAILED, "%s%s%s%s%s", self->label.text, *self->label.text ? ": " : "",
                        what, *message ? ": " : "", message);
}

static bool call_failed(struct selftest *self, const char *step, CUresult status)
{
    if (status == CHILD_DIED)
        return report_failure(self, CHECK, "the test process died in %s", step);
    if (status == CHILD_HAS_NO_CUDA)
        return report_failure(self, CHECK, "CUDA cannot be loaded");
    return report_failure(self, CHECK, "%s failed with CUDA error %d", step, status);
}

static bool select_gpu(struct selftest *self, const uint8_t uuid[16])
{
    struct error ignored;
    nvml_list_gpus(&self->gpus, &ignored);
    const struct nvml_gpu *gpu = nvml_find_gpu(&self->gpus, uuid);
    if (gpu) {
        self->gpu = *gpu;
        self->label = gpu_label(&gpu->id);
    }
    return gpu != NULL;
}

static bool for_each_gpu(struct selftest *self, bool (*test)(struct selftest *self, uint64_t total))
{
    bool passed = true;
    for (self->ordinal = 0;; self->ordinal++) {
        self->label = (struct short_text){""};
        struct child_reply reply = cuda_child_call(&self->child, CHILD_DESCRIBE, self->ordinal);
        if (reply.status == CUDA_ERROR_INVALID_DEVICE && self->ordinal > 0)
            return passed;
        if (reply.status != CUDA_SUCCESS)
            return call_failed(self, self->ordinal ? "listing the GPUs" : "starting CUDA", reply.status);
        if (!select_gpu(self, reply.uuid))
            return report_failure(self, CHECK, "CUDA has a GPU that NVML does not list");
        uint64_t limits[LEVELS_MAX];
        if (hierarchy_limits(&self->own, &self->gpu.id, limits)) /* else it is closed to this quota */
            passed &= test(self, reply.total);
    }
}

/* The child has the library loaded if this process has. check_levels_are_charged tests the answer. */
static void find_levels(struct selftest *self)
{
    struct error ignored;
    if (ctx->is_preloaded)
        hierarchy_open(&self->own, &ctx->config, &ignored);
}

static bool driver_has_cgroup_limits(void)
{
    char version[96] = "";
    return nvml_driver_version(version, sizeof version) &&
           strtoul(version, NULL, 10) >= FIRST_DRIVER_WITH_CGROUP_LIMIT;
}

static bool check_limit(struct selftest *self, uint64_t total)
{
    uint64_t limits[LEVELS_MAX], limit = hierarchy_limits(&self->own, &self->gpu.id, limits);
    for (int i = 0; i < self->own.depth; i++) {
        struct gpu_usage usage = read_usage(self, self->own.levels[i].path);
        if (!usage.is_known || (usage.only_warns && limits[i] != NO_LIMIT))
            return report_failure(
                self, "limit", "the quota %s %s", quota_label(self->own.levels[i].path).text,
                usage.is_known ? "only warns (GPUQUOTA_MODE=warn), so its limit is not enforced"
                               : "has no valid count for this GPU");
        if (usage.ignores_managed && limits[i] != NO_LIMIT)
            report_check("limit", CHECK_WARNING,
                         "%s: the quota %s does not limit managed memory (GPUQUOTA_MANAGED=ignore)",
                         self->label.text, quota_label(self->own.levels[i].path).text);
    }
    if (limit == NO_LIMIT)
        return report_check("limit", CHECK_WARNING, "%s: this quota has no memory limit on it",
                            self->label.text);
    limit = min_u64(limit, self->gpu.id.size);
    if (!is_near(total, limit) && total < limit && driver_has_cgroup_limits())
        return report_check("limit", CHECK_WARNING,
                            "%s: the limit is %s, but CUDA reports a total of only %s, as it does under the "
                            "driver's own cgroup limit",
                            self->label.text, size_text(limit).text, size_text(total).text);
    if (!is_near(total, limit))
        return report_failure(self, "limit", "the limit is %s, but CUDA reports a total of %s",
                              size_text(limit).text, size_text(total).text);
    if (is_near(limit, self->gpu.id.size))
        return report_check("limit", CHECK_WARNING,
                            "%s: the limit is no less than its %s, so it holds nothing back",
                            self->label.text, size_text(limit).text);
    return report_check("limit", CHECK_OK, "%s: %s, which CUDA reports as the total", self->label.text,
                        size_text(limit).text);
}

static void report_level(const char *path)
{
    struct quota_list list = {0};
    struct error ignored;
    report_check("ledger", CHECK_OK, "a CUDA program here joins %s", path);
    if (quotas_add(&list, path, SNAPSHOT_NO_PIDS, &ignored) && list.items->has_uncounted)
        report_check("ledger", CHECK_WARNING, "earlier in the quota %s, %s: %s", quota_label(path).text,
                     uncounted_summary(list.items), list.items->uncounted.reason);
    quotas_free(&list);
}

static bool check_own_quota(struct selftest *self)
{
    CUresult status = cuda_child_call(&self->child, CHILD_DESCRIBE, 0).status;
    find_levels(self);
    if (self->own.depth == 0)
        return status == CUDA_SUCCESS ? report_failure(self, "ledger", "a CUDA program here joins no quota")
                                      : call_failed(self, "starting CUDA", status);
    for (int i = 0; i < self->own.depth; i++)
        report_level(self->own.levels[i].path);
    return for_each_gpu(self, check_limit);
}

static void set_temporary_limit(struct selftest *self, uint64_t limit)
{
    ledger_change_limits(&self->temporary, &(struct limits){.memory = limit}, LIMITS_UPDATE);
}

static uint64_t room_left(struct selftest *self)
{
    uint64_t room = min_u64(self->gpu.free_bytes, room_in_totals(&self->own, &self->gpu.id)),
             limits[LEVELS_MAX];
    hierarchy_limits(&self->own, &self->gpu.id, limits);
    for (int i = 0; i < self->own.depth; i++)
        room = min_u64(room, saturating_sub(limits[i], read_usage(self, self->own.levels[i].path).used));
    return room;
}

/* The driver's figures: for the child, or 0 where it gives none, and for the card. */
struct driver_usage {
    uint64_t process, device;
};

static struct driver_usage read_driver_usage(struct selftest *self)
{
    struct error ignored;
    struct driver_usage usage = {0};
    static struct nvml_process processes[NVML_PROCESSES_MAX];
    size_t count;
    nvml_list_processes(&self->gpu, processes, &count);
    for (size_t i = 0; i < count; i++)
        if (processes[i].pid == self->child.pid && processes[i].bytes != UINT64_MAX)
            usage.process = processes[i].bytes;

    nvml_list_gpus(&self->gpus, &ignored);
    for (size_t i = 0; i < self->gpus.count; i++)
        if (gpu_id_equal(&self->gpus.items[i].id, &self->gpu.id))
            usage.device = self->gpu.id.size - self->gpus.items[i].free_bytes;
    return usage;
}

/* Without a context, or in some PID namespaces, the driver does not list the child. Then the card's figure
 * must move by what the count does. Returns CUDA's status, and leaves a block taken. */
static CUresult compare_with_driver(struct selftest *self, uint64_t *counted, uint64_t *by_driver)
{
    for (int round = 0; round < ROUNDS; round++) {
        CUresult status = cuda_child_call(&self->child, CHILD_FREE, self->ordinal).status;
        sleep_ns(round * MILLISECOND);
        uint64_t counted_before = read_usage(self, self->temporary.path).used;
        struct driver_usage before = read_driver_usage(self);
        if (status != CUDA_SUCCESS ||
            (status = cuda_child_call(&self->child, CHILD_ALLOCATE, self->ordinal).status) != CUDA_SUCCESS)
            return status;
        struct driver_usage after = read_driver_usage(self);
        *counted =
            saturating_sub(read_usage(self, self->temporary.path).used, after.process ? 0 : counted_before);
        *by_driver = after.process ? after.process : saturating_sub(after.device, before.device);
        if (is_near(*counted, *by_driver) && *counted >= TEST_BLOCK)
            break;
    }
    return CUDA_SUCCESS;
}

static bool check_levels_are_charged(struct selftest *self, uint64_t used)
{
    for (int i = 0; i < self->own.depth; i++)
        if (read_usage(self, self->own.levels[i].path).child_used != used)
            return report_failure(self, CHECK, "the memory was not charged to the quota %s",
                                  quota_label(self->own.levels[i].path).text);
    return true;
}

static bool check_refusal(struct selftest *self, struct gpu_usage before)
{
    set_temporary_limit(self, before.used + TEST_BLOCK / 2);
    CUresult status = cuda_child_call(&self->child, CHILD_ALLOCATE, self->ordinal).status;
    if (status == CUDA_SUCCESS)
        return report_failure(self, CHECK, "an allocation past the limit was granted");
    if (status != CUDA_ERROR_OUT_OF_MEMORY ||
        read_usage(self, self->temporary.path).refusals == before.refusals)
        return call_failed(self, "an allocation past the limit", status);
    cuda_child_last_message(&self->child); /* discards the message about this refusal */
    return true;
}

static bool report_no_room(const struct selftest *self, uint64_t room)
{
    /* In a quota, CUDA's total has already shown the library at work. */
    return report_check(CHECK, self->own.depth ? CHECK_WARNING : CHECK_FAILED,
                        "%s: only %s is free, too little to try an allocation", self->label.text,
                        size_text(room).text);
}

static bool try_allocations(struct selftest *self, uint64_t room)
{
    uint64_t counted = 0, by_driver = 0;
    CUresult status = CUDA_SUCCESS;
    bool has_context = self->own.depth == 0 && room >= ROOM_FOR_CONTEXT;
    if (!has_context && !self->gpu.is_unified)
        status = compare_with_driver(self, &counted, &by_driver);
    /* Some GPUs have no virtual memory management, and so give no memory without a context. A unified GPU has
     * no figure of its own to compare with. */
    bool needs_context =
        self->gpu.is_unified || (status > CUDA_SUCCESS && status != CUDA_ERROR_OUT_OF_MEMORY);
    if (needs_context && room < ROOM_FOR_CONTEXT)
        return report_no_room(self, room);
    if (has_context || needs_context) {
        if ((status = cuda_child_call(&self->child, CHILD_OPEN_CONTEXT, self->ordinal).status) !=
            CUDA_SUCCESS)
            return call_failed(self, "making a context", status);
        status = compare_with_driver(self, &counted, &by_driver);
    }
    if (status != CUDA_SUCCESS)
        return call_failed(self, "an allocation within the limit", status);

    if (!is_near(counted, by_driver) || counted < TEST_BLOCK)
        return report_failure(self, CHECK, "gpuquota counts %s where the driver counts %s",
                              size_text(counted).text, size_text(by_driver).text);
    struct gpu_usage usage = read_usage(self, self->temporary.path);
    return check_levels_are_charged(self, usage.used) && check_refusal(self, usage) &&
           report_check(CHECK, CHECK_OK,
                        "%s: counted %s, as the driver did; an allocation past a limit was refused",
                        self->label.text, size_text(counted).text);
}

static bool check_enforcement(struct selftest *self, uint64_t total)
{
    (void)total;
    uint64_t room = room_left(self);
    if (room < ROOM_FOR_BLOCKS)
        return report_no_room(self, room);
    set_temporary_limit(self, room); /* so that no real quota has to refuse */
    bool passed = try_allocations(self, room);
    cuda_child_call(&self->child, CHILD_FREE, self->ordinal);
    cuda_child_call(&self->child, CHILD_CLOSE_CONTEXT, self->ordinal);
    return passed;
}

/* Joins the quota through a preload link, as `run` does. */
static bool enter_temporary_quota(struct selftest *self, const char *library, const char *directory,
                                  struct error *error)
{
    char path[LEDGER_PATH], link[LEDGER_PATH], parent[LEDGER_PATH] = "", *preload = NULL;
    const char *others = environment_get("LD_PRELOAD");
    if (self->own.depth && !own_ledger(parent))
        return fail(error, "cannot tell which quota this process is in");
    str_format(path, sizeof path, "%s/doctor" LEDGER_SUFFIX, directory);
    str_format(link, sizeof link, "%s" LINK_SUFFIX, path);
    struct ledger_params params = {&(struct limits){.memory = LIMIT_FRACTION | LIMIT_WHOLE}, parent, 0600,
                                   true};
    if (!ledger_open(&self->temporary, locate_ledger(path), &params, error))
        return false;
    bool entered = symlink(library, link) == 0 &&
                   asprintf(&preload, "%s:%s", link, others ? others : "") > 0 &&
                   setenv("LD_PRELOAD", preload, 1) == 0;
    free(preload);
    return entered || fail(error, "cannot preload the link %s: %s", link, strerror(errno));
}

void selftest_run(const char *library, const char *directory)
{
    static struct selftest self;
    struct error error;
    report_check(CHECK, CHECK_STARTED, "CUDA");
    if (ctx->is_preloaded) {
        if (!cuda_child_start(&self.child, &error)) {
            report_check(CHECK, CHECK_FAILED, "%s", error.text);
            return;
        }
        bool passed = check_own_quota(&self);
        cuda_child_stop(&self.child);
        if (!passed)
            return;
    }
    if (!enter_temporary_quota(&self, library, directory, &error) || !cuda_child_start(&self.child, &error)) {
        report_check("ledger", CHECK_FAILED, "%s", error.text);
        return;
    }
    if (!ctx->is_preloaded)
        report_check("ledger", CHECK_OK, "a temporary quota was made in %.*s",
                     (int)(strrchr(directory, '/') - directory), directory);
    for_each_gpu(&self, check_enforcement);
    cuda_child_stop(&self.child);
}
