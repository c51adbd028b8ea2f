/* The maps after a convolution or matrix product that oneDNN can apply while it stores the result. */
#pragma once

#include "ir/graph.h"

/* clip(product + bias + residual), where each part may be missing. */
typedef struct Epilogue {
  Nodes nodes; /* the product, then the maps */
  Value *bias, *residual;
  float lowest, highest;
} Epilogue;

/* Whether a matrix product's second factor is one constant matrix, which makes it a pointwise convolution. */
bool has_constant_weights(const Node *matmul);

/* `taken` marks, by position, the maps that belong to other products. */
Epilogue find_epilogue(Arena *arena, Node *product, const bool *taken);
