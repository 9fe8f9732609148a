/* How a process of a job reaches the job's keeper: through an abstract socket that is named after the path
 * of the ledger. It needs no file, so it also works for a process that cannot open the ledger. */
#pragma once
#include <sys/types.h>

enum keeper_request {
    REQUEST_NONE,
    REQUEST_ACCESS,
    REQUEST_NOTE_ESCAPE
};

/* Adds a user to the access control list of root's ledger. If that fails, the user is refused GPU memory
 * later, with the reason. Safe after vfork. */
void grant_ledger_access(const char *path, uid_t user);

/* For a process that has become another user through a static program such as gosu, which bypasses the
 * setuid hooks. Does nothing unless it lacks permission to open the ledger. */
void keeper_request_access(const char *path);

/* Tells the keeper that a program is about to start without the library. Safe after vfork. */
void keeper_note_escape(const char *path);

/* The keeper's side. Serves one request, if it comes from a descendant of `ancestor`, and returns it. */
int keeper_socket_listen(const char *path);
enum keeper_request keeper_socket_serve(int listener, const char *path, pid_t ancestor);
