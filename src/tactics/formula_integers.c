/* Dims as device code. What holds no index is computed on the host; the rest takes 32 bits where it can. */
#include "ir/dim_terms.h"
#include "tactics/formula_state.h"

#include <math.h>

static double magnitude(Dim number) {
  const Range range = dim_range(number);
  return fmax(fabs((double)range.min), fabs((double)range.max));
}

static bool is_wide(Dim number) { return magnitude(number) > INT32_MAX; }
const char *integer_type(Dim number) { return is_wide(number) ? "i64" : "int"; }

static const char *integer(Formula *formula, Dim number);

static const char *division_text(Formula *formula, const Atom *atom, const char *a, const char *b) {
  const bool wide = is_wide(atom->a) || is_wide(atom->b), quotient = atom->kind == ATOM_DIV;
  const char *type = wide ? "u64" : "u32";
  if (dim_range(atom->a).min < 0 || dim_range(atom->b).min < 0)
    return arena_format(formula->arena, "floor_%s<%s>(%s, %s)", quotient ? "div" : "mod",
                        wide ? "i64" : "int", a, b);
  if (dim_range(atom->b).min == 0) b = integer(formula, dim_max(atom->b, dim_of(1)));
  return arena_format(formula->arena, "(%s)%s %c (%s)%s", type, a, quotient ? '/' : '%', type, b);
}

static const char *operation_text(Formula *formula, const Atom *atom) {
  Arena *arena = formula->arena;
  const char *a = integer(formula, atom->a), *b = integer(formula, atom->b);
  switch (atom->kind) {
  case ATOM_PRODUCT: return arena_format(arena, "(%s)%s * %s", integer_type(atom->dim), a, b);
  case ATOM_MIN: return arena_format(arena, "%s < %s ? %s : %s", a, b, a, b);
  case ATOM_MAX: return arena_format(arena, "%s > %s ? %s : %s", a, b, a, b);
  case ATOM_LESS: return arena_format(arena, "%s < %s", a, b);
  case ATOM_EQUAL: return arena_format(arena, "%s == %s", a, b);
  case ATOM_SELECT: return arena_format(arena, "%s ? %s : %s", a, b, integer(formula, atom->c));
  default: return division_text(formula, atom, a, b);
  }
}

static const char *atom_text(Formula *formula, const Atom *atom) {
  if (atom->kind == ATOM_INDEX) return atom->name;
  if (!atom->traits.has_index) return launch_size(formula->launch, atom->dim);
  void **name = table_slot(&formula->scope.atoms, &atom->id, sizeof atom->id);
  if (!*name)
    *name = (void *)formula_let_early(formula, integer_type(atom->dim), operation_text(formula, atom));
  return *name;
}

/* The terms that have the same indices, as one. */
typedef struct Addend {
  Dim indices, factor;
} Addend;
typedef ARRAY(Addend) Addends;

static Addends addends_of(Arena *arena, Dim number) {
  Addends addends = {0};
  PUSH(arena, addends, (Addend){dim_of(1), dim_of(number.offset)});
  EACH_TERM(term, number) {
    Term parts[2] = {{.coefficient = term->coefficient}, {.coefficient = 1}};
    for (int k = 0; k < term->degree; k++) {
      Term *part = &parts[term->atoms[k]->traits.has_index];
      part->atoms[part->degree++] = term->atoms[k];
    }
    int at = 0;
    while (at < addends.count && !dim_same(addends.items[at].indices, term_dim(&parts[1]))) at++;
    if (at == addends.count) PUSH(arena, addends, (Addend){term_dim(&parts[1]), dim_of(0)});
    addends.items[at].factor = dim_add(addends.items[at].factor, term_dim(&parts[0]));
  }
  return addends;
}

static const char *integer(Formula *formula, Dim number) {
  if (!dim_has_index(number)) return launch_size(formula->launch, number);
  if (dim_as_atom(number)) return atom_text(formula, dim_as_atom(number));
  const Addends addends = addends_of(formula->arena, number);
  double reach = 0;
  EACH(addend, addends) reach += magnitude(addend->indices) * magnitude(addend->factor);
  Text sum = {.arena = formula->arena};
  for (const Addend *addend = addends.items + addends.count; addend-- > addends.items;) {
    if (dim_is(addend->factor, 0)) continue;
    text_format(&sum, "%s%s", sum.length ? " + " : "", reach > INT32_MAX ? "(i64)" : "");
    const bool bare = dim_is(addend->factor, 1) && addend->indices.sum;
    if (!bare) text_format(&sum, "%s", launch_size(formula->launch, addend->factor));
    EACH_TERM(term, addend->indices)
      for (int k = 0; k < term->degree; k++)
        text_format(&sum, "%s%s", bare && !k ? "" : " * ", atom_text(formula, term->atoms[k]));
  }
  return formula_let_early(formula, integer_type(number), text_string(&sum));
}

const char *formula_integer(Formula *formula, Dim number) { return integer(formula, dim_settle(number)); }

Dim formula_index(Formula *formula, Dim number, Dim extent) {
  number = dim_settle(number);
  extent = dim_settle(extent);
  if (dim_is_constant(number) || dim_at_most(dim_plus(number, 1), extent)) return number;
  const char *type = integer_type(extent);
  const char *narrowed = arena_format(formula->arena, "(%s)%s", type, integer(formula, number));
  return dim_index(formula->dims, formula_let_early(formula, type, narrowed), extent);
}

/* ---- Conditions ---- */

const char *formula_condition(Formula *formula, Dim condition) {
  if (dim_is_constant(condition)) return condition.offset ? "true" : "false";
  if (condition.offset || condition.sum->count > 1) return integer(formula, condition);
  Text all = {.arena = formula->arena};
  const Term *term = condition.sum->terms;
  for (int k = 0; k < term->degree; k++)
    text_format(&all, "%s(%s != 0)", k ? " & " : "", atom_text(formula, term->atoms[k]));
  return formula_let_early(formula, "bool", text_string(&all));
}

Dim formula_guard(Formula *formula, Dim condition) {
  const Dim before = formula->guard;
  formula->guard = dim_mul(before, dim_settle(condition));
  return before;
}

void formula_unguard(Formula *formula, Dim before) { formula->guard = before; }
const char *formula_guarded(Formula *formula) { return formula_condition(formula, formula->guard); }
