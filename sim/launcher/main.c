/* gpuquota-sim: makes or joins a simulated machine, and runs a command on it or prints its state. */
#include "options.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define PRELOAD_NAME "libgpusim.so"

static void set_joined(const char *name, const char *first, const char *second)
{
    char *value;
    bool both = first && *first && second && *second;
    if (asprintf(&value, "%s%s%s", first ? first : "", both ? ":" : "", second ? second : "") < 0 ||
        setenv(name, value, 1) != 0)
        fail("cannot set %s: %s", name, strerror(errno));
    free(value);
}

/* LD_PRELOAD comes before /etc/ld.so.preload, so naming the simulator in both would lift it over the rest. */
static bool is_preloaded_already(void)
{
    char list[4096] = "";
    FILE *file = fopen("/etc/ld.so.preload", "re");
    if (file) {
        list[fread(list, 1, sizeof list - 1, file)] = '\0';
        fclose(file);
    }
    const char *variable = getenv("LD_PRELOAD");
    return strstr(list, PRELOAD_NAME) || (variable && strstr(variable, PRELOAD_NAME));
}

static void offer_libraries(void)
{
    char own[PATH_MAX], libraries[PATH_MAX + 8], preload[PATH_MAX + 32];
    if (!realpath("/proc/self/exe", own))
        fail("cannot find its own folder through /proc/self/exe: %s", strerror(errno));
    snprintf(libraries, sizeof libraries, "%.*s/sim", (int)(strrchr(own, '/') - own), own);
    snprintf(preload, sizeof preload, "%s/" PRELOAD_NAME, libraries);
    if (access(preload, R_OK) != 0)
        fail("cannot read %s: %s", preload, strerror(errno));
    if (strpbrk(preload, " :"))
        fail("cannot preload %s: its path has a space or a colon", preload);
    if (!is_preloaded_already())
        set_joined("LD_PRELOAD", getenv("LD_PRELOAD"), preload);
    set_joined("LD_LIBRARY_PATH", libraries, getenv("LD_LIBRARY_PATH"));
}

static void make_temporary(const struct hardware *hardware, char *folder)
{
    const char *parent = getenv("TMPDIR");
    char name[PATH_MAX];
    parent = parent && *parent ? parent : "/tmp";
    snprintf(name, sizeof name, "%s/gpusim.XXXXXX", parent);
    if (!mkdtemp(name) || !realpath(name, folder) || chmod(folder, 0755) != 0 ||
        gpusim_create(folder, hardware) != 0)
        fail("cannot make a machine in %s (set TMPDIR to change that): %s", parent, strerror(errno));
}

static void make_or_join(const struct options *options, char *folder)
{
    if (mkdir(options->folder, 0755) != 0 && errno != EEXIST)
        fail("--dir: cannot make %s: %s", options->folder, strerror(errno));
    int lock = realpath(options->folder, folder) ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (lock < 0 || flock(lock, LOCK_EX) != 0)
        fail("--dir: cannot use %s: %s", options->folder, strerror(errno));
    bool joining = faccessat(lock, "state", F_OK, 0) == 0;
    if (!joining && gpusim_create(folder, &options->hardware) != 0)
        fail("--dir: cannot make a machine in %s: %s", folder, strerror(errno));
    close(lock);
}

static void enter(const struct options *options, const char *folder)
{
    const struct hardware *hardware = folder ? gpusim_join(folder) : NULL;
    if (!folder)
        fail("not inside a simulated machine; name one with --dir");
    if (!hardware)
        fail("%s holds no machine made by this build of the simulator", folder);
    if (options->describes_hardware &&
        memcmp((const char *)hardware, (const char *)&options->hardware, sizeof *hardware) != 0)
        fail("the machine in %s is not the one described; to join it, leave out the options that describe it",
             folder);
    if (options->sets_failures)
        gpusim_fail_next(options->failures);
    if (options->reset_peak)
        gpusim_reset_peaks();
    if (options->prints_state && !gpusim_print_state(stdout))
        fail("cannot print the state: %s", strerror(errno));
}

static __attribute__((noreturn)) void become(char **command)
{
    execvp(command[0], command);
    int error = errno;
    fprintf(stderr, "gpuquota-sim: cannot run %s: %s\n", command[0], strerror(error));
    _exit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

/* Returns the command's wait status. Signals from a terminal reach the command by themselves. */
static int supervise(char **command)
{
    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals, before;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(watched); i++)
        sigaddset(&signals, watched[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t child = fork();
    if (child < 0)
        fail("cannot fork: %s", strerror(errno));
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &before, NULL);
        become(command);
    }
    for (;;) {
        siginfo_t info;
        int number = sigwaitinfo(&signals, &info), status;
        if (number > 0 && number != SIGCHLD && info.si_code != SI_KERNEL)
            kill(child, number);
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == child)
                return status;
    }
}

static bool has_descendants(void)
{
    pid_t ended;
    while ((ended = waitpid(-1, NULL, WNOHANG)) > 0)
        continue;
    return ended == 0;
}

int main(int argc, char **argv)
{
    struct options options = parse_options(argc, argv);
    char folder[PATH_MAX];
    if (options.command)
        offer_libraries();
    if (options.folder)
        make_or_join(&options, folder);
    else if (options.command)
        make_temporary(&options.hardware, folder);
    enter(&options, options.folder || options.command ? folder : getenv("GPUSIM_DIR"));
    if (!options.command)
        return EXIT_SUCCESS;
    set_joined("GPUSIM_DIR", folder, NULL);
    if (options.folder)
        become(options.command);
    int status = supervise(options.command);
    /* Daemons that the command left behind keep the machine. */
    if (!has_descendants())
        gpusim_destroy(folder, &options.hardware);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}
