/* The oracle: compares the ledger with the simulated driver. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "hami/read.h"
#include "ledger/snapshot.h"
#include "util.h"
#include "util/hash.h"

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("FAULT: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    _exit(1);
}

uint32_t random_below(uint64_t *rng, uint32_t sides)
{
    *rng = *rng * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((*rng >> 32) * sides >> 32);
}

uint64_t rng_seed(uint64_t seed, uint64_t number)
{
    return hash_bytes((uint64_t[]){seed, number, ~number}, 3 * sizeof seed);
}

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    if (!value)
        die("%s is not set; start this with tests/stress/run", name);
    return value;
}

uint64_t expected_limit(void)
{
    return strtoull(setting("GPUQUOTA_MEMORY"), NULL, 10) << 20;
}

static void check_in_new_process(struct shared_state *shared_state, const uint64_t used[STRESS_GPUS],
                                 const char *when)
{
    pid_t child = fork();
    if (child == 0) {
        workload_start(shared_state);
        for (uint32_t gpu = 0; gpu < STRESS_GPUS; gpu++) {
            uint64_t seen = workload_query_used(gpu);
            if (seen != (used[gpu] < expected_limit() ? used[gpu] : expected_limit()))
                die("%s: a query shows %" PRIu64 " bytes on GPU %u, the driver %" PRIu64, when, seen, gpu,
                    used[gpu]);
        }
        _exit(0);
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0)
        die("%s: a new process failed", when);
}

uint64_t check_counts(struct shared_state *shared_state, const char *when)
{
    static struct quota_snapshot snapshot;
    struct error error;
    uint64_t used[STRESS_GPUS], counted[STRESS_GPUS] = {0}, sum = 0;
    struct ctl_file ctl = ctl_file_of(open("/dev/nvidiactl", O_RDONLY | O_CLOEXEC));
    if (!snapshot_read(&snapshot, locate_ledger(setting("GPUQUOTA_LEDGER")), &ctl, SNAPSHOT_NO_PIDS, &error))
        die("%s: %s", when, error.text);
    for (size_t i = 0; i < snapshot.gpu_count; i++)
        counted[(uint32_t)snapshot.gpus[i].id.index % STRESS_GPUS] = snapshot.gpus[i].used;
    snapshot_free(&snapshot);
    close(ctl.fd);
    for (uint32_t gpu = 0; gpu < STRESS_GPUS; gpu++) {
        sum += used[gpu] = driver_used(gpu);
        if (counted[gpu] != used[gpu])
            die("%s: the ledger counts %" PRIu64 " bytes on GPU %u, the driver %" PRIu64, when, counted[gpu],
                gpu, used[gpu]);
    }
    check_in_new_process(shared_state, used, when);
    return sum;
}

static bool open_ledger(struct ledger *ledger, const struct ledger_params *params)
{
    struct error error;
    if (!ledger_open(ledger, locate_ledger(setting("GPUQUOTA_LEDGER")), params, &error))
        die("%s", error.text);
    return true;
}

bool ledger_lifecycle_step(uint32_t how)
{
    static const char *const companions[] = {".so"};
    struct ledger_params params = {&(struct limits){.memory = expected_limit()}, "", 0600, false};
    struct ledger ledger;
    if (how == 1)
        return ledger_replace(locate_ledger(setting("GPUQUOTA_LEDGER")), &params);
    if (how == 2)
        return ledger_remove(locate_ledger(setting("GPUQUOTA_LEDGER")), companions, 1);
    open_ledger(&ledger, &params);
    ledger_close(&ledger);
    return true;
}

void hold_ledger(bool held)
{
    static struct ledger ledger;
    ledger_close(&ledger);
    if (held)
        open_ledger(&ledger,
                    &(struct ledger_params){&(struct limits){.memory = expected_limit()}, "", 0600, false});
}
