/* Attention as the Hopper kernel sees it: for each head, queries by keys, a softmax, and that by values. */
#pragma once

#include "ir/attention_pattern.h"
#include "tactics/family.h"

extern const Family hopper_attention;

enum { MOST_KEY_TERMS = 2 };

/* A tensor as a tensor map sees it: features, tokens, and two axes of heads. */
typedef struct HeadTensor {
  const Value *value;
  Dim sizes[4], strides[4]; /* in elements */
  Dim at[2];                /* on the last two, in terms of the index `head` */
  int size, width, panels;  /* the features, and how shared memory cuts them */
} HeadTensor;

typedef struct FusedAttention {
  int unit_count;
  AttentionPattern pattern;
  HeadTensor query, key, value, result;
  bool result_is_mapped; /* else only its value is set */
  Dim heads, queries, keys;
  Dim head_index[MAX_RANK];
  Dim lead;          /* query n gives no weight to the keys from n + lead on; from 1 to `keys` */
  double only_scale; /* 0 if more than that happens to the scores */
  const Value *terms[MOST_KEY_TERMS]; /* operands of the scores that vary by key but not by query */
  int term_count;
} FusedAttention;

/* Whether the site starts with attention that the kernel can run. Units that only make its mask count too. */
bool fused_attention_match(const Site *site, FusedAttention *attention);

Dim attention_lead(const Site *site, const FusedAttention *attention);

/* Writes what kernels/hopper/attention.cu reads, for tiles of `keys`, with so many terms loaded ahead. */
void fused_attention_describe(Launch *launch, const Site *site, const FusedAttention *attention, int keys,
                              int term_count, bool staged);
