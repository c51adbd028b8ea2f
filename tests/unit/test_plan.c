/* Memory planning, the plan's verifier and the engine file. */
#include "base/integer.h"
#include "plan/plan_file.h"

#include "unit.h"

enum { NONE = -1, KIB = 1024 };

static Plan *new_plan(void) {
  Plan *plan = NEW(arena, Plan, 1);
  *plan = (Plan){.signature.dims = dim_pool_create(arena), .device_name = "A card", .sm = 90};
  PUSH(arena, plan->kernels, (PlanKernel){{"code", 4}, 0});
  PUSH(arena, plan->schedules, (Schedule){.ranges = NEW(arena, Range, 4)});
  return plan;
}

static int add_buffer(Schedule *schedule, int64_t bytes) {
  PUSH(arena, schedule->buffers, (Buffer){.kind = BUFFER_SCRATCH, .bytes = bytes});
  return schedule->buffers.count - 1;
}

static Step *add_launch(Steps *steps, int written, int read, int also_read) {
  Step step = {.grid = {dim_of(1), dim_of(1), dim_of(1)}, .threads = 32, .parameter_bytes = 256};
  const int buffers[] = {written, read, also_read};
  for (int i = 0; i < COUNT_OF(buffers); i++)
    if (buffers[i] != NONE)
      PUSH(arena, step.arguments,
           (Argument){
               .kind = ARGUMENT_POINTER, .position = 8 * i, .address.buffer = buffers[i], .written = !i});
  PUSH(arena, *steps, step);
  return &steps->items[steps->count - 1];
}

static bool share_memory(const Schedule *schedule, int first, int second) {
  const Buffer *a = &schedule->buffers.items[first], *b = &schedule->buffers.items[second];
  return a->offset < b->offset + b->bytes && b->offset < a->offset + a->bytes;
}

static uint32_t random_below(uint32_t limit) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (uint32_t)(state >> 33) % limit;
}

/* Step i writes buffer i, and reads the one before and another up to `reach` back. Returns the live peak. */
static int64_t add_network(Schedule *schedule, int count, int reach) {
  int *last_use = NEW(arena, int, count);
  for (int i = 0; i < count; i++) {
    const int skipped = i ? i - 1 - (int)random_below((uint32_t)min_of(i, reach)) : NONE;
    add_launch(&schedule->steps, add_buffer(schedule, (int64_t)KIB << random_below(6)), i - 1, skipped);
    last_use[i] = i;
    if (i) last_use[i - 1] = last_use[skipped] = i;
  }
  steps_chain(arena, &schedule->steps);
  int64_t *freed = NEW(arena, int64_t, count), live = 0, peak = 0;
  for (int i = 0; i < count; i++) {
    freed[last_use[i]] += schedule->buffers.items[i].bytes;
    live += schedule->buffers.items[i].bytes;
    peak = max_of(peak, live);
    live -= freed[i];
  }
  return peak;
}

static void placement_is_near_the_live_peak(void **state) {
  (void)state;
  const int cases[][2] = {{60, 4}, {300, 2}, {300, 8}, {1000, 100}, {50000, 4}, {50000, 2000}};
  for (int i = 0; i < COUNT_OF(cases); i++) {
    Plan *plan = new_plan();
    Schedule *schedule = plan->schedules.items;
    const int64_t peak = add_network(schedule, cases[i][0], cases[i][1]);
    schedule_place_buffers(arena, schedule);
    plan_verify(plan);
    assert_in_range(schedule->scratch_bytes, peak, peak * 12 / 10);
  }
}

static void only_ordered_steps_share_memory(void **state) {
  (void)state;
  enum { COUNT = 150 };
  Plan *plan = new_plan();
  Schedule *schedule = plan->schedules.items;
  static bool awaits[COUNT][COUNT];
  for (int i = 0; i < COUNT; i++) {
    Step *step = add_launch(&schedule->steps, add_buffer(schedule, KIB), NONE, NONE);
    for (int earlier = (int)max_of(i - 4, 0); earlier < i; earlier++) {
      if (earlier > i - 4 && random_below(2)) continue;
      PUSH(arena, step->after, earlier);
      for (int k = 0; k <= earlier; k++) awaits[i][k] |= k == earlier || awaits[earlier][k];
    }
  }
  schedule_place_buffers(arena, schedule);
  plan_verify(plan);
  for (int i = 0; i < COUNT; i++)
    for (int k = 0; k < i; k++) assert_true(awaits[i][k] || !share_memory(schedule, i, k));
  assert_true(schedule->scratch_bytes < COUNT * KIB / 4);
}

static void loops_keep_what_they_carry(void **state) {
  (void)state;
  Plan *plan = new_plan();
  Schedule *schedule = plan->schedules.items;
  dim_data_symbol(plan->signature.dims, "trip", dim_of(5));
  const int entering = add_buffer(schedule, KIB), leaving = add_buffer(schedule, KIB);
  const int early = add_buffer(schedule, KIB), late = add_buffer(schedule, KIB);
  const int unused = add_buffer(schedule, KIB);
  Step loop = {.kind = STEP_LOOP, .number = dim_of(5)};
  add_launch(&loop.bodies[0], early, entering, NONE);
  add_launch(&loop.bodies[0], late, NONE, NONE);
  add_launch(&loop.bodies[0], leaving, NONE, NONE);
  add_launch(&schedule->steps, entering, NONE, NONE);
  PUSH(arena, schedule->steps, loop);
  add_launch(&schedule->steps, NONE, leaving, NONE);
  schedule_place_buffers(arena, schedule);
  plan_verify(plan);
  assert_false(share_memory(schedule, entering, late));
  assert_false(share_memory(schedule, leaving, early));
  assert_true(share_memory(schedule, early, late));
  assert_int_equal(schedule->buffers.items[unused].bytes, 0);
}

static Plan *placed_plan(void) {
  Plan *plan = new_plan();
  add_network(plan->schedules.items, 4, 1);
  schedule_place_buffers(arena, plan->schedules.items);
  return plan;
}

static void the_verifier_names_each_fault(void **state) {
  (void)state;
#define BREAKING(change, message)                                                                            \
  do {                                                                                                       \
    Plan *plan = placed_plan();                                                                              \
    Schedule *s = plan->schedules.items;                                                                     \
    change;                                                                                                  \
    assert_fails(plan_verify(plan), KILN_INVALID_DATA, message);                                             \
  } while (0)
  BREAKING(s->buffers.items[1].offset = s->buffers.items[0].offset; s->scratch_bytes *= 2, "overlap");
  BREAKING(s->scratch_bytes--, "outside the scratch");
  BREAKING(s->steps.items[2].after.count = 0, "no dependency orders");
  BREAKING(s->steps.items[2].after.items[0] = 2, "not before it");
  BREAKING(s->steps.items[1].kernel = 1, "no kernel");
  BREAKING(s->steps.items[1].shared_bytes = 1, "shared memory");
  BREAKING(s->steps.items[1].arguments.items[0].address.buffer = 4, "no buffer");
  BREAKING(s->steps.items[1].arguments.items[0].position = 249, "outside its kernel's parameters");
  BREAKING(s->buffers.items[0].kind = BUFFER_CONSTANT, "writes a constant");
  BREAKING(s->buffers.items[0].kind = BUFFER_TENSOR, "no tensor");
  BREAKING(s->steps.items[1].kind = STEP_SET_SIZE, "does not come from data");
}

/* Has every kind of thing that a file holds. */
static Plan *varied_plan(void) {
  Plan *plan = placed_plan();
  Schedule *schedule = plan->schedules.items;
  DimPool *dims = plan->signature.dims;
  const Dim batch = dim_symbol(dims, "batch", 1, 8, 64);
  const Dim found = dim_data_symbol(dims, "found", dim_times(batch, 3));
  dim_require(dims, dim_less(dim_mod(batch, dim_of(7)), dim_of(6)), "100%% odd");
  PUSH(arena, plan->signature.tensors, (PlanTensor){"x", KILN_FLOAT16, {2, {batch, dim_of(3)}}});
  PUSH(arena, plan->signature.tensors, (PlanTensor){"y", KILN_INT64, {1, {found}}});
  plan->signature.input_count = 1;
  PUSH(arena, plan->constants, (Bytes){"weights", 7});
  PUSH(arena, plan->constants, (Bytes){0});
  schedule->ranges[0] = (Range){1, 64};

  TensorMapRecipe *map = NEW(arena, TensorMapRecipe, 1);
  *map =
      (TensorMapRecipe){.type = KILN_FLOAT16, .rank = 4, .im2col = true, .lower = {dim_of(-1), dim_of(-3)}};
  Step *first = schedule->steps.items;
  first->grid[0] = dim_ceil_div(batch, dim_of(5));
  first->nodes = "Conv_0, Relu_1";
  PUSH(arena, first->arguments, (Argument){.kind = ARGUMENT_TENSOR_MAP, .position = 128, .map = map});
  PUSH(arena, first->arguments,
       (Argument){.kind = ARGUMENT_INT64, .position = 32, .number = dim_of(INT64_MIN)});
  Step branch = {.kind = STEP_IF, .address.buffer = 3};
  PUSH(arena, branch.bodies[0], (Step){.kind = STEP_READ_SIZE, .symbol = 1, .address.buffer = 3});
  PUSH(arena, branch.bodies[1], (Step){.kind = STEP_SET_SIZE, .symbol = 1, .number = batch});
  PUSH(arena, schedule->steps, branch);
  return plan;
}

static Bytes file_of(const Plan *plan) {
  Codec *codec = codec_writer(arena);
  plan_write(codec, plan);
  return codec_finish(codec, arena);
}

static void plans_survive_their_file(void **state) {
  (void)state;
  const Bytes file = file_of(varied_plan());
  const Plan *plan = plan_read(codec_reader(arena, file));
  const Step *first = plan->schedules.items[0].steps.items;
  DimValues *sizes = dim_values_create(arena, plan->signature.dims);
  dim_values_set(sizes, 0, 11);
  assert_int_equal(dim_evaluate(sizes, first->grid[0]), 3);
  assert_int_equal(dim_evaluate(sizes, dim_symbol_at(plan->signature.dims, 1)->bound), 33);
  assert_string_equal(dim_check_at(plan->signature.dims, 0)->message, "100% odd");
  assert_string_equal(first->nodes, "Conv_0, Relu_1");
  assert_true(dim_is(first->arguments.items[1].map->lower[1], -3));
  assert_true(dim_is(first->arguments.items[2].number, INT64_MIN));
  assert_memory_equal(plan->constants.items[0].data, "weights", 7);

  const Bytes again = file_of(plan);
  assert_int_equal(again.size, file.size);
  assert_memory_equal(again.data, file.data, file.size);
}

static kiln_status read_status(Bytes file) {
  Arena *scratch = arena_create(arena);
  Attempt attempt;
  TRY(attempt) {
    plan_read(codec_reader(scratch, (Bytes){arena_copy(scratch, file.data, file.size), file.size}));
  }
  arena_destroy(scratch);
  return attempt.status;
}

static void any_flipped_or_missing_byte_is_refused(void **state) {
  (void)state;
  const Bytes file = file_of(varied_plan());
  char *bytes = (char *)file.data;
  for (size_t at = 0; at < file.size; at++) {
    assert_int_equal(read_status((Bytes){bytes, at}), KILN_INVALID_DATA);
    bytes[at] ^= 0x10;
    const bool in_version = at >= 8 && at < 12;
    assert_int_equal(read_status(file), in_version ? KILN_UNSUPPORTED : KILN_INVALID_DATA);
    bytes[at] ^= 0x10;
  }
  assert_int_equal(read_status(file), KILN_OK);
}

/* The checksum hides the reader's own bounds from the test above. */
static void damage_under_a_good_checksum_is_harmless(void **state) {
  (void)state;
  Codec *codec = codec_writer(arena);
  plan_write(codec, varied_plan());
  int refused = 0;
  EACH(section, codec->sections) {
    const Text *text = &(*section)->written;
    for (size_t at = 0; at < text->length; at++) {
      for (int bit = 0; bit < 8; bit++) {
        text->chars[at] = (char)(text->chars[at] ^ 1 << bit);
        const kiln_status status = read_status(codec_finish(codec, arena));
        assert_int_not_equal(status, KILN_INTERNAL_ERROR);
        refused += status != KILN_OK;
        text->chars[at] = (char)(text->chars[at] ^ 1 << bit);
      }
    }
  }
  assert_true(refused > 1000);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(placement_is_near_the_live_peak),
                                     cmocka_unit_test(only_ordered_steps_share_memory),
                                     cmocka_unit_test(loops_keep_what_they_carry),
                                     cmocka_unit_test(the_verifier_names_each_fault),
                                     cmocka_unit_test(plans_survive_their_file),
                                     cmocka_unit_test(any_flipped_or_missing_byte_is_refused),
                                     cmocka_unit_test(damage_under_a_good_checksum_is_harmless)};
  return cmocka_run_group_tests(tests, create_arena, destroy_arena);
}
