/* Which launches a change of sizes or buffers may reach. Layers share most of their sizes, so asking each
 * size once is far cheaper than asking each launch. */
#pragma once

#include "cuda/driver.h"
#include "plan/plan.h"

typedef struct Watch Watch;

/* Sets of what is watched. Several may share a bit, so an overlap means only "perhaps". */
typedef struct Watched {
  uint64_t sizes, buffers;
} Watched;

Watch *watch_create(Arena *arena);

/* What the step's grid, shared memory and parameters depend on. */
Watched watch_step(Watch *watch, const Step *step);

/* Adds to `changes` what differs from the last time. */
void watch_poll(Watch *watch, DimValues *sizes, const CUdeviceptr *buffers, Watched *changes);

static inline bool watched_overlap(Watched a, Watched b) {
  return (a.sizes & b.sizes) || (a.buffers & b.buffers);
}
