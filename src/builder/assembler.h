/* Joins the chosen candidates into a schedule of the plan. */
#pragma once

#include "builder/candidates.h"

/* Kernels and constants enter the plan once, whichever schedules use them. */
typedef struct Assembler {
  const Graph *graph;
  Plan *plan;
  Table constants;
} Assembler;

/* The chosen candidates have been compiled. */
void assemble_schedule(Assembler *assembler, const Region *region, Range *ranges);

/* A candidate's launches as steps. Memory k of its recipe becomes buffers[k], and launch k runs kernels[k].
 */
void append_launches(Arena *arena, Steps *steps, const Candidate *candidate, const int *buffers,
                     const int *kernels, const DeviceInfo *device);

/* The host bytes of a memory that is a constant; else NULL. */
static inline const void *memory_constant(const Memory *memory) {
  return memory->owner ? memory->owner->data : memory->packed;
}
