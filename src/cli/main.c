/* The gpuquota command: finds the verb. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "cli/cli.h"
#include "cli/sigbus.h"
#include "config/env.h"
#include "util/bypass.h"

enum {
    LAST_PLACE = 16
};

extern const struct verb *const __start_verbs[], *const __stop_verbs[];

static void print_help(FILE *out)
{
    fprintf(out, "Usage: gpuquota VERB [OPTIONS]\n\n"
                 "Gives a job an exact slice of an NVIDIA GPU: so much memory, so much compute time.\n\n");
    for (int place = 1; place <= LAST_PLACE; place++)
        for (const struct verb *const *verb = __start_verbs; verb != __stop_verbs; verb++)
            if ((*verb)->place == place)
                fprintf(out, "  %-9s %s\n", (*verb)->name, (*verb)->summary);
    fprintf(out, "\nExample: gpuquota run --memory 4G -- python train.py\n"
                 "gpuquota VERB --help describes a verb; gpuquota --version prints the version.\n");
}

static int run_verb(int argc, char **argv)
{
    const struct verb *nearest = __start_verbs[0];
    for (const struct verb *const *verb = __start_verbs; verb != __stop_verbs; verb++)
        if (str_distance(argv[0], (*verb)->name) < str_distance(argv[0], nearest->name))
            nearest = *verb;
    if (strcmp(argv[0], nearest->name) != 0) {
        log_msg("\"%s\" is not a verb; did you mean %s? See gpuquota --help", argv[0],
                argv[0][0] == '-' ? "to put a verb such as run first" : nearest->name);
        return EXIT_USAGE;
    }
    /* Inside a quota, the CLI still needs the driver's real answers. */
    ctx.is_preloaded = ioctl(-1, BYPASS_REQUEST, NULL) == 0;
    survive_short_files();
    config_read(&ctx.config);
    environment_warn_of_unknown();
    return nearest->main(nearest, argc, argv);
}

int main(int argc, char **argv)
{
    int status = 0;
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (argc > 2 && strcmp(argv[1], "help") == 0)
        status = run_verb(2, (char *[]){argv[2], (char[]){"--help"}, NULL});
    else if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0)
        print_help(stdout);
    else if (strcmp(argv[1], "--version") == 0)
        printf("gpuquota %s\n", GPUQUOTA_VERSION);
    else
        status = run_verb(argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        log_msg("cannot write the output: %s", strerror(errno));
        return EXIT_TROUBLE;
    }
    return status;
}
