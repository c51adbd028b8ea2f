/* The structure of a Dim, for code that walks one: offset + the sum of coefficient * (a product of atoms). */
#pragma once

#include "ir/dim.h"

typedef enum AtomKind {
  ATOM_SYMBOL,
  ATOM_INDEX,   /* below a */
  ATOM_PRODUCT, /* of a and b, which are too large to multiply out */
  ATOM_DIV,
  ATOM_MOD,
  ATOM_MIN,
  ATOM_MAX,
  ATOM_LESS,
  ATOM_EQUAL,
  ATOM_SELECT /* b if a, else c */
} AtomKind;

/* What holds for an atom or a sum, whatever the symbols' ranges. */
typedef struct DimTraits {
  bool has_index, has_data;
  int depth;
} DimTraits;

/* What holds while the ranges stay as they are. */
typedef struct DimBounds {
  uint64_t epoch;
  Range range;
  int64_t optimum;
} DimBounds;

typedef struct Atom {
  DimPool *pool;
  int id; /* counts in order of creation, so operands' atoms have lower ones */
  AtomKind kind;
  Dim a, b, c;
  Symbol *symbol;   /* ATOM_SYMBOL */
  const char *name; /* ATOM_INDEX */
  Dim dim;          /* the atom alone */
  DimTraits traits;
  DimBounds bounds;
  uint64_t rewrite_stamp; /* of the substitution that gave `rewritten` */
  Dim rewritten;
} Atom;

enum { MAX_DEGREE = 12 };

typedef struct Term {
  int64_t coefficient;
  int64_t degree;
  Atom *atoms[MAX_DEGREE]; /* newest first; NULL from `degree` on */
} Term;

typedef struct DimSum {
  DimPool *pool;
  int id, count;
  const Term *terms; /* highest degree first, then by their atoms */
  DimTraits traits;
  DimBounds bounds;
} DimSum;

static inline int dim_term_count(Dim a) { return a.sum ? a.sum->count : 0; }
#define EACH_TERM(term, dim)                                                                                 \
  for (const Term *(term) = (dim).sum ? (dim).sum->terms : NULL;                                             \
       (term) && (term) < (dim).sum->terms + (dim).sum->count; (term)++)

Dim term_dim(const Term *term);
Atom *dim_as_atom(Dim a); /* NULL unless `a` is one atom and nothing more */
