#include "machine.h"
#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAGIC (UINT64_C(0x67707573696d0000) + sizeof(struct machine))
/* A node's file is sparse and this long plus the node's number, which rules other files out at no cost. */
enum {
    NODE_SIZE_BASE = 0x4E5600,
    NAME_BYTES = 32,
    FOLDER_BYTES = PATH_MAX - 2 * NAME_BYTES
};

struct machine *_Atomic machine;
static char own_folder[FOLDER_BYTES];
static uint32_t visible_gpus = UINT32_MAX;
static atomic_bool environment_read;

static uint32_t parse_minors(const char *list)
{
    uint32_t minors = 0;
    for (char *end = NULL;; list = end + 1) {
        unsigned long minor = strtoul(list, &end, 10);
        if (end != list && minor < MAX_GPUS)
            minors |= 1U << minor;
        if (*end != ',')
            return minors;
    }
}

/* Also called on demand, since another library's constructor may come first. */
__attribute__((constructor)) static void read_environment(void)
{
    if (environment_read)
        return;
    const char *folder = getenv("GPUSIM_DIR");
    const char *visible = getenv("GPUSIM_VISIBLE");
    if (!folder || strlen(folder) >= sizeof own_folder)
        return;
    memcpy(own_folder, folder, strlen(folder) + 1);
    if (visible)
        visible_gpus = parse_minors(visible);
    environment_read = true;
}

static const char *path_in(const char *folder, const char *name, char *path)
{
    snprintf(path, PATH_MAX, "%.*s/%.*s", FOLDER_BYTES, folder, NAME_BYTES, name);
    return path;
}

static int open_in(const char *folder, const char *name, int flags)
{
    char path[PATH_MAX];
    return (int)syscall(SYS_openat, AT_FDCWD, path_in(folder, name, path), flags, 0666);
}

void close_file(int fd)
{
    syscall(SYS_close, fd);
}

/* On x86-64 and aarch64 the kernel's struct stat is libc's. */
static int stat_path(const char *path, struct stat *status)
{
    return (int)syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
}

static const char *node_name(int node, char name[NAME_BYTES])
{
    if (node == NODE_CONTROL || node == NODE_UVM)
        return node == NODE_CONTROL ? "nvidiactl" : "nvidia-uvm";
    snprintf(name, NAME_BYTES, "nvidia%d", node);
    return name;
}

int open_node(int node, int flags)
{
    char name[NAME_BYTES];
    return open_in(own_folder, node_name(node, name), flags);
}

int open_process_file(void)
{
    return open_in(own_folder, "processes", O_RDWR | O_CLOEXEC);
}

bool gpu_is_visible(uint32_t gpu)
{
    return gpu < MAX_GPUS && (visible_gpus >> gpu & 1);
}

uint32_t own_pid_namespace(void)
{
    struct stat status;
    return stat_path("/proc/self/ns/pid", &status) == 0 ? (uint32_t)status.st_ino : 0;
}

uint64_t gpusim_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static size_t state_size(void)
{
    return sizeof(struct machine) + store_size();
}

static void attach(void)
{
    read_environment();
    int fd = own_folder[0] ? open_in(own_folder, "state", O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    struct machine *mapped = MAP_FAILED;
    if (lseek(fd, 0, SEEK_END) == (off_t)state_size())
        mapped = mmap(NULL, state_size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close_file(fd);
    if (mapped == MAP_FAILED)
        return;
    /* Read-ahead would fill the page cache with the holes of this sparse file. */
    madvise(mapped, state_size(), MADV_RANDOM);
    madvise(mapped, state_size(), MADV_DONTDUMP);
    struct machine *none = NULL;
    if (mapped->magic != MAGIC || !atomic_compare_exchange_strong(&machine, &none, mapped))
        munmap(mapped, state_size());
}

const struct hardware *gpusim_hardware(void)
{
    if (!machine)
        attach();
    return machine ? &machine->hardware : NULL;
}

const struct hardware *gpusim_join(const char *folder)
{
    snprintf(own_folder, sizeof own_folder, "%s", folder);
    environment_read = true;
    return gpusim_hardware();
}

static const char *substitute_name(const char *path)
{
    if (strcmp(path, "/proc/driver/nvidia/version") == 0)
        return "proc-version";
    if (strcmp(path, "/sys/module/nvidia/version") == 0)
        return "module-version";
    if (strncmp(path, "/dev/nvidia", strlen("/dev/nvidia")) != 0)
        return NULL;
    const char *suffix = path + strlen("/dev/nvidia");
    read_environment();
    if (*suffix >= '0' && *suffix <= '9' && !gpu_is_visible(strtoul(suffix, NULL, 10)))
        return "absent";
    return path + strlen("/dev/");
}

const char *gpusim_redirect(const char *path, char *buffer)
{
    const char *name = path ? substitute_name(path) : NULL;
    if (!name)
        return path;
    read_environment();
    return own_folder[0] ? path_in(own_folder, name, buffer) : path;
}

int gpusim_node_of(const struct stat *status)
{
    off_t node = status->st_size - NODE_SIZE_BASE;
    if (!S_ISREG(status->st_mode) || node < 0 || node > NODE_CONTROL || !gpusim_hardware())
        return NODE_NONE;
    static _Atomic uint64_t known_files[NODE_CONTROL + 1];
    uint64_t file = (uint64_t)status->st_dev << 40 ^ status->st_ino;
    if (!known_files[node]) {
        char name[NAME_BYTES], path[PATH_MAX];
        struct stat own;
        if (stat_path(path_in(own_folder, node_name((int)node, name), path), &own) == 0)
            known_files[node] = (uint64_t)own.st_dev << 40 ^ own.st_ino;
    }
    return known_files[node] == file ? (int)node : NODE_NONE;
}

int gpusim_node_of_fd(int fd)
{
    struct stat status;
    int saved = errno;
    int node = syscall(SYS_fstat, fd, &status) == 0 ? gpusim_node_of(&status) : NODE_NONE;
    errno = saved;
    return node;
}

void gpusim_uuid(uint32_t gpu, uint32_t instance, uint8_t uuid[UUID_BYTES])
{
    for (int i = 0; i < UUID_BYTES; i++)
        uuid[i] = card_of(gpu)->uuid[i] ^ (uint8_t)(instance * 0x1D);
}

void gpusim_uuid_text(uint32_t gpu, uint32_t instance, char text[UUID_TEXT_BYTES])
{
    uint8_t uuid[UUID_BYTES];
    gpusim_uuid(gpu, instance, uuid);
    int length = snprintf(text, UUID_TEXT_BYTES, "%s", instance ? "MIG" : "GPU");
    for (int i = 0; i < UUID_BYTES; i++) {
        bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        length +=
            snprintf(text + length, UUID_TEXT_BYTES - length, "%s%02x", starts_group ? "-" : "", uuid[i]);
    }
}

/* Every user may use the machine, as with the real device nodes. */
static bool make_file(const char *folder, const char *name, const void *content, size_t length, size_t size)
{
    int fd = open_in(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool made = fchmod(fd, 0666) == 0 && write(fd, content, length) == (ssize_t)length &&
                ftruncate(fd, (off_t)size) == 0;
    close_file(fd);
    return made;
}

static bool make_node(const char *folder, int node)
{
    char name[NAME_BYTES];
    return make_file(folder, node_name(node, name), "", 0, NODE_SIZE_BASE + node);
}

static bool make_version_files(const char *folder, const char *driver)
{
    char text[256];
    int length = snprintf(text, sizeof text,
                          "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  %s  Release Build  "
                          "(simulated)  Thu Jan  1 00:00:00 UTC 1970\nGCC version:  gcc version 12.2.0\n",
                          driver);
    if (!make_file(folder, "proc-version", text, length, length))
        return false;
    length = snprintf(text, sizeof text, "%s\n", driver);
    return make_file(folder, "module-version", text, length, length);
}

int gpusim_create(const char *folder, const struct hardware *hardware)
{
    bool made = make_node(folder, NODE_CONTROL) && make_node(folder, NODE_UVM) &&
                make_file(folder, "processes", "", 0, 0) && make_version_files(folder, hardware->driver);
    for (uint32_t gpu = 0; made && gpu < hardware->gpu_count; gpu++)
        made = make_node(folder, (int)gpu);
    struct machine first = {.magic = MAGIC, .hardware = *hardware, .host_namespace = own_pid_namespace()};
    return made && make_file(folder, "state", &first, sizeof first, state_size()) ? 0 : -1;
}

void gpusim_destroy(const char *folder, const struct hardware *hardware)
{
    static const char *const names[] = {"state",      "processes",    "nvidiactl",
                                        "nvidia-uvm", "proc-version", "module-version"};
    char name[NAME_BYTES], path[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unlink(path_in(folder, names[i], path));
    for (uint32_t gpu = 0; gpu < hardware->gpu_count; gpu++)
        unlink(path_in(folder, node_name((int)gpu, name), path));
    rmdir(folder);
}
