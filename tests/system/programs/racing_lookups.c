/* Loads a plugin with RTLD_DEEPBIND, and looks its function up from several threads at once. A thread that
 * makes a page writable is delayed, each for a different time, so that another can make it read-only first.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

static long (*next_syscall)(long, ...);
static atomic_uint delays;
static pthread_barrier_t start;

EXPORT long syscall(long number, ...)
{
    long words[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(list, long);
    va_end(list);
    if (!next_syscall)
        next_syscall = dlsym(RTLD_NEXT, "syscall");
    long result = next_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
    if (number == SYS_mprotect && words[2] & PROT_WRITE)
        usleep(5000 * (1 + delays++ % 4));
    return result;
}

EXPORT int mprotect(void *address, size_t size, int protection)
{
    return (int)syscall(SYS_mprotect, address, size, (long)protection);
}

static void *look_up(void *plugin)
{
    pthread_barrier_wait(&start);
    return dlsym(plugin, "take_memory");
}

int main(int argc, char **argv)
{
    pthread_t threads[4];
    void *function = NULL;
    syscall(SYS_getpid);
    void *plugin = dlopen(argv[argc - 1], RTLD_NOW | RTLD_DEEPBIND);
    pthread_barrier_init(&start, NULL, 4);
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, look_up, plugin);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], &function);
    return delays && function ? ((int (*)(void))function)() : 1;
}
