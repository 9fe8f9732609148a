/* ioctl(-1, BYPASS_REQUEST) tells every later copy of the library in the lookup order to pass all calls
 * through. It succeeds if there is one. Different releases meet this way, so the number never changes. */
#pragma once

#define BYPASS_REQUEST 0x67710001UL
