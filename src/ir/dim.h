/* Sizes and indices as integer expressions over symbols.
 *
 * A Dim is a polynomial over atoms (symbols, indices, quotients, minima...) in a canonical, interned form, so
 * that equal sizes compare equal and constants need no pool. Operations simplify with the symbols' ranges.
 * Arithmetic that overflows 64 bits fails. Only evaluation may run on several threads at once. */
#pragma once

#include "base/arena.h"

typedef struct DimPool DimPool;

typedef struct Dim {
  int64_t offset;
  const struct DimSum *sum; /* NULL in a constant */
} Dim;

typedef struct Range {
  int64_t min, max;
} Range;

DimPool *dim_pool_create(Arena *arena);

static inline Dim dim_of(int64_t value) { return (Dim){value, NULL}; }
static inline bool dim_is_constant(Dim a) { return !a.sum; }
static inline bool dim_is(Dim a, int64_t value) { return !a.sum && a.offset == value; }
static inline bool dim_same(Dim a, Dim b) { return a.offset == b.offset && a.sum == b.sum; }

/* ---- Symbols: sizes that are known on the host before a kernel is launched ---- */

typedef struct Symbol {
  const char *name;
  int id; /* counts from 0 in its pool */
  Dim dim;
  int64_t min, opt, max;
  bool from_data; /* set while running (a count read back, a loop's counter), not by input shapes */
  Dim bound;      /* from_data: the most it can be, in earlier symbols */
} Symbol;

Dim dim_symbol(DimPool *pool, const char *name, int64_t min, int64_t opt, int64_t max);
/* From 0 to `bound`. Its optimum is the bound's. */
Dim dim_data_symbol(DimPool *pool, const char *name, Dim bound);
int dim_symbol_count(const DimPool *pool);
const Symbol *dim_symbol_at(const DimPool *pool, int id);
const Symbol *dim_as_symbol(Dim a); /* NULL unless `a` is one symbol and nothing more */
bool dim_depends_on_data(Dim a);

/* Changes a symbol's range, as the builder does for each bucket. Ranges and optima follow. What is computed
 * from here on may hold only within the new range. */
void dim_set_range(DimPool *pool, int id, int64_t min, int64_t opt, int64_t max);

/* ---- Indices: variables of a kernel ---- */

/* From 0 to extent - 1. `name` is the variable in kernel source; equal arguments give the same index. */
Dim dim_index(DimPool *pool, const char *name, Dim extent);
bool dim_has_index(Dim a);

/* ---- Arithmetic ---- */

Dim dim_add(Dim a, Dim b);
Dim dim_sub(Dim a, Dim b);
Dim dim_mul(Dim a, Dim b);
/* A divisor of 0 gives 0, unless it has cancelled out: a * b / b is a. */
Dim dim_div(Dim a, Dim b); /* rounds down */
Dim dim_mod(Dim a, Dim b); /* has the divisor's sign */
Dim dim_ceil_div(Dim a, Dim b);
Dim dim_min(Dim a, Dim b);
Dim dim_max(Dim a, Dim b);
Dim dim_less(Dim a, Dim b);  /* 1 or 0 */
Dim dim_equal(Dim a, Dim b); /* 1 or 0 */
Dim dim_select(Dim condition, Dim if_one, Dim if_zero);
static inline Dim dim_plus(Dim a, int64_t b) { return dim_add(a, dim_of(b)); }
static inline Dim dim_times(Dim a, int64_t b) { return dim_mul(a, dim_of(b)); }

/* `a` with each symbol that its range fixes replaced by that number. */
Dim dim_settle(Dim a);
/* `a` with `to` in place of `from`, which is a symbol or an index. */
Dim dim_substitute(Dim a, Dim from, Dim to);

bool dim_at_most(Dim a, Dim b);            /* provably */
Range dim_range(Dim a);                    /* holds every value; saturates */
int64_t dim_optimum(Dim a);                /* with every symbol at its optimum */
bool dim_divisible(Dim a, int64_t by);     /* provably */
const char *dim_text(Arena *arena, Dim a); /* for people; never for kernel source */

/* ---- Checks: what could not be proved, and must hold when shapes are set ---- */

typedef struct DimCheck {
  Dim condition; /* not 0 */
  const char *message;
} DimCheck;

/* Fails with the message at once if the condition can never hold. */
void dim_require(DimPool *pool, Dim condition, const char *format, ...) PRINTF_LIKE(3);
int dim_check_count(const DimPool *pool);
const DimCheck *dim_check_at(const DimPool *pool, int index);

/* ---- Evaluation ---- */

typedef struct DimValues DimValues;

/* Every symbol starts at its optimum. Setting and evaluating never allocate. It serves the Dims that exist
 * when it is created. */
DimValues *dim_values_create(Arena *arena, const DimPool *pool);
void dim_values_set(DimValues *values, int symbol_id, int64_t value);
int64_t dim_evaluate(DimValues *values, Dim a);
/* At least the most that `a` can be, whatever the data symbols turn out to be. */
int64_t dim_evaluate_max(DimValues *values, Dim a);

/* ---- A flat form, as in files, independent of how Dims are simplified ---- */

/* These numbers are part of the engine format. */
typedef enum DimOp {
  DIM_CONSTANT = 0, /* a */
  DIM_SYMBOL = 1,   /* of id a */
  DIM_ADD = 2,      /* from here on, a and b are earlier instructions */
  DIM_MUL = 3,
  DIM_DIV = 4,
  DIM_MOD = 5,
  DIM_MIN = 6,
  DIM_MAX = 7,
  DIM_LESS = 8,
  DIM_EQUAL = 9
} DimOp;

typedef struct DimInstruction {
  DimOp op;
  int64_t a, b;
} DimInstruction;

typedef struct DimProgram DimProgram;

DimProgram *dim_program_create(Arena *arena);
/* Appends what `a` needs and is not there yet; returns the instruction that gives it. */
int dim_program_add(DimProgram *program, Dim a);
const DimInstruction *dim_program_instructions(const DimProgram *program, int *count);
/* Gives each instruction's result. */
void dim_program_run(const DimProgram *program, const DimValues *values, int64_t *results);
/* For the operations from DIM_ADD on. */
Dim dim_apply(DimOp op, Dim a, Dim b);
