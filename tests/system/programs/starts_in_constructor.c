/* For loader_race.c: a library that starts NVML while the dynamic loader's lock is held. */
#include <stdlib.h>

int nvmlInit_v2(void);
void constructor_pause(void);

__attribute__((constructor)) static void start(void)
{
    constructor_pause();
    if (nvmlInit_v2() != 0)
        abort();
}
