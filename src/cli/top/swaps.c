#include "cli/top/swaps.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/top/actions.h"
#include "node/proc.h"

enum {
    SWAPS_MAX = 32
};

static struct {
    pid_t pid;
    int output;
} swaps[SWAPS_MAX];
static size_t swap_count;

bool swap_is_resume(const struct row *row)
{
    return row->state == ROW_SUSPENDED;
}

bool swap_is_possible(const struct row *row, char *message, size_t size)
{
    struct short_text user = user_text(row->user);
    const char *verb = swap_is_resume(row) ? "resume" : "suspend";
    if (row->kind != ROW_QUOTA)
        str_copy(message, size,
                 row->kind == ROW_PROCESS
                     ? "A quota is suspended as a whole; select the one above this process."
                 : row->kind == ROW_WAITER ? "A job that has not started cannot be suspended."
                                           : "Only a process in a quota can be suspended.");
    else if (row->state == ROW_ENDED)
        str_format(message, size, "The quota %s has ended.", row->name);
    else if (row->user == UNKNOWN_USER)
        str_format(message, size, "The quota %s has every user's jobs; select one of them.", row->name);
    else if (geteuid() != 0 && row->user != geteuid())
        str_format(message, size, "Only %s and root can %s the quota %s.", user.text, verb, row->name);
    else if (!row->pid && !row->ledger)
        str_format(message, size, "Cannot %s the quota %s: it is not visible from here.", verb, row->name);
    else if (swap_count == SWAPS_MAX)
        str_copy(message, size, "Too many suspends and resumes are under way.");
    else
        return str_format(message, size,
                          swap_is_resume(row) ? "Resume the quota %s of %s?"
                                              : "Suspend the quota %s of %s, until it is resumed?",
                          row->name, user.text);
    return false;
}

void swap_start(const struct row *row, bool is_resume, char *message, size_t size)
{
    const char *verb = is_resume ? "resume" : "suspend";
    int output = action_spawn(verb, NULL, row, &swaps[swap_count].pid);
    if (output < 0) {
        str_format(message, size, "Cannot run gpuquota %s: %s", verb, errno_text(errno));
        return;
    }
    fcntl(output, F_SETFL, O_NONBLOCK);
    swaps[swap_count++].output = output;
    str_format(message, size, "%s the quota %s.", is_resume ? "Resuming" : "Suspending", row->name);
}

bool swaps_report(char *message, size_t size)
{
    for (size_t i = swap_count; i-- > 0;) {
        ssize_t length = read(swaps[i].output, message, size - 1);
        if (length > 0) {
            message[length] = '\0';
            return true;
        }
        if (length == 0 && waitpid(swaps[i].pid, NULL, WNOHANG) != 0) {
            close(swaps[i].output);
            swaps[i] = swaps[--swap_count];
        }
    }
    return false;
}

bool swaps_are_running(void)
{
    return swap_count > 0;
}
