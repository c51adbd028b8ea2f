/* Shapes and bindings, which are checked alike for every device. */
#include "runtime/engine.h"

#include "base/integer.h"

#include <inttypes.h>
#include <string.h>

kiln_context *context_create(Arena *arena, const kiln_engine *engine) {
  const Signature *signature = &engine->signature;
  kiln_context *context = NEW(arena, kiln_context, 1);
  *context = (kiln_context){.arena = arena,
                            .engine = engine,
                            .sizes = dim_values_create(arena, signature->dims),
                            .bindings = NEW(arena, Binding, signature->tensors.count),
                            .symbol_sources = NEW(arena, int, dim_symbol_count(signature->dims)),
                            .changed = true};
  for (int i = 0; i < signature->input_count; i++)
    memcpy(context->bindings[i].dims, engine->tensors[i].opt, sizeof engine->tensors[i].opt);
  engine->backend->context_create(context);
  return context;
}

typedef struct SizesText {
  char chars[MAX_RANK * 24];
} SizesText;

static SizesText sizes_text(int rank, const int64_t *dims) {
  SizesText text = {"a scalar"};
  for (size_t axis = 0, length = 0; axis < (size_t)rank; axis++)
    length += (size_t)snprintf(text.chars + length, sizeof text.chars - length, "%s%" PRId64, axis ? "x" : "",
                               dims[axis]);
  return text;
}

static void check_range(const kiln_tensor_info *info, int rank, const int64_t *dims) {
  bool fits = rank == info->rank;
  for (int axis = 0; fits && axis < rank; axis++)
    fits = dims[axis] >= info->min[axis] && dims[axis] <= info->max[axis];
  if (fits) return;
  const SizesText given = sizes_text(rank, dims), min = sizes_text(info->rank, info->min),
                  max = sizes_text(info->rank, info->max);
  if (strcmp(min.chars, max.chars) == 0)
    fail(KILN_INVALID_ARGUMENT,
         "the shape of input \"%s\" is out of range: got %s, but the engine takes only %s", info->name,
         given.chars, min.chars);
  fail(KILN_INVALID_ARGUMENT,
       "the shape of input \"%s\" is out of range: got %s, but the engine was built for %s to %s", info->name,
       given.chars, min.chars, max.chars);
}

void context_set_shape(kiln_context *context, int tensor, int rank, const int64_t *dims) {
  const kiln_tensor_info *info = &context->engine->tensors[tensor];
  if (!info->is_input)
    fail(KILN_INVALID_ARGUMENT, "\"%s\" is an output: its shape follows from the inputs'", info->name);
  if (rank < 0 || rank > MAX_RANK)
    fail(KILN_INVALID_ARGUMENT, "input \"%s\" has rank %d, not %d", info->name, info->rank, rank);
  check_range(info, rank, dims);
  int64_t *kept = context->bindings[tensor].dims;
  for (int axis = 0; axis < rank; axis++) {
    if (kept[axis] != dims[axis]) context->shapes_checked = context->has_run = false;
    kept[axis] = dims[axis];
  }
}

void context_bind(kiln_context *context, int tensor, void *data, size_t bytes) {
  Binding *binding = &context->bindings[tensor];
  if (binding->data != data || binding->bytes != bytes) context->bindings_checked = false;
  binding->data = data;
  binding->bytes = bytes;
}

static void set_symbols(kiln_context *context) {
  const Signature *signature = &context->engine->signature;
  for (int id = 0; id < dim_symbol_count(signature->dims); id++) context->symbol_sources[id] = -1;
  for (int i = 0; i < signature->input_count; i++) {
    const PlanTensor *input = &signature->tensors.items[i];
    for (int axis = 0; axis < input->shape.rank; axis++) {
      const Symbol *symbol = dim_as_symbol(input->shape.dims[axis]);
      if (!symbol) continue;
      const int64_t size = context->bindings[i].dims[axis];
      int *source = &context->symbol_sources[symbol->id];
      if (*source < 0) {
        *source = i;
        dim_values_set(context->sizes, symbol->id, size);
      } else if (dim_evaluate(context->sizes, symbol->dim) != size) {
        fail(KILN_INVALID_ARGUMENT,
             "the size \"%s\" is %" PRId64 " in input \"%s\" but %" PRId64 " in \"%s\"", symbol->name,
             dim_evaluate(context->sizes, symbol->dim), signature->tensors.items[*source].name, size,
             input->name);
      }
    }
  }
}

static size_t measure(kiln_context *context, int index, int64_t (*evaluate)(DimValues *, Dim)) {
  const PlanTensor *tensor = &context->engine->signature.tensors.items[index];
  size_t bytes = kiln_type_size(tensor->type);
  for (int axis = 0; axis < tensor->shape.rank; axis++)
    if (__builtin_mul_overflow(bytes, max_of(evaluate(context->sizes, tensor->shape.dims[axis]), 0), &bytes))
      fail(KILN_UNSUPPORTED, "the size of tensor \"%s\" overflows 64 bits at these shapes", tensor->name);
  return bytes;
}

size_t context_tensor_bytes(kiln_context *context, int tensor) {
  return measure(context, tensor, dim_evaluate);
}

void context_check_shapes(kiln_context *context) {
  if (context->shapes_checked) return;
  const Signature *signature = &context->engine->signature;
  context->bindings_checked = false;
  set_symbols(context);
  for (int i = 0; i < dim_check_count(signature->dims); i++) {
    const DimCheck *check = dim_check_at(signature->dims, i);
    if (!dim_depends_on_data(check->condition) && !dim_evaluate(context->sizes, check->condition))
      fail(KILN_INVALID_ARGUMENT, "the input shapes do not fit the model: %s", check->message);
  }
  for (int i = 0; i < signature->tensors.count; i++)
    context->bindings[i].needed = measure(context, i, dim_evaluate_max);
  context->shapes_checked = true;
}

static bool bindings_overlap(const Binding *a, const Binding *b) {
  const uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
  return a->needed && b->needed && a_start < b_start + b->needed && b_start < a_start + a->needed;
}

void context_check(kiln_context *context) {
  context_check_shapes(context);
  if (context->bindings_checked) return;
  const kiln_engine *engine = context->engine;
  for (int i = 0; i < engine->signature.tensors.count; i++) {
    const Binding *binding = &context->bindings[i];
    const char *name = engine->tensors[i].name;
    if (binding->needed && !binding->data) fail(KILN_INVALID_ARGUMENT, "no memory is bound to \"%s\"", name);
    if (binding->needed > binding->bytes)
      fail(KILN_INVALID_ARGUMENT, "\"%s\" needs %zu bytes at these shapes, but %zu are bound", name,
           binding->needed, binding->bytes);
    for (int other = 0; other < i && !engine->tensors[i].is_input; other++)
      if (bindings_overlap(binding, &context->bindings[other]))
        fail(KILN_INVALID_ARGUMENT, "the memory bound to output \"%s\" overlaps that of \"%s\"", name,
             engine->tensors[other].name);
  }
  context->bindings_checked = context->changed = true;
}

void context_get_shape(kiln_context *context, int tensor, int64_t *dims) {
  const bool is_input = context->engine->tensors[tensor].is_input;
  if (!is_input) context_check_shapes(context);
  const Shape *shape = &context->engine->signature.tensors.items[tensor].shape;
  for (int axis = 0; axis < shape->rank; axis++) {
    if (is_input)
      dims[axis] = context->bindings[tensor].dims[axis];
    else if (!context->has_run && dim_depends_on_data(shape->dims[axis]))
      dims[axis] = -1;
    else
      dims[axis] = dim_evaluate(context->sizes, shape->dims[axis]);
  }
}
