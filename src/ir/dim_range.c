/* What can be known of a Dim without its symbols' values: its range, and proofs of inequalities. */
#include "base/integer.h"
#include "ir/dim_pool.h"

typedef __int128 Wide;

static int64_t saturate(Wide number) {
  return number > INT64_MAX ? INT64_MAX : number < INT64_MIN ? INT64_MIN : (int64_t)number;
}

static Range point(int64_t number) { return (Range){number, number}; }
static Range hull(Range a, Range b) { return (Range){min_of(a.min, b.min), max_of(a.max, b.max)}; }

static int64_t compute_saturating(AtomKind kind, int64_t a, int64_t b, int64_t c) {
  int64_t result;
  if (atom_compute(kind, a, b, c, &result)) return result;
  return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
}

/* For an operation that is monotonic in each operand. */
static Range corners(AtomKind kind, Range a, Range b) {
  Range low = hull(point(compute_saturating(kind, a.min, b.min, 0)),
                   point(compute_saturating(kind, a.min, b.max, 0)));
  return hull(low, hull(point(compute_saturating(kind, a.max, b.min, 0)),
                        point(compute_saturating(kind, a.max, b.max, 0))));
}

static Range quotient_range(Range a, Range b) {
  if (b.min > 0 || b.max < 0) return corners(ATOM_DIV, a, b);
  Range range = point(0);
  if (b.max > 0) range = hull(range, corners(ATOM_DIV, a, (Range){1, b.max}));
  if (b.min < 0) range = hull(range, corners(ATOM_DIV, a, (Range){b.min, -1}));
  return range;
}

static Range remainder_range(Range a, Range b) {
  Range range = {b.min < 0 ? b.min + 1 : 0, b.max > 0 ? b.max - 1 : 0};
  if (a.min >= 0) range.max = min_of(range.max, a.max);
  return range;
}

Range atom_range(AtomKind kind, Range a, Range b, Range c) {
  switch (kind) {
  case ATOM_INDEX: return (Range){0, max_of(a.max, 1) - 1};
  case ATOM_DIV: return quotient_range(a, b);
  case ATOM_MOD: return remainder_range(a, b);
  case ATOM_EQUAL: return (Range){0, a.min <= b.max && b.min <= a.max};
  case ATOM_SELECT: return a.min > 0 ? b : a.max <= 0 ? c : hull(b, c);
  default: return corners(kind, a, b);
  }
}

static DimBounds bounds_of(Dim a);

static DimBounds atom_bounds(Atom *atom) {
  const Symbol *symbol = atom->symbol;
  if (symbol) return (DimBounds){0, {symbol->min, symbol->max}, symbol->opt};
  if (atom->bounds.epoch == atom->pool->epoch) return atom->bounds;
  DimBounds a = bounds_of(atom->a), b = bounds_of(atom->b), c = bounds_of(atom->c);
  DimBounds bounds = {atom->pool->epoch, atom_range(atom->kind, a.range, b.range, c.range),
                      compute_saturating(atom->kind, a.optimum, b.optimum, c.optimum)};
  bool operands_fixed =
      a.range.min == a.range.max && b.range.min == b.range.max && c.range.min == c.range.max;
  if (operands_fixed && atom->kind != ATOM_INDEX) bounds.range = point(bounds.optimum);
  return atom->bounds = bounds;
}

/* Term by term. With `from_lowest`, each atom stands for its distance from its lowest value. */
static DimBounds polynomial_bounds(Dim a, bool from_lowest) {
  Wide min = a.offset, max = a.offset, optimum = a.offset;
  EACH_TERM(term, a) {
    DimBounds product = {0, point(term->coefficient), term->coefficient};
    for (int k = 0; k < term->degree; k++) {
      DimBounds factor = atom_bounds(term->atoms[k]);
      if (from_lowest) factor.range = (Range){0, factor.range.max - factor.range.min};
      product.range = corners(ATOM_PRODUCT, product.range, factor.range);
      product.optimum = saturate((Wide)product.optimum * factor.optimum);
    }
    min += product.range.min;
    max += product.range.max;
    optimum += product.optimum;
  }
  return (DimBounds){0, {saturate(min), saturate(max)}, saturate(optimum)};
}

/* Multiplied out, (h - 2) * (w - 2) seems to go negative; expanded around the lowest h and w, it does not. */
static Range tighten(Dim a, Range range) {
  bool subtracts = false;
  EACH_TERM(term, a) subtracts |= term->coefficient < 0;
  if (!subtracts || a.sum->count > 15 || a.sum->terms->degree < 2 || a.sum->terms->degree > 4) return range;
  Dim expanded = dim_of(0);
  EACH_TERM(term, a) {
    Dim product = dim_of(term->coefficient);
    for (int k = 0; k < term->degree; k++) {
      int64_t lowest = atom_bounds(term->atoms[k]).range.min;
      if (lowest < 0 || !dim_is_modest(dim_of(lowest)) || !dim_is_modest(product)) return range;
      product = dim_mul(product, dim_plus(term->atoms[k]->dim, lowest));
    }
    expanded = polynomial_add(expanded, product, 1);
  }
  Range other = polynomial_bounds(expanded, true).range;
  return (Range){max_of(range.min, other.min), min_of(range.max, other.max)};
}

static DimBounds sum_bounds(DimSum *sum) {
  if (sum->bounds.epoch == sum->pool->epoch) return sum->bounds;
  DimBounds bounds = polynomial_bounds((Dim){0, sum}, false);
  return sum->bounds = (DimBounds){sum->pool->epoch, tighten((Dim){0, sum}, bounds.range), bounds.optimum};
}

static DimBounds bounds_of(Dim a) {
  DimBounds bounds = a.sum ? sum_bounds((DimSum *)a.sum) : (DimBounds){0};
  Wide offset = a.offset;
  Range range = {saturate(bounds.range.min + offset), saturate(bounds.range.max + offset)};
  return (DimBounds){0, range, saturate(bounds.optimum + offset)};
}

Range dim_range(Dim a) { return bounds_of(a).range; }
int64_t dim_optimum(Dim a) { return bounds_of(a).optimum; }

/* ---- Proofs: the newest atom is replaced by a bound in older ones, until ranges decide ---- */

enum { PROOF_STEPS = 96 };

/* slope * atom + rest */
typedef struct Line {
  Atom *atom;
  Dim slope, rest;
} Line;

static Line line_in_newest_atom(Dim a) {
  Line line = {a.sum->terms->atoms[0], dim_of(0), a};
  EACH_TERM(term, a)
    if (term->atoms[0]->id > line.atom->id) line.atom = term->atoms[0];
  Term factor = term_of(line.atom), others;
  EACH_TERM(term, a) {
    if (!term_divide(term, &factor, &others)) continue;
    line.slope = polynomial_add(line.slope, term_dim(&others), 1);
    line.rest = polynomial_add(line.rest, term_dim(term), -1);
  }
  return line;
}

static bool prove(Dim a, int *steps);

static bool prove_at(const Line *line, Dim bound, int *steps) {
  return dim_is_modest(bound) && prove(polynomial_add(dim_mul(line->slope, bound), line->rest, 1), steps);
}

/* Where an index exists, the extents that it is divided by are not 0. */
static bool divisor_is_positive(const Atom *atom) {
  return dim_range(atom->b).min >= (atom->traits.has_index ? 0 : 1);
}

/* From a - b < b * (a / b) <= a. */
static bool prove_with_quotient(const Line *line, bool rising, int *steps) {
  Dim a = line->atom->a, b = line->atom->b;
  if (!divisor_is_positive(line->atom) || !dim_is_modest(a) || !dim_is_modest(b)) return false;
  Dim slack = dim_plus(b, -1);
  Line scaled = {line->atom, line->slope, polynomial_add(dim_mul(line->rest, b), slack, 1)};
  return prove_at(&scaled, rising ? polynomial_add(a, slack, -1) : a, steps);
}

/* Needs the atom's lower bound if the line is rising, else its upper. */
static bool prove_with_operands(const Line *line, bool rising, int *steps) {
  const Atom *atom = line->atom;
  switch (atom->kind) {
  case ATOM_SYMBOL:
    return !rising && atom->symbol->from_data && dim_range(atom->symbol->bound).min >= 0 &&
           prove_at(line, atom->symbol->bound, steps);
  case ATOM_INDEX: return !rising && prove_at(line, dim_plus(atom->a, -1), steps);
  case ATOM_DIV: return prove_with_quotient(line, rising, steps);
  case ATOM_MOD: return !rising && divisor_is_positive(atom) && prove_at(line, dim_plus(atom->b, -1), steps);
  case ATOM_MIN:
  case ATOM_MAX:
    if (rising == (atom->kind == ATOM_MIN))
      return prove_at(line, atom->a, steps) && prove_at(line, atom->b, steps);
    return prove_at(line, atom->a, steps) || prove_at(line, atom->b, steps);
  case ATOM_SELECT: return prove_at(line, atom->b, steps) && prove_at(line, atom->c, steps);
  default: return false;
  }
}

/* That `a` is never negative. */
static bool prove(Dim a, int *steps) {
  DimBounds bounds = bounds_of(a);
  if (bounds.range.min >= 0) return true;
  if (!a.sum || bounds.optimum < 0 || !dim_is_modest(a) || --*steps < 0) return false;
  Line line = line_in_newest_atom(a);
  bool rising = prove(line.slope, steps);
  if (!rising && !prove(dim_times(line.slope, -1), steps)) return false;
  Range range = atom_bounds(line.atom).range;
  return prove_with_operands(&line, rising, steps) ||
         prove_at(&line, dim_of(rising ? range.min : range.max), steps);
}

bool dim_at_most(Dim a, Dim b) {
  if (a.sum == b.sum) return a.offset <= b.offset;
  if (dim_range(a).max <= dim_range(b).min) return true;
  int steps = PROOF_STEPS;
  return dim_is_modest(a) && dim_is_modest(b) && prove(polynomial_add(b, a, -1), &steps);
}
