/* A driver library whose first call, ENTRY, hangs. It writes its PID to the file that BROKEN_DRIVER_PID
 * names. Without that variable it crashes. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((visibility("default"))) int ENTRY(void);

int ENTRY(void)
{
    const char *path = getenv("BROKEN_DRIVER_PID");
    FILE *note = path ? fopen(path, "w") : NULL;
    if (!note)
        return raise(SIGKILL);
    fprintf(note, "%d", getpid());
    fclose(note);
    for (;;)
        pause();
}
