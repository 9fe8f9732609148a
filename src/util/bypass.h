/* How copies of the library, and the CLI, tell the copies after them in the lookup order to stand down:
 * ioctl(-1, STAND_DOWN) succeeds if any copy heard it. Releases meet each other this way, so it never
 * changes. */
#pragma once

#define STAND_DOWN 0x67710001UL
