/* A driver library whose first call, ENTRY, hangs. It writes its PID to the file that BROKEN_DRIVER_PID
 * names. Without that variable it crashes, or with BROKEN_DRIVER_EXITS it exits with 0. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((visibility("default"))) int ENTRY(void);

int ENTRY(void)
{
    if (getenv("BROKEN_DRIVER_EXITS"))
        _exit(0);
    const char *path = getenv("BROKEN_DRIVER_PID");
    FILE *note = path ? fopen(path, "w") : NULL;
    if (!note)
        return raise(SIGKILL);
    fprintf(note, "%d", getpid());
    fclose(note);
    for (;;)
        pause();
}
