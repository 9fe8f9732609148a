/* Under HAMi, Volcano or KAI: copies the ledger's figures into their cache file, and follows what their
 * monitor writes there. No limit depends on that file. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/parse.h"
#include "hami/shared_region.h"
#include "lib/compute/compute.h"
#include "lib/memory/memory.h"
#include "util/clock.h"

enum {
    INFORMATIVE_LOG_LEVEL = 3,
    MONITOR_TIMEOUT_SECONDS = 20, /* it makes a pass every 5 s */
    HEARTBEAT_BIT = 1 << 30,
};

static struct shared_region *_Atomic cache; /* set last */
static struct hierarchy *hierarchy;
static const struct ledger *ledger;

/* These three need the runtime lock. */
static struct holdings *scratch;
static int driver_fd; /* if the program has closed it, reaping goes by the ledger's own locks */
static int64_t reaped_at;

static bool any_gpu_has_a_share(void)
{
    for (int index = 0; index < REGION_GPUS; index++) {
        uint32_t share = ledger_compute_share(ledger, &(struct gpu_id){.index = index});
        if (share && share < SHARE_WHOLE)
            return true;
    }
    return false;
}

static void reap_and_update(void)
{
    for (int number = 0; number < ledger_gpu_count(ledger); number++) {
        struct gpu_id id;
        struct gpu *gpu = ledger_gpu_is_counted(ledger, number) && ledger_gpu_id(ledger, number, &id)
                              ? gpu_register(&id)
                              : NULL;
        if (gpu)
            gpu_reap(hierarchy, gpu, driver_fd, REAP_IF_CHEAP);
    }
    reaped_at = clock_ns(CLOCK_MONOTONIC_COARSE);
    region_update(cache, ledger, scratch);
}

static bool reap_is_due(void)
{
    return clock_ns(CLOCK_MONOTONIC_COARSE) - reaped_at > SECOND / 2;
}

static void on_change(const struct account *account, bool is_charge)
{
    if (is_charge && client_is_ours(account->client))
        driver_fd = account->client->fd;
    if (is_charge && reap_is_due())
        reap_and_update();
    else
        region_update(cache, ledger, scratch);
}

/* The next of this process's slots from here on, or LEDGER_SLOTS. It has one for each driver client. */
static uint32_t next_own_slot(uint32_t slot_index, const struct process_id *self)
{
    for (; slot_index < ledger_slot_count(ledger); slot_index++) {
        struct slot_info info;
        ledger_slot_info(ledger, slot_index, &info);
        if (same_process(&info.process, self))
            return slot_index;
    }
    return LEDGER_SLOTS;
}

static void report(const struct gpu_id *gpu, unsigned percent)
{
    if (runtime_trylock()) {
        if (reap_is_due())
            reap_and_update();
        runtime_unlock();
    }
    if ((uint32_t)gpu->index >= REGION_GPUS)
        return;
    struct process_id self = process_self();
    for (uint32_t slot_index = 0; (slot_index = next_own_slot(slot_index, &self)) < LEDGER_SLOTS;
         slot_index++) {
        struct region_slot *slot = region_slot_of(cache, slot_index);
        if (slot->memory[gpu->index].total) {
            slot->utilization[gpu->index].sm = percent;
            percent = 0; /* the monitor adds the slots up */
        }
    }
}

static bool is_capping(void)
{
    return atomic_load_explicit(&cache->utilization_switch, memory_order_relaxed) != 0 ||
           runtime_hami_env()->policy != CORE_POLICY_MONITOR;
}

/* The monitor writes "wait" only once, but each of its passes resets utilization_switch to 0 or 1. So a
 * waiting process stores the time there, which still reads as "on". If that value stays, the monitor has
 * stopped. Only one caller gets true. */
static bool monitor_has_stopped(struct shared_region *shared)
{
    int32_t seen = shared->utilization_switch;
    int32_t heartbeat = HEARTBEAT_BIT | (int32_t)(time(NULL) % HEARTBEAT_BIT);
    if (seen < HEARTBEAT_BIT) {
        atomic_compare_exchange_strong(&shared->utilization_switch, &seen, heartbeat);
        return false;
    }
    return abs(heartbeat - seen) > MONITOR_TIMEOUT_SECONDS &&
           atomic_compare_exchange_strong(&shared->utilization_switch, &seen, 1);
}

/* Priorities apply with or without a compute share, as in HAMi 2.7.1. Later versions of HAMi-core skip
 * containers without a share, but their monitor decides in the same way. */
static bool monitor_allows_launch(struct shared_region *shared)
{
    int32_t recent = atomic_load_explicit(&shared->recent_kernel, memory_order_relaxed);
    if (recent >= 0 && recent != RECENTLY_LAUNCHED) /* never over the monitor's "wait" */
        atomic_compare_exchange_strong(&shared->recent_kernel, &recent, RECENTLY_LAUNCHED);
    if (recent >= 0 || runtime_hami_env()->policy == CORE_POLICY_DISABLE || !is_capping())
        return true;
    if (!monitor_has_stopped(shared))
        return false;
    shared->recent_kernel = RECENTLY_LAUNCHED;
    log_msg("warning: HAMi's monitor made this container wait, and has not run for %d s; launches continue",
            MONITOR_TIMEOUT_SECONDS);
    return true;
}

static bool may_launch(void)
{
    struct shared_region *shared = cache;
    if (!monitor_allows_launch(shared))
        return false;
    int64_t now = time(NULL);
    if (atomic_load_explicit(&shared->last_kernel_time, memory_order_relaxed) != now)
        atomic_store_explicit(&shared->last_kernel_time, now, memory_order_relaxed);
    return true;
}

static void announce(void)
{
    struct limits limits;
    ledger_read_limits(ledger, &limits);
    uint64_t memory = limits.gpu_limit_count ? limits.gpu_limits[0].amount : limits.memory;
    log_msg(
        "in HAMi-core's place, with the ledger %s: memory %s on the first GPU, headroom %s, compute %s, mode "
        "%s",
        ledger->path, limit_value_text(memory).text, limit_value_text(limits.headroom).text,
        limits.compute ? share_text(limits.compute).text : "none",
        option_word(OPTION_MODE, limits.options[OPTION_MODE]));
}

static struct shared_region *open_cache(void)
{
    struct error error = {"no memory to keep the cache file"};
    struct stat status;
    mode_t mode = stat(ledger->path, &status) == 0 ? status.st_mode & 0666 : 0600;
    scratch = malloc(sizeof *scratch);
    struct shared_region *opened =
        scratch ? region_open(runtime_hami_env()->cache, mode, runtime_hami_env()->priority, &error) : NULL;
    if (!opened)
        log_msg("warning: %s. The limits hold, but the scheduler's monitor will not see this container",
                error.text);
    else if (hierarchy->hami_was_idle && runtime_hami_env()->gives_limits)
        opened->priority = runtime_hami_env()->priority;
    return opened;
}

static void start(int fd)
{
    static const struct monitor_ops monitor = {is_capping, may_launch, report};
    static atomic_bool has_started;
    struct hierarchy *opened_in = runtime_hierarchy();
    if (!opened_in || !opened_in->hami || atomic_exchange(&has_started, true))
        return;
    hierarchy = opened_in;
    ledger = hierarchy->hami;
    if (runtime_hami_env()->log_level >= INFORMATIVE_LOG_LEVEL)
        announce();
    struct shared_region *opened = open_cache();
    if (!opened)
        return;
    runtime_lock();
    cache = opened;
    driver_fd = fd;
    region_update_at_start(opened, ledger);
    reap_and_update();
    memory_listener = on_change;
    runtime_unlock();
    /* Dashboards show every container's utilisation, so it is measured unless the operator declines. */
    if (any_gpu_has_a_share() || ledger_option(ledger, OPTION_TIMING) != OPTION_OFF)
        compute_set_monitor(&monitor);
}

const struct module hami_module = {.start = start};

/* The lock is only tried: exit may have been called from a signal handler that interrupted its holder. */
__attribute__((destructor)) static void mark_exited(void)
{
    if (!cache)
        return;
    int saved_errno = errno;
    struct process_id self = process_self();
    for (uint32_t slot_index = 0; (slot_index = next_own_slot(slot_index, &self)) < LEDGER_SLOTS;
         slot_index++)
        region_mark_exited(cache, ledger, slot_index);
    if (runtime_trylock()) {
        reap_and_update();
        runtime_unlock();
    }
    errno = saved_errno;
}
