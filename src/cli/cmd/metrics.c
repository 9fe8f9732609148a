/* gpuquota metrics: figures for Prometheus. */
#include <string.h>

#include "cli/cli.h"
#include "cli/output/http.h"
#include "cli/output/metric_defs.h"

#define DEFAULT_ADDRESS "127.0.0.1:9395"

struct exporter {
    struct places places;
    struct sample_style style;
    const char *address; /* NULL to print once */
    struct overview overview;
    struct error last_trouble;
};

static bool parse_arguments(const struct verb *verb, int argc, char **argv, struct exporter *exporter)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'},           {"listen", optional_argument, NULL, 'l'},
        {"hami-names", no_argument, NULL, 'n'},     {"dir", required_argument, NULL, 'd'},
        {"pod-logs", required_argument, NULL, 'p'}, {0},
    };
    for (int option; (option = next_option(verb, argc, argv, options, true)) != OPTION_END;) {
        exporter->style.as_json |= option == 'j';
        exporter->style.with_hami_names |= option == 'n';
        if (option == 'l' && !optarg && optind < argc && argv[optind][0] != '-')
            exporter->address = argv[optind++];
        else if (option == 'l')
            exporter->address = optarg ? optarg : DEFAULT_ADDRESS;
        if (option == OPTION_BAD || (option == 'd' && !places_add(&exporter->places, optarg)) ||
            (option == 'p' && !places_set_pod_logs(&exporter->places, optarg)))
            return false;
    }
    return no_word_is_left(verb, argc, argv);
}

static bool write_page(FILE *out, void *context)
{
    struct exporter *exporter = context;
    overview_read(&exporter->overview, &exporter->places);
    const struct error *trouble = &exporter->overview.findings.trouble;
    if (*trouble->text && strcmp(trouble->text, exporter->last_trouble.text) != 0)
        log_msg("warning: %s", trouble->text);
    exporter->last_trouble = *trouble;
    bool written = write_samples(out, &exporter->overview, exporter->style);
    if (!written)
        log_msg("no memory for the metrics");
    overview_free(&exporter->overview);
    return written;
}

static int metrics_main(const struct verb *verb, int argc, char **argv)
{
    static struct exporter exporter;
    if (!parse_arguments(verb, argc, argv, &exporter) || !config_is_valid())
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
    bool is_sound = http_parse_address(exporter.address, &address, &error);
    if (is_sound && http_serve(&address, &page, &error))
        return 0;
    log_msg("%s", error.text);
    return is_sound ? EXIT_TROUBLE : EXIT_USAGE;
}

VERB(.name = "metrics", .usage = "[--json] [--listen [ADDRESS]] [--dir DIR]... [--hami-names]",
     .summary = "Print or serve every quota's figures for Prometheus.",
     .options = "  --json               write JSON instead of Prometheus's text\n"
                "  --listen [ADDRESS]   serve /metrics over HTTP (default: " DEFAULT_ADDRESS ")\n"
                "                       ADDRESS is IP:PORT, [IPv6]:PORT, or a port on the loopback\n"
                "  --hami-names         add the metrics that HAMi's dashboards read\n" PLACES_HELP,
     .main = metrics_main, .place = 8);
