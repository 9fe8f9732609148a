#include "cli/doctor/selftest.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/doctor/checks.h"
#include "cli/doctor/cuda_child.h"
#include "config/env.h"
#include "hami/read.h"
#include "node/overview.h"
#include "node/quotas.h"
#include "util/clock.h"
#include "util/math.h"

#define CHECK "enforcement"
#define ROOM_FOR_BLOCKS (4 * PROBE_BLOCK)
#define ROOM_FOR_CONTEXT (2 * GIB)

enum {
    ROUNDS = 50 /* neighbours move the card's figure, so a reading may have to be taken again */
};

struct proof {
    struct probe probe;
    size_t level_count; /* of the quota that doctor is in */
    char levels[LEVELS_MAX][LEDGER_PATH];
    struct ledger temporary;
    struct inventory inventory;
    int ordinal;
    struct card card; /* the one at hand */
    struct short_text label;
};

/* What a ledger says of the card at hand. */
struct count {
    bool is_known, only_warns;
    uint64_t limit, used, probes, refusals;
};

static struct count read_count(const struct proof *proof, const char *path)
{
    static struct quota_snapshot view;
    struct error ignored;
    struct count count = {.limit = NO_LIMIT};
    if (!snapshot_read(&view, locate_ledger(path), control_file(), 0, &ignored))
        return count;
    for (const struct gpu_snapshot *gpu = view.gpus; gpu < view.gpus + view.gpu_count; gpu++) {
        if (!gpu_id_equal(&gpu->id, &proof->card.id))
            continue;
        count = (struct count){
            true, view.limits.options[OPTION_MODE] == MODE_WARN, gpu->limit, gpu->used, 0, gpu->refusals};
        for (size_t i = 0; i < gpu->process_count; i++)
            count.probes += gpu->processes[i].pid == proof->probe.pid ? gpu->processes[i].used : 0;
    }
    snapshot_free(&view);
    return count;
}

static bool is_near(uint64_t a, uint64_t b)
{
    return max_u64(a, b) - min_u64(a, b) < MIB;
}

/* What the library said, if anything, is the cause. */
static bool disproved(const struct proof *proof, const char *check, const char *what)
{
    struct error words = probe_last_words(&proof->probe);
    return report_finding(check, OUTCOME_FAILED, "%s%s%s%s%s", proof->label.text,
                          *proof->label.text ? ": " : "", what, *words.text ? ": " : "", words.text);
}

static bool call_failed(const struct proof *proof, const char *step, CUresult status)
{
    struct error what;
    if (status == PROBE_IS_GONE)
        fail(&what, "the test process died in %s", step);
    else if (status == PROBE_HAS_NO_CUDA)
        fail(&what, "CUDA cannot be loaded");
    else
        fail(&what, "%s failed with CUDA error %d", step, status);
    return disproved(proof, CHECK, what.text);
}

static bool find_card(struct proof *proof, const uint8_t uuid[16])
{
    struct error ignored;
    uint8_t listed[16];
    inventory_read(&proof->inventory, &ignored);
    for (const struct card *card = proof->inventory.cards;
         card < proof->inventory.cards + proof->inventory.count; card++)
        if (uuid_parse(card->uuid + strlen("GPU-"), listed) && memcmp(uuid, listed, sizeof listed) == 0) {
            proof->card = *card;
            proof->label = gpu_label(&card->id);
            return true;
        }
    return false;
}

static bool for_each_gpu(struct proof *proof, bool (*test)(struct proof *proof, uint64_t total))
{
    bool passed = true;
    for (proof->ordinal = 0;; proof->ordinal++) {
        proof->label = (struct short_text){""};
        struct probe_answer answer = probe_ask(&proof->probe, PROBE_DESCRIBE, proof->ordinal);
        if (answer.status == PROBE_IS_GONE || (answer.status != CUDA_SUCCESS && proof->ordinal == 0))
            return call_failed(proof, "starting CUDA", answer.status);
        if (answer.status != CUDA_SUCCESS)
            return passed;
        if (!find_card(proof, answer.uuid))
            return disproved(proof, CHECK, "CUDA has a GPU that NVML does not list");
        passed &= test(proof, answer.total);
    }
}

/* The library maps each ledger whole. Its choice is read off the probe, and not worked out again. */
static void find_levels(struct proof *proof)
{
    char path[64], line[LEDGER_PATH + 256];
    str_format(path, sizeof path, "/proc/%d/maps", (int)proof->probe.pid);
    uint64_t size = round_up(LEDGER_MAPPING_SIZE, (uint64_t)sysconf(_SC_PAGESIZE));
    FILE *maps = fopen(path, "re");
    while (maps && proof->level_count < LEVELS_MAX && fgets(line, sizeof line, maps)) {
        char *rest, *file = strchr(line, '/');
        uint64_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        if (file && end - start == size && str_starts_with(rest, " rw-s"))
            str_format(proof->levels[proof->level_count++], LEDGER_PATH, "%.*s", (int)strcspn(file, "\n"),
                       file);
    }
    if (maps)
        fclose(maps);
}

static bool check_limit(struct proof *proof, uint64_t total)
{
    struct error what;
    uint64_t limit = NO_LIMIT;
    for (size_t i = 0; i < proof->level_count; i++) {
        struct count count = read_count(proof, proof->levels[i]);
        fail(&what, "the quota %s %s", quota_name(proof->levels[i]).text,
             count.is_known ? "only warns (GPUQUOTA_MODE=warn), so its limit is not enforced"
                            : "has no sound count of this GPU");
        if (!count.is_known || (count.only_warns && count.limit != NO_LIMIT))
            return disproved(proof, "limit", what.text);
        limit = min_u64(limit, count.limit);
    }
    if (limit == NO_LIMIT)
        return report_finding("limit", OUTCOME_WARNING, "%s: this quota has no memory limit on it",
                              proof->label.text);
    fail(&what, "the limit is %s, but CUDA is told of %s", size_text(limit).text, size_text(total).text);
    return is_near(total, limit) ? report_finding("limit", OUTCOME_OK, "%s: %s, and CUDA is told so",
                                                  proof->label.text, size_text(limit).text)
                                 : disproved(proof, "limit", what.text);
}

static bool check_own_quota(struct proof *proof)
{
    CUresult status = probe_ask(&proof->probe, PROBE_DESCRIBE, 0).status;
    find_levels(proof);
    if (proof->level_count == 0)
        return status == CUDA_SUCCESS ? disproved(proof, "ledger", "a CUDA program here joins no quota")
                                      : call_failed(proof, "starting CUDA", status);
    for (size_t i = 0; i < proof->level_count; i++)
        report_finding("ledger", OUTCOME_OK, "a CUDA program here joins %s", proof->levels[i]);
    return for_each_gpu(proof, check_limit);
}

static void set_temporary_limit(struct proof *proof, uint64_t limit)
{
    ledger_change_limits(&proof->temporary, &(struct limits){.memory = limit}, LIMITS_UPDATE);
}

static uint64_t room_left(const struct proof *proof)
{
    uint64_t room = proof->card.free_bytes;
    for (size_t i = 0; i < proof->level_count; i++) {
        struct count count = read_count(proof, proof->levels[i]);
        room = min_u64(room, saturating_sub(count.limit, count.used));
    }
    return room;
}

/* The driver's figures: for the probe, or 0 where it gives none, and for the card. */
struct figures {
    uint64_t process, card;
};

static struct figures read_figures(struct proof *proof)
{
    struct error ignored;
    struct figures figures = {0};
    struct gpu_process *processes;
    size_t count = card_processes(&proof->card, &processes);
    for (size_t i = 0; i < count; i++)
        if (processes[i].pid == proof->probe.pid && processes[i].bytes != UINT64_MAX)
            figures.process = processes[i].bytes;
    free(processes);
    inventory_read(&proof->inventory, &ignored);
    for (size_t i = 0; i < proof->inventory.count; i++)
        if (gpu_id_equal(&proof->inventory.cards[i].id, &proof->card.id))
            figures.card = proof->card.id.size - proof->inventory.cards[i].free_bytes;
    return figures;
}

/* Without a context, or in some PID namespaces, the driver does not list the probe. Then the card's figure
 * must move by what the count does. Returns CUDA's status, and leaves a block taken. */
static CUresult compare_with_driver(struct proof *proof, uint64_t *counted, uint64_t *drivers)
{
    for (int round = 0; round < ROUNDS; round++) {
        CUresult status = probe_ask(&proof->probe, PROBE_RELEASE, proof->ordinal).status;
        sleep_ns(round * MILLISECOND);
        uint64_t counted_before = read_count(proof, proof->temporary.path).used;
        struct figures before = read_figures(proof);
        if (status != CUDA_SUCCESS ||
            (status = probe_ask(&proof->probe, PROBE_TAKE, proof->ordinal).status) != CUDA_SUCCESS)
            return status;
        struct figures after = read_figures(proof);
        *counted =
            saturating_sub(read_count(proof, proof->temporary.path).used, after.process ? 0 : counted_before);
        *drivers = after.process ? after.process : saturating_sub(after.card, before.card);
        if (is_near(*counted, *drivers) && *counted >= PROBE_BLOCK)
            break;
    }
    return CUDA_SUCCESS;
}

static bool check_levels_are_charged(const struct proof *proof, uint64_t used)
{
    struct error what;
    for (size_t i = 0; i < proof->level_count; i++) {
        fail(&what, "the memory was not charged to the quota %s", quota_name(proof->levels[i]).text);
        if (read_count(proof, proof->levels[i]).probes != used)
            return disproved(proof, CHECK, what.text);
    }
    return true;
}

static bool check_refusal(struct proof *proof, struct count before)
{
    set_temporary_limit(proof, before.used + PROBE_BLOCK / 2);
    CUresult status = probe_ask(&proof->probe, PROBE_TAKE, proof->ordinal).status;
    if (status == CUDA_SUCCESS)
        return disproved(proof, CHECK, "an allocation past the limit was granted");
    if (status != CUDA_ERROR_OUT_OF_MEMORY ||
        read_count(proof, proof->temporary.path).refusals == before.refusals)
        return call_failed(proof, "an allocation past the limit", status);
    probe_last_words(&proof->probe); /* they are about this refusal */
    return true;
}

static bool report_no_room(const struct proof *proof, uint64_t room)
{
    /* In a quota, CUDA's total has already shown the library at work. */
    return report_finding(CHECK, proof->level_count ? OUTCOME_WARNING : OUTCOME_FAILED,
                          "%s: only %s is free, too little to try an allocation", proof->label.text,
                          size_text(room).text);
}

static bool try_allocations(struct proof *proof, uint64_t room)
{
    uint64_t counted = 0, drivers = 0;
    CUresult status = CUDA_SUCCESS;
    bool has_context = proof->level_count == 0 && room >= ROOM_FOR_CONTEXT;
    if (!has_context)
        status = compare_with_driver(proof, &counted, &drivers);
    /* Some GPUs have no virtual memory management, and so give no memory without a context. */
    bool needs_context = status > CUDA_SUCCESS && status != CUDA_ERROR_OUT_OF_MEMORY;
    if (needs_context && room < ROOM_FOR_CONTEXT)
        return report_no_room(proof, room);
    if (has_context || needs_context) {
        if ((status = probe_ask(&proof->probe, PROBE_OPEN_CONTEXT, proof->ordinal).status) != CUDA_SUCCESS)
            return call_failed(proof, "making a context", status);
        status = compare_with_driver(proof, &counted, &drivers);
    }
    if (status != CUDA_SUCCESS)
        return call_failed(proof, "an allocation within the limit", status);

    struct error what;
    fail(&what, "gpuquota counts %s where the driver counts %s", size_text(counted).text,
         size_text(drivers).text);
    if (!is_near(counted, drivers) || counted < PROBE_BLOCK)
        return disproved(proof, CHECK, what.text);
    struct count count = read_count(proof, proof->temporary.path);
    return check_levels_are_charged(proof, count.used) && check_refusal(proof, count) &&
           report_finding(CHECK, OUTCOME_OK,
                          "%s: counted %s, as the driver did; an allocation past a limit was refused",
                          proof->label.text, size_text(counted).text);
}

static bool check_enforcement(struct proof *proof, uint64_t total)
{
    (void)total;
    uint64_t room = room_left(proof);
    if (room < ROOM_FOR_BLOCKS)
        return report_no_room(proof, room);
    set_temporary_limit(proof, room); /* so that no real quota has to refuse */
    bool passed = try_allocations(proof, room);
    probe_ask(&proof->probe, PROBE_RELEASE, proof->ordinal);
    probe_ask(&proof->probe, PROBE_CLOSE_CONTEXT, proof->ordinal);
    return passed;
}

/* As `run` does it. The link leads to the library that is loaded already, if one is. */
static bool enter_temporary_quota(struct proof *proof, const char *library, const char *folder,
                                  struct error *error)
{
    char path[LEDGER_PATH], link[LEDGER_PATH], parent[LEDGER_PATH] = "", *preload = NULL;
    const char *others = environment_get("LD_PRELOAD");
    if (proof->level_count && !own_ledger(parent))
        return fail(error, "cannot tell which quota this process is in");
    str_format(path, sizeof path, "%s/doctor" LEDGER_SUFFIX, folder);
    str_format(link, sizeof link, "%s" LINK_SUFFIX, path);
    struct ledger_params plan = {&(struct limits){.memory = LIMIT_FRACTION | LIMIT_WHOLE}, parent, 0600,
                                 true};
    if (!ledger_open(&proof->temporary, locate_ledger(path), &plan, error))
        return false;
    bool entered = symlink(library, link) == 0 &&
                   asprintf(&preload, "%s:%s", link, others ? others : "") > 0 &&
                   setenv("LD_PRELOAD", preload, 1) == 0;
    free(preload);
    return entered || fail(error, "cannot preload the link %s: %s", link, strerror(errno));
}

void prove_enforcement(const char *library, const char *folder)
{
    static struct proof proof;
    struct error error;
    report_finding(CHECK, OUTCOME_STARTED, "CUDA");
    if (ctx.is_preloaded) {
        if (!probe_start(&proof.probe, &error)) {
            report_finding(CHECK, OUTCOME_FAILED, "%s", error.text);
            return;
        }
        bool is_sound = check_own_quota(&proof);
        probe_stop(&proof.probe);
        if (!is_sound)
            return;
    }
    if (!enter_temporary_quota(&proof, library, folder, &error) || !probe_start(&proof.probe, &error)) {
        report_finding("ledger", OUTCOME_FAILED, "%s", error.text);
        return;
    }
    if (!ctx.is_preloaded)
        report_finding("ledger", OUTCOME_OK, "a temporary quota was made in %.*s",
                       (int)(strrchr(folder, '/') - folder), folder);
    for_each_gpu(&proof, check_enforcement);
    probe_stop(&proof.probe);
}
