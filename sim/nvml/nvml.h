/* The stand-in for libnvidia-ml.so.1. */
#pragma once

#include "../client/returns.h"
#include "../client/rm.h"

typedef enum result {
    SUCCESS = 0,
    ERROR_UNINITIALIZED = 1,
    ERROR_INVALID_ARGUMENT = 2,
    ERROR_NOT_SUPPORTED = 3,
    ERROR_NO_PERMISSION = 4,
    ERROR_NOT_FOUND = 6,
    ERROR_INSUFFICIENT_SIZE = 7,
    ERROR_DRIVER_NOT_LOADED = 9,
    ERROR_FUNCTION_NOT_FOUND = 13,
    ERROR_VERSION_MISMATCH = 25,
    ERROR_UNKNOWN = 999,
} result;

#define API(name, ...)               \
    EXPORT result name(__VA_ARGS__); \
    result name(__VA_ARGS__)

/* A GPU or a MIG instance. An instance has a client of its own, since a client can subscribe only once. */
struct device {
    const struct session *session;
    struct attachment rm;
    struct device *parent;
    unsigned index;
};

result from_status(uint32_t status);
/* Opens every call on a device. `arguments_are_valid` is the caller's check of the others. */
result check_device(const struct device *device, bool arguments_are_valid);
