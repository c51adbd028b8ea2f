/* How a unit that combines terms is spread over threads: reduce_plan.c chooses, reduce.c writes it out. */
#pragma once

#include "tactics/general/space.h"
#include "tactics/general/terms.h"

enum { HELD_TERMS = 32 /* by a thread of 64 registers */, MAX_SPLITS_A_THREAD = 8 };

typedef struct ReducePlan {
  Space kept, depth;             /* the anchor's result, and its terms */
  int element_bytes;             /* of the heaviest operand */
  int threads, resident_threads; /* the latter as in Kernel */
  int across;                    /* threads that share an item of the result */
  bool by_rows;   /* they are neighbours in the block; else neighbours take neighbouring items */
  int splits;     /* blocks that share an item */
  bool clustered; /* they are a cluster; else each pass ends a launch */
  int unroll;     /* items of the depth that a thread takes in one trip of its loop */
} ReducePlan;

/* A member of an accumulator. */
typedef struct Field {
  const char *member; /* with its dot; empty if it is all there is */
  kiln_type type;
  Address partials; /* of split blocks, by split, item and lane */
} Field;

/* One sweep over the terms of `node`. It may also give `second`, a sum about `centre`. */
typedef struct Pass {
  const Node *node, *second;
  const Value *centre;
  bool ranks;
  const char *name;                   /* of its array of accumulators, one for each lane */
  const char *accumulator, *combiner; /* in kernels/general/combine.cuh */
  Field fields[3];
  int field_count;
  int mailbox; /* in a cluster's shared memory */
} Pass;
typedef ARRAY(Pass) Passes;

Passes reduce_passes(const Site *site, const ReducePlan *plan);

/* Whether the unit stores as many elements as its reductions read, as a softmax does. */
static inline bool stores_terms(const Site *site) {
  return !dim_same(shape_elements(site_result(site)->shape),
                   shape_elements(node_output(site->units->anchor)->shape));
}

/* The nodes that combine terms, in order. */
Nodes reductions_of(const Site *site);

static inline bool reduce_rereads(const Site *site) {
  return stores_terms(site) || reductions_of(site).count > 1;
}

/* Divides the work of a plan that is laid out, if the tensor is large and gains by a plan of its own. */
bool reduce_plan_large(const Site *site, ReducePlan *plan);

extern const Family reduce_pair_family;

void reduce_propose(const Site *site, Tactics *tactics);

/* Whether a product has so few rows, or rows or columns, that it may do better without shared tiles. */
bool product_has_few_rows(const Node *node);
bool product_is_slim(const Node *node);
