#include "cli/preflight.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/text.h"
#include "config/environment.h"

#define LIBRARY "libgpuquota.so"

enum {
    MOST_INTERPRETERS = 4
};

bool find_library(char path[PATH_MAX], struct error *error)
{
    static const char *const places[] = {".", "../lib/gpuquota", "../lib"};
    char directory[PATH_MAX], candidate[PATH_MAX];
    if (!realpath("/proc/self/exe", directory))
        return fail(error, "cannot find " LIBRARY " without /proc/self/exe: %s", strerror(errno));
    *strrchr(directory, '/') = '\0';
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (text_format(candidate, sizeof candidate, "%s/%s/" LIBRARY, directory, places[i]) &&
            realpath(candidate, path))
            return true;
    return fail(error,
                "cannot find " LIBRARY " in %s or in ../lib/gpuquota; put it beside the gpuquota program",
                directory);
}

_Noreturn static void try_loading(const char *path, int report)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const char *verdict = !library                               ? dlerror()
                          : !dlsym(library, "cuMemAllocManaged") ? "it is not gpuquota's library"
                                                                 : "ok";
    _exit(write(report, verdict, strlen(verdict)) < 0);
}

bool library_loads(const char *path, struct error *error)
{
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return fail(error, "cannot start a process: %s", strerror(errno));
    if (child == 0)
        try_loading(path, ends[1]);
    close(ends[1]);
    char verdict[512] = "";
    ssize_t length = read(ends[0], verdict, sizeof verdict - 1);
    close(ends[0]);
    waitpid(child, NULL, 0);
    return strcmp(verdict, "ok") == 0 || fail(error, "the library %s does not load: %s; reinstall it", path,
                                              length > 0 ? verdict : "it is damaged");
}

static bool find_on_path(const char *command, char path[PATH_MAX])
{
    if (strchr(command, '/'))
        return text_copy(path, PATH_MAX, command);
    const char *entry = environment_get("PATH");
    for (entry = entry ? entry : "/bin:/usr/bin";; entry++) {
        int length = (int)strcspn(entry, ":");
        struct stat status;
        text_format(path, PATH_MAX, "%.*s%s%s", length, entry, length ? "/" : "", command);
        if (access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
            return true;
        if (!*(entry += length))
            return false;
    }
}

static bool has_interpreter(int fd, const Elf64_Ehdr *header)
{
    Elf64_Phdr segment;
    for (unsigned i = 0; i < header->e_phnum; i++)
        if (pread(fd, &segment, sizeof segment, (off_t)(header->e_phoff + i * sizeof segment)) ==
                sizeof segment &&
            segment.p_type == PT_INTERP)
            return true;
    return false;
}

/* The obstacle, or NULL. For a script, the path becomes its interpreter's. */
static const char *examine(char path[PATH_MAX], bool *is_script)
{
    union {
        Elf64_Ehdr header;
        char text[256];
    } start = {.text = ""};
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return NULL;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool is_elf =
        fd >= 0 && read(fd, &start, sizeof start - 1) > 0 && memcmp(start.text, ELFMAG, SELFMAG) == 0;
    bool is_64_bit = is_elf && start.header.e_ident[EI_CLASS] == ELFCLASS64;
    bool is_static = is_64_bit && !has_interpreter(fd, &start.header);
    if (fd >= 0)
        close(fd);
    if ((*is_script = text_starts_with(start.text, "#!"))) {
        const char *interpreter = start.text + 2 + strspn(start.text + 2, " \t");
        text_format(path, PATH_MAX, "%.*s", (int)strcspn(interpreter, " \t\n"), interpreter);
        return NULL;
    }
    if (status.st_mode & (S_ISUID | S_ISGID))
        return "is setuid or setgid, so whenever that raises its rights it ignores LD_PRELOAD";
    if (geteuid() != 0 && getxattr(path, "security.capability", NULL, 0) > 0)
        return "has file capabilities, so it ignores LD_PRELOAD";
    if (is_static && !strstr(path, "/ld-"))
        return "is statically linked, so it loads no library";
    return is_elf && !is_64_bit ? "is a 32-bit program, so it cannot load the library" : NULL;
}

void warn_if_unlimitable(const char *command)
{
    char path[PATH_MAX];
    bool is_script = find_on_path(command, path);
    for (int depth = 0; is_script && depth < MOST_INTERPRETERS; depth++) {
        is_script = false;
        const char *obstacle = examine(path, &is_script);
        if (obstacle)
            say("warning: %s %s and cannot be limited", path, obstacle);
    }
}
