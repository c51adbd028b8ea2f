/* What the general families share: kernels whose threads each run a formula, and a guess at their time. */
#pragma once

#include "base/integer.h"
#include "tactics/formula.h"
#include "tactics/indexing.h"

extern const Family elementwise_family, product_family, reduce_family, scan_family, scatter_family,
    sort_family, suppress_family, interpolate_family;

static inline const Value *site_result(const Site *site) { return site->units->outputs.items[0]; }
static inline bool site_anchor_is(const Site *site, Op op) {
  return site->units->anchor && site->units->anchor->op == op;
}
static inline int size_of(kiln_type type) { return (int)kiln_type_size(type); }

static inline int64_t power_of_two_from(int64_t least) {
  int64_t power = 1;
  while (power < least) power *= 2;
  return power;
}

/* Threads that keep every multiprocessor busy. */
static inline int64_t busy_threads(const Site *site) { return (int64_t)site->device->multiprocessors * 1024; }

#define LAUNCH_SECONDS 1.5e-6

/* Seconds for the site's first unit, if it reaches this share of the card's arithmetic and bandwidth. */
double estimate_seconds(const Site *site, int launches, double efficiency);
/* Whether the tuner has a measure of agreement for its type, and so can try more than one tactic. */
bool result_is_comparable(const Value *result);
/* Copies the choice. */
void offer(const Site *site, Tactics *tactics, const char *name, double seconds, const void *choice,
           size_t bytes);

/* A launch, and the formula that writes its functions. */
typedef struct Kernel {
  Launch *launch;
  Formula *formula;
  DimPool *dims;
  Text parameters;      /* of the function being written */
  int held_bytes;       /* the most that one scope loads */
  int resident_threads; /* wished for on a multiprocessor; 0 leaves it to kernel_end_body */
  Dim block, thread;    /* in kernel_begin_body's function */
} Kernel;

/* Defines THREADS. */
Kernel kernel_create(const Site *site, Recipe *recipe, const char *file, Dim blocks, int threads);
/* Adds an index to the parameters of the next function. */
Dim kernel_parameter(Kernel *kernel, const char *name, Dim extent);
/* Writes the formula's statements as a function of `p`, the indices and `more`, which may be empty. */
void kernel_function(Kernel *kernel, const char *result, const char *name, const char *more);

/* Writes a function that returns `text`, of this type. */
void kernel_return(Kernel *kernel, kiln_type type, const char *name, const char *text);

/* A kernel that is one function of `block` and `thread`, and may loop. */
Kernel kernel_begin_body(const Site *site, Recipe *recipe, Dim blocks, int threads);
/* Writes the formula's statements, then a line that opens or closes a scope. */
void kernel_scope(Kernel *kernel, const char *format, ...) PRINTF_LIKE(2);
void kernel_end_body(Kernel *kernel);
/* `item` as an index below `count`, after guarding that it is. */
Dim kernel_guard_item(Kernel *kernel, Dim item, Dim count);

/* Stores the site's result element by element. Before each, `prepare` may bind the anchor's result. */
typedef void (*Preparer)(Formula *formula, const Dim *index, const void *state);
void emit_elementwise(const Site *site, Recipe *recipe, Preparer prepare, const void *state);

/* Its struct in kernels/general/combine.cuh. */
const char *combiner_struct(Combiner combiner);
