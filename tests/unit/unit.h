/* cmocka, with the headers that it needs first. */
#pragma once
// clang-format off
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <cmocka.h>
// clang-format on
#include <string.h>

#include "util/math.h"
#include "util/str.h"

#undef fail /* the name is util/error.h's */

#define TEST(name) static void name(__attribute__((unused)) void **state)
// NOLINTBEGIN(bugprone-macro-parentheses): the item is a name to declare
#define FOR_EACH(item, array) \
    for (__typeof__(&(array)[0]) item = (array); item < (array) + COUNT_OF(array); item++)
// NOLINTEND(bugprone-macro-parentheses)

/* Shows the whole text if the part is missing. */
#define assert_contains(text, part) assert_string_equal(strstr(text, part) ? (part) : (text), part)
