/* gpuquota metrics: figures for Prometheus. */
#include <string.h>

#include "cli/cli.h"
#include "cli/output/http.h"
#include "cli/output/metrics.h"

#define DEFAULT_ADDRESS "127.0.0.1:9395"

struct exporter {
    struct search_dirs dirs;
    struct metrics_format style;
    const char *address; /* NULL to print once */
    struct overview overview;
    struct error last_warning;
};

enum {
    KEY_LISTEN = KEY_FIRST,
    KEY_HAMI_NAMES
};

static bool apply_option(int key, const char *value, void *target)
{
    struct exporter *exporter = target;
    if (key == KEY_LISTEN)
        exporter->address = value ? value : DEFAULT_ADDRESS;
    exporter->style.with_hami_names |= key == KEY_HAMI_NAMES;
    return true;
}

static const struct option_group metrics_options = {
    (const struct argp_option[]){
        {"listen", KEY_LISTEN, "ADDRESS", OPTION_ARG_OPTIONAL | OPTION_ARG_NEXT_WORD,
         .doc =
             "serve /metrics over HTTP at IP:PORT, [IPv6]:PORT or a loopback port (default: " DEFAULT_ADDRESS
             ")"},
        {"hami-names", KEY_HAMI_NAMES, .doc = "add the metrics that HAMi's dashboards read"},
        ABBREVIATION("h"),
        {0},
    },
    apply_option};

static bool write_page(FILE *out, void *context)
{
    struct exporter *exporter = context;
    overview_read(&exporter->overview, &exporter->dirs);
    const struct error *warning = &exporter->overview.scan.warning;
    if (*warning->text && strcmp(warning->text, exporter->last_warning.text) != 0)
        log_msg("warning: %s", warning->text);
    exporter->last_warning = *warning;
    bool written = metrics_write(out, &exporter->overview, exporter->style);
    if (!written)
        log_msg("no memory for the metrics");
    overview_free(&exporter->overview);
    return written;
}

static int metrics_main(const struct command *command, int argc, char **argv)
{
    static struct exporter exporter;
    if (!parse_options(command, argc, argv, &exporter) || !config_is_valid())
        return EXIT_USAGE;
    if (!exporter.address)
        return write_page(stdout, &exporter) ? 0 : EXIT_TROUBLE;

    struct error error;
    struct http_address address;
    struct http_page page = {
        .path = "/metrics",
        .type = exporter.style.as_json ? "application/json" : "text/plain; version=0.0.4; charset=utf-8",
        .write = write_page,
        .context = &exporter,
    };
    bool is_valid = http_parse_address(exporter.address, &address, &error);
    if (is_valid && http_serve(&address, &page, &error))
        return 0;
    log_msg("%s", error.text);
    return is_valid ? EXIT_TROUBLE : EXIT_USAGE;
}

const struct command metrics_command = {
    .name = "metrics",
    .summary = "Print or serve every quota's figures for Prometheus.",
    .groups = {{&metrics_options, 0},
               {&json_option, offsetof(struct exporter, style.as_json)},
               {&search_options, offsetof(struct exporter, dirs)}},
    .main = metrics_main,
};
