#include "runtime/watch.h"

#include "base/table.h"
#include "runtime/arguments.h"

typedef struct WatchedSize {
  int instruction;
  int64_t value;
} WatchedSize;

struct Watch {
  Table places; /* from a size to an int, its place in `sizes` */
  ARRAY(WatchedSize) sizes;
  DimProgram *program; /* a bucket is mostly cold in the caches, where this is far quicker than Dims */
  ARRAY(int64_t) results;
  ARRAY(CUdeviceptr) buffers;
};

static uint64_t bit_of(int place) { return (uint64_t)1 << place % 64; }

Watch *watch_create(Arena *arena) {
  Watch *watch = NEW(arena, Watch, 1);
  watch->places.arena = arena;
  watch->program = dim_program_create(arena);
  return watch;
}

static uint64_t watch_size(Watch *watch, Dim size) {
  if (dim_is_constant(size)) return 0;
  void **place = table_slot(&watch->places, &size, sizeof size);
  if (!*place) {
    *place = arena_copy(watch->places.arena, &watch->sizes.count, sizeof(int));
    PUSH(watch->places.arena, watch->sizes,
         (WatchedSize){.instruction = dim_program_add(watch->program, size)});
    int count;
    dim_program_instructions(watch->program, &count);
    while (watch->results.count < count) PUSH(watch->places.arena, watch->results, 0);
  }
  return bit_of(*(int *)*place);
}

static uint64_t watch_buffer(Watch *watch, int buffer) {
  while (watch->buffers.count <= buffer) PUSH(watch->places.arena, watch->buffers, 0);
  return bit_of(buffer);
}

Watched watch_step(Watch *watch, const Step *step) {
  Watched watched = {.sizes = watch_size(watch, step->spread_bytes)};
  for (int axis = 0; axis < 3; axis++) watched.sizes |= watch_size(watch, step->grid[axis]);
  EACH(argument, step->arguments) {
    const ArgumentSizes sizes = argument_open_sizes(argument);
    for (int i = 0; i < sizes.count; i++) watched.sizes |= watch_size(watch, sizes.items[i]);
    if (argument_has_address(argument)) watched.buffers |= watch_buffer(watch, argument->address.buffer);
  }
  return watched;
}

void watch_poll(Watch *watch, DimValues *sizes, const CUdeviceptr *buffers, Watched *changes) {
  dim_program_run(watch->program, sizes, watch->results.items);
  for (int i = 0; i < watch->sizes.count; i++) {
    WatchedSize *known = &watch->sizes.items[i];
    const int64_t value = watch->results.items[known->instruction];
    if (value != known->value) changes->sizes |= bit_of(i);
    known->value = value;
  }
  for (int i = 0; i < watch->buffers.count; i++) {
    if (buffers[i] != watch->buffers.items[i]) changes->buffers |= bit_of(i);
    watch->buffers.items[i] = buffers[i];
  }
}
