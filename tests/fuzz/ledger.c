/* A ledger in use, damaged as the input says, and then shown in every way that the CLI can show one.
 * The input is a list of patches: a part of the file, an offset in it, a length, and that many bytes. */
#include <fcntl.h>
#include <unistd.h>

#include "cli/output/metrics.h"
#include "cli/run/report.h"
#include "cli/top/screen.h"
#include "hami/read.h"
#include "ledger/format.h"
#include "target.h"
#include "util/clock.h"
#include "util/math.h"

int cli_main(int argc, char **argv);

#define PART(field, size)                         \
    {                                             \
        offsetof(struct ledger_file, field), size \
    }

/* The parent's path is left out, or the reader would open any file on the machine. */
static const struct part {
    size_t start, size;
} parts[] = {PART(header, offsetof(struct ledger_header, parent)),
             PART(header.compute_by_index, 64),
             PART(gpus, 1024),
             PART(slots, 1024),
             PART(failures[1], 1024),
             PART(failures[2], 1024),
             PART(rows[0], 1024),
             PART(rows[1], 1024),
             PART(shared_mem[0], 256),
             PART(failures[2].details, 1024)};

static char folder[] = "/tmp/gpuquota-fuzz-XXXXXX", path[64];
static struct ledger ledger;
static char pristine[COUNT_OF(parts)][2048];
static FILE *sink;

static void add_slot(int rank)
{
    static const struct ctl_file nobody = {.fd = -1};
    struct slot_params params = {
        .process = process_self(), .rank = rank, .local_rank = rank, .command = "vllm serve"};
    struct ledger_slot slot;
    struct error error;
    params.process.start_ticks += rank;
    EXPECT(ledger_join(&ledger, &params, &nobody, &slot, &error));
    ledger_commit(&ledger, 0, &slot, 0, KIND_CONTEXT, 518 * MIB);
    ledger_commit(&ledger, rank % 2, &slot, 0, KIND_DATA, 256 * MIB);
    EXPECT(shared_mem_hold(&ledger, 0, &slot, &nobody, &(struct shared_mem_claim){7, 64 * MIB, -1}));
    struct failure_details details = {GIB, 60 * SECOND, .idle_gpus = 4, .neighbour_count = 1,
                                      .neighbours = {{process_self(), GIB, .quota = "n", .command = "n"}}};
    if (rank >= 2)
        ledger_record_failure(&ledger,
                              &(struct failure_facts){.cause = CAUSE_QUOTA_FULL,
                                                      .slot_index = slot.slot_index,
                                                      .requested = 2 * GIB,
                                                      .limit = 4 * GIB,
                                                      .used = 3 * GIB},
                              &details);
    if (rank == 3)
        ledger_leave(&slot);
}

static void tear_down(void)
{
    unlink(path);
    rmdir(folder);
}

static void set_up(void)
{
    struct error error;
    sink = fopen("/dev/null", "w");
    EXPECT(sink && freopen("/dev/null", "w", stdout) && mkdtemp(folder));
    str_format(path, sizeof path, "%s/q.ledger", folder);
    atexit(tear_down);
    struct ledger_params params = {&(struct limits){.memory = 4 * GIB, .compute = 5000}, "", 0600, true};
    EXPECT(ledger_open(&ledger, locate_ledger(path), &params, &error));
    for (int gpu = 0; gpu < 2; gpu++)
        EXPECT(ledger_add_gpu(&ledger, &(struct gpu_id){.uuid = {gpu + 1}, .index = gpu, .size = 16 * GIB}) ==
                   gpu &&
               ledger_prepare_rows(&ledger, gpu, &error) && ledger_prepare_shared_mem(&ledger, gpu, &error));
    for (int rank = 0; rank < 4; rank++)
        add_slot(rank);
    for (int i = 0; i < LEDGER_FAILURES; i++) /* or readers would drop every damaged record */
        ledger.file->failures[i].facts.checksum = 0;
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        memcpy(pristine[i], (char *)ledger.file + parts[i].start, parts[i].size);
}

static void damage(struct input *input)
{
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        memcpy((char *)ledger.file + parts[i].start, pristine[i], parts[i].size);
    while (input->left) {
        const struct part *part = &parts[take_number(input, 1) % COUNT_OF(parts)];
        size_t offset = take_number(input, 2) % part->size, length = 1 + take_number(input, 1) % 32;
        take_bytes(input, (char *)ledger.file + part->start + offset, min_u64(length, part->size - offset));
    }
}

static void check_text(const char *text, size_t size)
{
    EXPECT(strnlen(text, size) < size);
    for (; *text; text++)
        EXPECT((unsigned char)*text >= ' ' && *text != 0x7F);
}

static void check_snapshot(const struct quota_snapshot *snapshot)
{
    check_text(snapshot->command, sizeof snapshot->command);
    EXPECT(snapshot->gpu_count <= LEDGER_GPUS && snapshot->limits.gpu_limit_count <= GPU_LIMITS_MAX);
    for (const struct gpu_snapshot *gpu = snapshot->gpus; gpu < snapshot->gpus + snapshot->gpu_count; gpu++) {
        EXPECT(gpu->processes && gpu->used <= gpu->peak && gpu->compute <= SHARE_WHOLE);
        for (size_t i = 0; i < gpu->process_count; i++)
            check_text(gpu->processes[i].command, sizeof gpu->processes[i].command);
    }
}

/* As top and metrics would, but without their search of the machine and without NVML. */
static void show_in_overview(const struct quota_snapshot *snapshot)
{
    static struct found_quota found, *list[] = {&found};
    static struct overview overview = {.scan = {.count = 1, .quotas = list}};
    found = (struct found_quota){.snapshot = *snapshot, .name = {"q"}, .is_container_quota = true};
    overview.gpu_count = 0;
    for (size_t i = 0; i < snapshot->gpu_count; i++)
        if (!overview_gpu(&overview, &snapshot->gpus[i].id))
            overview.gpus[overview.gpu_count++] =
                (struct gpu_state){.device.id = snapshot->gpus[i].id, .utilization = -1};
    for (int as_json = 0; as_json < 2; as_json++)
        EXPECT(metrics_write(sink, &overview, (struct metrics_format){as_json, true}));
    struct rows rows = {0};
    EXPECT(rows_build(&rows, &overview, true) &&
           rows_arrange(&rows, (struct sort_order){SORT_FULLNESS, false}, ""));
    screen_draw(sink, &(struct screen){0}, &overview, &rows);
    screen_draw(
        sink,
        &(struct screen){.display = {{80, 160}, .is_live = true, .has_colour = true, .has_unicode = true}},
        &overview, &rows);
    rows_free(&rows);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!sink)
        set_up();
    damage(&(struct input){data, size});
    struct quota_list ancestors = {0};
    struct error error;
    bool is_readable = ancestors_read(&ancestors, path, &error);
    EXPECT(is_readable || size);
    if (is_readable) {
        check_snapshot(ancestors.items);
        report_as_text(sink, &ancestors, 1);
        report_as_json(sink, &ancestors, 1);
        show_in_overview(ancestors.items);
    }
    quotas_free(&ancestors);
    for (int form = 0; is_readable && form < 4; form++) {
        char *words[] = {"gpuquota", form / 2 ? "status" : "explain", path, form % 2 ? "--json" : NULL, NULL};
        optind = 0;
        EXPECT(cli_main(3 + form % 2, words) == 0);
    }
    return 0;
}
