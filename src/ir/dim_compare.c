/* Comparisons and choices between Dims, and substitution. */
#include "ir/dim_pool.h"

static bool in_order(Dim a, Dim b) { return !b.sum || (a.sum && a.sum->id < b.sum->id); }

static Dim extreme(AtomKind kind, Dim a, Dim b) {
  if (dim_at_most(a, b)) return kind == ATOM_MIN ? a : b;
  if (dim_at_most(b, a)) return kind == ATOM_MIN ? b : a;
  Dim first = in_order(a, b) ? a : b, second = in_order(a, b) ? b : a;
  int64_t shift = dim_is_modest(a) && dim_is_modest(b) ? first.offset : 0;
  return dim_plus(dim_atom(pool_of(a, b), kind, dim_plus(first, -shift), dim_plus(second, -shift), dim_of(0)),
                  shift);
}

Dim dim_min(Dim a, Dim b) { return extreme(ATOM_MIN, a, b); }
Dim dim_max(Dim a, Dim b) { return extreme(ATOM_MAX, a, b); }

static bool is_below(Dim a, Dim b) {
  return dim_range(a).max < dim_range(b).min || (dim_is_modest(a) && dim_at_most(dim_plus(a, 1), b));
}

/* Compares a difference's terms with its offset, so that equal questions look alike. */
static Dim comparison(AtomKind kind, Dim difference) {
  return dim_atom(difference.sum->pool, kind, (Dim){0, difference.sum}, dim_of(-difference.offset),
                  dim_of(0));
}

Dim dim_less(Dim a, Dim b) {
  if (dim_at_most(b, a)) return dim_of(0);
  if (a.sum == b.sum || is_below(a, b)) return dim_of(1);
  if (!dim_is_modest(a) || !dim_is_modest(b)) return dim_atom(pool_of(a, b), ATOM_LESS, a, b, dim_of(0));
  Dim difference = polynomial_add(a, b, -1);
  return comparison(ATOM_LESS, dim_div(difference, dim_of(dim_content(difference))));
}

Dim dim_equal(Dim a, Dim b) {
  if (a.sum == b.sum) return dim_of(a.offset == b.offset);
  if (is_below(a, b) || is_below(b, a)) return dim_of(0);
  if (dim_at_most(a, b) && dim_at_most(b, a)) return dim_of(1);
  if (!dim_is_modest(a) || !dim_is_modest(b)) return dim_atom(pool_of(a, b), ATOM_EQUAL, a, b, dim_of(0));
  Dim difference = polynomial_add(a, b, -1);
  int64_t content = dim_content(difference);
  if (difference.offset % content) return dim_of(0);
  if (difference.sum->terms->coefficient < 0) difference = dim_times(difference, -1);
  return comparison(ATOM_EQUAL, dim_div(difference, dim_of(content)));
}

Dim dim_select(Dim condition, Dim if_one, Dim if_zero) {
  Range range = dim_range(condition);
  if (range.min > 0 || dim_same(if_one, if_zero)) return if_one;
  if (range.max <= 0) return if_zero;
  if (dim_same(condition, dim_equal(if_one, if_zero))) return if_zero;
  if (if_one.sum == if_zero.sum && dim_is_modest(if_one) && dim_is_modest(if_zero))
    return polynomial_add(if_zero, condition, if_one.offset - if_zero.offset);
  return dim_atom(pool_of(condition, condition), ATOM_SELECT, condition, if_one, if_zero);
}

/* ---- Substitution ---- */

typedef struct Substitution {
  uint64_t stamp;
  const Atom *from; /* NULL to replace every fixed symbol */
  Dim to;
} Substitution;

static Dim rewrite(Dim a, const Substitution *change);

static Dim rebuild(const Atom *atom, const Substitution *change) {
  if (atom == change->from) return change->to;
  if (change->from && (atom->id < change->from->id || atom->kind == ATOM_INDEX)) return atom->dim;
  const Symbol *symbol = atom->symbol;
  if (symbol) return !change->from && symbol->min == symbol->max ? dim_of(symbol->min) : atom->dim;
  Dim a = rewrite(atom->a, change), b = rewrite(atom->b, change);
  switch (atom->kind) {
  case ATOM_INDEX: return dim_index(atom->pool, atom->name, a);
  case ATOM_PRODUCT: return dim_mul(a, b);
  case ATOM_DIV: return dim_div(a, b);
  case ATOM_MOD: return dim_mod(a, b);
  case ATOM_LESS: return dim_less(a, b);
  case ATOM_EQUAL: return dim_equal(a, b);
  case ATOM_SELECT: return dim_select(a, b, rewrite(atom->c, change));
  default: return extreme(atom->kind, a, b);
  }
}

static Dim rewrite(Dim a, const Substitution *change) {
  Dim total = dim_of(a.offset);
  EACH_TERM(term, a) {
    Dim product = dim_of(term->coefficient);
    for (int k = 0; k < term->degree; k++) {
      Atom *atom = term->atoms[k];
      if (atom->rewrite_stamp != change->stamp) atom->rewritten = rebuild(atom, change);
      atom->rewrite_stamp = change->stamp;
      product = dim_mul(product, atom->rewritten);
    }
    total = dim_add(total, product);
  }
  return total;
}

Dim dim_settle(Dim a) {
  return a.sum ? rewrite(a, &(Substitution){.stamp = a.sum->pool->settling_stamp}) : a;
}

Dim dim_substitute(Dim a, Dim from, Dim to) {
  const Atom *atom = dim_as_atom(from);
  return atom ? rewrite(a, &(Substitution){++atom->pool->stamp_count, atom, to}) : a;
}
