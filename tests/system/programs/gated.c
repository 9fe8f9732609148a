/* Links libcuda, as a program or as a plugin. It waits until it has been suspended, and then synchronises,
 * which crashes unless the call passes the gate: once for each way to find that function. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuStreamQuery(void *stream);
int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags);
int cuCheckpointProcessGetState(int pid, int *state);

enum {
    CHECKPOINTED = 2
};

typedef int query(void *stream);
static query *volatile in_table = cuStreamQuery;

static int call_directly(void *stream)
{
    return cuStreamQuery(stream);
}

static int when_suspended(query *function)
{
    for (int state = 0; cuCheckpointProcessGetState(getpid(), &state) == 0 && state != CHECKPOINTED;)
        usleep(1000);
    return function(NULL);
}

/* The name is the one that load_plugin looks for. */
__attribute__((visibility("default"))) int take_memory(void);
int take_memory(void)
{
    void *context, *by_address, *by_next = dlsym(RTLD_NEXT, "cuStreamQuery");
    void *by_handle = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamQuery");
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuGetProcAddress("cuStreamQuery", &by_address, 11070, 0))
        return 1;
    printf("call %d", when_suspended(call_directly));
    printf(", table %d", when_suspended(in_table));
    printf(", dlsym %d", when_suspended(by_handle));
    printf(", next %d", when_suspended(by_next));
    printf(", proc address %d\n", when_suspended(by_address));
    fflush(stdout);
    return 0;
}

int main(void)
{
    return take_memory();
}
