/* Each step keeps the parameters it last ran with, so a change costs only the steps that it reaches. */
#include "runtime/launcher.h"

#include "base/integer.h"
#include "base/table.h"
#include "runtime/arguments.h"
#include "runtime/board.h"
#include "runtime/watch.h"

#include <inttypes.h>
#include <limits.h>
#include <nvtx3/nvToolsExt.h>
#include <string.h>

/* What a step last wrote for an argument. Most arguments are passed over by this alone. */
typedef struct Field {
  CUdeviceptr base; /* where its buffer was */
  int buffer;       /* or -1 */
  bool open;        /* it depends on sizes */
  struct EncodedMap *maps;
} Field;

/* Layers that are alike have equal tensor maps, which are encoded once for each change and base. A list has
 * an entry for each of its users, so that running allocates nothing. */
typedef struct EncodedMap {
  uint64_t epoch;
  CUdeviceptr base;
  struct EncodedMap *next;
  char bytes[sizeof(CUtensorMap)];
} EncodedMap;

typedef struct Call {
  const Step *step;
  struct Call *bodies[2];

  unsigned grid[3], shared_bytes;
  bool empty;
  char *parameters;
  Field *fields;  /* for each argument */
  uint64_t epoch; /* of the sizes it was prepared for; 0 if none */
  CUgraphNode node;
  bool outdated; /* the node holds other parameters */
} Call;

/* What is known of each symbol. */
typedef struct SymbolState {
  int64_t value;
  ARRAY(const DimCheck *) checks; /* that can be made once a run has set it */
} SymbolState;

struct Launcher {
  Arena *arena;
  const Gpu *gpu;
  const DimPool *dims;
  const Steps *steps;
  const CUfunction *functions;
  Libraries *libraries;
  Board *board;
  Call *calls;
  Provider provider;
  void *provider_state;
  SymbolState *symbols;
  uint64_t epoch;    /* rises when a symbol changes */
  int64_t *readback; /* pinned; NULL in a list of launches */

  CUgraphExec graph;
  Watch *watch;     /* in a list of launches */
  Watched *watched; /* by each call */
  Watched changes;  /* since the graph was last current */
  bool graph_is_current, forgoes_graph;
  bool captures;  /* the list calls a library */
  Arena *capture; /* owns the graph, if so */

  /* Of the present run. */
  DimValues *sizes;
  const CUdeviceptr *buffers;
  CUstream stream;
};

static EncodedMap *join_maps(Table *maps, const Argument *argument) {
  const Hash key = hash_bytes(hash_bytes((Hash){0}, argument->map, sizeof *argument->map),
                              &argument->address.offset, sizeof(Dim));
  EncodedMap **first = (EncodedMap **)table_slot(maps, &key, sizeof key),
             *entry = NEW(maps->arena, EncodedMap, 1);
  if (!*first) return *first = entry;
  entry->next = (*first)->next;
  (*first)->next = entry;
  return *first;
}

static Call *create_calls(Arena *arena, const Steps *steps, const Board *board, Table *maps) {
  Call *calls = NEW(arena, Call, steps->count);
  EACH(step, *steps) {
    Call *call = &calls[step - steps->items];
    call->step = step;
    call->parameters = NEW(arena, char, round_up(step->parameter_bytes + 1, 128));
    call->fields = NEW(arena, Field, step->arguments.count);
    EACH(argument, step->arguments) {
      if (argument->kind == ARGUMENT_POSTED)
        argument_set(argument, &(CUdeviceptr){board_address(board, argument->number)}, call->parameters);
      call->fields[argument - step->arguments.items] =
          (Field){.buffer = argument_has_address(argument) ? argument->address.buffer : -1,
                  .open = argument_open_sizes(argument).count > 0,
                  .maps = argument->kind == ARGUMENT_TENSOR_MAP ? join_maps(maps, argument) : NULL};
    }
    for (int i = 0; i < step_body_count(step); i++)
      call->bodies[i] = create_calls(arena, &step->bodies[i], board, maps);
  }
  return calls;
}

/* Symbols are made in the order they are set, so a check belongs to the last one that it names. */
static void assign_checks(Launcher *launcher) {
  for (int i = 0; i < dim_check_count(launcher->dims); i++) {
    const DimCheck *check = dim_check_at(launcher->dims, i);
    if (!dim_depends_on_data(check->condition)) continue;
    Arena *scratch = arena_create(launcher->arena);
    DimProgram *program = dim_program_create(scratch);
    dim_program_add(program, check->condition);
    int count;
    const DimInstruction *instructions = dim_program_instructions(program, &count);
    int64_t last = 0;
    for (int k = 0; k < count; k++)
      if (instructions[k].op == DIM_SYMBOL) last = max_of(last, instructions[k].a);
    PUSH(launcher->arena, launcher->symbols[last].checks, check);
    arena_destroy(scratch);
  }
}

Launcher *launcher_create(Arena *arena, const Gpu *gpu, const DimPool *dims, const Steps *steps,
                          const CUfunction *functions, Libraries *libraries) {
  Launcher *launcher = NEW(arena, Launcher, 1);
  Board *board = board_create(arena, gpu, steps);
  *launcher = (Launcher){.arena = arena,
                         .gpu = gpu,
                         .dims = dims,
                         .steps = steps,
                         .functions = functions,
                         .libraries = libraries,
                         .board = board,
                         .calls = create_calls(arena, steps, board, &(Table){.arena = arena}),
                         .symbols = NEW(arena, SymbolState, dim_symbol_count(dims)),
                         .epoch = 1};
  EACH(step, *steps) launcher->captures |= step->kind == STEP_LIBRARY;
  if (!steps_only_launch(steps)) {
    launcher->readback = gpu_alloc_pinned(arena, gpu, sizeof *launcher->readback);
    assign_checks(launcher);
  } else if (!launcher->captures) {
    launcher->watch = watch_create(arena);
    launcher->watched = NEW(arena, Watched, steps->count);
    EACH(step, *steps) launcher->watched[step - steps->items] = watch_step(launcher->watch, step);
  }
  return launcher;
}

void launcher_forgo_graph(Launcher *launcher) { launcher->forgoes_graph = true; }

void launcher_set_provider(Launcher *launcher, Provider provider, void *state) {
  launcher->provider = provider;
  launcher->provider_state = state;
}

static void provide(const Launcher *launcher, Address address) {
  if (launcher->provider) launcher->provider(launcher->provider_state, address.buffer);
}

static void note_symbol(Launcher *launcher, int id, int64_t value) {
  launcher->epoch += launcher->symbols[id].value != value;
  launcher->symbols[id].value = value;
}

static void prepare_grid(const Launcher *launcher, Call *call) {
  int64_t blocks[3];
  for (int axis = 0; axis < 3; axis++) blocks[axis] = dim_evaluate(launcher->sizes, call->step->grid[axis]);
  const bool empty = blocks[0] <= 0 || blocks[1] <= 0 || blocks[2] <= 0;
  call->outdated |= call->empty != empty;
  call->empty = empty;
  for (int axis = 0; axis < 3 && !call->empty; axis++) {
    if (blocks[axis] > (axis ? USHRT_MAX : INT_MAX))
      fail(KILN_UNSUPPORTED, "%s: %" PRId64 " blocks are more than one launch can have", call->step->nodes,
           blocks[axis]);
    call->outdated |= call->grid[axis] != blocks[axis];
    call->grid[axis] = (unsigned)blocks[axis];
  }
  const unsigned before = call->shared_bytes;
  call->shared_bytes =
      (unsigned)max_of(call->step->shared_bytes, dim_evaluate(launcher->sizes, call->step->spread_bytes));
  call->outdated |= call->shared_bytes != before;
}

/* Returns whether that changed the parameters. */
static bool write_map(const Launcher *launcher, Call *call, const Argument *argument, EncodedMap *map,
                      CUdeviceptr base) {
  while (map->epoch == launcher->epoch && map->base != base && map->next) map = map->next;
  if (map->epoch == launcher->epoch && map->base == base)
    return argument_set(argument, map->bytes, call->parameters);
  const bool changed =
      argument_encode(launcher->gpu, argument, launcher->sizes, launcher->buffers, call->parameters);
  map->epoch = launcher->epoch;
  map->base = base;
  memcpy(map->bytes, call->parameters + argument->position, sizeof map->bytes);
  return changed;
}

static void prepare_call(const Launcher *launcher, Call *call) {
  const bool resized = call->epoch != launcher->epoch;
  if (resized && call->step->kind == STEP_LAUNCH) prepare_grid(launcher, call);
  if (call->empty) return;
  for (int i = 0; i < call->step->arguments.count; i++) {
    Field *field = &call->fields[i];
    const CUdeviceptr base = field->buffer < 0 ? 0 : launcher->buffers[field->buffer];
    if (call->epoch && base == field->base && !(resized && field->open)) continue;
    const Argument *argument = &call->step->arguments.items[i];
    call->outdated |= field->maps ? write_map(launcher, call, argument, field->maps, base)
                                  : argument_encode(launcher->gpu, argument, launcher->sizes,
                                                    launcher->buffers, call->parameters);
    field->base = base;
  }
  call->epoch = launcher->epoch;
}

/* ---- As a graph ---- */

static CUDA_KERNEL_NODE_PARAMS node_parameters(const Launcher *launcher, Call *call) {
  return (CUDA_KERNEL_NODE_PARAMS){.func = launcher->functions[call->step->kernel],
                                   .gridDimX = call->grid[0],
                                   .gridDimY = call->grid[1],
                                   .gridDimZ = call->grid[2],
                                   .blockDimX = (unsigned)call->step->threads,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = call->shared_bytes,
                                   .kernelParams = (void **)&call->parameters};
}

static void instantiate(Launcher *launcher, Arena *owner, CUgraph graph) {
  CUgraphExec instance;
  CU(cuGraphInstantiateWithFlags(&instance, graph, 0));
  gpu_own(owner, launcher->gpu, GPU_GRAPH_EXEC, instance);
  launcher->graph = instance;
}

static void build_graph(Launcher *launcher) {
  const CUgraphEdgeData plain = {0}, overlapping = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                                    .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  /* Updates name a node of the original graph, so that stays as long as its instance. */
  CUgraph graph;
  CU(cuGraphCreate(&graph, 0));
  gpu_own(launcher->arena, launcher->gpu, GPU_GRAPH, graph);
  for (Call *call = launcher->calls; call < launcher->calls + launcher->steps->count; call++) {
    const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(launcher, call);
    CU(cuGraphAddKernelNode(&call->node, graph, NULL, 0, &parameters));
    call->outdated = false;
    /* Starting early gains nothing where lanes meet. */
    const bool overlaps = call->step->overlaps && call->step->after.count == 1;
    EACH(earlier, call->step->after) {
      CU(cuGraphAddDependencies_v2(graph, &launcher->calls[*earlier].node, &call->node,
                                   overlaps ? &overlapping : &plain, 1));
    }
  }
  instantiate(launcher, launcher->arena, graph);
}

/* The first call from `first` on that the changes may reach; else the end. */
static int next_reached(const Launcher *launcher, int first) {
  while (first < launcher->steps->count && launcher->graph &&
         !watched_overlap(launcher->watched[first], launcher->changes))
    first++;
  return first;
}

/* GCC would drop a call that only prefetches. */
static inline __attribute__((always_inline)) void prefetch_bytes(const void *start, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)start + at);
}

/* Returns false if a graph cannot serve these sizes. */
static bool update_graph(Launcher *launcher) {
  const int end = launcher->steps->count;
  /* Shapes hop between buckets, so this one has mostly left the caches. */
  for (int i = next_reached(launcher, 0); i < end; i = next_reached(launcher, i + 1)) {
    const Call *call = &launcher->calls[i];
    const size_t count = (size_t)call->step->arguments.count;
    prefetch_bytes(call->step->arguments.items, count * sizeof(Argument));
    prefetch_bytes(call->fields, count * sizeof(Field));
    prefetch_bytes(call->parameters, (size_t)call->step->parameter_bytes);
  }
  for (int i = next_reached(launcher, 0); i < end; i = next_reached(launcher, i + 1)) {
    prepare_call(launcher, &launcher->calls[i]);
    if (launcher->calls[i].empty) return false;
  }
  if (!launcher->graph) build_graph(launcher);
  for (int i = next_reached(launcher, 0); i < end; i = next_reached(launcher, i + 1)) {
    Call *call = &launcher->calls[i];
    if (!call->outdated) continue;
    const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(launcher, call);
    CU(cuGraphExecKernelNodeSetParams(launcher->graph, call->node, &parameters));
    call->outdated = false;
  }
  launcher->changes = (Watched){0};
  return true;
}

/* ---- One by one ---- */

static void provide_and_prepare(const Launcher *launcher, Call *call) {
  EACH(argument, call->step->arguments)
    if (argument_has_address(argument)) provide(launcher, argument->address);
  prepare_call(launcher, call);
}

static void launch(const Launcher *launcher, Call *call) {
  provide_and_prepare(launcher, call);
  if (call->empty) return;
  CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
  const CUDA_KERNEL_NODE_PARAMS node = node_parameters(launcher, call);
  const CUlaunchConfig config = {
      node.gridDimX,       node.gridDimY,    node.gridDimZ, node.blockDimX,      1, 1,
      node.sharedMemBytes, launcher->stream, &overlap,      call->step->overlaps};
  nvtxRangePushA(call->step->nodes ? call->step->nodes : "");
  const CUresult result = driver.cuLaunchKernelEx(&config, node.func, node.kernelParams, NULL);
  nvtxRangePop();
  driver_check(result, "cuLaunchKernelEx");
}

static void call_library(const Launcher *launcher, Call *call) {
  provide_and_prepare(launcher, call);
  libraries_run(launcher->libraries, call->step->library, (const LibraryCall *)call->parameters,
                launcher->stream);
}

static int64_t read_back(const Launcher *launcher, Address address, size_t bytes) {
  provide(launcher, address);
  *launcher->readback = 0;
  CU(cuMemcpyAsync(gpu_address(launcher->readback),
                   address_resolve(address, launcher->sizes, launcher->buffers), bytes, launcher->stream));
  CU(cuStreamSynchronize(launcher->stream));
  return *launcher->readback;
}

static void set_symbol(Launcher *launcher, int id, int64_t value) {
  dim_values_set(launcher->sizes, id, value);
  note_symbol(launcher, id, value);
}

static void set_and_check(Launcher *launcher, int id, int64_t value) {
  set_symbol(launcher, id, value);
  EACH(check, launcher->symbols[id].checks) {
    if (!dim_evaluate(launcher->sizes, (*check)->condition))
      fail(KILN_INVALID_ARGUMENT, "the input data does not fit the model: %s", (*check)->message);
  }
}

static void run_calls(Launcher *launcher, Call *calls, int count);

static void run_loop(Launcher *launcher, const Call *call) {
  const Step *step = call->step;
  const int64_t limit = dim_evaluate(launcher->sizes, step->number);
  int64_t trips = 0;
  for (; trips < limit && (!step->conditional || read_back(launcher, step->address, 1)); trips++) {
    set_and_check(launcher, step->symbol, trips);
    run_calls(launcher, call->bodies[0], step->bodies[0].count);
  }
  set_symbol(launcher, step->symbol, trips);
}

static void run_calls(Launcher *launcher, Call *calls, int count) {
  for (Call *call = calls; call < calls + count; call++) {
    const Step *step = call->step;
    switch (step->kind) {
    case STEP_LAUNCH: launch(launcher, call); break;
    case STEP_LIBRARY: call_library(launcher, call); break;
    case STEP_READ_SIZE: {
      const int64_t bound = dim_evaluate(launcher->sizes, dim_symbol_at(launcher->dims, step->symbol)->bound);
      const int64_t size = read_back(launcher, step->address, sizeof size);
      set_and_check(launcher, step->symbol, max_of(min_of(size, bound), 0));
      break;
    }
    case STEP_SET_SIZE:
      set_and_check(launcher, step->symbol, dim_evaluate(launcher->sizes, step->number));
      break;
    case STEP_IF: {
      const int body = read_back(launcher, step->address, 1) ? 0 : 1;
      run_calls(launcher, call->bodies[body], step->bodies[body].count);
      break;
    }
    case STEP_LOOP: run_loop(launcher, call); break;
    }
  }
}

/* ---- As a captured graph ----
 *
 * A library's kernels cannot be updated in a graph. So a run that changes anything goes one by one, and the
 * steps are captured anew once a run repeats it. */

static void capture_graph(Launcher *launcher) {
  arena_destroy(launcher->capture);
  launcher->capture = NULL;
  Arena *arena = launcher->capture = arena_create(launcher->arena);
  CUstream callers = launcher->stream; /* which may be one that cannot capture */
  launcher->stream = gpu_stream(arena, launcher->gpu);
  CU(cuStreamBeginCapture(launcher->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  Attempt attempt;
  TRY(attempt) run_calls(launcher, launcher->calls, launcher->steps->count);
  CUgraph graph;
  const CUresult ended = driver.cuStreamEndCapture(launcher->stream, &graph);
  launcher->stream = callers;
  if (ended == CUDA_SUCCESS) gpu_own(arena, launcher->gpu, GPU_GRAPH, graph);
  rethrow(&attempt);
  driver_check(ended, "cuStreamEndCapture");
  instantiate(launcher, arena, graph);
}

/* Returns false if this run differs from the last. */
static bool update_capture(Launcher *launcher) {
  bool repeats = true;
  for (Call *call = launcher->calls; call < launcher->calls + launcher->steps->count; call++) {
    prepare_call(launcher, call);
    if (call->outdated) launcher->graph = NULL, repeats = false;
    call->outdated = false;
  }
  if (repeats && !launcher->graph) capture_graph(launcher);
  return repeats;
}

bool launcher_is_settled(const Launcher *launcher) {
  return !launcher->captures || launcher->readback || launcher->graph_is_current;
}

void launcher_run(Launcher *launcher, DimValues *sizes, const CUdeviceptr *buffers, bool changed,
                  CUstream stream) {
  launcher->sizes = sizes;
  launcher->buffers = buffers;
  launcher->stream = stream;
  if (changed) launcher->graph_is_current = false;
  for (int id = 0; !launcher->graph_is_current && id < dim_symbol_count(launcher->dims); id++)
    note_symbol(launcher, id, dim_evaluate(sizes, dim_symbol_at(launcher->dims, id)->dim));
  if (launcher->watch && !launcher->graph_is_current)
    watch_poll(launcher->watch, sizes, buffers, &launcher->changes);

  CUstreamCaptureStatus capture;
  CU(cuStreamIsCapturing(stream, &capture));
  const bool capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
  if (capturing && launcher->readback)
    fail(KILN_UNSUPPORTED,
         "a model with branches, loops or sizes that depend on data cannot be captured into a "
         "CUDA graph");
  board_post(launcher->board, sizes, capturing, stream);
  const bool as_graph =
      !launcher->forgoes_graph && !capturing && !launcher->readback && launcher->steps->count;
  if (as_graph && !launcher->graph_is_current)
    launcher->graph_is_current = launcher->captures ? update_capture(launcher) : update_graph(launcher);
  if (!as_graph || !launcher->graph_is_current) {
    run_calls(launcher, launcher->calls, launcher->steps->count);
    /* The first graph is made at once, so that the second run is as fast as any. */
    if (as_graph && launcher->captures && !launcher->capture)
      launcher->graph_is_current = update_capture(launcher);
    return;
  }
  nvtxRangePushA("TensorKiln inference");
  const CUresult result = driver.cuGraphLaunch(launcher->graph, stream);
  nvtxRangePop();
  driver_check(result, "cuGraphLaunch");
}
