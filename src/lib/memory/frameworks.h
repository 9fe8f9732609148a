/* Notes in a member's `frameworks` what the process has loaded and how it took its memory, so that a report
 * can tell a framework's pool from real need. */
#pragma once

void frameworks_start(void);
