#include "builder/trial.h"

#include "base/integer.h"
#include "builder/assembler.h"

#include <math.h>

enum { MOST_REPEATS = 12, ROUNDS = 3 };
static const double SECONDS_PER_ROUND = 150e-6;

/* A value's buffer or a constant. */
typedef struct Stock {
  CUdeviceptr original; /* what the references read and wrote */
  CUdeviceptr spare;    /* what a candidate writes instead; for a constant, copies of it */
  Noise noise;
} Stock;

struct Trial {
  Rig *rig;
  Arena *arena;
  const Place *place;
  int unit_count;
  Table stock;
};

static void find_padding(Noise *noise, const Value *owner) {
  const int64_t held = dim_optimum(shape_elements(owner->shape)), room = dim_optimum(owner->layout.elements);
  for (int axis = 0; held && held < room && axis < owner->shape->rank; axis++)
    if (dim_is(owner->layout.strides[axis], 1)) {
      noise->width = dim_optimum(owner->shape->dims[axis]);
      noise->pitch = room / (held / noise->width);
    }
}

static Stock *stock_of(Trial *trial, const Memory *memory) {
  Rig *rig = trial->rig;
  const Value *owner = memory->owner;
  const void *identity = owner ? owner : memory->packed ? memory->packed : (const void *)memory;
  Stock **slot = (Stock **)table_slot(&trial->stock, &identity, sizeof identity);
  if (*slot) return *slot;
  Stock *stock = *slot = NEW(trial->arena, Stock, 1);
  if (memory_constant(memory)) {
    stock->original = rig_upload(rig, (Bytes){memory_constant(memory), (size_t)memory->bytes});
  } else if (owner) {
    stock->noise =
        (Noise){owner->type, dim_optimum(owner->layout.elements) * (int64_t)kiln_type_size(owner->type),
                .seed = (uint32_t)trial->stock.count};
    find_padding(&stock->noise, owner);
    stock->original = rig_take(rig, stock->noise.bytes);
    rig_fill(rig, stock->original, &stock->noise);
  } else {
    stock->original = rig_take(rig, memory->bytes);
  }
  return stock;
}

static bool writes(const Candidate *candidate, int memory) {
  EACH(launch, candidate->recipe.launches)
    EACH(argument, (*launch)->step.arguments)
      if (argument->written && argument->address.buffer == memory) return true;
  return false;
}

/* The candidate, several times in a row; its addresses go by run, then by memory. */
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
  Handover handover = {0};
  CUdeviceptr *addresses = NEW(arena, CUdeviceptr, repeats * memory_count);
  for (int run = 0; run < repeats; run++) {
    for (int i = 0; i < memory_count; i++) {
      buffers[i] = run * memory_count + i;
      addresses[buffers[i]] = stock_of(trial, &candidate->recipe.memories.items[i])->original;
    }
    append_launches(arena, steps, candidate, buffers, kernels, &rig->kernels->gpu->info, &handover);
  }
  steps_chain(arena, steps);
  return rig_prepare(rig, arena, steps, functions, addresses);
}

Trial *trial_begin(Rig *rig, const Place *place, int unit_count) {
  rig_reset(rig);
  Arena *arena = rig->round;
  Trial *trial = NEW(arena, Trial, 1);
  *trial = (Trial){rig, arena, place, unit_count, {.arena = arena}};
  for (int k = 0; k < unit_count; k++) {
    const Runs runs = prepare_runs(trial, place[k].reference, 1);
    rig_launch(rig, &runs);
  }
  return trial;
}

/* Fast kernels round weights and inner tensors to the type of their operands. Tensor cores keep about 14 bits
 * of a sum of FP8 products. */
static double operand_tolerance(kiln_type type) {
  return type == KILN_FLOAT16 ? 4e-3 : type == KILN_BFLOAT16 ? 3e-2 : type == KILN_FLOAT8_E4M3 ? 1e-2 : 1e-4;
}

/* An inner byte near a tie may round the other way, and trained layers magnify that many times, in the few
 * results that weigh it heavily. In FP8 a step is an eighth of the number, and sums are not exact. */
static const Tolerance AFTER_LEVELS = {2e-2, 0.5, 2e-4}, AFTER_FLOAT8 = {6e-2, 2, 1e-3};

static Tolerance tolerance(const Trial *trial) {
  Tolerance inner = {0};
  double most = 0;
  for (int k = 0; k < trial->unit_count; k++) {
    const Nodes *nodes = &trial->place->site.units[k].nodes;
    EACH(node, *nodes) {
      const kiln_type type = node_output(*node)->type;
      const bool last = k == trial->unit_count - 1 && node == &nodes->items[nodes->count - 1];
      most = fmax(most, operand_tolerance((*node)->tf32 ? KILN_FLOAT16 : type));
      EACH(input, (*node)->inputs) most = fmax(most, operand_tolerance((*input)->type));
      if (node_is_map(*node, SCALAR_SATURATE) && !last)
        inner = type_is_float(type) ? AFTER_FLOAT8 : AFTER_LEVELS;
    }
  }
  inner.usual = fmax(inner.usual, most);
  return inner;
}

bool trial_agrees(Trial *trial, const Candidate *candidate) {
  Rig *rig = trial->rig;
  const Runs runs = prepare_runs(trial, candidate, 1);
  const Memory *memories = candidate->recipe.memories.items;
  for (int i = 0; i < candidate->recipe.memories.count; i++) {
    if (!memories[i].owner || !writes(candidate, i)) continue;
    Stock *stock = stock_of(trial, &memories[i]);
    if (!stock->spare) stock->spare = rig_take(rig, stock->noise.bytes);
    rig_fill(rig, stock->spare, &stock->noise);
    runs.addresses[i] = stock->spare;
  }
  rig_launch(rig, &runs);
  for (int i = 0; i < candidate->recipe.memories.count; i++) {
    if (!memories[i].owner || !writes(candidate, i)) continue;
    const Stock *stock = stock_of(trial, &memories[i]);
    if (!rig_agree(rig, stock->spare, stock->original, &stock->noise, tolerance(trial))) return false;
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
    const CUdeviceptr pitch = (CUdeviceptr)round_up(memory->bytes, BUFFER_ALIGNMENT);
    if (!stock->spare) {
      stock->spare = rig_take(rig, (int64_t)pitch * MOST_REPEATS);
      for (CUdeviceptr run = 0; run < MOST_REPEATS; run++)
        CU(cuMemcpyAsync(stock->spare + run * pitch, stock->original, (size_t)memory->bytes, rig->stream));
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
  /* The next candidate must still meet what the references wrote. */
  const int memory_count = candidate->recipe.memories.count;
  for (int i = 0; i < repeats * memory_count; i++) {
    const Memory *memory = &candidate->recipe.memories.items[i % memory_count];
    if (memory->owner && writes(candidate, i % memory_count))
      runs.addresses[i] = stock_of(trial, memory)->spare;
  }
  rig_launch(rig, &runs);
  double best = INFINITY;
  for (int round = 0; round < ROUNDS; round++) best = fmin(best, rig_seconds(rig, &runs, 1));
  return best / repeats;
}
