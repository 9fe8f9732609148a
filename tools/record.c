/* A preload that writes a program's NVIDIA driver requests to the file named by GPUTRACE_FILE.
 * One line per request: pid, descriptor, request, result, then the argument and its parameter block,
 * each before and after the call, in hex without trailing zeros. docs/testing.md has the format. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
    KEPT_BYTES = 2304, /* of each block; enough for the largest one that the product reads in full */
    ESCAPE_CONTROL = 0x2A,
    ESCAPE_ALLOC = 0x2B,
};

struct block {
    const unsigned char *live;
    size_t size;
    unsigned char before[KEPT_BYTES];
};

static void remember(struct block *block, const void *live, size_t size)
{
    block->live = live;
    block->size = !live ? 0 : size < KEPT_BYTES ? size : KEPT_BYTES;
    if (live)
        memcpy(block->before, live, block->size);
}

static uint32_t word(const void *base, size_t offset)
{
    uint32_t value;
    memcpy(&value, (const char *)base + offset, sizeof value);
    return value;
}

/* An allocation's block has the length that its class implies; the request need not state it. */
static size_t alloc_parameter_size(uint32_t class_id)
{
    switch (class_id) {
    case 0x3E:
    case 0x40:
        return 120;
    case 0x80:
        return 56;
    case 0xC637:
        return 16;
    default:
        return 0;
    }
}

static void remember_parameters(struct block *block, unsigned long request, const void *argument)
{
    void *parameters = NULL;
    size_t size = 0;
    if (_IOC_SIZE(request) >= 32 &&
        (_IOC_NR(request) == ESCAPE_CONTROL || _IOC_NR(request) == ESCAPE_ALLOC)) {
        memcpy(&parameters, (const char *)argument + 16, sizeof parameters);
        size = _IOC_NR(request) == ESCAPE_CONTROL ? word(argument, 24)
                                                  : alloc_parameter_size(word(argument, 12));
    }
    remember(block, parameters, size);
}

static char *append_hex(char *end, const unsigned char *bytes, size_t size)
{
    while (size > 0 && bytes[size - 1] == 0)
        size--;
    *end++ = ' ';
    if (size == 0)
        *end++ = '-';
    for (size_t i = 0; i < size; i++)
        end += sprintf(end, "%02x", bytes[i]);
    return end;
}

/* Opened for each line, so that the recorder keeps no descriptor that the program could trip over. */
static void write_line(const char *path, const char *line, size_t length)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (fd < 0 || write(fd, line, length) != (ssize_t)length)
        fprintf(stderr, "gputrace: cannot write %s: %s\n", path, strerror(errno));
    if (fd >= 0)
        close(fd);
}

__attribute__((visibility("default"))) int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

    static __typeof__(ioctl) *next;
    if (!next)
        next = (__typeof__(ioctl) *)dlsym(RTLD_NEXT, "ioctl");
    const char *path = getenv("GPUTRACE_FILE");
    if (!path || !argument || _IOC_TYPE(request) != 'F')
        return next(fd, request, argument);

    struct block blocks[2];
    remember(&blocks[0], argument, _IOC_SIZE(request));
    remember_parameters(&blocks[1], request, argument);
    int result = next(fd, request, argument);
    int saved_errno = errno;

    char line[8 * KEPT_BYTES + 128];
    char *end = line + sprintf(line, "%d %d %08x %d", (int)getpid(), fd, (unsigned)request, result);
    for (int i = 0; i < 2; i++) {
        end = append_hex(end, blocks[i].before, blocks[i].size);
        end = append_hex(end, blocks[i].live, blocks[i].size);
    }
    *end++ = '\n';
    write_line(path, line, (size_t)(end - line));
    errno = saved_errno;
    return result;
}
