/* The DIMS and PLAN sections. Each function serves both directions; see codec.h. */
#include "plan/plan_file.h"

#include <limits.h>

typedef struct PlanCodec {
  Codec *codec;
  DimProgram *program; /* when writing */
  ARRAY(Dim) dims;     /* when reading: each instruction's value */
  int symbol_count;
  int depth;
} PlanCodec;

static Dim dim_at(const PlanCodec *file, int64_t instruction) {
  ASSERT(file->dims.items);
  return file->dims.items[instruction];
}

static void code_dim(PlanCodec *file, Dim *dim) {
  if (file->codec->reading)
    *dim = dim_at(file, codec_bounded(file->codec, 0, 0, file->dims.count - 1));
  else
    codec_bounded(file->codec, dim_program_add(file->program, *dim), 0, INT_MAX);
}

static void code_address(PlanCodec *file, Address *address) {
  CODEC_FIELD(file->codec, address->buffer, 0, INT_MAX);
  code_dim(file, &address->offset);
}

static void code_tensor_map(PlanCodec *file, TensorMapRecipe *map) {
  Codec *codec = file->codec;
  codec_type(codec, &map->type);
  CODEC_FIELD(codec, map->tf32, 0, map->type == KILN_FLOAT32);
  CODEC_FIELD(codec, map->rank, 1, TENSOR_MAP_RANK);
  CODEC_FIELD(codec, map->swizzle, 0, 128);
  CODEC_FIELD(codec, map->im2col, 0, 1);
  for (int axis = 0; axis < map->rank; axis++) {
    code_dim(file, &map->sizes[axis]);
    if (axis) code_dim(file, &map->strides[axis]);
    CODEC_FIELD(codec, map->box[axis], 0, INT_MAX);
    CODEC_FIELD(codec, map->steps[axis], 0, INT_MAX);
  }
  for (int axis = 0; map->im2col && axis < map->rank - 2; axis++) {
    code_dim(file, &map->lower[axis]);
    code_dim(file, &map->upper[axis]);
  }
}

static void code_argument(PlanCodec *file, Argument *argument) {
  Codec *codec = file->codec;
  CODEC_FIELD(codec, argument->kind, 0, ARGUMENT_POSTED);
  CODEC_FIELD(codec, argument->position, 0, INT_MAX);
  if (!argument_has_address(argument)) {
    code_dim(file, &argument->number);
    return;
  }
  code_address(file, &argument->address);
  CODEC_FIELD(codec, argument->written, 0, 1);
  if (argument->kind != ARGUMENT_TENSOR_MAP) return;
  if (codec->reading) argument->map = NEW(codec->arena, TensorMapRecipe, 1);
  code_tensor_map(file, (TensorMapRecipe *)argument->map);
}

static void code_launch(PlanCodec *file, Step *step) {
  Codec *codec = file->codec;
  CODEC_FIELD(codec, step->kernel, 0, INT_MAX);
  for (int axis = 0; axis < 3; axis++) code_dim(file, &step->grid[axis]);
  CODEC_FIELD(codec, step->threads, 0, INT_MAX);
  CODEC_FIELD(codec, step->shared_bytes, 0, INT_MAX);
  code_dim(file, &step->spread_bytes);
  CODEC_FIELD(codec, step->overlaps, 0, 1);
}

static void code_work(PlanCodec *file, Step *step) {
  Codec *codec = file->codec;
  CODEC_FIELD(codec, step->parameter_bytes, 0, INT_MAX);
  CODEC_ARRAY(codec, step->arguments);
  EACH(argument, step->arguments) code_argument(file, argument);
  code_dim(file, &step->flops);
  code_dim(file, &step->bytes);
  CODEC_FIELD(codec, step->tensor_cores, 0, 1);
}

static void code_steps(PlanCodec *file, Steps *steps) {
  Codec *codec = file->codec;
  if (++file->depth > MAX_STEP_DEPTH) codec_damaged("its steps nest too deeply");
  CODEC_ARRAY(codec, *steps);
  EACH(step, *steps) {
    CODEC_FIELD(codec, step->kind, 0, STEP_LIBRARY);
    codec_string(codec, &step->nodes);
    codec_string(codec, &step->tactic);
    CODEC_ARRAY(codec, step->after);
    EACH(earlier, step->after) CODEC_FIELD(codec, *earlier, 0, INT_MAX);
    if (step->kind == STEP_LAUNCH) code_launch(file, step);
    if (step->kind == STEP_LIBRARY) CODEC_FIELD(codec, step->library, 0, LIBRARY_COUNT - 1);
    if (step_is_queued(step)) code_work(file, step);
    if (step->kind == STEP_LOOP) CODEC_FIELD(codec, step->conditional, 0, 1);
    if (step_sets_symbol(step)) CODEC_FIELD(codec, step->symbol, 0, INT_MAX);
    if (step->kind == STEP_SET_SIZE || step->kind == STEP_LOOP) code_dim(file, &step->number);
    if (step_reads_back(step)) code_address(file, &step->address);
    for (int i = 0; i < step_body_count(step); i++) code_steps(file, &step->bodies[i]);
  }
  file->depth--;
}

static void code_schedule(PlanCodec *file, Schedule *schedule) {
  Codec *codec = file->codec;
  if (codec->reading) schedule->ranges = NEW(codec->arena, Range, file->symbol_count);
  for (int id = 0; id < file->symbol_count; id++) {
    codec_integer(codec, &schedule->ranges[id].min);
    codec_integer(codec, &schedule->ranges[id].max);
  }
  code_dim(file, &schedule->load);
  codec_integer(codec, &schedule->most_load);
  CODEC_FIELD(codec, schedule->scratch_bytes, 0, MAX_BUFFER_BYTES);
  CODEC_ARRAY(codec, schedule->buffers);
  EACH(buffer, schedule->buffers) {
    CODEC_FIELD(codec, buffer->kind, 0, BUFFER_ELASTIC);
    if (buffer->kind == BUFFER_SCRATCH) {
      CODEC_FIELD(codec, buffer->bytes, 0, MAX_BUFFER_BYTES);
      CODEC_FIELD(codec, buffer->offset, 0, MAX_BUFFER_BYTES);
    } else {
      CODEC_FIELD(codec, buffer->index, 0, INT_MAX);
    }
    if (buffer->kind == BUFFER_ELASTIC) code_dim(file, &buffer->size);
  }
  code_steps(file, &schedule->steps);
}

static void code_signature(PlanCodec *file, Signature *signature) {
  Codec *codec = file->codec;
  CODEC_ARRAY(codec, signature->tensors);
  EACH(tensor, signature->tensors) {
    codec_string(codec, &tensor->name);
    codec_type(codec, &tensor->type);
    CODEC_FIELD(codec, tensor->shape.rank, 0, MAX_RANK);
    for (int axis = 0; axis < tensor->shape.rank; axis++) code_dim(file, &tensor->shape.dims[axis]);
  }
  CODEC_FIELD(codec, signature->input_count, 0, signature->tensors.count);
  codec_integer(codec, &signature->reach);
  codec_integer(codec, &signature->period);

  const int check_count = (int)codec_bounded(codec, dim_check_count(signature->dims), 0, INT_MAX);
  for (int i = 0; i < check_count; i++) {
    DimCheck check = codec->reading ? (DimCheck){0} : *dim_check_at(signature->dims, i);
    code_dim(file, &check.condition);
    codec_string(codec, &check.message);
    if (codec->reading) dim_require(signature->dims, check.condition, "%s", check.message);
  }
}

static void code_plan(PlanCodec *file, Plan *plan) {
  Codec *codec = file->codec;
  file->symbol_count = dim_symbol_count(plan->signature.dims);
  codec_section(codec, PLAN_SECTION);
  codec_string(codec, &plan->device_name);
  CODEC_FIELD(codec, plan->sm, 0, INT_MAX);
  CODEC_FIELD(codec, plan->ptx, 0, 1);
  CODEC_FIELD(codec, plan->generation, 0, INT_MAX);
  code_signature(file, &plan->signature);
  CODEC_ARRAY(codec, plan->kernels);
  EACH(kernel, plan->kernels) {
    codec_block(codec, &kernel->cubin);
    CODEC_FIELD(codec, kernel->shared_bytes, 0, INT_MAX);
  }
  CODEC_ARRAY(codec, plan->constants);
  EACH(constant, plan->constants) codec_block(codec, constant);
  CODEC_ARRAY(codec, plan->schedules);
  EACH(schedule, plan->schedules) code_schedule(file, schedule);
}

/* An instruction that names a symbol also declares it, so that a bound's instructions come before. */
static void code_symbol(PlanCodec *file, Symbol *symbol) {
  Codec *codec = file->codec;
  codec_string(codec, &symbol->name);
  CODEC_FIELD(codec, symbol->from_data, 0, 1);
  if (symbol->from_data) {
    code_dim(file, &symbol->bound);
    return;
  }
  CODEC_FIELD(codec, symbol->min, 0, INT64_MAX);
  CODEC_FIELD(codec, symbol->opt, symbol->min, INT64_MAX);
  CODEC_FIELD(codec, symbol->max, symbol->opt, INT64_MAX);
}

static Dim read_symbol(PlanCodec *file, DimPool *pool) {
  Symbol symbol = {0};
  code_symbol(file, &symbol);
  return symbol.from_data ? dim_data_symbol(pool, symbol.name, symbol.bound)
                          : dim_symbol(pool, symbol.name, symbol.min, symbol.opt, symbol.max);
}

static void code_dims(PlanCodec *file, DimPool *pool) {
  Codec *codec = file->codec;
  codec_section(codec, "DIMS");
  int count = 0;
  const DimInstruction *written = codec->reading ? NULL : dim_program_instructions(file->program, &count);
  CODEC_FIELD(codec, count, 0, INT_MAX);
  for (int i = 0; i < count; i++) {
    DimInstruction instruction = written ? written[i] : (DimInstruction){0};
    CODEC_FIELD(codec, instruction.op, 0, DIM_EQUAL);
    if (instruction.op == DIM_CONSTANT) {
      codec_integer(codec, &instruction.a);
      if (!written) PUSH(codec->arena, file->dims, dim_of(instruction.a));
    } else if (instruction.op == DIM_SYMBOL) {
      if (written)
        code_symbol(file, (Symbol *)dim_symbol_at(pool, (int)instruction.a));
      else
        PUSH(codec->arena, file->dims, read_symbol(file, pool));
    } else {
      CODEC_FIELD(codec, instruction.a, 0, i - 1);
      CODEC_FIELD(codec, instruction.b, 0, i - 1);
      if (!written)
        PUSH(codec->arena, file->dims,
             dim_apply(instruction.op, dim_at(file, instruction.a), dim_at(file, instruction.b)));
    }
  }
}

void plan_write(Codec *codec, const Plan *plan) {
  PlanCodec file = {.codec = codec, .program = dim_program_create(codec->arena)};
  DimPool *pool = plan->signature.dims;
  for (int id = 0; id < dim_symbol_count(pool); id++) {
    const Symbol *symbol = dim_symbol_at(pool, id);
    if (symbol->from_data) dim_program_add(file.program, symbol->bound);
    dim_program_add(file.program, symbol->dim);
  }
  code_plan(&file, (Plan *)plan);
  code_dims(&file, pool);
}

const Plan *plan_read(Codec *codec) {
  PlanCodec file = {.codec = codec};
  Plan *plan = NEW(codec->arena, Plan, 1);
  plan->signature.dims = dim_pool_create(codec->arena);
  code_dims(&file, plan->signature.dims);
  code_plan(&file, plan);
  plan_verify(plan);
  return plan;
}
