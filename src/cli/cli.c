#include "cli/cli.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "config/env.h"
#include "nvidia/rm_ioctl.h"
#include "quota/paths.h"
#include "util/bypass.h"

static uintptr_t page_size;

static void map_zeros(int number, siginfo_t *info, void *unused)
{
    (void)unused;
    int saved_errno = errno;
    char *page = (char *)info->si_addr - (uintptr_t)info->si_addr % page_size;
    if (info->si_code != BUS_ADRERR || mmap(page, page_size, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved_errno;
}

/* Any process of a quota can truncate its ledger, and touching a mapping beyond the end of its file raises
 * SIGBUS. The handler maps zeros there. The library cannot do the same, because it handles no signal. */
static void handle_sigbus(void)
{
    page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    struct sigaction inherited;
    sigaction(SIGBUS, NULL, &inherited);
    if (inherited.sa_handler != SIG_IGN) /* `run` passes that on to its command */
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = map_zeros, .sa_flags = SA_SIGINFO}, NULL);
}

static char *arguments_end; /* the strings lie one after another, from program_invocation_name */

void set_process_title(const char *name, char *const *words)
{
    char title[4096];
    str_copy(title, sizeof title, name);
    for (; *words; words++)
        str_append(title, sizeof title, " %s", *words);
    size_t size = (size_t)(arguments_end - program_invocation_name);
    memset(program_invocation_name, 0, size);
    str_copy(program_invocation_name, size, title);
    prctl(PR_SET_NAME, name);
}

void cli_init(int argc, char **argv)
{
    arguments_end = strchr(argv[argc - 1], '\0') + 1;
    /* Inside a quota, the CLI still needs the driver's real answers. */
    bool is_preloaded = ioctl(-1, BYPASS_REQUEST, NULL) == 0;
    next_ioctl = ioctl;
    handle_sigbus();
    context_init(is_preloaded);
    quota_labels_use_name_service();
    environment_warn_of_unknown();
}

const char *other_users_hint(void)
{
    return geteuid() == 0 && !ctx->lookup.has_user ? "; for another user's of that name, add --user" : "";
}

bool config_is_valid(void)
{
    const struct effective_config *config = &ctx->config;
    if (!config->file_is_valid)
        log_msg("%s", config->file_error.text);
    else if (!config->environment_is_valid)
        log_msg("%s", config->environment_error.text);
    return config->file_is_valid && config->environment_is_valid;
}
