#include "node/overview.h"

#include <stdlib.h>
#include <unistd.h>

#include "node/proc.h"
#include "node/tree.h"
#include "util/math.h"

enum {
    LISTED_MOST = 2048 /* the driver gives 950 at most, in each of two lists */
};

struct nvml_process {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
};

typedef int list_function(void *handle, unsigned *count, struct nvml_process *processes);

static struct gpu_process *with_pid(struct gpu_process *processes, size_t count, int32_t pid)
{
    for (size_t i = 0; i < count; i++)
        if (processes[i].pid == pid)
            return &processes[i];
    return NULL;
}

size_t card_processes(const struct card *card, struct gpu_process **processes)
{
    static const char *const lists[] = {"nvmlDeviceGetComputeRunningProcesses_v3",
                                        "nvmlDeviceGetGraphicsRunningProcesses_v3"};
    static struct nvml_process listed[LISTED_MOST];
    unsigned total = 0;
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        list_function *list = nvml_function(lists[i]);
        unsigned count = LISTED_MOST / 2;
        if (list && list(card->handle, &count, listed + total) == 0)
            total += min_u64(count, LISTED_MOST / 2);
    }
    size_t count = 0;
    *processes = calloc(total + 1, sizeof **processes);
    for (unsigned i = 0; *processes && i < total; i++)
        if (listed[i].bytes && !with_pid(*processes, count, (int32_t)listed[i].pid))
            (*processes)[count++] = (struct gpu_process){.pid = listed[i].pid, .bytes = listed[i].bytes};
    return count;
}

static int utilization_of(const struct card *card)
{
    int (*ask)(void *, unsigned *) = nvml_function("nvmlDeviceGetUtilizationRates");
    unsigned percents[2];
    return ask && ask(card->handle, percents) == 0 ? (int)percents[0] : -1;
}

static void read_cards(struct overview *overview)
{
    static struct inventory inventory;
    if (!inventory_read(&inventory, &overview->driver_trouble))
        return;
    for (size_t i = 0; i < inventory.count; i++) {
        const struct card *card = &inventory.cards[i];
        struct card_state *state = &overview->cards[overview->card_count++];
        *state = (struct card_state){.card = *card, .is_listed = true, .utilization = utilization_of(card)};
        /* A partitioned GPU's processes are shown under its instances. */
        if (card->id.instance || i + 1 == inventory.count || !card[1].id.instance)
            state->unmetered_count = card_processes(card, &state->unmetered);
    }
}

const struct card_state *overview_card(const struct overview *overview, const struct gpu_id *id)
{
    for (size_t i = 0; i < overview->card_count; i++)
        if (gpu_id_equal(&overview->cards[i].card.id, id))
            return &overview->cards[i];
    return NULL;
}

static struct card_state *find_or_add_card(struct overview *overview, const struct gpu_id *id)
{
    const struct card_state *known = overview_card(overview, id);
    if (known)
        return &overview->cards[known - overview->cards];
    if (overview->card_count == OVERVIEW_CARDS)
        return NULL;
    struct card_state *added = &overview->cards[overview->card_count++];
    *added = (struct card_state){.card.id = *id, .utilization = -1};
    added->card.id.index = -1; /* the ledger's is a container's */
    return added;
}

/* A ledger can name any PID. It is believed about its owner's processes, and about those that map it. */
static bool vouches_for(const struct found_quota *quota, const struct process_snapshot *process)
{
    uint32_t user = neighbour_user(process->pid);
    if (user == UNKNOWN_USER)
        return !process->alive && access("/proc/1", F_OK) == 0; /* it has ended since the driver listed it */
    /* A container's root is not to speak for the host's. */
    bool is_owners = user == quota->view.owner && (!quota->container.key || user != 0);
    return (is_owners && process->alive) ||
           neighbour_maps_ledger(process->pid, quota->inode, quota->view.path);
}

static void strike_metered(struct card_state *card, const struct found_quota *quota,
                           const struct gpu_snapshot *gpu)
{
    bool was_asked[LISTED_MOST] = {0}; /* once each, however often the ledger names it */
    for (int alive = 1; alive >= 0; alive--)
        for (size_t i = 0; i < gpu->process_count; i++) {
            const struct process_snapshot *process = &gpu->processes[i];
            struct gpu_process *listed = process->pid && process->alive == alive
                                             ? with_pid(card->unmetered, card->unmetered_count, process->pid)
                                             : NULL;
            if (!listed || was_asked[listed - card->unmetered])
                continue;
            was_asked[listed - card->unmetered] = true;
            if (vouches_for(quota, process))
                listed->bytes = 0;
        }
}

static bool is_inside_a_limit(const struct found_quota *quota, const struct gpu_id *id)
{
    while ((quota = quota->parent)) {
        const struct gpu_snapshot *gpu = quota_on_gpu(quota, id);
        if (gpu && gpu->limit != NO_LIMIT && gpu_was_used(gpu))
            return true;
    }
    return false;
}

static void add_quota(struct overview *overview, const struct found_quota *quota)
{
    const struct quota_snapshot *view = &quota->view;
    for (const struct gpu_snapshot *gpu = view->gpus; gpu < view->gpus + view->gpu_count; gpu++) {
        struct card_state *card = gpu_was_used(gpu) ? find_or_add_card(overview, &gpu->id) : NULL;
        if (!card)
            continue;
        strike_metered(card, quota, gpu);
        if (view->active && card->is_listed && gpu->limit != NO_LIMIT && !is_inside_a_limit(quota, &gpu->id))
            card->committed += min_u64(gpu->limit, card->card.id.size);
    }
}

static void describe_unmetered(struct card_state *card)
{
    size_t kept = 0;
    for (size_t i = 0; i < card->unmetered_count; i++) {
        struct gpu_process process = card->unmetered[i];
        if (!process.bytes)
            continue;
        process.user = neighbour_user(process.pid);
        process.is_certain = process.user == geteuid() || (geteuid() == 0 && process.user != UNKNOWN_USER);
        neighbour_command(process.pid, process.command, sizeof process.command);
        card->unmetered[kept++] = process;
    }
    card->unmetered_count = kept;
}

void overview_read(struct overview *overview, const struct places *places)
{
    overview->card_count = 0;
    overview->driver_trouble.text[0] = '\0';
    /* The driver first: a process enters its ledger before it takes memory, so a new one is never missed. */
    read_cards(overview);
    search_quotas(&overview->findings, places);
    for (size_t i = 0; i < overview->findings.count; i++)
        add_quota(overview, overview->findings.quotas[i]);
    for (size_t i = 0; i < overview->card_count; i++)
        describe_unmetered(&overview->cards[i]);
}

void overview_free(struct overview *overview)
{
    for (size_t i = 0; i < overview->card_count; i++)
        free(overview->cards[i].unmetered);
    overview->card_count = 0;
    findings_free(&overview->findings);
}

uint64_t card_used(const struct card_state *card)
{
    bool is_known = card->is_listed && card->card.id.size;
    return is_known ? saturating_sub(card->card.id.size, card->card.free_bytes) : UINT64_MAX;
}

uint64_t card_unmetered_bytes(const struct card_state *card)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < card->unmetered_count; i++)
        sum += card->unmetered[i].bytes == UINT64_MAX ? 0 : card->unmetered[i].bytes;
    return sum;
}

bool card_is_overcommitted(const struct card_state *card, struct error *message)
{
    if (card->committed <= card->card.id.size)
        return false;
    fail(message, "the limits on %s add up to %s, more than its %s", gpu_label(&card->card.id).text,
         size_text(card->committed).text, size_text(card->card.id.size).text);
    return true;
}
