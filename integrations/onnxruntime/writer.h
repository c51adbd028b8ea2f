/* ONNX Runtime hands over a graph as objects, and the library reads ONNX: this writes the one as the other.
 */
#pragma once

#include "common.h"

typedef struct Model {
  char *data; /* the caller's to free, after a failure too */
  size_t size;
} Model;

/* A model with the inputs and outputs of `node`. If `node` is the fusion of `graph`, the model has all of the
 * graph's nodes; otherwise it is one of them, and the model has it alone. */
OrtStatus *write_model(const OrtGraph *graph, const OrtNode *node, bool is_fusion, Model *model);
