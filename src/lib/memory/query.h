/* The view from inside: total and free memory are the quota's, and its processes are the only ones.
 * A quota that only measures changes no answer. */
#pragma once
#include "nvidia/rm_decode.h"

/* Takes the session lock itself. */
void query_dispatch(struct request *request);
