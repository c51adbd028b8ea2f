/* ONNX Runtime's tensors, and what a graph declares of them, as TensorKiln's. */
#pragma once

#include "common.h"

typedef struct Declared {
  kiln_tensor tensor; /* no data; an open size is -1; rank 0 also stands for an unknown rank */
  const char *size_names[KILN_MAX_RANK];
  bool is_supported; /* a tensor, of a type and rank that the library has; if not, only the name is set */
  bool is_constant;
} Declared;

OrtStatus *value_declared(const OrtValueInfo *value, Declared *declared);
/* All but the name. The data is the value's own, wherever that lies. */
OrtStatus *value_tensor(const OrtValue *value, kiln_tensor *tensor);

size_t tensor_bytes(const kiln_tensor *tensor);
/* Whether it is small enough to be a shape, a list of axes or the like, which a build may have to freeze. */
bool tensor_is_small(const kiln_tensor *tensor);
enum { SMALL_BYTES = 512 };

/* The range that holds the tensor's shape alone. */
kiln_shape_range tensor_range(const kiln_tensor *tensor);

/* What a node reads, once each: its inputs, and what its bodies take from around them. */
OrtStatus *node_operands(Arena *arena, const OrtNode *node, const OrtValueInfo ***operands, size_t *count);
