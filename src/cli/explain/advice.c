#include "cli/explain/explain.h"

#include <inttypes.h>
#include <string.h>

#include "cli/output/text.h"
#include "config/file.h"
#include "hami/read.h"
#include "quota/paths.h"
#include "util/math.h"

#define APPEND(paragraph, ...) \
    str_format((paragraph) + strlen(paragraph), PARAGRAPH_MAX - strlen(paragraph), __VA_ARGS__)
#define SIZE(bytes) size_text(bytes).text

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
    APPEND(text, "PID %d (", process->pid ? process->pid : process->id.pid);
    if (rank_of(process->rank, process->local_rank) >= 0)
        APPEND(text, "rank %d, ", rank_of(process->rank, process->local_rank));
    APPEND(text, "%s)", process->command);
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
    APPEND(event, " asked for %s%s on %s, with %s of %s%s in use.",
           SIZE(max_u64(facts->asked, facts->requested)), purposes[facts->kind],
           gpu_label(&diagnosis->gpu->id).text, SIZE(facts->used),
           facts->limit == NO_LIMIT ? "the card's " : "",
           SIZE(min_u64(facts->limit, diagnosis->gpu->id.size)));
    if (diagnosis->refusing_quota != diagnosis->quota)
        APPEND(event, " That is the limit of the enclosing quota %s.",
               quota_name(diagnosis->refusing_quota->path).text);
    else if (facts->cause == CAUSE_OUTER_QUOTA_FULL)
        APPEND(event, " That is the limit of an enclosing quota, whose other holders are not shown.");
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
    if (quota->active && diagnosis->result.how != RUN_FAILED)
        return "--memory of gpuquota set";
    return quota->run_started_at ? "--memory of gpuquota run"
                                 : "where it was given: GPUQUOTA_MEMORY, a CDI preset or Slurm's shards";
}

static void suggest_limit(char *fix, const struct diagnosis *diagnosis)
{
    const struct failure_facts *facts = &diagnosis->failure->facts;
    uint64_t need = max_u64(facts->used + facts->requested, facts->asked + diagnosis->totals.context);
    if (facts->cause == CAUSE_OVERRUN)
        need = max_u64(need, diagnosis->gpu->peak);
    if (facts->cause == CAUSE_CARD_FULL || need > diagnosis->gpu->id.size)
        APPEND(fix, "use a GPU with more than %s.", SIZE(need));
    else if (facts->cause == CAUSE_OUTER_QUOTA_FULL || diagnosis->refusing_quota != diagnosis->quota)
        APPEND(fix, "have the enclosing quota raised to at least %s.", flag_size(need).text);
    else
        APPEND(fix, "raise the limit to at least %s (%s).", flag_size(need).text, where_to_raise(diagnosis));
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
    APPEND(text, " left %s of stray memory on %s, which is another rank's GPU (%s of contexts, %s of data).",
           SIZE(totals.stray), gpu_label(&gpu->id).text, SIZE(totals.stray_context),
           SIZE(totals.stray - totals.stray_context));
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
    APPEND(advice->fix, "find the others with gpuquota top, and stop or limit them, or use another GPU. ");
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
    if (totals->ranks)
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
    if (diagnosis->free_hundredths)
        APPEND(advice->fix, "pass --gpu-memory-utilization 0.%02d, the largest fraction that fits, or ",
               diagnosis->free_hundredths);
    APPEND(advice->fix, "raise the limit.");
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
    case REASON_CARD_TOO_SMALL:
        APPEND(advice->cause, diagnosis->reason == REASON_QUOTA_FULL
                                  ? "the quota is full."
                                  : "this job needs more than the whole card.");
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
    case REASON_MANY_CONTEXTS:
        advise_on_contexts(advice, diagnosis);
        break;
    case REASON_STRAY_RANKS:
        describe_strays(advice->cause, &diagnosis->holders, diagnosis->gpu);
        APPEND(advice->fix,
               "select each rank's GPU before its first CUDA call (torch.cuda.set_device(local_rank)), and "
               "load checkpoints with map_location=\"cpu\"; or show each rank one GPU with "
               "CUDA_VISIBLE_DEVICES.");
        break;
    default:
        break;
    }
}

static void add_note(char *note, const struct diagnosis *diagnosis)
{
    const struct holders *holders = &diagnosis->holders;
    const struct quota_snapshot *quota = diagnosis->quota;
    if (quota->has_uncounted && diagnosis->reason != REASON_CANNOT_COUNT) {
        APPEND(note, "%s: %s.", uncounted_summary(quota), quota->uncounted.reason);
    } else if (diagnosis->outcome < OUTCOME_OUT_OF_MEMORY && refused_inside(quota)) {
        APPEND(note, "a quota inside this one refused a request of ");
        describe_process(note, refused_inside(quota));
        APPEND(note, ". Run gpuquota explain on that quota.");
    }
    for (size_t i = 0; diagnosis->reason != REASON_STRAY_RANKS && !*note && i < holders->count; i++)
        if (holders->items[i].home)
            describe_strays(note, holders, holders->items[i].gpu);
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
    add_note(advice->note, diagnosis);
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
    struct quota_name name = quota_name(diagnosis->quota->path);
    bool is_plain = !strchr(strrchr(diagnosis->quota->path, '/'), '%') && name.text[0] != '-';
    if (diagnosis->failure)
        log_msg("to see who held what: gpuquota explain %s", is_plain ? name.text : diagnosis->quota->path);
}
