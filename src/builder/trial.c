#include "builder/trial.h"

#include "base/integer.h"
#include "builder/assembler.h"
#include "runtime/launcher.h"

#include <math.h>

enum { NOISE_THREADS = 256, MOST_REPEATS = 12, ROUNDS = 3 };
static const double SECONDS_PER_ROUND = 150e-6;

/* As in kernels/tuning/noise.cu. */
typedef struct Noise {
  CUdeviceptr data, expected, verdict;
  int64_t count, width, pitch;
  int element_bytes;
  uint32_t seed;
} Noise;

typedef struct Verdict {
  float error, largest;
} Verdict;

/* Device memory is taken in slabs and reused by every trial: the driver's allocator is slow. */
typedef struct Slab {
  CUdeviceptr start;
  int64_t bytes, used;
} Slab;

struct Rig {
  Arena *arena, *trial_arena;
  Kernels *kernels;
  const DimPool *dims;
  Kernel *noise;
  CUstream stream;
  CUevent start, end;
  CUdeviceptr sweep, verdict; /* writing `sweep` empties the L2 cache */
  ARRAY(Slab) slabs;
};

/* A value's buffer or a constant. */
typedef struct Stock {
  CUdeviceptr original;        /* what the references read and wrote */
  CUdeviceptr spare;           /* what a candidate writes instead; for a constant, copies of it */
  int64_t bytes, width, pitch; /* the last two are of padded rows, in elements */
  uint32_t seed;
} Stock;

struct Trial {
  Rig *rig;
  Arena *arena;
  const Place *place;
  int unit_count;
  Table stock;
};

Rig *rig_create(Arena *arena, Kernels *kernels, const DimPool *dims) {
  const Gpu *gpu = kernels->gpu;
  Rig *rig = NEW(arena, Rig, 1);
  *rig = (Rig){.arena = arena,
               .kernels = kernels,
               .dims = dims,
               .noise = kernels_find(kernels, "#include \"tuning/noise.cu\"\n", 0),
               .stream = gpu_stream(arena, gpu),
               .start = gpu_event(arena, gpu, true),
               .end = gpu_event(arena, gpu, true),
               .sweep = gpu_alloc(arena, gpu, 2 * (size_t)gpu->info.l2_bytes),
               .verdict = gpu_alloc(arena, gpu, sizeof(Verdict))};
  kernels_want(kernels, rig->noise);
  return rig;
}

static CUdeviceptr take_memory(Rig *rig, int64_t bytes) {
  bytes = round_up(max_of(bytes, 1), BUFFER_ALIGNMENT);
  EACH(slab, rig->slabs)
    if (slab->used + bytes <= slab->bytes) return slab->start + (CUdeviceptr)((slab->used += bytes) - bytes);
  const int64_t size = max_of(bytes, rig->kernels->gpu->info.l2_bytes);
  PUSH(rig->arena, rig->slabs, (Slab){gpu_alloc(rig->arena, rig->kernels->gpu, (size_t)size), size, bytes});
  return rig->slabs.items[rig->slabs.count - 1].start;
}

/* Fills `data` with the stock's noise or, given `expected`, compares the two. */
static void run_noise(Rig *rig, const Stock *stock, kiln_type type, CUdeviceptr data, CUdeviceptr expected) {
  const int element_bytes = type == KILN_FLOAT32 ? 4 : type == KILN_FLOAT16 ? 2 : 1;
  Noise noise = {data,         expected,     rig->verdict,  stock->bytes / element_bytes,
                 stock->width, stock->pitch, element_bytes, stock->seed};
  const int64_t blocks = min_of(ceil_div(noise.count + 1, 16 * (int64_t)NOISE_THREADS),
                                8 * (int64_t)rig->kernels->gpu->info.multiprocessors);
  const CUlaunchConfig config = {(unsigned)blocks, 1, 1, NOISE_THREADS, 1, 1, .hStream = rig->stream};
  CU(cuLaunchKernelEx(&config, kernels_function(rig->kernels, rig->noise), (void *[]){&noise}, NULL));
}

static void find_padding(Stock *stock, const Value *owner) {
  const int64_t held = dim_optimum(shape_elements(&owner->shape)), room = dim_optimum(owner->layout.elements);
  for (int axis = 0; held && held < room && axis < owner->shape.rank; axis++)
    if (dim_is(owner->layout.strides[axis], 1)) {
      stock->width = dim_optimum(owner->shape.dims[axis]);
      stock->pitch = room / (held / stock->width);
    }
}

static Stock *stock_of(Trial *trial, const Memory *memory) {
  Rig *rig = trial->rig;
  const Value *owner = memory->owner;
  const void *identity = owner ? owner : memory->packed ? memory->packed : (const void *)memory;
  Stock **slot = (Stock **)table_slot(&trial->stock, &identity, sizeof identity);
  if (*slot) return *slot;
  Stock *stock = *slot = NEW(trial->arena, Stock, 1);
  stock->bytes =
      owner ? dim_optimum(owner->layout.elements) * (int64_t)kiln_type_size(owner->type) : memory->bytes;
  if (owner) find_padding(stock, owner);
  stock->original = take_memory(rig, stock->bytes);
  stock->seed = (uint32_t)trial->stock.count;
  if (memory_constant(memory))
    CU(cuMemcpyAsync(stock->original, (CUdeviceptr)memory_constant(memory), (size_t)stock->bytes,
                     rig->stream));
  else if (owner)
    run_noise(rig, stock, owner->type, stock->original, 0);
  return stock;
}

static bool writes(const Candidate *candidate, int memory) {
  EACH(launch, candidate->recipe.launches)
    EACH(argument, (*launch)->step.arguments)
      if (argument->written && argument->address.buffer == memory) return true;
  return false;
}

/* Runs of one candidate in a row. */
typedef struct Runs {
  Launcher *launcher;
  DimValues *sizes;
  CUdeviceptr *addresses; /* for each run, for each memory */
} Runs;

static Runs prepare_runs(Trial *trial, const Candidate *candidate, int repeats) {
  Rig *rig = trial->rig;
  Arena *arena = trial->arena;
  const int memory_count = candidate->recipe.memories.count, launch_count = candidate->recipe.launches.count;
  CUfunction *functions = NEW(arena, CUfunction, launch_count);
  int *kernels = NEW(arena, int, launch_count), *buffers = NEW(arena, int, memory_count);
  for (int i = 0; i < launch_count; i++) {
    functions[i] = kernels_function(rig->kernels, candidate->kernels[i]);
    kernels[i] = i;
  }
  Steps *steps = NEW(arena, Steps, 1);
  CUdeviceptr *addresses = NEW(arena, CUdeviceptr, repeats * memory_count);
  for (int run = 0; run < repeats; run++) {
    for (int i = 0; i < memory_count; i++) {
      buffers[i] = run * memory_count + i;
      addresses[buffers[i]] = stock_of(trial, &candidate->recipe.memories.items[i])->original;
    }
    append_launches(arena, steps, candidate, buffers, kernels, &rig->kernels->gpu->info);
  }
  steps_chain(arena, steps);
  return (Runs){launcher_create(arena, rig->kernels->gpu, rig->dims, steps, functions),
                dim_values_create(arena, rig->dims), addresses};
}

static void launch_runs(const Trial *trial, const Runs *runs, bool first) {
  launcher_run(runs->launcher, runs->sizes, runs->addresses, first, trial->rig->stream);
}

Trial *trial_begin(Rig *rig, const Place *place, int unit_count) {
  CU(cuStreamSynchronize(rig->stream));
  arena_destroy(rig->trial_arena);
  Arena *arena = rig->trial_arena = arena_create(rig->arena);
  EACH(slab, rig->slabs) slab->used = 0;
  Trial *trial = NEW(arena, Trial, 1);
  *trial = (Trial){rig, arena, place, unit_count, {.arena = arena}};
  for (int k = 0; k < unit_count; k++) {
    const Runs runs = prepare_runs(trial, place[k].reference, 1);
    launch_runs(trial, &runs, true);
  }
  return trial;
}

/* Fast kernels round weights and inner tensors to the type of their operands. */
static double tolerance(const Trial *trial) {
  for (int k = 0; k < trial->unit_count; k++)
    EACH(node, trial->place->site.units[k].nodes) {
      if (node_output(*node)->type == KILN_FLOAT16) return 4e-3;
      EACH(input, (*node)->inputs)
        if ((*input)->type == KILN_FLOAT16) return 4e-3;
    }
  return 1e-4;
}

bool trial_agrees(Trial *trial, const Candidate *candidate) {
  Rig *rig = trial->rig;
  const Runs runs = prepare_runs(trial, candidate, 1);
  const Memory *memories = candidate->recipe.memories.items;
  for (int i = 0; i < candidate->recipe.memories.count; i++) {
    if (!memories[i].owner || !writes(candidate, i)) continue;
    Stock *stock = stock_of(trial, &memories[i]);
    if (!stock->spare) stock->spare = take_memory(rig, stock->bytes);
    run_noise(rig, stock, memories[i].owner->type, stock->spare, 0);
    runs.addresses[i] = stock->spare;
  }
  launch_runs(trial, &runs, true);
  for (int i = 0; i < candidate->recipe.memories.count; i++) {
    if (!memories[i].owner || !writes(candidate, i)) continue;
    const Stock *stock = stock_of(trial, &memories[i]);
    Verdict verdict;
    CU(cuMemsetD8Async(rig->verdict, 0, sizeof verdict, rig->stream));
    run_noise(rig, stock, memories[i].owner->type, stock->spare, stock->original);
    CU(cuMemcpyAsync((CUdeviceptr)&verdict, rig->verdict, sizeof verdict, rig->stream));
    CU(cuStreamSynchronize(rig->stream));
    if (!(verdict.error <= tolerance(trial) * verdict.largest)) return false;
  }
  return true;
}

/* Weights larger than the cache are cold by themselves. */
static void give_each_run_its_weights(Trial *trial, const Candidate *candidate, const Runs *runs,
                                      int repeats) {
  Rig *rig = trial->rig;
  const int memory_count = candidate->recipe.memories.count;
  for (int i = 0; i < memory_count; i++) {
    const Memory *memory = &candidate->recipe.memories.items[i];
    if (!memory_constant(memory) || memory->bytes > rig->kernels->gpu->info.l2_bytes) continue;
    Stock *stock = stock_of(trial, memory);
    const CUdeviceptr pitch = (CUdeviceptr)round_up(stock->bytes, BUFFER_ALIGNMENT);
    if (!stock->spare) {
      stock->spare = take_memory(rig, (int64_t)pitch * MOST_REPEATS);
      for (CUdeviceptr run = 0; run < MOST_REPEATS; run++)
        CU(cuMemcpyAsync(stock->spare + run * pitch, stock->original, (size_t)stock->bytes, rig->stream));
    }
    for (int run = 0; run < repeats; run++)
      runs->addresses[run * memory_count + i] = stock->spare + (CUdeviceptr)run * pitch;
  }
}

double trial_seconds(Trial *trial, const Candidate *candidate) {
  Rig *rig = trial->rig;
  /* The same for all candidates of a place, so that they share the cost of a launch equally. */
  const double guess = trial->place->candidates.items[0]->tactic.estimate;
  const int repeats = (int)fmin(fmax(SECONDS_PER_ROUND / guess, 2), MOST_REPEATS);
  const Runs runs = prepare_runs(trial, candidate, repeats);
  give_each_run_its_weights(trial, candidate, &runs, repeats);
  launch_runs(trial, &runs, true);
  float best = INFINITY;
  for (int round = 0; round < ROUNDS; round++) {
    float milliseconds;
    CU(cuMemsetD8Async(rig->sweep, 0, 2 * (size_t)rig->kernels->gpu->info.l2_bytes, rig->stream));
    CU(cuEventRecord(rig->start, rig->stream));
    launch_runs(trial, &runs, false);
    CU(cuEventRecord(rig->end, rig->stream));
    CU(cuEventSynchronize(rig->end));
    CU(cuEventElapsedTime(&milliseconds, rig->start, rig->end));
    best = fminf(best, milliseconds);
  }
  return 1e-3 * best / repeats;
}
