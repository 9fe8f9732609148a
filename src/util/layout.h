/* Compile-time checks for structs that are stored in files. */
#pragma once
#include <assert.h>
#include <stddef.h>

#define ASSERT_SIZE(type, size) static_assert(sizeof(struct type) == (size), #type " changed size")
#define ASSERT_OFFSET(type, field, offset) \
    static_assert(offsetof(struct type, field) == (offset), #field " moved")
