/* Dims simplify as shape proofs and kernels need, and never change an expression's value. */
#include "base/integer.h"
#include "ir/dim.h"

#include <cmocka.h>

static Arena *arena;
static DimPool *pool;

static int open_pool(void **state) {
  (void)state;
  arena = arena_create(NULL);
  pool = dim_pool_create(arena);
  return 0;
}

static int close_pool(void **state) {
  (void)state;
  arena_destroy(arena);
  return 0;
}

#define assert_dim(actual, expected) assert_string_equal(dim_text(arena, actual), dim_text(arena, expected))

static Dim over(Dim a, int64_t b) { return dim_div(a, dim_of(b)); }

static void shapes_simplify(void **state) {
  (void)state;
  Dim n = dim_symbol(pool, "n", 1, 8, 32), h = dim_symbol(pool, "h", 8, 64, 512);
  Dim cropped = dim_plus(h, -2);
  assert_dim(dim_div(dim_times(dim_mul(n, h), 64), dim_times(h, 64)), n);
  assert_dim(dim_div(dim_mul(n, dim_mul(cropped, cropped)), cropped), dim_mul(n, cropped));
  assert_dim(dim_ceil_div(dim_plus(over(dim_plus(h, -1), 2), 1), dim_of(2)), over(dim_plus(h, 3), 4));
  assert_dim(dim_min(h, dim_of(INT64_MAX)), h);
  assert_dim(dim_max(h, dim_of(INT64_MIN)), h);
  assert_dim(dim_min(dim_mul(n, h), h), h);
  assert_dim(dim_min(over(h, 2), h), over(h, 2));
  assert_dim(dim_equal(n, h), dim_equal(h, n));
  Dim found = dim_data_symbol(pool, "found", h);
  assert_dim(dim_min(found, h), found);
  DimValues *values = dim_values_create(arena, pool);
  dim_values_set(values, 2, 5);
  assert_int_equal(dim_evaluate_max(values, dim_mul(n, over(found, 2))), 8 * 32);
  dim_set_range(pool, 1, 16, 16, 16);
  assert_int_equal(dim_range(found).max, 16);
  assert_dim(dim_settle(dim_mul(n, h)), dim_times(n, 16));
  assert_true(dim_divisible(dim_mul(n, h), 8));
}

static void indices_simplify(void **state) {
  (void)state;
  Dim h = dim_symbol(pool, "h", 1, 8, 32), w = dim_plus(dim_symbol(pool, "w", 3, 8, 32), -2);
  Dim i = dim_index(pool, "i", dim_times(dim_mul(h, w), 5));
  assert_dim(over(dim_plus(dim_times(i, 8), 3), 64), over(i, 8));
  Dim x = dim_mod(i, w), y = dim_mod(dim_div(i, w), h), z = dim_div(dim_div(i, w), h);
  assert_dim(dim_add(dim_add(x, dim_mul(y, w)), dim_mul(z, dim_mul(h, w))), i);
  assert_dim(dim_less(z, dim_of(5)), dim_of(1));
  Dim lane = dim_plus(dim_times(dim_mod(i, dim_of(49)), 8), 3);
  assert_dim(dim_add(dim_times(over(lane, 7), 7), dim_mod(lane, dim_of(7))), lane);
  Dim row = dim_index(pool, "row", h), column = dim_index(pool, "column", w);
  Dim flat = dim_add(dim_mul(row, w), column);
  assert_dim(dim_div(flat, w), row);
  assert_dim(dim_mod(flat, w), column);
  assert_dim(dim_less(flat, dim_mul(h, w)), dim_of(1));
}

enum { VARIABLES = 4, OPERATIONS = 12, SAMPLES = 24 };

static int64_t draw(int64_t min, int64_t max) {
  static uint64_t seed = 1;
  seed = seed * 6364136223846793005u + 1442695040888963407u;
  return min + (int64_t)(seed >> 33) % (max - min + 1);
}

/* An expression, with its value at each sample worked out directly. */
typedef struct Sampled {
  Dim dim;
  int64_t values[SAMPLES];
} Sampled;

static int64_t apply_directly(DimOp op, int64_t a, int64_t b) {
  switch (op) {
  case DIM_ADD: return a + b;
  case DIM_MUL: return a * b;
  case DIM_DIV: return floor_div(a, b);
  case DIM_MOD: return a - floor_div(a, b) * b;
  case DIM_MIN: return min_of(a, b);
  case DIM_MAX: return max_of(a, b);
  case DIM_LESS: return a < b;
  default: return a == b;
  }
}

static Sampled random_operation(const Sampled *earlier, int count) {
  DimOp op = (DimOp)draw(DIM_ADD, draw(0, 2) ? DIM_MOD : DIM_EQUAL);
  Sampled a = earlier[draw(0, count - 1)], b = earlier[draw(0, count - 1)], result;
  Range range = dim_range(b.dim);
  bool unusable = (op == DIM_DIV || op == DIM_MOD) && range.min <= 0 && range.max >= 0;
  if (unusable || range.max > 500 || range.min < -500 || draw(0, 1)) {
    b.dim = dim_of(draw(0, 4) ? draw(1, 4) * draw(1, 4) : draw(-6, -1));
    for (int s = 0; s < SAMPLES; s++) b.values[s] = b.dim.offset;
  }
  result.dim = dim_apply(op, a.dim, b.dim);
  for (int s = 0; s < SAMPLES; s++) result.values[s] = apply_directly(op, a.values[s], b.values[s]);
  return result;
}

static Dim through_a_program(Dim a) {
  DimProgram *program = dim_program_create(arena);
  int count, last = dim_program_add(program, a);
  const DimInstruction *code = dim_program_instructions(program, &count);
  Dim *results = NEW(arena, Dim, count);
  for (int k = 0; k < count; k++)
    results[k] = code[k].op == DIM_CONSTANT ? dim_of(code[k].a)
                 : code[k].op == DIM_SYMBOL ? dim_symbol_at(pool, (int)code[k].a)->dim
                                            : dim_apply(code[k].op, results[code[k].a], results[code[k].b]);
  return results[last];
}

static void check_samples(const Sampled *variables, const Sampled *expression) {
  Range range = dim_range(expression->dim);
  DimValues *values = dim_values_create(arena, pool);
  for (int s = 0; s < SAMPLES; s++) {
    Dim bound = expression->dim;
    for (int v = 0; v < VARIABLES; v++) {
      if (dim_has_index(variables[v].dim))
        bound = dim_substitute(bound, variables[v].dim, dim_of(variables[v].values[s]));
      else
        dim_values_set(values, v, variables[v].values[s]);
    }
    assert_int_equal(dim_evaluate(values, s ? bound : through_a_program(bound)), expression->values[s]);
    assert_true(range.min <= expression->values[s] && expression->values[s] <= range.max);
  }
}

static void random_expressions_keep_their_values(void **state) {
  for (int round = 0; round < 1500; round++) {
    Sampled all[VARIABLES + OPERATIONS] = {{.dim = dim_symbol(pool, "m", 1, 3, 6)},
                                           {.dim = dim_symbol(pool, "n", -3, 5, 40)}};
    all[2].dim = dim_index(pool, "i", all[0].dim);
    all[3].dim = dim_index(pool, "j", dim_times(all[0].dim, 4));
    for (int s = 0; s < SAMPLES; s++) {
      all[0].values[s] = draw(1, 6);
      all[1].values[s] = draw(-3, 40);
      all[2].values[s] = draw(0, all[0].values[s] - 1);
      all[3].values[s] = draw(0, all[0].values[s] * 4 - 1);
    }
    for (int k = VARIABLES; k < COUNT_OF(all); k++) {
      all[k] = random_operation(all, k);
      check_samples(all, &all[k]);
    }
    close_pool(state);
    open_pool(state);
  }
}

static void shared_operands_are_walked_once(void **state) {
  (void)state;
  Dim a = dim_symbol(pool, "a", 0, 77, 1000);
  int64_t expected = 77;
  for (int k = 0; k < 200; k++) {
    a = dim_mod(dim_plus(dim_mul(a, a), k), dim_of(1009));
    expected = (expected * expected + k) % 1009;
  }
  assert_int_equal(dim_optimum(a), expected);
  assert_int_equal(dim_evaluate(dim_values_create(arena, pool), through_a_program(a)), expected);
}

static void overflow_and_impossible_checks_fail(void **state) {
  (void)state;
  Dim n = dim_symbol(pool, "n", 1, 8, 32);
  Attempt attempt;
  TRY(attempt) dim_times(dim_times(n, INT64_MAX), 2);
  assert_int_equal(attempt.status, KILN_UNSUPPORTED);
  TRY(attempt) dim_require(pool, dim_equal(n, dim_of(64)), "n is not %d", 64);
  assert_string_equal(kiln_last_error(), "n is not 64");
  dim_require(pool, dim_less(n, dim_of(64)), "always holds");
  dim_require(pool, dim_equal(n, dim_of(4)), "may hold");
  assert_int_equal(dim_check_count(pool), 1);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_pool, close_pool)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(shapes_simplify), TEST(indices_simplify), TEST(random_expressions_keep_their_values),
      TEST(shared_operands_are_walked_once), TEST(overflow_and_impossible_checks_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
