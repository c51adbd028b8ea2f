#include "tactics/recipe.h"

#include "base/bulk.h"
#include "base/integer.h"

#include <inttypes.h>
#include <string.h>

static Address address_of(Recipe *recipe, Memory memory, Dim offset) {
  if (memory.owner || memory.packed)
    EACH(known, recipe->memories)
      if (known->owner == memory.owner && known->packed == memory.packed)
        return (Address){(int)(known - recipe->memories.items), offset};
  PUSH(recipe->arena, recipe->memories, memory);
  return (Address){recipe->memories.count - 1, offset};
}

int64_t owner_bytes(const Value *owner) {
  return max_of(dim_range(dim_times(owner->layout.elements, (int64_t)kiln_type_size(owner->type))).max, 0);
}

Address recipe_value(Recipe *recipe, const Value *value) {
  const Value *owner = value->layout.owner;
  return address_of(recipe, (Memory){.owner = owner, .bytes = owner_bytes(owner)},
                    dim_times(value->layout.offset, (int64_t)kiln_type_size(value->type)));
}

Address recipe_scratch(Recipe *recipe, Dim bytes) {
  return address_of(recipe, (Memory){.bytes = dim_range(bytes).max, .size = bytes}, dim_of(0));
}

Address recipe_packed(Recipe *recipe, Hash key, int64_t bytes, void (*fill)(void *memory, const void *state),
                      const void *state) {
  key = hash_integer(key, bytes);
  void **packed = table_slot(&recipe->pantry->packed, &key, sizeof key);
  if (!*packed) {
    *packed = bulk_alloc(recipe->pantry->arena, (size_t)bytes);
    fill(*packed, state);
  }
  return address_of(recipe, (Memory){.packed = *packed, .bytes = bytes}, dim_of(0));
}

Launch *recipe_launch(Recipe *recipe, const char *file) {
  Launch *launch = NEW(recipe->arena, Launch, 1);
  launch->recipe = recipe;
  launch->file = file;
  launch->names.arena = recipe->arena;
  launch->macros = launch->fields = launch->code = (Text){.arena = recipe->arena};
  for (int axis = 0; axis < 3; axis++) launch->step.grid[axis] = dim_of(1);
  PUSH(recipe->arena, recipe->launches, launch);
  return launch;
}

void launch_define(Launch *launch, const char *name, const char *format, ...) {
  text_format(&launch->macros, "#define %s ", name);
  va_list arguments;
  va_start(arguments, format);
  text_format_list(&launch->macros, format, arguments);
  va_end(arguments);
  text_format(&launch->macros, "\n");
}

void launch_settings(Launch *launch, const Setting *settings, int count) {
  for (int i = 0; i < count; i++) launch_define(launch, settings[i].name, "%d", settings[i].value);
}

/* Fields are laid out as the device compiler will: each at its natural alignment. */
static void add_field(Launch *launch, Argument argument, const char *declaration) {
  Step *step = &launch->step;
  int end = 0, alignment = (int)min_of(argument_bytes(&argument), 64), widest = alignment;
  EACH(earlier, step->arguments) {
    end = earlier->position + argument_bytes(earlier);
    widest = (int)max_of(widest, min_of(argument_bytes(earlier), 64));
  }
  argument.position = (int)round_up(end, alignment);
  step->parameter_bytes = (int)round_up(argument.position + argument_bytes(&argument), widest);
  PUSH(launch->recipe->arena, step->arguments, argument);
  text_format(&launch->fields, "  %s;\n", declaration);
}

const char *launch_size(Launch *launch, Dim size) {
  Arena *arena = launch->recipe->arena;
  const Range range = dim_range(size);
  const bool narrow = range.min > INT32_MIN && range.max <= INT32_MAX;
  if (range.min == range.max) {
    if (range.min == INT64_MIN) return "(-9223372036854775807ll - 1)";
    return arena_format(arena, range.min < 0 ? "(%" PRId64 "%s)" : "%" PRId64 "%s", range.min,
                        narrow ? "" : "ll");
  }
  const bool posted = launch->steady && !dim_depends_on_data(size);
  const ArgumentKind kind = posted ? ARGUMENT_POSTED : narrow ? ARGUMENT_INT32 : ARGUMENT_INT64;
  int index = 0;
  for (; index < launch->step.arguments.count; index++) {
    const Argument *known = &launch->step.arguments.items[index];
    if (known->kind == kind && dim_same(known->number, size)) break;
  }
  if (index == launch->step.arguments.count)
    add_field(launch, (Argument){.kind = kind, .number = size},
              arena_format(arena, posted ? "const %s *size%d" : "%s size%d", narrow ? "int" : "i64", index));
  return arena_format(arena, posted ? "load_posted(p.size%d)" : "p.size%d", index);
}

static Dim at_least_optimum(Dim size) { return dim_max(size, dim_of(dim_optimum(size))); }

void launch_steadily(Launch *launch, Dim blocks) {
  launch->steady = launch->recipe->restless;
  const Range range = dim_range(blocks);
  const bool has_spares = launch->steady && range.min < range.max && !dim_depends_on_data(blocks);
  launch->step.grid[0] = has_spares ? dim_mul(at_least_optimum(blocks), dim_less(dim_of(0), blocks)) : blocks;
  if (has_spares) launch_define(launch, "BLOCKS_NEEDED", "%s", launch_size(launch, blocks));
}

Dim launch_mapped_rows(const Launch *launch, const Value *matrix, Dim rows, Dim pitch) {
  const Value *owner = matrix->layout.owner;
  const bool is_scratch = owner->producer && !owner->is_output && !dim_depends_on_data(rows);
  const bool ends_buffer = dim_is_constant(pitch) &&
                           dim_at_most(matrix->layout.offset, dim_plus(pitch, -1)) &&
                           dim_same(dim_mul(rows, pitch), owner->layout.elements);
  return launch->steady && is_scratch && ends_buffer ? at_least_optimum(rows) : rows;
}

void launch_define_size(Launch *launch, const char *name, Dim size) {
  launch_define(launch, name, "%s", launch_size(launch, size));
}

const char *launch_float(Launch *launch, float number) {
  Arena *arena = launch->recipe->arena;
  int32_t bits;
  memcpy(&bits, &number, sizeof bits);
  void **name = table_slot(&launch->names, &bits, sizeof bits);
  if (!*name) {
    const int index = launch->step.arguments.count;
    add_field(launch, (Argument){.kind = ARGUMENT_INT32, .number = dim_of(bits)},
              arena_format(arena, "float number%d", index));
    *name = arena_format(arena, "p.number%d", index);
  }
  return *name;
}

void launch_define_direction(Launch *launch) {
  add_field(launch, (Argument){.kind = ARGUMENT_INT32}, "int backwards");
  launch->direction = launch->step.arguments.count;
}

void launch_define_prefetch(Launch *launch) {
  add_field(launch, (Argument){.kind = ARGUMENT_INT32}, "u32 next_bytes");
  launch->prefetch = launch->step.arguments.count;
  add_field(launch, (Argument){.kind = ARGUMENT_POINTER}, "const char *next_weights");
}

const char *launch_pointer(Launch *launch, Address address, kiln_type type, Access access) {
  Arena *arena = launch->recipe->arena;
  const char *qualified = arena_format(arena, "%s%s", access == WRITE ? "" : "const ", device_type(type));
  const Hash identity = hash_string(
      hash_bytes(hash_integer((Hash){0}, address.buffer), &address.offset, sizeof address.offset), qualified);
  void **name = table_slot(&launch->names, &identity, sizeof identity);
  if (!*name) {
    const int index = launch->step.arguments.count;
    add_field(launch, (Argument){.kind = ARGUMENT_POINTER, .address = address, .written = access == WRITE},
              arena_format(arena, "%s *data%d", qualified, index));
    *name = arena_format(arena, "p.data%d", index);
  }
  return *name;
}

void launch_tensor_map(Launch *launch, const char *name, Address address, const TensorMapRecipe *map,
                       Access access) {
  Arena *arena = launch->recipe->arena;
  add_field(launch,
            (Argument){.kind = ARGUMENT_TENSOR_MAP,
                       .address = address,
                       .written = access == WRITE,
                       .map = arena_copy(arena, map, sizeof *map)},
            arena_format(arena, "TensorMap %s", name));
}

const char *launch_source(const Launch *launch) {
  return arena_format(
      launch->recipe->arena, "#include \"base.cuh\"\n%sstruct Params {\n%s};\n%s#include \"%s\"\n",
      text_string(&launch->macros), text_string(&launch->fields), text_string(&launch->code), launch->file);
}

void recipe_keep(Recipe *kept, const Recipe *recipe) {
  Arena *arena = kept->arena;
  kept->memories = recipe->memories;
  COPY_ITEMS(arena, kept->memories);
  EACH(at, recipe->launches) {
    Launch *launch = arena_copy(arena, *at, sizeof **at);
    launch->recipe = kept;
    launch->names = (Table){0};
    launch->macros = launch->fields = launch->code = (Text){0};
    step_keep_arguments(arena, &launch->step);
    PUSH(arena, kept->launches, launch);
  }
}

const char *device_type(kiln_type type) {
  static const char *const names[] = {
      [KILN_FLOAT32] = "float", [KILN_FLOAT64] = "double",   [KILN_FLOAT16] = "f16",
      [KILN_BFLOAT16] = "bf16", [KILN_FLOAT8_E4M3] = "e4m3", [KILN_FLOAT8_E5M2] = "e5m2",
      [KILN_BOOL] = "u8",       [KILN_INT8] = "i8",          [KILN_INT16] = "i16",
      [KILN_INT32] = "i32",     [KILN_INT64] = "i64",        [KILN_UINT8] = "u8",
      [KILN_UINT16] = "u16",    [KILN_UINT32] = "u32",       [KILN_UINT64] = "u64"};
  return names[type];
}
