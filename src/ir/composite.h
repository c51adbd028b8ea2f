/* Layers that are made of several primitives, each with one decomposition. They compute in FP32 at least, and
 * give the type of their first operand. */
#pragma once

#include "ir/ops.h"

Value *composite_mean(Value *x, unsigned axes);
/* The x, if `mean` is composite_mean of its last axis, and that has a fixed size; else NULL, as for NULL. */
Value *composite_row_mean_of(const Value *mean);
Value *composite_softmax(Value *x, unsigned axes, bool logarithm);
/* The node that finds the maximum, if `powers` is e^(x - x's maximum) as in a softmax; else NULL. */
const Node *composite_maximum_in(const Value *powers);

typedef struct Normalisation {
  unsigned axes;
  double epsilon;
  bool centred;                    /* false for RMS normalisation */
  Value *scale, *bias;             /* broadcast; either may be NULL */
  Value *mean, *inverse_deviation; /* results, with the axes kept */
} Normalisation;

/* Layer, RMS, group and instance normalisation differ only in their axes. */
Value *composite_normalise(Value *x, Normalisation *normalisation);

typedef enum AttentionStage {
  STAGE_SCALED,
  STAGE_CAPPED,
  STAGE_MASKED,
  STAGE_WEIGHTS,
  STAGE_COUNT
} AttentionStage;

typedef struct Attention {
  Value *query, *key, *value; /* [batch, heads, tokens, size] */
  double scale;               /* 0 for 1 / sqrt(size) */
  double softcap;             /* 0 for none */
  Value *bias;                /* added to the scores; broadcast, or NULL */
  Value *allowed;             /* bool, likewise: which keys a query may see */
  Value *scores[STAGE_COUNT]; /* results */
} Attention;

/* A query that sees no key, as padding does, gives zeros: NaN would spread to every token of the next layer.
 */
Value *composite_attention(Attention *attention);
