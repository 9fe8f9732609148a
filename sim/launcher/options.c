#include "options.h"

#include <ctype.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const char usage[] =
    "Usage: gpuquota-sim [OPTION]... -- COMMAND...\n"
    "       gpuquota-sim [--dir FOLDER] --state | --fail-next N | --reset-peak\n"
    "Runs a command, and all that it starts, on a simulated NVIDIA machine.\n\n"
    "The machine:\n"
    "  --gpus N              how many GPUs, 1 to 32 (default 2)\n"
    "  --memory SIZE         memory of each, 64M to 2T (default 16G)\n"
    "  --driver VERSION      515 or later, as 535 or 535.104.05 (default 580)\n"
    "  --fastest GPU         the GPU that CUDA's default order puts first (default 0)\n"
    "  --mig GPU=SIZE,...    split a GPU into up to 7 MIG instances\n"
    "  --cgroup-limit SIZE   the driver's own limit on each GPU (610 and later)\n"
    "  --unified             GPUs that use the machine's memory, as in DGX Spark\n"
    "  --no-tags             refuse memory tags and the heap's INFO, as gVisor does\n"
    "  --switch-cost US      microseconds for each switch between contexts (default 0)\n"
    "  --refuse-control N    answer this control, by its decimal number, with 'not supported'\n"
    "  --grow-alloc BYTES    lengthen the RM_ALLOC request, as a future driver might\n"
    "  --dir FOLDER          keep the machine in FOLDER, or join the one that is there\n\n"
    "Inside a machine, or with --dir:\n"
    "  --state               print what the simulated driver holds, as JSON\n"
    "  --fail-next N         refuse the next N requests for video memory\n"
    "  --reset-peak          bring each GPU's high-water mark down to its use\n";

void fail(const char *format, ...)
{
    va_list rest;
    va_start(rest, format);
    fputs("gpuquota-sim: ", stderr);
    vfprintf(stderr, format, rest);
    fputs("\n", stderr);
    va_end(rest);
    exit(EXIT_OWN_FAILURE);
}

static uint32_t parse_number(const char *option, const char *text, uint32_t least, uint32_t most)
{
    char *end;
    unsigned long long number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || number < least || number > most)
        fail("--%s: '%s' is not a number from %u to %u", option, text, least, most);
    return (uint32_t)number;
}

static uint64_t parse_size(const char *option, const char *text, uint64_t least)
{
    static const char units[] = "KMGT";
    char *end;
    double number = strtod(text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (!isdigit((unsigned char)*text) || !unit ||
        (end[1] && strcasecmp(end + 1, "i") != 0 && strcasecmp(end + 1, "b") != 0 &&
         strcasecmp(end + 1, "ib") != 0))
        fail("--%s: '%s' is not a size such as 512M or 16G", option, text);
    number *= (double)(KIB << 10 * (unit - units));
    if (number < (double)least || number > 2048.0 * GIB)
        fail("--%s: '%s' is not between %uM and 2T", option, text, (unsigned)(least / MIB));
    return (uint64_t)number / (2 * MIB) * (2 * MIB);
}

static void parse_driver(struct hardware *hardware, const char *text)
{
    static const char *const releases[] = {"515.105.01", "520.61.05", "525.147.05", "530.41.03",
                                           "535.183.01", "545.29.06", "550.127.05", "555.58.02",
                                           "560.35.03",  "565.77",    "570.172.08", "575.64.05",
                                           "580.95.05",  "590.48.01", "595.45.04",  "615.71.09"};
    unsigned long parts[3] = {0};
    int count = 0;
    char *end = NULL;
    for (const char *at = text; count < 3 && isdigit((unsigned char)*at); at = end + (*end == '.'))
        parts[count++] = strtoul(at, &end, 10);
    if (!end || *end || strlen(text) > 12 || parts[0] < 515 || parts[0] > 999 || parts[1] > 999 ||
        parts[2] > 999)
        fail("--driver: '%s' is not a version from 515 on, such as 535 or 535.104.05", text);
    snprintf(hardware->driver, sizeof hardware->driver, "%s%s", text, count == 1 ? ".10.01" : "");
    for (size_t i = 0; i < COUNT_OF(releases) && count == 1; i++)
        if (strtoul(releases[i], NULL, 10) == parts[0])
            snprintf(hardware->driver, sizeof hardware->driver, "%s", releases[i]);
    parts[1] = strtoul(strchr(hardware->driver, '.') + 1, &end, 10);
    parts[2] = *end ? strtoul(end + 1, NULL, 10) : 0;
    hardware->version = DRIVER(parts[0], parts[1], parts[2]);
}

static void parse_mig(struct hardware *hardware, char *text)
{
    const char *gpu = strsep(&text, "=");
    if (!text)
        fail("--mig: '%s' is not of the form GPU=SIZE,SIZE", gpu);
    struct card *card = &hardware->cards[parse_number("mig", gpu, 0, MAX_GPUS - 1)];
    while (text) {
        if (card->mig_count == MAX_MIG_INSTANCES)
            fail("--mig: a GPU has at most %d instances", MAX_MIG_INSTANCES);
        card->mig_sizes[card->mig_count++] = parse_size("mig", strsep(&text, ","), 2 * MIB);
    }
}

static void build_card(struct card *card, uint32_t gpu, uint32_t gpu_count, uint64_t size)
{
    card->size = size;
    card->heap_size = size - round_up(size / 64, 2 * MIB);
    card->bus = 0x10 + 7 * gpu;
    card->gpu_id = card->bus << 8;
    /* Never the minor, and 0 (what a device without parameters means) for the last of several. */
    card->instance = gpu && gpu == gpu_count - 1 ? 0 : MAX_GPUS - 1 - gpu;
    uint64_t bits = gpu + 1;
    for (int i = 0; i < UUID_BYTES; i++) {
        bits = bits * UINT64_C(0x9E3779B97F4A7C15) + 1;
        card->uuid[i] = bits >> 56;
    }
}

static void build_cards(struct hardware *hardware, uint64_t size)
{
    for (uint32_t gpu = 0; gpu < MAX_GPUS; gpu++) {
        struct card *card = &hardware->cards[gpu];
        if (gpu < hardware->gpu_count)
            build_card(card, gpu, hardware->gpu_count, size);
        else if (card->mig_count || hardware->fastest == gpu)
            fail("--%s: there is no GPU %u", card->mig_count ? "mig" : "fastest", gpu);
        uint64_t split = 0;
        for (uint32_t i = 0; i < card->mig_count; i++)
            split += card->mig_sizes[i];
        if (split > card->size)
            fail("--mig: the instances of GPU %u add up to more than its memory", gpu);
        if (split > card->heap_size)
            card->heap_size = split;
    }
    if (hardware->cgroup_limit && hardware->version < SERIES(610))
        fail("--cgroup-limit: driver %s has no such limit; add --driver 615", hardware->driver);
}

static void apply_hardware_option(struct hardware *hardware, uint64_t *size, int option)
{
    switch (option) {
    case 'g':
        hardware->gpu_count = parse_number("gpus", optarg, 1, MAX_GPUS);
        break;
    case 'm':
        *size = parse_size("memory", optarg, 64 * MIB);
        break;
    case 'v':
        parse_driver(hardware, optarg);
        break;
    case 'f':
        hardware->fastest = parse_number("fastest", optarg, 0, MAX_GPUS - 1);
        break;
    case 'i':
        parse_mig(hardware, optarg);
        break;
    case 'c':
        hardware->cgroup_limit = parse_size("cgroup-limit", optarg, 2 * MIB);
        break;
    case 'u':
        hardware->is_unified = true;
        break;
    case 'T':
        hardware->has_no_tags = true;
        break;
    case 'w':
        hardware->switch_us = parse_number("switch-cost", optarg, 0, 1000000);
        break;
    case 'R':
        hardware->refused_control = parse_number("refuse-control", optarg, 1, UINT32_MAX);
        break;
    case 'a':
        hardware->alloc_growth = parse_number("grow-alloc", optarg, 8, 64);
        if (hardware->alloc_growth % 8)
            fail("--grow-alloc: '%s' is not a multiple of 8", optarg);
        break;
    default:
        fail("try --help");
    }
}

struct options parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"gpus", required_argument, NULL, 'g'},
        {"memory", required_argument, NULL, 'm'},
        {"driver", required_argument, NULL, 'v'},
        {"fastest", required_argument, NULL, 'f'},
        {"mig", required_argument, NULL, 'i'},
        {"cgroup-limit", required_argument, NULL, 'c'},
        {"grow-alloc", required_argument, NULL, 'a'},
        {"switch-cost", required_argument, NULL, 'w'},
        {"refuse-control", required_argument, NULL, 'R'},
        {"unified", no_argument, NULL, 'u'},
        {"no-tags", no_argument, NULL, 'T'},
        {"dir", required_argument, NULL, 'd'},
        {"fail-next", required_argument, NULL, 'n'},
        {"state", no_argument, NULL, 't'},
        {"truth", no_argument, NULL, 't'}, /* the name of --state in 0.1.0 */
        {"reset-peak", no_argument, NULL, 'r'},
        {"help", no_argument, NULL, 'h'},
        {NULL, 0, NULL, 0},
    };
    struct options options = {.hardware.gpu_count = 2};
    uint64_t size = 16 * GIB;
    parse_driver(&options.hardware, "580");
    for (int option; (option = getopt_long(argc, argv, "+h", known, NULL)) != -1;) {
        if (option == 'h') {
            fputs(usage, stdout);
            exit(EXIT_SUCCESS);
        } else if (option == 'd') {
            options.folder = optarg;
        } else if (option == 't') {
            options.prints_state = true;
        } else if (option == 'r') {
            options.reset_peak = true;
        } else if (option == 'n') {
            options.failures = parse_number("fail-next", optarg, 0, UINT32_MAX);
            options.sets_failures = true;
        } else {
            apply_hardware_option(&options.hardware, &size, option);
            options.describes_hardware = true;
        }
    }
    if (options.hardware.is_unified)
        size = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    build_cards(&options.hardware, size);
    options.command = optind < argc ? argv + optind : NULL;
    if (!options.command && !options.folder && !options.prints_state && !options.reset_peak &&
        !options.sets_failures)
        fail("no command to run; try --help");
    return options;
}
