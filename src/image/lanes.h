/* Jobs done side by side, and handed over in order. */
#pragma once

#include "base/status.h"

/* Lane i does jobs i, i + lane_count... on a thread of its own, and rests after each until that has been
 * delivered on the caller's thread. So no more jobs are in memory than there are lanes. */
typedef struct Jobs {
  size_t count;
  int lane_count;
  void (*work)(void *state, int lane, size_t job);
  bool (*deliver)(void *state, int lane, size_t job); /* never fails; false cancels */
  void *state;
} Jobs;

/* Passes on the first failure in the order of jobs, once every thread has ended. */
void lanes_run(const Jobs *jobs);

/* The cores that this process may use. */
int core_count(void);
