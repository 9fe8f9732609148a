/* The gpuquota command: finds the subcommand. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"

extern const struct command run_command, status_command, explain_command, top_command, set_command,
    devices_command, doctor_command, metrics_command, cdi_command, bake_command, prepare_command;

/* In the order of --help. */
static const struct command *const commands[] = {
    &run_command,    &status_command,  &explain_command, &top_command,  &set_command,     &devices_command,
    &doctor_command, &metrics_command, &cdi_command,     &bake_command, &prepare_command, NULL,
};

static void print_help(FILE *out)
{
    fprintf(out, "Usage: gpuquota SUBCOMMAND [OPTION...]\n\n"
                 "Limits the memory and the compute time that a job may use on an NVIDIA GPU.\n\n");
    for (const struct command *const *command = commands; *command; command++)
        if (!(*command)->is_unlisted)
            fprintf(out, "  %-9s %s\n", (*command)->name, (*command)->summary);
    fprintf(out, "\nExample: gpuquota run --memory 4G -- python train.py\n"
                 "gpuquota SUBCOMMAND --help lists its options; gpuquota --version prints the version.\n");
}

static int run_subcommand(int argc, char **argv)
{
    const struct command *nearest = commands[0];
    for (const struct command *const *command = commands; *command; command++)
        if (str_distance(argv[0], (*command)->name) < str_distance(argv[0], nearest->name))
            nearest = *command;
    if (strcmp(argv[0], nearest->name) != 0) {
        log_msg("\"%s\" is not a subcommand; did you mean %s? See gpuquota --help", argv[0],
                argv[0][0] == '-' ? "to put a subcommand such as run first" : nearest->name);
        return EXIT_USAGE;
    }
    cli_init();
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
        status = run_subcommand(2, (char *[]){argv[2], (char[]){"--help"}, NULL});
    else if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0)
        print_help(stdout);
    else if (strcmp(argv[1], "--version") == 0)
        printf("gpuquota %s\n", GPUQUOTA_VERSION);
    else if (strcmp(argv[1], "--describe") == 0)
        describe_commands(commands);
    else
        status = run_subcommand(argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        log_msg("cannot write the output: %s", strerror(errno));
        return EXIT_TROUBLE;
    }
    return status;
}
