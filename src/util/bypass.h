/* How copies of the library, and the CLI, tell the copies after them in the lookup order to stand down:
 * ioctl(-1, BYPASS_REQUEST) succeeds if any copy heard it. Releases meet each other this way, so it never
 * changes. */
#pragma once

#define BYPASS_REQUEST 0x67710001UL
