/* The pool, and polynomials in their canonical form. */
#include "base/integer.h"
#include "ir/dim_pool.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_EXPANDED_TERMS = 64, MAX_TERMS = 256, MAX_DEPTH = 2000 };

void dim_overflow(void) { fail(KILN_UNSUPPORTED, "a size does not fit 64 bits"); }

static int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum;
  if (__builtin_add_overflow(a, b, &sum)) dim_overflow();
  return sum;
}

static int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) dim_overflow();
  return product;
}

DimPool *dim_pool_create(Arena *arena) {
  DimPool *pool = NEW(arena, DimPool, 1);
  pool->arena = arena;
  pool->sums = pool->atoms = pool->divisions = pool->checked = (Table){.arena = arena};
  pool->epoch = pool->stamp_count = pool->settling_stamp = 1;
  return pool;
}

/* ---- Interning ---- */

static void inherit(DimTraits *traits, DimTraits part) {
  traits->has_index |= part.has_index;
  traits->has_data |= part.has_data;
  traits->depth = (int)max_of(traits->depth, part.depth);
}

/* The terms are in order, distinct and not zero. */
static Dim intern(const Term *terms, int count, int64_t offset) {
  if (!count) return dim_of(offset);
  DimPool *pool = terms->atoms[0]->pool;
  size_t bytes = (size_t)count * sizeof *terms;
  void **slot = table_slot(&pool->sums, terms, bytes);
  if (!*slot) {
    DimSum *sum = NEW(pool->arena, DimSum, 1);
    *sum = (DimSum){.pool = pool, .id = pool->sum_count++, .count = count};
    sum->terms = arena_copy(pool->arena, terms, bytes);
    for (int t = 0; t < count; t++)
      for (int k = 0; k < terms[t].degree; k++) inherit(&sum->traits, terms[t].atoms[k]->traits);
    *slot = sum;
  }
  return (Dim){offset, *slot};
}

Dim term_dim(const Term *term) {
  return term->degree && term->coefficient ? intern(term, 1, 0) : dim_of(term->coefficient);
}

static Atom *atom_create(DimPool *pool, Atom fields) {
  const Dim operands[] = {fields.a, fields.b, fields.c};
  for (int k = 0; k < COUNT_OF(operands); k++)
    if (operands[k].sum) inherit(&fields.traits, operands[k].sum->traits);
  if (++fields.traits.depth > MAX_DEPTH)
    fail(KILN_UNSUPPORTED, "a size is nested more than %d operations deep", MAX_DEPTH);
  fields.pool = pool;
  fields.id = pool->atom_count++;
  Atom *atom = arena_copy(pool->arena, &fields, sizeof fields);
  Term term = term_of(atom);
  atom->dim = term_dim(&term);
  return atom;
}

Dim dim_atom(DimPool *pool, AtomKind kind, Dim a, Dim b, Dim c) {
  const Dim key[] = {dim_of(kind), a, b, c};
  void **slot = table_slot(&pool->atoms, key, sizeof key);
  if (!*slot) *slot = atom_create(pool, (Atom){.kind = kind, .a = a, .b = b, .c = c});
  return ((Atom *)*slot)->dim;
}

Atom *dim_as_atom(Dim a) {
  Atom *first = a.sum ? a.sum->terms->atoms[0] : NULL;
  return first && dim_same(first->dim, a) ? first : NULL;
}

/* ---- Symbols and indices ---- */

static Dim add_symbol(DimPool *pool, Symbol fields) {
  Symbol *symbol = arena_copy(pool->arena, &fields, sizeof fields);
  symbol->name = arena_format(pool->arena, "%s", fields.name);
  symbol->id = pool->symbols.count;
  Atom atom = {.kind = ATOM_SYMBOL, .symbol = symbol, .traits.has_data = fields.from_data};
  symbol->dim = atom_create(pool, atom)->dim;
  PUSH(pool->arena, pool->symbols, symbol);
  return symbol->dim;
}

Dim dim_symbol(DimPool *pool, const char *name, int64_t min, int64_t opt, int64_t max) {
  return add_symbol(pool, (Symbol){.name = name, .min = min, .opt = opt, .max = max});
}

static void follow_bound(Symbol *symbol) {
  symbol->opt = max_of(dim_optimum(symbol->bound), 0);
  symbol->max = max_of(dim_range(symbol->bound).max, 0);
}

Dim dim_data_symbol(DimPool *pool, const char *name, Dim bound) {
  Symbol symbol = {.name = name, .from_data = true, .bound = bound};
  follow_bound(&symbol);
  return add_symbol(pool, symbol);
}

int dim_symbol_count(const DimPool *pool) { return pool->symbols.count; }
const Symbol *dim_symbol_at(const DimPool *pool, int id) { return pool->symbols.items[id]; }
bool dim_depends_on_data(Dim a) { return a.sum && a.sum->traits.has_data; }
bool dim_has_index(Dim a) { return a.sum && a.sum->traits.has_index; }

const Symbol *dim_as_symbol(Dim a) {
  const Atom *atom = dim_as_atom(a);
  return atom ? atom->symbol : NULL;
}

void dim_set_range(DimPool *pool, int id, int64_t min, int64_t opt, int64_t max) {
  Symbol *symbol = pool->symbols.items[id];
  symbol->min = min;
  symbol->opt = opt;
  symbol->max = max;
  pool->epoch++;
  pool->settling_stamp = ++pool->stamp_count;
  for (int later = id + 1; later < pool->symbols.count; later++)
    if (pool->symbols.items[later]->from_data) follow_bound(pool->symbols.items[later]);
}

Dim dim_index(DimPool *pool, const char *name, Dim extent) {
  if (dim_is(extent, 1)) return dim_of(0);
  Hash key = hash_bytes(hash_string((Hash){0}, name), &extent, sizeof extent);
  void **slot = table_slot(&pool->atoms, &key, sizeof key);
  if (!*slot) {
    const char *kept = arena_format(pool->arena, "%s", name);
    *slot =
        atom_create(pool, (Atom){.kind = ATOM_INDEX, .a = extent, .name = kept, .traits.has_index = true});
  }
  return ((Atom *)*slot)->dim;
}

/* ---- Terms ---- */

int term_compare(const Term *a, const Term *b) {
  if (a->degree != b->degree) return (int)(b->degree - a->degree);
  for (int k = 0; k < a->degree; k++)
    if (a->atoms[k] != b->atoms[k]) return b->atoms[k]->id - a->atoms[k]->id;
  return 0;
}

static Term term_multiply(const Term *a, const Term *b) {
  Term product = {.coefficient = checked_mul(a->coefficient, b->coefficient)};
  for (int i = 0, j = 0; i < a->degree || j < b->degree;) {
    bool from_a = j == b->degree || (i < a->degree && a->atoms[i]->id > b->atoms[j]->id);
    product.atoms[product.degree++] = from_a ? a->atoms[i++] : b->atoms[j++];
  }
  return product;
}

bool term_divide(const Term *term, const Term *by, Term *quotient) {
  if (term->coefficient == INT64_MIN || term->coefficient % by->coefficient) return false;
  *quotient = (Term){.coefficient = term->coefficient / by->coefficient};
  int matched = 0;
  for (int k = 0; k < term->degree; k++) {
    if (matched < by->degree && term->atoms[k] == by->atoms[matched])
      matched++;
    else
      quotient->atoms[quotient->degree++] = term->atoms[k];
  }
  return matched == by->degree;
}

/* ---- Polynomials ---- */

static int compare_terms(const void *a, const void *b) { return term_compare(a, b); }

static Dim collect(Term *terms, int count, int64_t offset) {
  qsort(terms, (size_t)count, sizeof *terms, compare_terms);
  int kept = 0;
  for (int t = 0; t < count;) {
    Term total = terms[t++];
    for (; t < count && !term_compare(&total, &terms[t]); t++)
      total.coefficient = checked_add(total.coefficient, terms[t].coefficient);
    if (total.coefficient) terms[kept++] = total;
  }
  return intern(terms, kept, offset);
}

/* One atom that stands for all of `a`, which keeps polynomials small. */
static Dim sealed(Dim a) { return dim_atom(a.sum->pool, ATOM_PRODUCT, a, dim_of(1), dim_of(0)); }

Dim polynomial_add(Dim a, Dim b, int64_t b_times) {
  int64_t offset = checked_add(a.offset, checked_mul(b.offset, b_times));
  if (!b.sum) return (Dim){offset, a.sum};
  Term terms[dim_term_count(a) + dim_term_count(b)];
  int count = 0;
  EACH_TERM(term, a) terms[count++] = *term;
  EACH_TERM(term, b) {
    terms[count] = *term;
    terms[count++].coefficient = checked_mul(term->coefficient, b_times);
  }
  Dim sum = collect(terms, count, offset);
  return dim_term_count(sum) > MAX_TERMS ? sealed(sum) : sum;
}

Dim dim_add(Dim a, Dim b) {
  Dim sum = polynomial_add(a, b, 1);
  return a.sum && b.sum ? dim_recombine(sum) : sum;
}

Dim dim_sub(Dim a, Dim b) {
  Dim difference = polynomial_add(a, b, -1);
  return a.sum && b.sum ? dim_recombine(difference) : difference;
}

Dim dim_mul(Dim a, Dim b) {
  if (!a.sum) return polynomial_add(dim_of(0), b, a.offset);
  if (!b.sum) return polynomial_add(dim_of(0), a, b.offset);
  if (a.sum->count * b.sum->count > MAX_EXPANDED_TERMS ||
      a.sum->terms->degree + b.sum->terms->degree > MAX_DEGREE)
    return dim_atom(a.sum->pool, ATOM_PRODUCT, a, b, dim_of(0));
  Term terms[(a.sum->count + 1) * (b.sum->count + 1)];
  const Term a_offset = {.coefficient = a.offset}, b_offset = {.coefficient = b.offset};
  int count = 0;
  EACH_TERM(left, a) {
    EACH_TERM(right, b) terms[count++] = term_multiply(left, right);
    terms[count++] = term_multiply(left, &b_offset);
  }
  EACH_TERM(right, b) terms[count++] = term_multiply(&a_offset, right);
  return collect(terms, count, checked_mul(a.offset, b.offset));
}

static bool number_is_modest(int64_t number) { return number > -(1 << 28) && number < 1 << 28; }

bool dim_is_modest(Dim a) {
  EACH_TERM(term, a)
    if (!number_is_modest(term->coefficient)) return false;
  return number_is_modest(a.offset);
}

int64_t greatest_common_divisor(int64_t a, int64_t b) {
  if (a == INT64_MIN || b == INT64_MIN) return 1;
  return b ? greatest_common_divisor(b, a % b) : llabs(a);
}

int64_t dim_content(Dim a) {
  int64_t content = 0;
  EACH_TERM(term, a) content = greatest_common_divisor(content, term->coefficient);
  return content;
}

/* ---- Checks ---- */

void dim_require(DimPool *pool, Dim condition, const char *format, ...) {
  Range range = dim_range(condition);
  if (range.min > 0 || range.max < 0 || table_find(&pool->checked, &condition, sizeof condition)) return;
  Text message = {.arena = pool->arena};
  va_list arguments;
  va_start(arguments, format);
  text_format_list(&message, format, arguments);
  va_end(arguments);
  if (range.min == range.max) fail(KILN_INVALID_DATA, "%s", text_string(&message));
  *table_slot(&pool->checked, &condition, sizeof condition) = pool;
  PUSH(pool->arena, pool->checks, (DimCheck){condition, text_string(&message)});
}

int dim_check_count(const DimPool *pool) { return pool->checks.count; }
const DimCheck *dim_check_at(const DimPool *pool, int index) { return &pool->checks.items[index]; }
