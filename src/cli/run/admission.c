#include "cli/run/admission.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "cli/gpu_limits.h"
#include "cli/run/waiting.h"
#include "config/env.h"
#include "config/parse.h"
#include "node/quotas.h"
#include "util/file.h"
#include "util/math.h"

#define REFUSAL_TIME_MAX (2 * SECOND)

enum {
    KEY_GPUS = KEY_FIRST,
    KEY_WAIT,
    KEY_WAIT_TIMEOUT
};

static bool apply_option(int key, const char *value, void *target)
{
    struct admission *admission = target;
    struct error error;
    if (key == KEY_GPUS) {
        char *end;
        long count = strtol(value, &end, 10);
        admission->gpus = (uint32_t)count;
        if (!*end && count >= 1 && count <= LEDGER_GPUS)
            return true;
        log_msg(
            "--gpus \"%.100s\": it is how many GPUs to pick, from 1 to %d; CUDA_VISIBLE_DEVICES says among "
            "which",
            value, LEDGER_GPUS);
        return false;
    }
    admission->waits = true;
    if (key == KEY_WAIT)
        return true;
    bool is_endless = strcasecmp(value, "none") == 0 || strcasecmp(value, "infinity") == 0;
    if (parse_duration(is_endless ? "0" : value, &admission->timeout, &error))
        return true;
    log_msg("--wait-timeout \"%.100s\": %s", value, error.text);
    return false;
}

const struct option_group admission_options = {
    (const struct argp_option[]){
        {"gpus", KEY_GPUS, "N",
         .doc = "pick N of the visible GPUs that have room for --memory, or else N that nobody uses"},
        {"wait", KEY_WAIT, .doc = "queue until there is room, instead of failing"},
        {"wait-timeout", KEY_WAIT_TIMEOUT, "DURATION",
         .doc = "like --wait, but exit with 124 after so long, such as 90s, 10m or 1h30m; 0 or none is for "
                "ever"},
        {0},
    },
    apply_option};

struct request {
    const struct admission *admission;
    struct job_claim *claim;
    struct hierarchy *hierarchy;
    struct visible_gpus visible;
    const struct nvml_gpu *devices[LEDGER_GPUS]; /* of the record's GPUs */
    int64_t refused_since[LEDGER_GPUS];          /* by the driver, although nobody uses the GPU; else 0 */
    struct queue queue;
};

/* ---- What the job asks for ---- */

static bool is_closed(const struct hierarchy *hierarchy, const struct gpu_id *id)
{
    for (int level = 0; level < hierarchy->depth; level++)
        if (ledger_gpu_is_closed(&hierarchy->levels[level], id))
            return true;
    return false;
}

/* Says why the request could not be met on this GPU even if nobody else used it. */
static bool check_can_fit(const struct request *request, const struct record_gpu *gpu, uint64_t own_limit,
                          struct error *error)
{
    uint64_t limits[LEVELS_MAX], cap = amount_bytes(ctx->config.file.max_reserve, gpu->id.size);
    struct short_text label = gpu_label(&gpu->id), size = size_text(gpu->reserved);
    hierarchy_limits(request->hierarchy, &gpu->id, limits);
    if (gpu->reserved > gpu->id.size)
        return fail(error, "%s can never fit: %s has %s", size.text, label.text,
                    size_text(gpu->id.size).text);
    for (int level = 1; level < request->hierarchy->depth; level++) {
        const struct ledger *ledger = &request->hierarchy->levels[level];
        if (ledger_gpu_is_closed(ledger, &gpu->id))
            return fail(error, "%s is closed to the quota %s around this one", label.text,
                        quota_label(ledger->path).text);
        if (gpu->reserved > limits[level] && ledger_option(ledger, OPTION_MODE) != MODE_WARN)
            return fail(error, "%s can never fit: the quota %s around this one has a limit of %s on %s",
                        size.text, quota_label(ledger->path).text, size_text(limits[level]).text, label.text);
    }
    if (gpu->reserved > own_limit)
        return fail(error, "the reservation of %s is more than the memory limit of %s on %s", size.text,
                    size_text(own_limit).text, label.text);
    if (cap && gpu->reserved > cap)
        return fail(error,
                    "%s can never fit: the config file lets this user reserve %s on a GPU; --reserve can ask "
                    "for less than --memory",
                    size.text, size_text(cap).text);
    bool takes_the_card = gpu->flags & RECORD_GPU_EXCLUSIVE && !request->claim->record.header.scope;
    return !cap || !takes_the_card || cap >= gpu->id.size ||
           fail(error, "the config file lets this user reserve %s on a GPU, not a whole one; give --memory",
                size_text(cap).text);
}

/* The job waits for room in a total, but not for more than the whole of one. */
static bool check_fits_totals(const struct request *request, struct error *error)
{
    const struct own_record *record = &request->claim->record;
    uint64_t sum = 0, least = NO_LIMIT;
    for (size_t i = 0; i < record->header.gpu_count; i++) {
        sum += record->gpus[i].reserved;
        least = min_u64(least, record->gpus[i].reserved);
    }
    uint64_t needed = request->admission->gpus ? least * request->admission->gpus : sum;
    for (int level = 1; level < request->hierarchy->depth; level++) {
        const struct ledger *ledger = &request->hierarchy->levels[level];
        if (needed > ledger_total_limit(ledger) && ledger_option(ledger, OPTION_MODE) != MODE_WARN)
            return fail(error,
                        "%s on %u GPUs can never fit: the quota %s around this one has a limit of %s on all "
                        "GPUs together%s",
                        size_text(needed).text, record->header.gpus_wanted, quota_label(ledger->path).text,
                        size_text(ledger_total_limit(ledger)).text,
                        request->admission->gpus ? "" : "; --gpus 1 would pick one");
    }
    return true;
}

/* Lists the GPUs that would suit the job in its record. */
static bool list_candidates(struct request *request, struct error *error)
{
    struct own_record *record = &request->claim->record;
    const struct ledger *ledger = request->hierarchy->levels;
    uint32_t wanted = request->admission->gpus;
    struct limits limits;
    ledger_read_limits(ledger, &limits);
    struct limits amounts = reserve_as_limits(&limits.reserve);
    bool has_size = ledger_wants_reserve(ledger), has_misfit = false;
    for (size_t i = 0; i < request->visible.count; i++) {
        const struct nvml_gpu *device = request->visible.items[i];
        uint64_t parent_limit = hierarchy_parent_limit(request->hierarchy, 0, &device->id);
        struct record_gpu gpu = {device->id, ledger_limit(ledger, &device->id, parent_limit),
                                 amount_bytes(limits_value_on(&amounts, &device->id), parent_limit) &
                                     ~(LEDGER_PAGE - 1),
                                 .flags = limits_give_reserve(&limits) ? 0 : RECORD_GPU_EXCLUSIVE};
        if ((has_size && !limits_value_on(&amounts, &device->id)) || (!wanted && !parent_limit) ||
            ledger_gpu_is_closed(ledger, &device->id))
            continue;
        if (device->is_unified && gpu.reserved)
            return fail(error, "%s has no memory of its own, so none can be reserved; add --reserve none",
                        gpu_label(&gpu.id).text);
        struct error later;
        if (!check_can_fit(request, &gpu, gpu.limit, has_misfit ? &later : error)) {
            has_misfit = true;
            continue;
        }
        request->devices[record->header.gpu_count] = device;
        record->gpus[record->header.gpu_count++] = gpu;
    }
    uint32_t count = record->header.gpu_count;
    record->header.gpus_wanted = wanted ? wanted : count;
    if (has_misfit && !wanted && count)
        return fail(error, "%s; choose the GPUs with --gpus or CUDA_VISIBLE_DEVICES", error->text);
    if (has_misfit && count < max_u64(wanted, 1))
        return count ? fail(error, "%s, which leaves %u of the %u GPUs needed", error->text, count, wanted)
                     : false;
    if (count && ledger_is_placed(ledger) && wanted && wanted != count)
        return fail(error,
                    "the quota %s is already running on %u of the visible GPUs; leave --gpus out, or choose "
                    "another --name",
                    record->header.name, count);
    if (!count && request->visible.count && !wanted &&
        is_closed(request->hierarchy, &request->visible.items[0]->id))
        return fail(error,
                    "every visible GPU is closed to this job; gpuquota devices shows its limit on each");
    if (!count)
        return fail(error, "CUDA_VISIBLE_DEVICES hides every GPU that %s",
                    has_size ? "has a size to reserve" : "this job may use");
    return count >= wanted || fail(error, "--gpus %u can never be met: %u %s visible%s", wanted, count,
                                   count == 1 ? "GPU is" : "GPUs are",
                                   count < request->visible.count ? " and given a size" : "");
}

/* ---- The GPUs, for the queue ---- */

static uint64_t room_on(void *context, size_t i)
{
    struct request *request = context;
    const struct gpu_id *id = &request->devices[i]->id;
    uint64_t room = nvml_free_bytes(request->devices[i]);
    for (int level = 0; level < request->hierarchy->depth; level++) {
        const struct ledger *ledger = &request->hierarchy->levels[level];
        int entry = ledger_find_gpu(ledger, id);
        struct totals totals = {0};
        if (entry < 0)
            continue;
        /* What the quota already has counts towards its reservation, and it draws on what others hold. */
        if (level == 0)
            ledger_totals(ledger, entry, &totals);
        room += totals.used + ledger_held(ledger, entry);
    }
    return min_u64(room, id->size);
}

static bool has_limits_of_its_user(const struct hierarchy *hierarchy, const struct gpu_id *id)
{
    uint64_t limits[LEVELS_MAX];
    hierarchy_limits(hierarchy, id, limits);
    for (int level = 1; level < hierarchy->depth; level++)
        if (limits[level] != NO_LIMIT && !hierarchy->levels[level].is_multi_user)
            return true;
    return false;
}

static bool take_memory(void *context, size_t *full, struct error *error)
{
    struct request *request = context;
    const struct own_record *record = &request->claim->record;
    struct reservation_size sizes[LEDGER_GPUS];
    size_t indexes[LEDGER_GPUS], count = 0, failed;
    for (size_t i = 0; i < record->header.gpu_count; i++)
        if (record->gpus[i].flags & RECORD_GPU_CLAIMED && record->gpus[i].reserved) {
            indexes[count] = i;
            sizes[count++] = (struct reservation_size){record->gpus[i].id, record->gpus[i].reserved};
        }
    if (reservation_set_resize(&request->claim->reservations, sizes, count, &failed, error))
        return true;
    int cause = errno;
    *full = indexes[failed];
    const struct nvml_gpu *device = request->devices[*full];
    int64_t *since = &request->refused_since[*full];
    bool is_unexplained = cause == ENOSPC && nvml_free_bytes(device) + UNUSED_GPU_BYTES > device->id.size;
    *since = !is_unexplained ? 0 : *since ? *since : clock_host_ns();
    errno = cause;
    if (cause == EDQUOT && !has_limits_of_its_user(request->hierarchy, &sizes[failed].gpu))
        errno = ENOSPC;
    return false;
}

/* The driver keeps a little of even an empty card, and may have a limit of its own. A job that waited for
 * such memory would hold up the queue for ever. */
static bool check_not_hopeless(struct request *request, struct error *error)
{
    const struct own_record *record = &request->claim->record;
    uint32_t hopeful = record->header.gpu_count;
    for (size_t i = 0; i < record->header.gpu_count; i++) {
        const struct record_gpu *gpu = &record->gpus[i];
        const struct queue_gpu *state = &request->queue.gpus[i];
        int64_t *since = &request->refused_since[i];
        if (state->ahead || state->jobs || state->room + UNUSED_GPU_BYTES <= gpu->id.size) {
            *since = 0;
            continue;
        }
        bool is_refused =
            *since && (!request->admission->waits || clock_host_ns() - *since > REFUSAL_TIME_MAX);
        if (state->room >= gpu->reserved && !is_refused)
            continue;
        hopeful--;
        fail(error, "%s can never fit: nobody uses %s, but the driver %s %s", size_text(gpu->reserved).text,
             gpu_label(&gpu->id).text, is_refused ? "refuses that much of its" : "offers only",
             size_text(state->room).text);
    }
    return hopeful >= record->header.gpus_wanted;
}

/* ---- Waiting ---- */

/* Catches the signals that would end the process, so that it can clean up first. */
static int catch_signals(sigset_t *previous)
{
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE};
    sigset_t caught;
    sigemptyset(&caught);
    sigprocmask(SIG_BLOCK, NULL, previous);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL &&
            !sigismember(previous, numbers[i]))
            sigaddset(&caught, numbers[i]);
    }
    int fd = signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK);
    if (fd >= 0)
        sigprocmask(SIG_BLOCK, &caught, NULL);
    return fd;
}

/* Returns the signal that has arrived, or 0. */
static int sleep_until(struct queue *queue, int signals, int64_t due)
{
    struct pollfd polled[QUEUE_WATCHED_MAX + 1];
    struct signalfd_siginfo info;
    size_t count = queue->polled_count;
    memcpy(polled, queue->polled, count * sizeof *polled);
    polled[count] = (struct pollfd){signals, POLLIN, 0};
    int64_t wait = max_i64(due - clock_host_ns(), 0);
    ppoll(polled, count + 1, &(struct timespec){wait / SECOND, wait % SECOND}, NULL);
    memcpy(queue->polled, polled, count * sizeof *polled);
    return polled[count].revents && read(signals, &info, sizeof info) > 0 ? (int)info.ssi_signo : 0;
}

static struct admission_result wait_in_queue(struct request *request, int signals, bool *has_joined,
                                             struct error *error)
{
    const struct admission *admission = request->admission;
    struct queue *queue = &request->queue;
    struct waiting_line line = {0};
    struct admission_result result = {.how = ADMITTED};
    struct error warning;
    if (!queue_join(queue, &warning))
        log_msg("warning: %s; other jobs cannot see this one, and may overtake it", warning.text);
    int64_t deadline = admission->timeout ? queue->record->header.queued_at + admission->timeout : INT64_MAX;
    for (;;) {
        if (claim_update_priority(request->claim))
            queue_reorder(queue);
        enum queue_result step = queue_step(queue, error);
        *has_joined = step == QUEUE_JOINED;
        if (step == QUEUE_ADMITTED || step == QUEUE_JOINED)
            break;
        if (step == QUEUE_FAILED || (step == QUEUE_NO_ROOM && !check_not_hopeless(request, error)))
            result.how = ADMISSION_FAILED;
        else if (step == QUEUE_NO_ROOM && !admission->waits)
            result.how = ADMISSION_NO_ROOM;
        else if (clock_host_ns() >= deadline)
            result.how = ADMISSION_TIMED_OUT;
        if (result.how != ADMITTED)
            break;
        if (step == QUEUE_NO_ROOM)
            waiting_line_show(&line, queue);
        if ((result.signal = sleep_until(queue, signals, min_i64(queue->due, deadline)))) {
            result.how = ADMISSION_INTERRUPTED;
            break;
        }
    }
    waiting_line_end(&line);
    if (result.how == ADMISSION_NO_ROOM || result.how == ADMISSION_TIMED_OUT) {
        record_withdraw(queue->record); /* the report takes a while, and must not hold others up */
        report_no_room(queue, request->devices, result.how == ADMISSION_TIMED_OUT ? admission->timeout : 0);
    }
    queue_leave(queue);
    return result;
}

/* ---- The command's GPUs ---- */

/* DeepSpeed and vLLM need indexes. With MIG, CUDA's indexes are not NVML's, and only UUIDs are certain. */
static bool set_visible_devices(const struct request *request, struct error *error)
{
    char list[LEDGER_GPUS * sizeof request->devices[0]->uuid] = "";
    for (size_t i = 0; i < request->visible.count; i++) {
        const struct nvml_gpu *device = request->visible.items[i];
        if (is_closed(request->hierarchy, &device->id))
            continue;
        if (request->visible.has_mig)
            str_append(list, sizeof list, "%s%s", *list ? "," : "", device->uuid);
        else
            str_append(list, sizeof list, "%s%d", *list ? "," : "", device->id.index);
    }
    if (!*list)
        return fail(error, "the quota %s was placed on GPUs that CUDA_VISIBLE_DEVICES hides",
                    request->claim->record.header.name);
    return (setenv("CUDA_VISIBLE_DEVICES", list, 1) == 0 &&
            setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1) == 0) ||
           fail(error, "no memory for the command's environment");
}

static bool assign_gpus(struct request *request, struct error *error)
{
    const struct own_record *record = &request->claim->record;
    struct ledger *ledger = request->hierarchy->levels;
    struct gpu_id ids[LEDGER_GPUS];
    for (size_t i = 0; i < record->header.gpu_count; i++)
        ids[i] = record->gpus[i].id;
    return ledger_assign_gpus(ledger, ids, record->header.gpu_count) ||
           fail(error, "cannot extend the ledger %s: %s", ledger->path, strerror(errno));
}

static bool has_given_up(const struct request *request)
{
    return ledger_has_suspension_flag(request->hierarchy->levels, SUSPENSION_GAVE_UP);
}

/* A record lags behind `set`, so its sizes are not used. A reservation that has just ended is made again,
 * unless it was given up for a suspend. */
static bool join_reservations(struct request *request, struct error *error)
{
    const struct own_record *record = &request->claim->record;
    struct reservation_set *set = &request->claim->reservations;
    struct reservation_size sizes[LEDGER_GPUS];
    size_t count = 0, failed;
    for (const struct record_gpu *gpu = record->gpus; gpu < record->gpus + record->header.gpu_count; gpu++) {
        if (!gpu->reserved)
            continue;
        const struct reservation *reservation = reservation_set_join(set, &gpu->id, error);
        if (!reservation)
            return false;
        if (!reservation_size(reservation) && !has_given_up(request))
            sizes[count++] = (struct reservation_size){
                gpu->id, ledger_reserve(request->hierarchy->levels, &gpu->id,
                                        hierarchy_parent_limit(&set->hierarchy, 0, &gpu->id))};
    }
    return reservation_set_resize(set, sizes, count, &failed, error);
}

/* A further run of a quota that has been admitted shares its GPUs and its reservation. */
static bool join_admitted(struct request *request, struct error *error)
{
    struct own_record *record = &request->claim->record;
    struct record_list records;
    records_read(&records, record->directory);
    record->header.gpu_count = 0;
    for (const struct record *other = records.items; other < records.items + records.count; other++)
        if (record_is_admitted_run_of(other, &record->header)) {
            record->header.gpu_count = other->header.gpu_count;
            memcpy(record->gpus, other->gpus, other->header.gpu_count * sizeof *other->gpus);
        }
    records_free(&records);
    record->header.state = RECORD_RUNNING;
    record->header.flags |= RECORD_WAS_ADMITTED | (has_given_up(request) ? RECORD_IS_SUSPENDED : 0);
    uint32_t wanted = request->admission->gpus;
    if (wanted && (!ledger_is_placed(request->hierarchy->levels) || wanted != record->header.gpu_count))
        return fail(error,
                    "the quota %s is already running on other GPUs than --gpus %u; leave that out, or "
                    "choose another --name",
                    record->header.name, wanted);
    struct error ignored;
    record_publish(record, &ignored);
    record_notify(record);
    return join_reservations(request, error);
}

/* A limit in percent is shown in bytes, which the job's processes would work out only when they use the GPU.
 */
static void note_parent_limits(struct request *request)
{
    const struct own_record *record = &request->claim->record;
    struct ledger *ledger = request->hierarchy->levels;
    for (const struct record_gpu *gpu = record->gpus; gpu < record->gpus + record->header.gpu_count; gpu++) {
        int entry = ledger_find_gpu(ledger, &gpu->id);
        if (entry >= 0)
            ledger_note_parent_limit(ledger, entry, hierarchy_parent_limit(request->hierarchy, 0, &gpu->id));
    }
}

static bool place(void *context, struct error *error)
{
    struct request *request = context;
    if (request->admission->gpus && !ledger_is_placed(request->hierarchy->levels) &&
        !assign_gpus(request, error))
        return false;
    note_parent_limits(request);
    return true;
}

/* Programs take the first GPU that they see, so those that the config file forbids are hidden. A choice of
 * the user's stands, and so does a failure here: the library refuses the memory in any case, and says why. */
static void hide_forbidden_gpus(struct request *request)
{
    const struct settings *file = &ctx->config.file;
    struct error ignored;
    if ((file->user.allowed.is_given || file->limits.allowed.is_given) && !config_fails_open(&ctx->config) &&
        !environment_get("CUDA_VISIBLE_DEVICES") && claim_open_hierarchy(request->claim, &ignored) &&
        list_visible_gpus(&request->visible, &ignored))
        set_visible_devices(request, &ignored);
}

static bool has_reserved(const struct ledger *ledger)
{
    for (int entry = 0; entry < ledger_gpu_count(ledger); entry++)
        if (ledger_reserved(ledger, entry))
            return true;
    return false;
}

static bool settle_in(struct request *request, bool has_joined, struct error *error)
{
    const struct ledger *ledger = request->hierarchy->levels;
    if (!ledger_is_placed(ledger))
        hide_forbidden_gpus(request);
    return (!has_joined || join_admitted(request, error)) &&
           (!ledger_is_placed(ledger) || set_visible_devices(request, error));
}

struct admission_result admit_job(const struct admission *admission, struct job_claim *claim,
                                  char *const *command, struct error *error)
{
    static struct request request;
    const struct admission_result failure = {.how = ADMISSION_FAILED};
    request = (struct request){admission, claim, .hierarchy = &claim->reservations.hierarchy};
    if (!admission->gpus && !admission->waits && !ledger_wants_reserve(claim->ledger) &&
        !ledger_is_placed(claim->ledger)) {
        hide_forbidden_gpus(&request);
        return (struct admission_result){.how = ADMITTED};
    }
    if (!claim_open_hierarchy(claim, error) || !list_visible_gpus(&request.visible, error) ||
        !list_candidates(&request, error) || !check_fits_totals(&request, error))
        return failure;
    struct ledger *ledger = request.hierarchy->levels;
    const struct record_header *header = &claim->record.header;
    if (has_given_up(&request)) /* the quota queues when it wakes */
        return settle_in(&request, true, error) ? (struct admission_result){.how = ADMITTED} : failure;
    if (!admission->gpus && header->gpu_count > 1 && !ledger_is_placed(ledger) && !has_reserved(ledger))
        log_msg("note: this takes %s; --gpus 1 would pick one", record_wish(header, claim->record.gpus).text);
    request.queue = (struct queue){&claim->record,
                                   {room_on, take_memory, place, &request},
                                   ledger,
                                   request.hierarchy->depth,
                                   .max_reserve = ctx->config.file.max_reserve};
    ledger_note_run_waiting(ledger, command);
    sigset_t previous;
    bool has_joined;
    int signals = catch_signals(&previous);
    struct admission_result result = wait_in_queue(&request, signals, &has_joined, error);
    file_close(signals);
    if (result.how != ADMITTED)
        return result; /* the signals stay blocked while the caller cleans up */
    sigprocmask(SIG_SETMASK, &previous, NULL);
    return settle_in(&request, has_joined, error) ? result : failure;
}
