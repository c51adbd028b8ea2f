/* The rules of plan.h, checked after planning and on every load. */
#include "plan/occupancy.h"

#include "plan/elastic.h"

#include <string.h>

typedef struct Verifier {
  Arena *arena;
  const Plan *plan;
  const Schedule *schedule;
} Verifier;

static void require(bool condition, const char *rule) {
  if (!condition) fail(KILN_INVALID_DATA, "the engine's plan is inconsistent: %s", rule);
}

static bool within(int index, int count) { return index >= 0 && index < count; }

static void verify_address(const Verifier *verifier, Address address, bool written) {
  require(within(address.buffer, verifier->schedule->buffers.count), "a step names no buffer");
  const Buffer *buffer = &verifier->schedule->buffers.items[address.buffer];
  const bool is_input =
      buffer->kind == BUFFER_TENSOR && buffer->index < verifier->plan->signature.input_count;
  require(!written || (buffer->kind != BUFFER_CONSTANT && !is_input), "a step writes a constant or an input");
}

static void verify_launch(const Verifier *verifier, const Step *step) {
  if (step->kind == STEP_LIBRARY) {
    require(step->parameter_bytes == sizeof(LibraryCall), "a library call has the wrong size");
  } else {
    require(within(step->kernel, verifier->plan->kernels.count), "a step names no kernel");
    require(step->shared_bytes <= verifier->plan->kernels.items[step->kernel].shared_bytes,
            "a step takes more shared memory than its kernel");
  }
  require(step->parameter_bytes <= MAX_PARAMETER_BYTES, "a kernel has too many parameters");
  EACH(argument, step->arguments) {
    require(within(argument->position, step->parameter_bytes - argument_bytes(argument) + 1),
            "an argument lies outside its kernel's parameters");
    require(argument->kind != ARGUMENT_POSTED || !dim_depends_on_data(argument->number),
            "a posted size depends on data");
    if (argument_has_address(argument)) verify_address(verifier, argument->address, argument->written);
  }
}

static void verify_steps(const Verifier *verifier, const Steps *steps) {
  const DimPool *dims = verifier->plan->signature.dims;
  EACH(step, *steps) {
    EACH(earlier, step->after) {
      require(within(*earlier, (int)(step - steps->items)), "a step waits for one that is not before it");
    }
    if (step_is_queued(step)) verify_launch(verifier, step);
    if (step_reads_back(step)) verify_address(verifier, step->address, false);
    if (step_sets_symbol(step))
      require(within(step->symbol, dim_symbol_count(dims)) && dim_symbol_at(dims, step->symbol)->from_data,
              "a step sets a size that does not come from data");
    for (int i = 0; i < step_body_count(step); i++) verify_steps(verifier, &step->bodies[i]);
  }
}

static bool waits_for(const Verifier *verifier, const Lifetimes *lifetimes, int later, int earlier) {
  if (later == earlier || later >= lifetimes->settled[earlier]) return true;
  Arena *arena = arena_create(verifier->arena);
  bool *awaited = NEW(arena, bool, later - earlier + 1);
  awaited[later - earlier] = true;
  for (int i = later; i > earlier && !awaited[0]; i--) {
    if (!awaited[i - earlier]) continue;
    EACH(before, verifier->schedule->steps.items[i].after) {
      if (*before >= earlier) awaited[*before - earlier] = true;
    }
  }
  const bool found = awaited[0];
  arena_destroy(arena);
  return found;
}

/* Each use of a buffer is ordered against the writes on either side of it. */
static void verify_order(const Verifier *verifier, const Lifetimes *lifetimes) {
  const int count = lifetimes->uses.count, buffer_count = verifier->schedule->buffers.count;
  for (int backwards = 0; backwards < 2; backwards++) {
    const Use **writes = NEW(verifier->arena, const Use *, buffer_count);
    for (int i = 0; i < count; i++) {
      const Use *use = &lifetimes->uses.items[backwards ? count - 1 - i : i], *write = writes[use->buffer];
      if (write)
        require(backwards ? waits_for(verifier, lifetimes, write->position, use->position)
                          : waits_for(verifier, lifetimes, use->position, write->position),
                "no dependency orders a write and another use of its buffer");
      if (use->written) writes[use->buffer] = use;
    }
  }
}

static void verify_schedule(const Verifier *verifier) {
  const Schedule *schedule = verifier->schedule;
  verify_steps(verifier, &schedule->steps);
  const Lifetimes lifetimes = lifetimes_find(verifier->arena, schedule);
  if (lifetimes.settled) verify_order(verifier, &lifetimes);

  Occupancy *occupancy = occupancy_create(verifier->arena, lifetimes.position_count);
  Occupancy *slots = occupancy_create(verifier->arena, lifetimes.position_count);
  EACH(buffer, schedule->buffers) {
    const Lifetime life = lifetimes.of_buffer[buffer - schedule->buffers.items];
    if (buffer->kind == BUFFER_TENSOR) {
      require(within(buffer->index, verifier->plan->signature.tensors.count), "a buffer names no tensor");
    } else if (buffer->kind == BUFFER_CONSTANT) {
      require(within(buffer->index, verifier->plan->constants.count), "a buffer names no constant");
    } else if (buffer->kind == BUFFER_ELASTIC) {
      require(life.used && !lifetimes.settled && within(buffer->index, schedule->buffers.count) &&
                  elastic_size_is_steady(verifier->arena, &lifetimes, life, buffer->size),
              "a buffer is used before its size is known");
      require(occupancy_find(slots, life, buffer->index, 1) == buffer->index,
              "two live buffers share a slot");
      occupancy_take(slots, life, buffer->index, 1);
    } else if (life.used && buffer->bytes) {
      require(buffer->offset % BUFFER_ALIGNMENT == 0 &&
                  buffer->offset + buffer->bytes <= schedule->scratch_bytes,
              "a buffer is misaligned or outside the scratch memory");
      require(occupancy_find(occupancy, life, buffer->offset, buffer->bytes) == buffer->offset,
              "two live buffers overlap");
      occupancy_take(occupancy, life, buffer->offset, buffer->bytes);
    }
  }
}

static void verify_signature(const Signature *signature) {
  for (int i = 0; i < signature->input_count; i++) {
    const Shape *shape = &signature->tensors.items[i].shape;
    for (int axis = 0; axis < shape->rank; axis++) {
      const Dim size = shape->dims[axis];
      const Symbol *symbol = dim_as_symbol(size);
      require(symbol ? !symbol->from_data : dim_is_constant(size) && size.offset >= 0,
              "an input's size is neither a number nor a symbol");
    }
  }
}

void plan_verify(const Plan *plan) {
  verify_signature(&plan->signature);
  EACH(kernel, plan->kernels) {
    require(!plan->ptx || memchr(kernel->cubin.data, 0, kernel->cubin.size), "a kernel's text has no end");
  }
  require(plan->schedules.count > 0, "it has no schedule");
  EACH(schedule, plan->schedules) {
    const Verifier verifier = {arena_create(NULL), plan, schedule};
    Attempt attempt;
    TRY(attempt) {
      verify_schedule(&verifier);
    }
    arena_destroy(verifier.arena);
    rethrow(&attempt);
  }
}
