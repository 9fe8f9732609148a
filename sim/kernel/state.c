/* The state of the machine, as JSON, read straight from the tables. */
#include "files.h"
#include "machine.h"
#include "process.h"
#include "scheduler.h"

#include <inttypes.h>
#include <stdlib.h>

struct usage {
    struct identity process;
    uint64_t bytes, duplicated, time;
};

struct usages {
    struct usage all[2 * LISTED_POOL_ROWS];
    size_t count;
};

static struct usage *usage_of(struct usages *usages, const struct identity *process)
{
    for (size_t i = 0; i < usages->count; i++)
        if (usages->all[i].process.serial == process->serial)
            return &usages->all[i];
    usages->all[usages->count] = (struct usage){.process = *process};
    return &usages->all[usages->count++];
}

static void collect_living(uint32_t gpu, struct usages *usages)
{
    struct object object;
    struct identity owner;
    usages->count = 0;
    for (uint32_t at = 0; next_object(POOL_ACCOUNTS, &at, &object, &owner);) {
        const uint64_t *bytes = object.account.bytes;
        if (object.gpu != gpu ||
            !(bytes[BYTES_PRIVATE] | bytes[BYTES_SHARED_OWNED] | bytes[BYTES_SHARED_DUPED]))
            continue;
        struct usage *usage = usage_of(usages, &owner);
        usage->bytes += bytes[BYTES_PRIVATE] + bytes[BYTES_SHARED_OWNED];
        usage->duplicated += bytes[BYTES_SHARED_DUPED];
    }
    for (uint32_t at = 0; next_object(POOL_CHANNELS, &at, &object, &owner);)
        if (object.gpu == gpu)
            usage_of(usages, &owner)->time += object.channel.done;
}

static void collect_finished(uint32_t gpu, uint32_t count, struct usages *usages)
{
    usages->count = 0;
    for (uint32_t i = count > FINISHED_ROWS ? count - FINISHED_ROWS : 0; i < count; i++) {
        struct finished finished;
        read_row(TABLE_FINISHED, gpu * FINISHED_ROWS + i % FINISHED_ROWS, &finished);
        usage_of(usages, &finished.owner)->time += finished.time;
    }
}

static void print_usages(FILE *out, const char *name, const struct usages *usages)
{
    struct identity viewer = own_identity();
    fprintf(out, ",\n   \"%s\": [", name);
    for (const struct usage *usage = usages->all; usage < usages->all + usages->count; usage++)
        fprintf(out,
                "%s\n    {\"pid\": %u, \"local_pid\": %u, \"host_pid\": %u, \"bytes\": %" PRIu64
                ", \"duplicated_bytes\": %" PRIu64 ", \"gpu_time_ns\": %" PRIu64 "}",
                usage == usages->all ? "" : ",", visible_pid(&usage->process, &viewer), usage->process.pid,
                usage->process.host_pid, usage->bytes, usage->duplicated, usage->time);
    fputs("]", out);
}

static void print_contexts(FILE *out, uint32_t gpu)
{
    struct object object;
    struct identity owner, viewer = own_identity();
    const char *separator = "";
    fputs(",\n   \"contexts\": [", out);
    for (uint32_t at = 0; next_object(POOL_CHANNELS, &at, &object, &owner);) {
        if (object.gpu != gpu)
            continue;
        fprintf(out, "%s\n    {\"pid\": %u, \"slice_us\": %u, \"disabled\": %s, \"times_disabled\": %u}",
                separator, visible_pid(&owner, &viewer), object.channel.slice_us,
                object.channel.is_disabled ? "true" : "false", object.channel.times_disabled);
        separator = ",";
    }
    fputs("]", out);
}

static void print_gpu(FILE *out, uint32_t gpu, struct usages *usages)
{
    const struct card *card = card_of(gpu);
    struct gpu state;
    char uuid[UUID_TEXT_BYTES];
    scheduler_catch_up(gpu);
    read_row(TABLE_GPU, gpu, &state);
    gpusim_uuid_text(gpu, 0, uuid);
    fprintf(out,
            "\n  {\"uuid\": \"%s\", \"minor\": %u, \"device_instance\": %u, \"pci\": \"0000:%02x:00.0\",\n"
            "   \"size\": %" PRIu64 ", \"heap_size\": %" PRIu64 ", \"used\": %" PRIu64 ", \"peak\": %" PRIu64
            ", \"gpu_time_ns\": %" PRIu64 ",\n   \"mig\": [",
            uuid, gpu, card->instance, card->bus, card->size, card->heap_size, state.used, state.peak,
            state.busy);
    for (uint32_t i = 0; i < card->mig_count; i++) {
        gpusim_uuid_text(gpu, i + 1, uuid);
        fprintf(out,
                "%s\n    {\"uuid\": \"%s\", \"swizz_id\": %u, \"size\": %" PRIu64 ", \"used\": %" PRIu64 "}",
                i ? "," : "", uuid, i + 1, card->mig_sizes[i], state.instance_used[i]);
    }
    fputs("]", out);
    fprintf(out, ",\n   \"freed_while_disabled\": %u", state.freed_while_disabled);
    print_contexts(out, gpu);
    collect_living(gpu, usages);
    print_usages(out, "processes", usages);
    collect_finished(gpu, state.finished_count, usages);
    print_usages(out, "finished", usages);
    fputs("}", out);
}

bool gpusim_print_state(FILE *out)
{
    struct usages *usages = calloc(1, sizeof *usages);
    if (!usages)
        return false;
    reap_closed_files();
    fprintf(out, "{\"driver\": \"%s\", \"time_ns\": %" PRIu64 ", \"gpus\": [", machine->hardware.driver,
            gpusim_now());
    for (uint32_t gpu = 0; gpu < machine->hardware.gpu_count; gpu++) {
        fputs(gpu ? "," : "", out);
        print_gpu(out, gpu, usages);
    }
    fputs("]}\n", out);
    free(usages);
    return fflush(out) == 0;
}

struct heap_usage gpusim_usage(uint32_t gpu)
{
    struct gpu state = {0};
    if (gpusim_hardware()) {
        reap_closed_files();
        read_row(TABLE_GPU, gpu, &state);
    }
    return (struct heap_usage){state.used, state.peak, state.cgroup_charge};
}

static uint32_t reset_peak(struct txn *txn, void *gpu)
{
    struct gpu *state = gpu_at(txn, *(uint32_t *)gpu);
    state->peak = state->used;
    return NV_OK;
}

void gpusim_reset_peaks(void)
{
    reap_closed_files();
    for (uint32_t gpu = 0; gpu < machine->hardware.gpu_count; gpu++)
        transact(reset_peak, &gpu);
}
