/* Puts a list of steps on a stream: as one CUDA graph that is updated in place, or one by one where a graph
 * cannot serve (sizes and branches that depend on data, empty grids, a stream under the caller's capture). */
#pragma once

#include "libraries/libraries.h"
#include "plan/plan.h"

typedef struct Launcher Launcher;

/* `steps`, `functions`, which Step.kernel indexes, and `libraries` outlive the launcher. */
Launcher *launcher_create(Arena *arena, const Gpu *gpu, const DimPool *dims, const Steps *steps,
                          const CUfunction *functions, Libraries *libraries);

/* The driver takes kilobytes of host memory for each node of a graph. */
void launcher_forgo_graph(Launcher *launcher);

/* Called before a step that is launched by itself uses a buffer. It may change that buffer's address. */
typedef void (*Provider)(void *state, int buffer);
void launcher_set_provider(Launcher *launcher, Provider provider, void *state);

/* `buffers` holds the address of each buffer that the steps name. `changed` says that they or `sizes` may
 * differ from the last call's. */
void launcher_run(Launcher *launcher, DimValues *sizes, const CUdeviceptr *buffers, bool changed,
                  CUstream stream);

/* False if the next run, though nothing changes, would still have a graph to make. */
bool launcher_is_settled(const Launcher *launcher);
