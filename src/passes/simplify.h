/* The passes that make up pass_simplify. */
#pragma once

#include "ir/ops.h"

/* By value id: whether the value is a constant, or can become one that is not much larger than its sources.
 */
const bool *find_foldable(Arena *arena, const Graph *graph);

/* Computes those values: the small ones, such as scales and shapes, or all. */
void pass_fold_small_constants(Graph *graph);
void pass_fold_constants(Graph *graph);

void pass_drop_identities(Graph *graph);
void pass_merge_views(Graph *graph);
void pass_fold_padding(Graph *graph);
void pass_fold_affine(Graph *graph);
void pass_merge_repeats(Graph *graph);
