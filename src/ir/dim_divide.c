/* Quotients and remainders, simplified as far as ranges and factors allow. */
#include "base/integer.h"
#include "ir/dim_pool.h"

enum { MAX_NESTING = 24, MAX_DIVISION_STEPS = 64 };

typedef struct Division {
  Dim quotient, remainder;
} Division;

static Division divide(Dim a, Dim b);

/* a = quotient * b + remainder, with as many terms in the quotient as divide evenly. */
static Division take_multiples(Dim a, Dim b) {
  Division split = {dim_of(0), a};
  const Term lead = b.sum ? b.sum->terms[0] : (Term){.coefficient = b.offset};
  for (int t = 0, steps = 0;
       split.remainder.sum && t < split.remainder.sum->count && steps < MAX_DIVISION_STEPS;) {
    Term part;
    if (!term_divide(&split.remainder.sum->terms[t++], &lead, &part)) continue;
    if (b.sum && !(dim_is_modest(term_dim(&part)) && dim_is_modest(b))) continue;
    split.quotient = polynomial_add(split.quotient, term_dim(&part), 1);
    split.remainder = polynomial_add(split.remainder, dim_mul(term_dim(&part), b), -1);
    t = 0;
    steps++;
  }
  if (!b.sum) {
    split.quotient = dim_plus(split.quotient, floor_div(split.remainder.offset, b.offset));
    split.remainder.offset = dim_mod(dim_of(split.remainder.offset), b).offset;
  }
  return split;
}

static bool divides_evenly(Dim a, Dim b, Dim *quotient) {
  Division split = take_multiples(a, b);
  *quotient = split.quotient;
  return dim_is(split.remainder, 0);
}

/* Whether the remainder stays between two multiples of b; if so, makes them 0 and b. */
static bool finish(Division *split, Dim b) {
  if (dim_is(split->remainder, 0)) return true;
  int64_t typical = dim_optimum(b);
  if (typical <= 0) return false;
  int64_t whole = floor_div(dim_optimum(split->remainder), typical);
  if (whole && !(dim_is_modest(dim_of(whole)) && dim_is_modest(b))) return false;
  Dim rest = polynomial_add(split->remainder, b, -whole);
  if (!dim_at_most(dim_of(0), rest) || !dim_at_most(rest, dim_plus(b, -1))) return false;
  *split = (Division){dim_plus(split->quotient, whole), rest};
  return true;
}

/* (high * f + low) / (f * g) is high / g where low is below f. */
static bool cancel_factor(Dim a, Dim b, Dim factor, Division *result) {
  Dim cofactor;
  if (dim_range(factor).min < 0 || dim_range(factor).max < 2 || dim_same(factor, b)) return false;
  if (!divides_evenly(b, factor, &cofactor)) return false;
  Division digits = take_multiples(a, factor);
  if (!finish(&digits, factor)) return false;
  Division high = divide(digits.quotient, cofactor);
  *result = (Division){high.quotient, polynomial_add(dim_mul(high.remainder, factor), digits.remainder, 1)};
  return true;
}

static bool cancel_some_factor(Dim a, Dim b, Division *result) {
  int64_t content = greatest_common_divisor(dim_content(b), b.offset);
  if (cancel_factor(a, b, dim_of(greatest_common_divisor(content, dim_content(a))), result)) return true;
  EACH_TERM(term, a) {
    if (cancel_factor(a, b, dim_of(greatest_common_divisor(content, term->coefficient)), result)) return true;
    for (int k = 0; k < term->degree && b.sum; k++) {
      const Atom *atom = term->atoms[k];
      Dim factor = atom->kind == ATOM_INDEX ? atom->a : atom->kind == ATOM_MOD ? atom->b : atom->dim;
      if (cancel_factor(a, b, factor, result)) return true;
    }
  }
  return false;
}

static bool has_plain_operands(const Atom *atom, AtomKind kind) {
  return atom && atom->kind == kind && dim_range(atom->b).min >= 0 && dim_is_modest(atom->a) &&
         dim_is_modest(atom->b);
}

static Division unsimplified(Dim a, Dim b) {
  DimPool *pool = pool_of(a, b);
  return (Division){dim_atom(pool, ATOM_DIV, a, b, dim_of(0)), dim_atom(pool, ATOM_MOD, a, b, dim_of(0))};
}

/* Digits have one form, x / c % m. Quotient and remainder are rewritten together or not at all, so that they
 * can be recombined. */
static Division open_division(Dim a, Dim b) {
  const Atom *inner = dim_as_atom((Dim){0, a.sum});
  Dim radix;
  if (has_plain_operands(inner, ATOM_MOD) && !a.offset && divides_evenly(inner->b, b, &radix))
    return (Division){dim_mod(dim_div(inner->a, b), radix), dim_mod(inner->a, b)};
  Division open = unsimplified(a, b);
  if (has_plain_operands(inner, ATOM_DIV) && (!a.offset || dim_range(inner->b).min > 0))
    open.quotient = dim_div(polynomial_add(inner->a, inner->b, a.offset), dim_mul(inner->b, b));
  return open;
}

static Division simplify(Dim a, Dim b) {
  if (dim_range(b).max < 0 && dim_is_modest(a) && dim_is_modest(b)) {
    Division negated = divide(dim_times(a, -1), dim_times(b, -1));
    return (Division){negated.quotient, dim_times(negated.remainder, -1)};
  }
  if (dim_range(b).max <= 0) return unsimplified(a, b);
  Division split = take_multiples(a, b), rest;
  if (finish(&split, b)) return split;
  if (b.sum && dim_term_count(split.remainder) >= dim_term_count(a)) split = (Division){dim_of(0), a};
  if (finish(&split, b)) return split;
  Dim left = split.remainder;
  if (dim_range(b).min < 0)
    rest = unsimplified(left, b);
  else if (!cancel_some_factor(left, b, &rest))
    rest = dim_is_modest(left) && dim_is_modest(b) ? open_division(left, b) : unsimplified(left, b);
  return (Division){polynomial_add(split.quotient, rest.quotient, 1), rest.remainder};
}

static Division divide(Dim a, Dim b) {
  if (dim_is(b, 0) || dim_is(a, 0)) return (Division){dim_of(0), dim_of(0)};
  if (dim_is(b, 1)) return (Division){a, dim_of(0)};
  if (!a.sum && !b.sum) {
    Division result = {0};
    if (!atom_compute(ATOM_DIV, a.offset, b.offset, 0, &result.quotient.offset)) dim_overflow();
    atom_compute(ATOM_MOD, a.offset, b.offset, 0, &result.remainder.offset);
    return result;
  }
  DimPool *pool = pool_of(a, b);
  const Dim key[] = {a, b, dim_of((int64_t)pool->epoch)};
  void **slot = table_slot(&pool->divisions, key, sizeof key);
  if (*slot) return *(Division *)*slot;
  if (pool->nesting >= MAX_NESTING) return unsimplified(a, b);
  pool->nesting++;
  Division result = simplify(a, b);
  pool->nesting--;
  *slot = arena_copy(pool->arena, &result, sizeof result);
  return result;
}

Dim dim_div(Dim a, Dim b) { return divide(a, b).quotient; }
Dim dim_mod(Dim a, Dim b) { return divide(a, b).remainder; }

Dim dim_ceil_div(Dim a, Dim b) {
  if (b.sum || a.sum)
    if (dim_range(b).min >= 0 && dim_is_modest(b)) return dim_div(dim_add(a, dim_plus(b, -1)), b);
  return dim_times(dim_div(dim_times(a, -1), b), -1);
}

bool dim_divisible(Dim a, int64_t by) { return dim_is(dim_mod(dim_settle(a), dim_of(by)), 0); }

/* ---- Recombining digits ---- */

static bool has_terms_of(Dim whole, Dim part) {
  EACH_TERM(wanted, part) {
    bool found = false;
    EACH_TERM(term, whole) found |= term->coefficient == wanted->coefficient && !term_compare(term, wanted);
    if (!found) return false;
  }
  return part.sum;
}

/* `a` holds scale * (x % c). Looks for the digit above it: x / c, or x / c % m. */
static bool join_digits(Dim *a, Dim scale, const Atom *low) {
  Dim x = low->a, c = low->b;
  if (!has_plain_operands(low, ATOM_MOD) || !dim_is_modest(scale)) return false;
  if (!low->traits.has_index && dim_range(c).min == 0) return false;
  Dim above = dim_div(x, c), weight = dim_mul(scale, c);
  if (!dim_is_modest(weight) || !dim_is_modest(above)) return false;
  Dim high = dim_mul(weight, above), joined = x;
  bool found = has_terms_of(*a, high);
  EACH_TERM(term, *a) {
    for (int k = 0; k < term->degree && !found; k++) {
      const Atom *next = term->atoms[k];
      if (next == low || !has_plain_operands(next, ATOM_MOD) || next->a.sum != above.sum) continue;
      if (!low->traits.has_index && dim_range(next->b).min == 0) continue;
      high = dim_mul(weight, next->dim);
      found = dim_same(dim_mod(above, next->b), next->dim) && has_terms_of(*a, high);
      if (found) joined = dim_mod(x, dim_mul(c, next->b));
    }
  }
  if (!found || !dim_is_modest(joined)) return false;
  Dim digits = polynomial_add(high, dim_mul(scale, low->dim), 1);
  *a = polynomial_add(polynomial_add(*a, digits, -1), dim_mul(scale, joined), 1);
  return true;
}

static bool join_some_digits(Dim *a) {
  const Dim whole = *a;
  EACH_TERM(term, whole) {
    for (int k = 0; k < term->degree; k++) {
      Term low = term_of(term->atoms[k]), scale;
      if (low.atoms[0]->kind == ATOM_MOD && term_divide(term, &low, &scale) &&
          join_digits(a, term_dim(&scale), low.atoms[0]))
        return true;
    }
  }
  return false;
}

Dim dim_recombine(Dim a) {
  for (int steps = 0; steps < MAX_DIVISION_STEPS && dim_term_count(a) > 1 && join_some_digits(&a);) steps++;
  return a;
}
