/* Messages for the user's log callback, and the clock that times them. */
#pragma once

#include "base/status.h"

void log_message(kiln_severity severity, const char *format, ...) PRINTF_LIKE(2);

double seconds_now(void);
