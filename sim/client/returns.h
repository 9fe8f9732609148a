/* Early returns for the stand-in libraries. Each defines its own `result` and SUCCESS. */
#pragma once

#define TRY(call)              \
    do {                       \
        result tried = (call); \
        if (tried != SUCCESS)  \
            return tried;      \
    } while (0)

#define REQUIRE(condition, error) \
    do {                          \
        if (!(condition))         \
            return error;         \
    } while (0)
