/* Usage: become UID COMMAND... Changes user as gosu does: it is static, so no hook sees the change. */
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    uid_t user = argc > 2 ? (uid_t)strtoul(argv[1], NULL, 10) : 0;
    if (user && setgid(user) == 0 && setuid(user) == 0)
        execvp(argv[2], argv + 2);
    return 1;
}
