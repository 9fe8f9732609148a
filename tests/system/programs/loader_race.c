/* loader_race LIBRARY: one thread opens the library, whose constructor calls constructor_pause() and then
 * starts NVML. Meanwhile the main thread starts CUDA. Prints CUDA's total in MiB. */
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuDeviceTotalMem_v2(size_t *total, int device);
void constructor_pause(void);

static sem_t is_in_constructor;
static atomic_bool main_is_starting, main_has_started;

static int main_thread_sleeps(void)
{
    char text[512] = "";
    FILE *stat = fopen("/proc/self/stat", "re");
    if (stat && fgets(text, sizeof text, stat))
        fclose(stat);
    return strstr(text, ") S ") != NULL;
}

/* Holds the loader's lock until the main thread waits for it. */
__attribute__((visibility("default"))) void constructor_pause(void)
{
    sem_post(&is_in_constructor);
    while (!main_has_started && !(main_is_starting && main_thread_sleeps()))
        usleep(1000);
}

static void *open_library(void *path)
{
    return dlopen(path, RTLD_NOW);
}

int main(int argc, char **argv)
{
    pthread_t thread;
    void *library = NULL;
    size_t total = 0;
    if (argc != 2 || sem_init(&is_in_constructor, 0, 0) ||
        pthread_create(&thread, NULL, open_library, argv[1]))
        return 2;
    sem_wait(&is_in_constructor);
    main_is_starting = 1;
    int status = cuInit(0);
    main_has_started = 1;
    pthread_join(thread, &library);
    if (status || !library || cuDeviceTotalMem_v2(&total, 0))
        return 1;
    printf("%zu\n", total >> 20);
    return 0;
}
