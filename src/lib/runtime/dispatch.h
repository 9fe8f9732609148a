/* What the request handlers share. */
#pragma once
#include "lib/runtime/handles.h"

/* Passes the request to the driver, with the session unlocked meanwhile. */
enum request_result serve_forward(struct request *request);
