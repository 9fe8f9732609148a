#include "cli/explain/explain.h"

#include <inttypes.h>
#include <stdlib.h>

#include "cli/output/text.h"
#include "config/file.h"
#include "hami/read.h"
#include "node/containers.h"
#include "quota/paths.h"
#include "util/math.h"

enum {
    NEIGHBOURS_NAMED = 3
};

/* Rounded up, and in a form that --memory takes. */
static struct short_text flag_size(uint64_t bytes)
{
    struct short_text size;
    uint64_t mib = round_up(bytes, 64 * MIB) / MIB;
    str_format(size.text, sizeof size.text, "%" PRIu64 "%c", mib % 1024 ? mib : mib / 1024,
               mib % 1024 ? 'M' : 'G');
    return size;
}

static void describe_process(char *text, const struct process_snapshot *process)
{
    APPEND(text, "PID %d%s (", process->pid ? process->pid : process->id.pid,
           process->pid ? "" : " of a container");
    if (rank_of(process->rank, process->local_rank) >= 0)
        APPEND(text, "rank %d, ", rank_of(process->rank, process->local_rank));
    APPEND(text, "%s%s)", process->command, command_cut_mark(process));
}

static bool is_outer_full(const struct diagnosis *diagnosis)
{
    return diagnosis->refusing_quota != diagnosis->quota ||
           diagnosis->failure->facts.cause == CAUSE_OUTER_QUOTA_FULL;
}

/* Its record of the failure may have been overwritten. It is then known by its limit. */
static void describe_outer(char *text, const struct diagnosis *diagnosis)
{
    const struct quota_snapshot *outer = diagnosis->refusing_quota;
    for (size_t level = 1; outer == diagnosis->quota && level < diagnosis->ancestors->count; level++) {
        const struct gpu_snapshot *gpu =
            snapshot_gpu(&diagnosis->ancestors->items[level], &diagnosis->gpu->id);
        outer = gpu && gpu->limit == diagnosis->failure->facts.limit ? &diagnosis->ancestors->items[level]
                                                                     : outer;
    }
    if (outer == diagnosis->quota)
        APPEND(text, "an enclosing quota");
    else
        APPEND(text, "the enclosing quota %s", quota_label(outer->path).text);
}

static void describe_event(char *event, const struct diagnosis *diagnosis)
{
    static const char *const purposes[KIND_COUNT] = {[KIND_CONTEXT] = " for its context or kernel code",
                                                     [KIND_DATA] = "",
                                                     [KIND_MANAGED] = " of managed memory",
                                                     [KIND_SHARED] = ""};
    const struct failure_facts *facts = &diagnosis->failure->facts;
    const struct holder *requester = diagnosis->holders.items;
    while (!requester->asked)
        requester++;
    describe_process(event, &requester->process);
    APPEND(event, " asked for %s%s on %s", SIZE(max_u64(facts->asked, facts->requested)),
           purposes[facts->kind], gpu_label(&diagnosis->gpu->id).text);
    if (facts->is_forbidden) {
        APPEND(event, ".");
        return;
    }
    if (facts->is_total)
        APPEND(event, ", with %s of %s in use or reserved on all GPUs together.", SIZE(facts->used),
               SIZE(facts->limit));
    else
        APPEND(event, ", with %s of %s%s in use.", SIZE(facts->used),
               facts->limit == NO_LIMIT ? "the card's " : "",
               SIZE(min_u64(facts->limit, diagnosis->gpu->id.size)));
    if (is_outer_full(diagnosis)) {
        APPEND(event, " That is the limit of ");
        describe_outer(event, diagnosis);
        APPEND(event, ".");
    }
}

static void name_neighbours(char *text, const struct diagnosis *diagnosis)
{
    size_t named = min_u64(diagnosis->neighbour_count, NEIGHBOURS_NAMED);
    size_t more = diagnosis->neighbour_count - named + diagnosis->details->neighbours_left_out;
    for (size_t i = 0; i < named; i++) {
        APPEND(text, "%s%s by ", i ? "; " : " Held outside the job: ", SIZE(diagnosis->neighbours[i].bytes));
        describe_neighbour(text, &diagnosis->neighbours[i]);
    }
    if (named && more)
        APPEND(text, "; and less by %zu more", more);
    if (named)
        APPEND(text, ".");
}

/* "GPU 1 was idle", "GPUs 1, 2 were idle". */
static void describe_idle(char *text, uint32_t gpus)
{
    bool is_one = !(gpus & (gpus - 1));
    APPEND(text, is_one ? "GPU" : "GPUs");
    for (const char *separator = ""; gpus; gpus &= gpus - 1, separator = ",")
        APPEND(text, "%s %d", separator, __builtin_ctz(gpus));
    APPEND(text, is_one ? " was idle" : " were idle");
}

/* Advises --memory of `run` only for a quota that `run` made. For any other it would add a second quota. */
static const char *where_to_raise(const struct diagnosis *diagnosis)
{
    const struct quota_snapshot *quota = diagnosis->quota;
    const char *file = strrchr(quota->path, '/') + 1;
    if (str_starts_with(file, USER_LEDGER_PREFIX) || strcmp(file, MACHINE_LEDGER) == 0)
        return "in " CONFIG_PATH;
    if (is_named_as_a_cache(file))
        return "the pod's request for GPU memory";
    const char *container = strstr(quota->path, "/containers/");
    if (strcmp(file, CDI_LEDGER) == 0 &&
        (config_is_from_annotations(&ctx->config) ||
         (container && is_pod_directory(container + strlen("/containers/")))))
        return "the pod's annotation gpuquota.local/memory";
    if (quota->active && diagnosis->result.how != RUN_FAILED)
        return "--memory of gpuquota set";
    return quota->run_started_at ? "--memory of gpuquota run"
                                 : "where it was given: GPUQUOTA_MEMORY, a CDI preset or Slurm's shards";
}

/* A card is sold as a little more than CUDA can use, so a need just above that would name this very card. */
static void suggest_gpu(char *fix, const struct diagnosis *diagnosis, uint64_t need)
{
    uint64_t size = diagnosis->gpu->id.size;
    if (need > size + size / 10)
        APPEND(fix, "use a GPU with more than %s.", SIZE(need));
    else if (need <= size && diagnosis->others)
        APPEND(fix, "use a GPU on which others leave more room.");
    else
        APPEND(fix, "use a larger GPU than this one.");
}

static void suggest_limit(char *fix, const struct diagnosis *diagnosis)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    const struct gpu_snapshot *gpu = diagnosis->gpu;
    uint64_t need = max_u64(facts->used + facts->requested, facts->asked + diagnosis->totals.context);
    uint64_t outer_limit = ancestors_limit(diagnosis->ancestors, 1, &gpu->id);
    if (facts->cause == CAUSE_OVERRUN)
        need = max_u64(need, gpu->peak);
    if (facts->cause == CAUSE_CARD_FULL || need >= gpu->id.size) {
        suggest_gpu(fix, diagnosis, need);
        return;
    }
    struct short_text size =
        round_up(need, 64 * MIB) < gpu->id.size ? flag_size(need) : (struct short_text){"100%"};
    if (facts->cause != CAUSE_OUTER_QUOTA_FULL && gpu->limit > facts->limit && gpu->limit >= need)
        APPEND(fix, "try again: the limit has been raised since.");
    else if (is_outer_full(diagnosis))
        APPEND(fix, "have the enclosing quota raised to at least %s.", size.text);
    else if (outer_limit < need)
        APPEND(
            fix,
            "raise the limit to at least %s (%s), and have an enclosing quota raised too, which allows %s.",
            size.text, where_to_raise(diagnosis), SIZE(outer_limit));
    else
        APPEND(fix, "raise the limit to at least %s (%s).", size.text, where_to_raise(diagnosis));
}

static void describe_strays(char *text, const struct holders *holders, const struct gpu_snapshot *gpu)
{
    enum {
        NAMED_MAX = 16
    };
    struct holder_totals totals = holders_sum(holders, gpu);
    size_t named = 0;
    APPEND(text, totals.strays == 1 ? "rank" : "ranks");
    for (const struct holder *holder = holders->items; holder < holders->items + holders->count; holder++)
        if (holder->gpu == gpu && holder->home && named++ < NAMED_MAX)
            APPEND(text, "%s %d", named > 1 ? "," : "", holder_rank(holder));
    if (named > NAMED_MAX)
        APPEND(text, " and %zu more", named - NAMED_MAX);
    APPEND(text, " left %s of stray memory on %s, which is another rank's GPU", SIZE(totals.stray),
           gpu_label(&gpu->id).text);
    if (totals.stray_context) /* unknown for processes that have ended */
        APPEND(text, " (%s of contexts, %s of data)", SIZE(totals.stray_context),
               SIZE(totals.stray - totals.stray_context));
    APPEND(text, ".");
}

static void suggest_own_gpus(char *fix)
{
    APPEND(fix, "select each rank's GPU before its first CUDA call (torch.cuda.set_device(local_rank)), and "
                "load checkpoints with map_location=\"cpu\"; or show each rank one GPU with "
                "CUDA_VISIBLE_DEVICES.");
}

static void describe_sharing(char *text, const struct diagnosis *diagnosis)
{
    APPEND(text, "%zu ranks were all on %s while ", diagnosis->totals.ranks,
           gpu_label(&diagnosis->gpu->id).text);
    describe_idle(text, diagnosis->details->idle_gpus);
    APPEND(text, ".");
}

static void suggest_spreading(char *fix, const struct diagnosis *diagnosis)
{
    APPEND(fix,
           "give each rank a GPU of its own: call torch.cuda.set_device(local_rank) before the first CUDA "
           "call, and do not hard-code cuda:0. ");
    APPEND(fix, diagnosis->quota->is_placed ? "Ask for as many GPUs with --gpus."
                                            : "CUDA_VISIBLE_DEVICES, if it is set, must list them all.");
}

static void advise_on_uneven_ranks(struct advice *advice, const struct diagnosis *diagnosis)
{
    int32_t rank = holder_rank(diagnosis->largest_rank);
    APPEND(advice->cause, "rank %d held %s, while no other rank has held more than %s.", rank,
           SIZE(diagnosis->largest_rank->process.used), SIZE(diagnosis->peer_peak));
    APPEND(advice->fix,
           "look for what rank %d alone does, such as evaluating, gathering results, saving a checkpoint "
           "or taking longer inputs, and spread that over the ranks or move it to the CPU. Otherwise ",
           rank);
    suggest_limit(advice->fix, diagnosis);
}

static void advise_on_growth(struct advice *advice, const struct diagnosis *diagnosis)
{
    APPEND(advice->cause, "the process's memory grew steadily, by %s in the last %s, which suggests a leak.",
           SIZE(diagnosis->details->growth_bytes), duration_text(diagnosis->details->growth_ns).text);
    APPEND(advice->fix,
           "look for what each step keeps, such as tensors added to a list or a sum without .detach() or "
           ".item(); gpuquota run --profile=memory.html shows which library grows. More memory only "
           "delays a leak. If the growth is intended, ");
    suggest_limit(advice->fix, diagnosis);
}

static void advise_on_full_quota(struct advice *advice, const struct diagnosis *diagnosis)
{
    if (is_outer_full(diagnosis))
        describe_outer(advice->cause, diagnosis);
    APPEND(advice->cause, is_outer_full(diagnosis) ? " is full." : "the quota is full.");
    APPEND(advice->fix, "%suse less memory (a smaller batch or model), or ",
           diagnosis->neighbour_count ? "end another holder of that quota, " : "");
    suggest_limit(advice->fix, diagnosis);
}

static void advise_on_total(struct advice *advice, const struct diagnosis *diagnosis)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    APPEND(advice->cause, "the limit on all GPUs together is reached, so another GPU will not help.");
    APPEND(advice->fix,
           "free memory or a reservation on any GPU, use less (a smaller batch or model), or have "
           "total_memory in " CONFIG_PATH " raised to at least %s.",
           flag_size(facts->used + max_u64(facts->requested, facts->asked)).text);
}

static void advise_on_forbidden_gpu(struct advice *advice, const struct diagnosis *diagnosis)
{
    APPEND(advice->cause, "%s is not among the allowed_gpus in " CONFIG_PATH ".",
           gpu_label(&diagnosis->gpu->id).text);
    APPEND(advice->fix,
           "gpuquota limits shows the allowed GPUs. Choose among them with CUDA_VISIBLE_DEVICES, or "
           "leave that unset and start the job with gpuquota run.");
}

static void advise_on_card(struct advice *advice, const struct diagnosis *diagnosis)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    if (facts->card_free == NO_LIMIT)
        APPEND(advice->cause, "the card is full, although this job holds only %s of it.", SIZE(facts->used));
    else if (diagnosis->others)
        APPEND(advice->cause,
               "the card is full because of others: processes outside this quota held %s, and %s was free.",
               SIZE(diagnosis->others), SIZE(facts->card_free));
    else
        APPEND(advice->cause, "the driver said that the card is full, though %s was free a moment later.",
               SIZE(facts->card_free));
    const struct gpu_snapshot *gpu = diagnosis->gpu;
    struct limits reserve = reserve_as_limits(&diagnosis->quota->limits.reserve);
    uint64_t reserved = amount_bytes(limits_value_on(&reserve, &gpu->id), gpu->id.size);
    if (diagnosis->neighbour_count)
        APPEND(advice->fix, "have the others stopped or limited, ");
    else if (diagnosis->others)
        APPEND(advice->fix, "the job could not see the others; look for them with gpuquota top or nvidia-smi "
                            "on the host. Otherwise ");
    APPEND(advice->fix, "queue for room with --wait, or use another GPU");
    if (diagnosis->details->idle_gpus) {
        APPEND(advice->fix, ": ");
        describe_idle(advice->fix, diagnosis->details->idle_gpus);
    }
    APPEND(advice->fix, ". ");
    if (!reserved)
        APPEND(advice->fix,
               "A limit reserves nothing, so a higher one will not help; --reserve keeps memory for a job.");
    else if (facts->used + facts->requested > reserved)
        APPEND(advice->fix, "Only the %s that the job reserved were promised to it; reserve %s or more.",
               SIZE(reserved), flag_size(facts->used + facts->requested).text);
    else
        APPEND(advice->fix,
               "The request was within the reservation of %s, which was short at that moment: a program "
               "outside gpuquota can take memory while it changes hands.",
               SIZE(reserved));
}

static void advise_on_contexts(struct advice *advice, const struct diagnosis *diagnosis)
{
    const struct holder_totals *totals = &diagnosis->totals;
    APPEND(advice->cause, "the contexts of %zu processes take %s (up to %s each) before any data.",
           totals->with_context, SIZE(totals->context), SIZE(totals->largest_context));
    if (totals->ranks > 1)
        APPEND(advice->fix,
               "if each rank should have a GPU of its own, select it before the first CUDA call. Otherwise ");
    APPEND(advice->fix,
           "start fewer workers, use threads, keep CUDA out of workers that only load data, or ");
    suggest_limit(advice->fix, diagnosis);
}

static void advise_on_fraction(struct advice *advice, const struct diagnosis *diagnosis)
{
    const struct gpu_snapshot *gpu = diagnosis->gpu;
    APPEND(advice->event, "No request was refused, but vLLM ended before it loaded a model.");
    APPEND(advice->cause,
           "most likely vLLM's check at start-up, that its fraction of the total (0.9 or more by default) is "
           "free. On %s, "
           "%s of %s was in use by then, counting its own context.",
           gpu_label(&gpu->id).text, SIZE(gpu->peak),
           SIZE(ancestors_limit(diagnosis->ancestors, 0, &gpu->id)));
    bool has_whole_card = ancestors_limit(diagnosis->ancestors, 0, &gpu->id) >= gpu->id.size;
    if (diagnosis->free_hundredths)
        APPEND(advice->fix, "pass --gpu-memory-utilization 0.%02d, the largest fraction that fits, or ",
               diagnosis->free_hundredths);
    APPEND(advice->fix, has_whole_card ? "use a larger GPU than this one." : "raise the limit.");
}

static void advise_on_uncounted(struct advice *advice, const struct diagnosis *diagnosis)
{
    APPEND(advice->event, "GPU memory was refused because gpuquota could not count it.");
    APPEND(advice->cause, "%s.", diagnosis->quota->uncounted.reason);
    APPEND(advice->fix, "correct that, and check with gpuquota doctor. A higher limit will not help.");
}

static void advise_on_lost_record(struct advice *advice, const struct diagnosis *diagnosis)
{
    if (diagnosis->process) {
        describe_process(advice->event, diagnosis->process);
        APPEND(advice->event, " had a request for GPU memory fail, and has ended without exit code 0.");
    } else {
        APPEND(advice->event, "A request for GPU memory has failed.");
    }
    APPEND(advice->cause, "unknown. The record of that failure is gone; a ledger keeps the last %d.",
           LEDGER_FAILURES);
    APPEND(advice->fix, "look for gpuquota's \"out of memory\" line in the job's stderr.");
}

static void give_reason(struct advice *advice, const struct diagnosis *diagnosis,
                        const struct failure_facts *facts)
{
    switch (diagnosis->reason) {
    case REASON_QUOTA_FULL:
        advise_on_full_quota(advice, diagnosis);
        break;
    case REASON_CARD_TOO_SMALL:
        APPEND(advice->cause, "this job needs more than the whole card.");
        APPEND(advice->fix, "use less memory (a smaller batch or model), or ");
        suggest_limit(advice->fix, diagnosis);
        break;
    case REASON_CARD_FULL:
        advise_on_card(advice, diagnosis);
        break;
    case REASON_DRIVER_LIMIT:
        APPEND(advice->cause,
               "the driver's own limit for this cgroup was reached; gpuquota refused nothing.");
        APPEND(advice->fix,
               "have the cgroup's GPU memory limit raised (dmem.max, or the one set through NVML), or use "
               "less. A higher quota will not help.");
        break;
    case REASON_QUOTA_BELOW_CONTEXT:
        APPEND(advice->cause,
               "the quota of %s is smaller than a CUDA context, which every process needs before any data.",
               SIZE(facts->limit));
        APPEND(advice->fix,
               "raise the limit to %s or more. gpuquota run --report with no limit shows what the job needs.",
               flag_size(max_u64(GIB, facts->used + facts->requested)).text);
        break;
    case REASON_GPU_CLOSED:
        APPEND(advice->cause, "%s is closed to this job, because run --gpus gave it other GPUs.",
               gpu_label(&diagnosis->gpu->id).text);
        APPEND(advice->fix,
               "keep the program from setting CUDA_VISIBLE_DEVICES, or ask for more GPUs with --gpus.");
        break;
    case REASON_GPU_NOT_ALLOWED:
        advise_on_forbidden_gpu(advice, diagnosis);
        return;
    case REASON_TOTAL_FULL:
        advise_on_total(advice, diagnosis);
        break;
    case REASON_MANY_CONTEXTS:
        advise_on_contexts(advice, diagnosis);
        break;
    case REASON_STRAY_RANKS:
        describe_strays(advice->cause, &diagnosis->holders, diagnosis->gpu);
        suggest_own_gpus(advice->fix);
        break;
    case REASON_RANKS_SHARE_GPU:
        describe_sharing(advice->cause, diagnosis);
        suggest_spreading(advice->fix, diagnosis);
        break;
    case REASON_UNEVEN_RANKS:
        advise_on_uneven_ranks(advice, diagnosis);
        break;
    case REASON_STEADY_GROWTH:
        advise_on_growth(advice, diagnosis);
        break;
    default:
        return;
    }
    name_neighbours(advice->cause, diagnosis);
}

static void start_sentence(char *paragraph)
{
    if (*paragraph)
        APPEND(paragraph, " Also, ");
}

static bool note_strays(struct advice *advice, const struct holders *holders)
{
    const struct holder *stray = holders->items, *end = stray + holders->count;
    while (stray < end && !stray->home)
        stray++;
    if (stray == end)
        return false;
    start_sentence(advice->note);
    describe_strays(advice->note, holders, stray->gpu);
    start_sentence(advice->fix);
    suggest_own_gpus(advice->fix);
    return true;
}

/* These waste memory whether or not they have caused a failure, so they always get their fix. */
static void note_misplaced_ranks(struct advice *advice, const struct diagnosis *diagnosis)
{
    struct holders at_peak = {0};
    if (diagnosis->reason != REASON_STRAY_RANKS && !note_strays(advice, &diagnosis->holders) &&
        !diagnosis->failure && !diagnosis->holders.count && holders_at_peak(&at_peak, diagnosis->quota))
        note_strays(advice, &at_peak);
    free(at_peak.items);
    if (diagnosis->reason != REASON_RANKS_SHARE_GPU && ranks_share_gpu(diagnosis)) {
        start_sentence(advice->note);
        describe_sharing(advice->note, diagnosis);
        APPEND(advice->note, " If that is not intended, ");
        suggest_spreading(advice->note, diagnosis);
    }
}

static void add_note(struct advice *advice, const struct diagnosis *diagnosis)
{
    char *note = advice->note;
    const struct quota_snapshot *quota = diagnosis->quota;
    if (quota->has_uncounted && diagnosis->reason != REASON_CANNOT_COUNT) {
        APPEND(note, "%s: %s.", uncounted_summary(quota), quota->uncounted.reason);
    } else if (diagnosis->outcome < OUTCOME_OUT_OF_MEMORY && refused_inside(quota)) {
        APPEND(note, "a quota inside this one refused a request of ");
        describe_process(note, refused_inside(quota));
        APPEND(note, ". Run gpuquota explain on that quota.");
    } else if (diagnosis->outcome == OUTCOME_OUT_OF_MEMORY && diagnosis->failure &&
               process_flags(quota, &diagnosis->failure->holders[0].process) & SLOT_EXITED_CLEANLY) {
        APPEND(note, "the process exited with code 0, but launched no kernel after this failure.");
    }
    note_misplaced_ranks(advice, diagnosis);
    if (!*note && !diagnosis->reason && diagnosis->result.how == RUN_FAILED &&
        diagnosis->free_hundredths >= 0 && diagnosis->free_hundredths < 90)
        APPEND(note,
               "if the program wants a fraction of the total to be free at start-up, as vLLM wants 0.9, the "
               "largest fraction that fits on %s is 0.%02d.",
               gpu_label(&diagnosis->gpu->id).text, diagnosis->free_hundredths);
}

void advise(struct advice *advice, const struct diagnosis *diagnosis)
{
    *advice = (struct advice){0};
    if (diagnosis->failure) {
        describe_event(advice->event, diagnosis);
        give_reason(advice, diagnosis, &diagnosis->failure->facts);
    } else if (diagnosis->reason == REASON_FREE_FRACTION) {
        advise_on_fraction(advice, diagnosis);
    } else if (diagnosis->reason == REASON_CANNOT_COUNT) {
        advise_on_uncounted(advice, diagnosis);
    } else if (diagnosis->reason == REASON_RECORD_LOST) {
        advise_on_lost_record(advice, diagnosis);
    }
    add_note(advice, diagnosis);
}

void advise_briefly(const struct diagnosis *diagnosis)
{
    if (diagnosis->outcome != OUTCOME_OUT_OF_MEMORY)
        return;
    struct advice advice;
    advise(&advice, diagnosis);
    log_msg("%s", advice.event);
    log_msg("cause: %s", advice.cause);
    log_msg("fix: %s", advice.fix);
    if (*advice.note)
        log_msg("note: %s", advice.note);
    struct quota_name name = quota_name(diagnosis->quota->path);
    bool is_plain = !strchr(strrchr(diagnosis->quota->path, '/'), '%') && name.text[0] != '-';
    if (diagnosis->failure)
        log_msg("to see who held what: gpuquota explain %s", is_plain ? name.text : diagnosis->quota->path);
}
