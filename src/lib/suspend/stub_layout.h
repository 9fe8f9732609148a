/* For lib/hooks/stubs.S too. Driver 580 has 650 functions. */
#pragma once

#define STUB_COUNT 2048
#define STUB_SIZE 16
