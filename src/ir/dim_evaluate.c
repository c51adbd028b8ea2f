/* Dims as numbers, as flat programs and as text. */
#include "base/integer.h"
#include "ir/dim_pool.h"

#include <inttypes.h>

bool atom_compute(AtomKind kind, int64_t a, int64_t b, int64_t c, int64_t *result) {
  switch (kind) {
  case ATOM_PRODUCT: return !__builtin_mul_overflow(a, b, result);
  case ATOM_DIV:
    if (a == INT64_MIN && b == -1) return false;
    *result = b ? floor_div(a, b) : 0;
    break;
  case ATOM_MOD:
    *result = b == 0 || b == -1 ? 0 : a % b;
    if (*result && (*result < 0) != (b < 0)) *result += b;
    break;
  case ATOM_MIN: *result = min_of(a, b); break;
  case ATOM_MAX: *result = max_of(a, b); break;
  case ATOM_LESS: *result = a < b; break;
  case ATOM_EQUAL: *result = a == b; break;
  case ATOM_SELECT: *result = a ? b : c; break;
  default: *result = 0;
  }
  return true;
}

/* ---- Evaluation ---- */

typedef struct Remembered {
  uint64_t epoch, range_epoch;
  int64_t value;
  Range range;
} Remembered;

struct DimValues {
  int64_t *symbols;
  Remembered *atoms;
  int symbol_count, atom_count;
  uint64_t epoch;
};

DimValues *dim_values_create(Arena *arena, const DimPool *pool) {
  DimValues *values = NEW(arena, DimValues, 1);
  *values = (DimValues){NEW(arena, int64_t, pool->symbols.count), NEW(arena, Remembered, pool->atom_count),
                        pool->symbols.count, pool->atom_count, 1};
  for (int id = 0; id < pool->symbols.count; id++) values->symbols[id] = pool->symbols.items[id]->opt;
  return values;
}

void dim_values_set(DimValues *values, int symbol_id, int64_t value) {
  values->epoch += values->symbols[symbol_id] != value;
  values->symbols[symbol_id] = value;
}

static int64_t evaluate_atom(DimValues *values, const Atom *atom) {
  if (atom->symbol) {
    ASSERT(atom->symbol->id < values->symbol_count);
    return values->symbols[atom->symbol->id];
  }
  Remembered late = {0}, *memory = atom->id < values->atom_count ? &values->atoms[atom->id] : &late;
  if (memory->epoch != values->epoch) {
    int64_t a = dim_evaluate(values, atom->a), b = dim_evaluate(values, atom->b);
    if (!atom_compute(atom->kind, a, b, dim_evaluate(values, atom->c), &memory->value)) dim_overflow();
    memory->epoch = values->epoch;
  }
  return memory->value;
}

int64_t dim_evaluate(DimValues *values, Dim a) {
  int64_t total = a.offset;
  EACH_TERM(term, a) {
    int64_t product = term->coefficient;
    for (int k = 0; k < term->degree; k++)
      if (__builtin_mul_overflow(product, evaluate_atom(values, term->atoms[k]), &product)) dim_overflow();
    if (__builtin_add_overflow(total, product, &total)) dim_overflow();
  }
  return total;
}

static Range range_over_data(DimValues *values, Dim a);

static Range atom_range_over_data(DimValues *values, const Atom *atom) {
  if (!atom->traits.has_data) return (Range){evaluate_atom(values, atom), evaluate_atom(values, atom)};
  Remembered late = {0}, *memory = atom->id < values->atom_count ? &values->atoms[atom->id] : &late;
  if (memory->range_epoch != values->epoch)
    memory->range = atom->symbol
                        ? (Range){0, max_of(range_over_data(values, atom->symbol->bound).max, 0)}
                        : atom_range(atom->kind, range_over_data(values, atom->a),
                                     range_over_data(values, atom->b), range_over_data(values, atom->c));
  memory->range_epoch = values->epoch;
  return memory->range;
}

static Range range_over_data(DimValues *values, Dim a) {
  Range total = {a.offset, a.offset};
  EACH_TERM(term, a) {
    Range product = {term->coefficient, term->coefficient};
    for (int k = 0; k < term->degree; k++)
      product = atom_range(ATOM_PRODUCT, product, atom_range_over_data(values, term->atoms[k]), (Range){0});
    if (__builtin_add_overflow(total.min, product.min, &total.min)) dim_overflow();
    if (__builtin_add_overflow(total.max, product.max, &total.max)) dim_overflow();
  }
  return total;
}

int64_t dim_evaluate_max(DimValues *values, Dim a) { return range_over_data(values, a).max; }

/* ---- Programs ---- */

struct DimProgram {
  Arena *arena;
  ARRAY(DimInstruction) instructions;
  Table by_content, by_atom; /* to an int, the instruction */
};

DimProgram *dim_program_create(Arena *arena) {
  DimProgram *program = NEW(arena, DimProgram, 1);
  program->arena = program->by_content.arena = program->by_atom.arena = arena;
  return program;
}

static int instruction(DimProgram *program, DimOp op, int64_t a, int64_t b) {
  const int64_t key[] = {op, a, b};
  void **slot = table_slot(&program->by_content, key, sizeof key);
  if (!*slot) {
    *slot = arena_copy(program->arena, &program->instructions.count, sizeof(int));
    PUSH(program->arena, program->instructions, (DimInstruction){op, a, b});
  }
  return *(int *)*slot;
}

static int add_operation(DimProgram *program, const Atom *atom) {
  static const DimOp ops[] = {
      [ATOM_PRODUCT] = DIM_MUL, [ATOM_DIV] = DIM_DIV,   [ATOM_MOD] = DIM_MOD,     [ATOM_MIN] = DIM_MIN,
      [ATOM_MAX] = DIM_MAX,     [ATOM_LESS] = DIM_LESS, [ATOM_EQUAL] = DIM_EQUAL, [ATOM_SELECT] = DIM_MUL};
  ASSERT(atom->kind != ATOM_INDEX);
  int a = dim_program_add(program, atom->a), b = dim_program_add(program, atom->b);
  int result = instruction(program, ops[atom->kind], a, b);
  if (atom->kind != ATOM_SELECT) return result;
  int otherwise = instruction(program, DIM_EQUAL, a, dim_program_add(program, dim_of(0)));
  return instruction(program, DIM_ADD, result,
                     instruction(program, DIM_MUL, otherwise, dim_program_add(program, atom->c)));
}

static int add_atom(DimProgram *program, const Atom *atom) {
  if (atom->symbol) return instruction(program, DIM_SYMBOL, atom->symbol->id, 0);
  void **slot = table_slot(&program->by_atom, &atom->id, sizeof atom->id);
  if (!*slot) *slot = arena_copy(program->arena, &(int){add_operation(program, atom)}, sizeof(int));
  return *(int *)*slot;
}

/* -1 stands for nothing yet. */
static int accumulate(DimProgram *program, DimOp op, int so_far, int next) {
  return so_far < 0 ? next : instruction(program, op, so_far, next);
}

int dim_program_add(DimProgram *program, Dim a) {
  int total = a.offset || !a.sum ? instruction(program, DIM_CONSTANT, a.offset, 0) : -1;
  EACH_TERM(term, a) {
    int product = term->coefficient == 1 ? -1 : instruction(program, DIM_CONSTANT, term->coefficient, 0);
    for (int k = 0; k < term->degree; k++)
      product = accumulate(program, DIM_MUL, product, add_atom(program, term->atoms[k]));
    total = accumulate(program, DIM_ADD, total, product);
  }
  return total;
}

const DimInstruction *dim_program_instructions(const DimProgram *program, int *count) {
  *count = program->instructions.count;
  return program->instructions.items;
}

void dim_program_run(const DimProgram *program, const DimValues *values, int64_t *results) {
  static const AtomKind kinds[] = {
      [DIM_MUL] = ATOM_PRODUCT, [DIM_DIV] = ATOM_DIV,   [DIM_MOD] = ATOM_MOD,    [DIM_MIN] = ATOM_MIN,
      [DIM_MAX] = ATOM_MAX,     [DIM_LESS] = ATOM_LESS, [DIM_EQUAL] = ATOM_EQUAL};
  int64_t *result = results;
  EACH(at, program->instructions) {
    if (at->op == DIM_CONSTANT || at->op == DIM_SYMBOL)
      *result = at->op == DIM_SYMBOL ? values->symbols[at->a] : at->a;
    else if (at->op == DIM_ADD ? __builtin_add_overflow(results[at->a], results[at->b], result)
                               : !atom_compute(kinds[at->op], results[at->a], results[at->b], 0, result))
      dim_overflow();
    result++;
  }
}

Dim dim_apply(DimOp op, Dim a, Dim b) {
  static Dim (*const functions[])(Dim, Dim) = {
      [DIM_ADD] = dim_add, [DIM_MUL] = dim_mul, [DIM_DIV] = dim_div,   [DIM_MOD] = dim_mod,
      [DIM_MIN] = dim_min, [DIM_MAX] = dim_max, [DIM_LESS] = dim_less, [DIM_EQUAL] = dim_equal};
  ASSERT(op >= DIM_ADD && op <= DIM_EQUAL);
  return functions[op](a, b);
}

/* ---- Text ---- */

enum { LONGEST_TEXT = 200 };

static void write_dim(Text *text, Dim a);

static void write_operand(Text *text, Dim a) {
  const Atom *atom = dim_as_atom(a);
  bool bare = !a.sum || (atom && atom->kind <= ATOM_INDEX);
  text_format(text, "%s", bare ? "" : "(");
  write_dim(text, a);
  text_format(text, "%s", bare ? "" : ")");
}

static void write_atom(Text *text, const Atom *atom, bool alone) {
  static const char *const signs[] = {
      [ATOM_PRODUCT] = "*", [ATOM_DIV] = "/",  [ATOM_MOD] = "%",    [ATOM_MIN] = "min",
      [ATOM_MAX] = "max",   [ATOM_LESS] = "<", [ATOM_EQUAL] = "==", [ATOM_SELECT] = "?"};
  if (atom->kind <= ATOM_INDEX) {
    text_format(text, "%s", atom->symbol ? atom->symbol->name : atom->name);
  } else if (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX) {
    text_format(text, "%s(", signs[atom->kind]);
    write_dim(text, atom->a);
    text_format(text, ", ");
    write_dim(text, atom->b);
    text_format(text, ")");
  } else {
    text_format(text, "%s", alone ? "" : "(");
    write_operand(text, atom->a);
    text_format(text, " %s ", signs[atom->kind]);
    write_operand(text, atom->b);
    if (atom->kind == ATOM_SELECT) {
      text_format(text, " : ");
      write_operand(text, atom->c);
    }
    text_format(text, "%s", alone ? "" : ")");
  }
}

static uint64_t write_sign(Text *text, int64_t number, bool first) {
  text_format(text, "%s", number < 0 ? (first ? "-" : " - ") : (first ? "" : " + "));
  return number < 0 ? -(uint64_t)number : (uint64_t)number;
}

static void write_dim(Text *text, Dim a) {
  EACH_TERM(term, a) {
    if (text->length > LONGEST_TEXT) {
      text_format(text, "...");
      return;
    }
    uint64_t times = write_sign(text, term->coefficient, term == a.sum->terms);
    if (times != 1) text_format(text, "%" PRIu64 " * ", times);
    for (int64_t k = term->degree - 1; k >= 0; k--) {
      write_atom(text, term->atoms[k], dim_as_atom(a));
      if (k) text_format(text, " * ");
    }
  }
  if (a.offset || !a.sum) text_format(text, "%" PRIu64, write_sign(text, a.offset, !a.sum));
}

const char *dim_text(Arena *arena, Dim a) {
  Text text = {.arena = arena};
  write_dim(&text, a);
  return text_string(&text);
}
