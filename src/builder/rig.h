/* What trying kernels on the GPU takes: a stream, memory, random data and a stopwatch. */
#pragma once

#include "builder/kernels.h"
#include "runtime/launcher.h"

/* Device memory is taken in slabs and reused: the driver's allocator is slow. */
typedef struct Slab {
  CUdeviceptr start;
  int64_t bytes, used;
} Slab;

typedef struct Rig {
  Arena *arena;
  Arena *round; /* until rig_reset */
  Kernels *kernels;
  const DimPool *dims;
  Kernel *noise;
  CUstream stream;
  CUevent start, end;
  CUdeviceptr sweep, verdict;
  ARRAY(Slab) slabs;
} Rig;

/* Asks for a kernel of its own, which must be compiled before it is used. */
Rig *rig_create(Arena *arena, Kernels *kernels, const DimPool *dims);

/* Waits for the stream, and takes back all memory. */
void rig_reset(Rig *rig);
CUdeviceptr rig_take(Rig *rig, int64_t bytes);
CUdeviceptr rig_upload(Rig *rig, Bytes constant);

/* Seeded random content for a buffer. */
typedef struct Noise {
  kiln_type type;
  int64_t bytes;
  int64_t width, pitch; /* of padded rows, in elements; else 0 */
  uint32_t seed;
} Noise;

void rig_fill(Rig *rig, CUdeviceptr data, const Noise *noise);

/* Errors, as parts of the largest magnitude written. A share of the elements may have the larger one. */
typedef struct Tolerance {
  double usual, rare, rare_share;
} Tolerance;

/* Whether two buffers that began as `noise` agree. */
bool rig_agree(Rig *rig, CUdeviceptr data, CUdeviceptr expected, const Noise *noise, Tolerance tolerance);

/* Steps that are ready to launch. */
typedef struct Runs {
  Launcher *launcher;
  DimValues *sizes;
  CUdeviceptr *addresses; /* of their buffers */
} Runs;

Runs rig_prepare(Rig *rig, Arena *arena, const Steps *steps, const CUfunction *functions,
                 CUdeviceptr *addresses);
/* Must come before rig_seconds, and after any change of the addresses. */
void rig_launch(Rig *rig, const Runs *runs);
/* The time of `repeats` launches, from an empty L2 cache. */
double rig_seconds(Rig *rig, const Runs *runs, int repeats);
