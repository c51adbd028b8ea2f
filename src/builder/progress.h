/* Tells the caller how far a build is. */
#pragma once

#include "base/status.h"

/* Fails if the caller cancels. */
static inline void report_progress(const kiln_build_options *options, const char *stage, int done,
                                   int total) {
  if (options->progress && !options->progress(options->progress_user, stage, done, total))
    fail(KILN_CANCELLED, "the build was cancelled");
}
