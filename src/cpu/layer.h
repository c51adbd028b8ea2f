/* An FP32 convolution or matrix product with its epilogue, handed to oneDNN. */
#pragma once

#include "cpu/epilogue.h"
#include "cpu/kernels.h"

/* Shared by all runners. It keeps the packed weights. */
typedef struct Layer Layer;
/* One runner's primitive for the latest sizes. oneDNN itself keeps the code for earlier ones. */
typedef struct LayerState LayerState;

bool layer_can_run(const Node *node);
Layer *layer_create(Arena *arena, const Epilogue *epilogue);
LayerState *layer_state_create(Arena *arena, Layer *layer);

/* The call is the product's; its inputs go on with the bias and the residual, where there are any. A `spent`
 * residual may be overwritten. Returns false, having done nothing, if the library is no good for this case.
 */
bool layer_run(LayerState *state, const Call *call, bool spent, Tensor *result);
