#include "cli/run/preflight.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "config/env.h"
#include "util/str.h"

#define LIBRARY "libgpuquota.so"

enum {
    INTERPRETERS_MAX = 4
};

bool find_library(char path[PATH_MAX], struct error *error)
{
    static const char *const directories[] = {".", "../lib/gpuquota", "../lib", "../libexec/gpuquota"};
    char directory[PATH_MAX], candidate[PATH_MAX];
    if (!realpath("/proc/self/exe", directory))
        return fail(error, "cannot find " LIBRARY " without /proc/self/exe: %s", strerror(errno));
    *strrchr(directory, '/') = '\0';
    for (size_t i = 0; i < COUNT_OF(directories); i++)
        if (str_format(candidate, sizeof candidate, "%s/%s/" LIBRARY, directory, directories[i]) &&
            realpath(candidate, path))
            return true;
    return fail(error,
                "cannot find " LIBRARY " in %s or in ../lib/gpuquota; put it beside the gpuquota program",
                directory);
}

static bool read_segment(int fd, const Elf64_Ehdr *header, unsigned number, Elf64_Phdr *segment)
{
    return number < header->e_phnum &&
           pread(fd, segment, sizeof *segment, (off_t)(header->e_phoff + number * sizeof *segment)) ==
               sizeof *segment;
}

/* The dynamic linker would map the missing part, and die of SIGBUS on touching it. */
static bool is_truncated(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    struct stat status;
    bool is_elf = read(fd, &header, sizeof header) == sizeof header &&
                  memcmp(&header, ELFMAG, SELFMAG) == 0 && fstat(fd, &status) == 0;
    bool is_short = false;
    for (unsigned i = 0; is_elf && read_segment(fd, &header, i, &segment); i++)
        is_short |= segment.p_offset + segment.p_filesz > (uint64_t)status.st_size;
    close(fd);
    return is_short;
}

bool library_loads(const char *path, struct error *error)
{
    const char *cause = "it is damaged (cut short)";
    if (!is_truncated(path)) {
        void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        cause = !library                               ? dlerror()
                : !dlsym(library, "cuMemAllocManaged") ? "it is not gpuquota's library"
                                                       : NULL;
    }
    return !cause || fail(error, "the library %s does not load: %s; reinstall it", path, cause);
}

static bool find_on_path(const char *command, char path[PATH_MAX])
{
    if (strchr(command, '/'))
        return str_copy(path, PATH_MAX, command);
    const char *entry = environment_get("PATH");
    for (entry = entry ? entry : "/bin:/usr/bin";; entry++) {
        int length = (int)strcspn(entry, ":");
        struct stat status;
        str_format(path, PATH_MAX, "%.*s%s%s", length, entry, length ? "/" : "", command);
        if (access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
            return true;
        if (!*(entry += length))
            return false;
    }
}

static bool has_interpreter(int fd, const Elf64_Ehdr *header)
{
    Elf64_Phdr segment;
    for (unsigned i = 0; read_segment(fd, header, i, &segment); i++)
        if (segment.p_type == PT_INTERP)
            return true;
    return false;
}

/* Why the program cannot load the library, or NULL. For a script, the path becomes its interpreter's. */
static const char *find_obstacle(char path[PATH_MAX], bool *is_script)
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
    if ((*is_script = str_starts_with(start.text, "#!"))) {
        const char *interpreter = start.text + 2 + strspn(start.text + 2, " \t");
        str_format(path, PATH_MAX, "%.*s", (int)strcspn(interpreter, " \t\n"), interpreter);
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
    for (int depth = 0; is_script && depth < INTERPRETERS_MAX; depth++) {
        is_script = false;
        const char *obstacle = find_obstacle(path, &is_script);
        if (obstacle)
            log_msg("warning: %s %s and cannot be limited%s", path, obstacle,
                    strstr(obstacle, "LD_PRELOAD") ? "" : " itself; the programs that it starts can be");
    }
}

void warn_if_missing(const char *command)
{
    char path[PATH_MAX];
    if (!find_on_path(command, path) || access(path, X_OK) != 0)
        log_msg("warning: there is no executable %s now, so the job will fail when its turn comes", command);
}
