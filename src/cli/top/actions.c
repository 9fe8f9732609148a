#include "cli/top/actions.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/output/text.h"
#include "node/proc.h"
#include "util/file.h"

static int spawn_self(char *const *words, int output, pid_t *child)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, there would be no status to wait for */
    int failure = posix_spawn(child, "/proc/self/exe", &files, NULL, words, environ);
    posix_spawn_file_actions_destroy(&files);
    return failure;
}

/* The quota is never given by its name, which another user's quota may have too. */
int action_spawn(const char *verb, const char *option, const struct row *row, pid_t *child)
{
    struct short_text pid = number_text(row->pid);
    const char *words[] = {"gpuquota", verb, row->ledger ? row->ledger : pid.text, option, NULL};
    int ends[2] = {-1, -1};
    int failure = pipe2(ends, O_CLOEXEC) == 0 ? spawn_self((char *const *)words, ends[1], child) : errno;
    file_close(ends[1]);
    if (!failure)
        return ends[0];
    file_close(ends[0]);
    errno = failure;
    return -1;
}

/* Copies all that the subcommand prints, and returns whether it succeeded. */
static bool run_on_quota(FILE *out, const char *verb, const char *option, const struct row *row)
{
    pid_t child = 0;
    int output = action_spawn(verb, option, row, &child), status = -1;
    if (output < 0) {
        fprintf(out, "cannot run gpuquota %s: %s\n", verb, errno_text(errno));
        return false;
    }
    char block[4096];
    for (ssize_t length; (length = read(output, block, sizeof block)) > 0;)
        fwrite(block, 1, (size_t)length, out);
    close(output);
    waitpid(child, &status, 0);
    return status == 0;
}

char *action_explain(const struct rows *rows, const struct row *row, int columns)
{
    char *page = NULL, description[512];
    size_t size;
    FILE *out = open_memstream(&page, &size);
    if (!out)
        return NULL;
    screen_describe(rows, row, description, sizeof description);
    fprintf(out, "%s\n%s\n\n", description, row->command);
    setenv("COLUMNS", number_text(columns).text, 1);
    if (row->kind == ROW_UNMETERED)
        fputs("No quota that you can read counts this process, so there is no record of its memory. "
              "gpuquota run starts a program in a quota.\n",
              out);
    else if (!row->ledger && !row->pid)
        fputs("Neither its ledger nor its processes are visible from here.\n", out);
    else
        run_on_quota(out, "explain", NULL, row);
    fclose(out);
    return page;
}

static const char *noun_of(const struct row *row)
{
    return row->kind == ROW_QUOTA ? "the quota" : row->kind == ROW_WAITER ? "the waiting job" : "process";
}

bool action_can_kill(const struct row *row, char *message, size_t size)
{
    const char *noun = noun_of(row);
    const char *extent = row->kind == ROW_QUOTA ? ", with all its processes on every GPU" : "";
    struct short_text user = user_text(row->user);
    bool can_kill = false;
    if (row->state == ROW_ENDED)
        str_format(message, size, "The quota %s has ended.", row->name);
    else if (row->kind == ROW_QUOTA && row->user == UNKNOWN_USER)
        str_format(message, size, "The quota %s has every user's jobs; select one of them.", row->name);
    else if (!row->pid && !(row->kind == ROW_QUOTA && row->ledger))
        str_format(message, size, "Cannot kill %s %s: it is not visible from here.", noun, row->name);
    else if (geteuid() != 0 && row->user != geteuid())
        str_format(message, size, "Only %s and root can kill %s %s.", user.text, noun, row->name);
    else
        can_kill = true;
    if (can_kill && strcmp(row->name, user.text) == 0)
        str_format(message, size, "Kill %s %s%s?", noun, row->name, extent);
    else if (can_kill)
        str_format(message, size, "Kill %s %s of %s%s?", noun, row->name, user.text, extent);
    return can_kill;
}

static bool kill_quota(const struct row *row, int signal, char *message, size_t size)
{
    char option[32];
    str_format(option, sizeof option, "--signal=%d", signal);
    memset(message, 0, size);
    FILE *out = fmemopen(message, size - 1, "w");
    if (!out) {
        str_copy(message, size, "No memory to run gpuquota kill.");
        return false;
    }
    bool is_sent = run_on_quota(out, "kill", option, row);
    fclose(out);
    return is_sent;
}

/* A stopped process acts on a request to end only once it is continued. */
static bool kill_process(const struct row *row, int signal, char *message, size_t size)
{
    if (kill(row->pid, signal) != 0) {
        str_format(message, size, "Cannot kill process %d: %s", row->pid, errno_text(errno));
        return false;
    }
    kill(row->pid, SIGCONT);
    return true;
}

void action_kill(const struct row *row, int signal, char *message, size_t size)
{
    if ((row->kind == ROW_QUOTA ? kill_quota : kill_process)(row, signal, message, size))
        str_format(message, size, "Sent %s to %s %s.",
                   signal == SIGKILL  ? "KILL"
                   : signal == SIGINT ? "INT"
                                      : "TERM",
                   noun_of(row), row->name);
}
