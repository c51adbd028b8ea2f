/* Running on a GPU: the bucket for the shapes, the address of each buffer, and copies to and from staging. */
#include "runtime/gpu_backend.h"

#include "base/integer.h"

#include <string.h>

/* An input goes up in pieces, so that the bus carries one while the host copies the next. */
enum { UPLOAD_PIECE_BYTES = 256 << 10 };

void gpu_context_create(kiln_context *context) {
  const kiln_engine *engine = context->engine;
  const GpuEngine *shared = engine->state;
  Arena *arena = context->arena;
  GpuContext *state = NEW(arena, GpuContext, 1);
  state->stream = gpu_stream(arena, engine->gpu);
  state->start = gpu_event(arena, engine->gpu, true);
  state->end = gpu_event(arena, engine->gpu, true);
  state->scratch = gpu_alloc(arena, engine->gpu, (size_t)max_of(shared->scratch_bytes, BUFFER_ALIGNMENT));
  state->tensors = NEW(arena, GpuTensor, engine->signature.tensors.count);
  state->buckets = NEW(arena, Bucket, shared->plan->schedules.count);
  state->libraries = gpu_engine_start_libraries(engine, arena);
  context->state = state;
}

static bool schedule_holds(const Schedule *schedule, const DimPool *dims, DimValues *sizes) {
  for (int id = 0; id < dim_symbol_count(dims); id++) {
    const Symbol *symbol = dim_symbol_at(dims, id);
    if (symbol->from_data) continue;
    const int64_t size = dim_evaluate(sizes, symbol->dim);
    if (size < schedule->ranges[id].min || size > schedule->ranges[id].max) return false;
  }
  return dim_evaluate(sizes, schedule->load) <= schedule->most_load;
}

static void start_bucket(kiln_context *context, Bucket *bucket, const Schedule *schedule) {
  const kiln_engine *engine = context->engine;
  const GpuEngine *shared = engine->state;
  const GpuContext *state = context->state;
  gpu_engine_load_kernels(engine, &schedule->steps);
  bucket->schedule = schedule;
  bucket->buffers = NEW(context->arena, CUdeviceptr, schedule->buffers.count);
  for (int i = 0; i < schedule->buffers.count; i++) {
    const Buffer *buffer = &schedule->buffers.items[i];
    if (buffer->kind == BUFFER_CONSTANT) bucket->buffers[i] = shared->constants[buffer->index];
    if (buffer->kind == BUFFER_SCRATCH) bucket->buffers[i] = state->scratch + (CUdeviceptr)buffer->offset;
  }
  bucket->launcher = launcher_create(context->arena, engine->gpu, engine->signature.dims, &schedule->steps,
                                     shared->functions, state->libraries);
  launcher_set_provider(bucket->launcher, gpu_context_provide, context);
  if (engine->serves_a_build) launcher_forgo_graph(bucket->launcher);
}

static Bucket *choose_bucket(kiln_context *context) {
  const Plan *plan = ((const GpuEngine *)context->engine->state)->plan;
  const GpuContext *state = context->state;
  EACH(schedule, plan->schedules) {
    if (!schedule_holds(schedule, plan->signature.dims, context->sizes)) continue;
    Bucket *bucket = &state->buckets[schedule - plan->schedules.items];
    if (!bucket->launcher) start_bucket(context, bucket, schedule);
    return bucket;
  }
  fail(KILN_INVALID_DATA, "the engine's plan is inconsistent: no bucket holds these shapes");
}

static void *reserve(kiln_context *context, Staging *staging, size_t bytes, bool on_host) {
  if (bytes <= staging->bytes) return staging->memory;
  bytes = (size_t)round_up(max_of((int64_t)bytes, (int64_t)staging->bytes / 2 * 3), BUFFER_ALIGNMENT);
  arena_destroy(staging->arena); /* freeing waits for the work that still uses it */
  *staging = (Staging){0};
  staging->arena = arena_create(context->arena);
  const Gpu *gpu = context->engine->gpu;
  staging->memory = on_host ? gpu_alloc_pinned(staging->arena, gpu, bytes)
                            : gpu_pointer(gpu_alloc(staging->arena, gpu, bytes));
  staging->bytes = bytes;
  return staging->memory;
}

/* A slot moves only between lifetimes, since a buffer's size is steady during its own. */
void gpu_context_provide(void *owner, int index) {
  kiln_context *context = owner;
  GpuContext *state = context->state;
  const Buffer *buffer = &state->bucket->schedule->buffers.items[index];
  if (buffer->kind != BUFFER_ELASTIC) return;
  while (state->slots.count <= buffer->index) PUSH(context->arena, state->slots, (Staging){0});
  const int64_t bytes = min_of(max_of(dim_evaluate(context->sizes, buffer->size), 1), MAX_BUFFER_BYTES);
  state->bucket->buffers[index] =
      gpu_address(reserve(context, &state->slots.items[buffer->index], (size_t)bytes, false));
}

/* Asking the driver keeps a pointer of the wrong kind from bringing down the process or its CUDA context. */
static Route choose_route(const Gpu *gpu, const void *data, bool waits) {
  unsigned kind = 0;
  int ordinal = -1;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  CU(cuPointerGetAttributes(COUNT_OF(asked), asked, (void *[]){&kind, &ordinal}, gpu_address(data)));
  if (kind == CU_MEMORYTYPE_DEVICE && ordinal == gpu->ordinal && gpu_address(data) % TENSOR_ALIGNMENT == 0)
    return IN_PLACE;
  /* Our own pinned memory can be reused only after a wait. */
  return !kind && waits ? THROUGH_PINNED : COPIED;
}

static void route_tensor(kiln_context *context, int index, bool waits) {
  const GpuContext *state = context->state;
  const Binding *binding = &context->bindings[index];
  GpuTensor *tensor = &state->tensors[index];
  if (!binding->needed) {
    tensor->route = IN_PLACE;
    tensor->address = state->scratch;
    return;
  }
  tensor->route = choose_route(context->engine->gpu, binding->data, waits);
  tensor->address =
      gpu_address(tensor->route == IN_PLACE ? binding->data
                                            : reserve(context, &tensor->on_device, binding->needed, false));
  if (tensor->route == THROUGH_PINNED) reserve(context, &tensor->on_host, binding->needed, true);
}

static void prepare(kiln_context *context, bool waits) {
  GpuContext *state = context->state;
  if (!context->changed && state->waits == waits) return;
  context->changed = state->moved = true;
  state->bucket = choose_bucket(context);
  for (int i = 0; i < context->engine->signature.tensors.count; i++) route_tensor(context, i, waits);
  const Schedule *schedule = state->bucket->schedule;
  EACH(buffer, schedule->buffers) {
    if (buffer->kind == BUFFER_TENSOR)
      state->bucket->buffers[buffer - schedule->buffers.items] = state->tensors[buffer->index].address;
  }
  state->waits = waits;
  context->changed = false;
}

static void upload(const GpuTensor *tensor, const Binding *binding, CUstream stream) {
  char *pinned = tensor->on_host.memory;
  for (size_t done = 0, piece; done < binding->needed; done += piece) {
    piece = (size_t)min_of(UPLOAD_PIECE_BYTES + (int64_t)done / 8, (int64_t)(binding->needed - done));
    memcpy(pinned + done, (const char *)binding->data + done, piece);
    CU(cuMemcpyAsync(tensor->address + done, gpu_address(pinned + done), piece, stream));
  }
}

static void submit(kiln_context *context, bool waits, CUstream stream) {
  prepare(context, waits);
  GpuContext *state = context->state;
  const Signature *signature = &context->engine->signature;
  for (int i = 0; i < signature->input_count; i++) {
    const GpuTensor *tensor = &state->tensors[i];
    const Binding *binding = &context->bindings[i];
    if (tensor->route == THROUGH_PINNED)
      upload(tensor, binding, stream);
    else if (tensor->route == COPIED)
      CU(cuMemcpyAsync(tensor->address, gpu_address(binding->data), binding->needed, stream));
  }
  launcher_run(state->bucket->launcher, context->sizes, state->bucket->buffers, state->moved, stream);
  state->moved = false;
  for (int i = signature->input_count; i < signature->tensors.count; i++) {
    const GpuTensor *tensor = &state->tensors[i];
    const size_t bytes = tensor->route == IN_PLACE ? 0 : context_tensor_bytes(context, i);
    ASSERT(bytes <= context->bindings[i].needed);
    const void *to = tensor->route == THROUGH_PINNED ? tensor->on_host.memory : context->bindings[i].data;
    if (bytes) CU(cuMemcpyAsync(gpu_address(to), tensor->address, bytes, stream));
  }
}

void gpu_context_enqueue(kiln_context *context, void *stream) { submit(context, false, stream); }

void gpu_context_run(kiln_context *context) {
  const GpuContext *state = context->state;
  const Signature *signature = &context->engine->signature;
  submit(context, true, state->stream);
  CU(cuStreamSynchronize(state->stream));
  for (int i = signature->input_count; i < signature->tensors.count; i++)
    if (state->tensors[i].route == THROUGH_PINNED)
      memcpy(context->bindings[i].data, state->tensors[i].on_host.memory, context_tensor_bytes(context, i));
}
