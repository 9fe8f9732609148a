/* The gpuquota command: finds the subcommand. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

extern const struct command run_command, status_command, explain_command, history_command, top_command,
    set_command, queue_command, suspend_command, resume_command, kill_command, limits_command,
    devices_command, doctor_command, metrics_command, cdi_command, bake_command, prepare_command,
    keep_command, pod_command;

/* In the order of --help. */
static const struct command *const commands[] = {
    &run_command,    &status_command,  &explain_command, &history_command, &top_command,
    &set_command,    &queue_command,   &suspend_command, &resume_command,  &kill_command,
    &limits_command, &devices_command, &doctor_command,  &metrics_command, &cdi_command,
    &bake_command,   &prepare_command, &keep_command,    &pod_command,     NULL,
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

/* A slip of the fingers, as opposed to another word: "stop" does not mean top. */
static bool is_typo_of(const char *word, const char *name)
{
    size_t length = strlen(word);
    bool has_same_letters =
        length == strlen(name) && strspn(word, name) == length && strspn(name, word) == length;
    return *word == *name && (has_same_letters || (length >= 3 && str_starts_with(name, word)) ||
                              str_distance(word, name) <= (length >= 6 ? 2U : 1U));
}

static int run_subcommand(int argc, char **argv)
{
    const char *hint = argv[0][0] == '-' ? "to put a subcommand such as run first" : NULL;
    for (const struct command *const *command = commands; *command; command++) {
        if (strcmp(argv[0], (*command)->name) == 0) {
            cli_init(argc, argv);
            return (*command)->main(*command, argc, argv);
        }
        if (!hint && !(*command)->is_unlisted && is_typo_of(argv[0], (*command)->name))
            hint = (*command)->name;
    }
    if (hint)
        log_msg("\"%s\" is not a subcommand; did you mean %s? See gpuquota --help", argv[0], hint);
    else
        log_msg("\"%s\" is not a subcommand; gpuquota --help lists them", argv[0]);
    return EXIT_USAGE;
}

/* Otherwise a file that we open would take a closed stream's number, and receive that stream's text. The
 * placeholder fails every read and write, and a command that we start finds the descriptor closed. */
static void occupy_closed_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/", O_PATH | O_CLOEXEC);
}

int main(int argc, char **argv)
{
    int status = 0;
    occupy_closed_streams();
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
