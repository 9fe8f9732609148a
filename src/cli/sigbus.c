#include "cli/sigbus.h"

#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

static uintptr_t page_size;

static void put_zeros_there(int number, siginfo_t *info, void *context)
{
    (void)context;
    int saved_errno = errno;
    char *page = (char *)info->si_addr - (uintptr_t)info->si_addr % page_size;
    if (info->si_code != BUS_ADRERR || mmap(page, page_size, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved_errno;
}

void sigbus_map_zeros(void)
{
    page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    struct sigaction inherited;
    sigaction(SIGBUS, NULL, &inherited);
    if (inherited.sa_handler != SIG_IGN) /* `run` hands that on to its command */
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = put_zeros_there, .sa_flags = SA_SIGINFO}, NULL);
}
