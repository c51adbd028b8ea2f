/* What the files behind dim.h share. */
#pragma once

#include "base/table.h"
#include "ir/dim_terms.h"

struct DimPool {
  Arena *arena;
  Table sums, atoms, divisions, checked;
  int atom_count, sum_count;
  uint64_t epoch;                       /* changes with any range */
  uint64_t stamp_count, settling_stamp; /* see Atom.rewrite_stamp */
  int nesting;                          /* of simplifications under way */
  ARRAY(Symbol *) symbols;
  ARRAY(DimCheck) checks;
};

static inline DimPool *pool_of(Dim a, Dim b) {
  const DimSum *sum = a.sum ? a.sum : b.sum;
  ASSERT(sum);
  return sum->pool;
}

/* These simplify nothing. */
Dim dim_atom(DimPool *pool, AtomKind kind, Dim a, Dim b, Dim c);
Dim polynomial_add(Dim a, Dim b, int64_t b_times);

int term_compare(const Term *a, const Term *b); /* by their atoms; negative if `a` comes first */
/* Whether `by` divides `term`, and what is left. */
bool term_divide(const Term *term, const Term *by, Term *quotient);
static inline Term term_of(Atom *atom) { return (Term){1, 1, {atom}}; }

/* Whether its numbers are so small that a product of two such cannot overflow. */
bool dim_is_modest(Dim a);
/* The greatest common divisor of the coefficients, without the offset; 0 for a constant. */
int64_t dim_content(Dim a);
int64_t greatest_common_divisor(int64_t a, int64_t b);

/* Puts x back for x / c * c + x % c. */
Dim dim_recombine(Dim a);

/* An atom's value from its operands'; false if that overflows. */
bool atom_compute(AtomKind kind, int64_t a, int64_t b, int64_t c, int64_t *result);
Range atom_range(AtomKind kind, Range a, Range b, Range c); /* likewise; saturates */
_Noreturn void dim_overflow(void);
