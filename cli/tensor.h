/* Tensors in host memory: their files, random ones, and running an engine on them. */
#pragma once

#include "model.h"

typedef struct Tensors {
  kiln_tensor *items;
  int count;
} Tensors;

int type_precision(kiln_type type); /* the bits of a float's significand; 0 for other types */

size_t tensor_count(const kiln_tensor *tensor);
size_t tensor_bytes(const kiln_tensor *tensor);
const kiln_tensor *tensors_find(Tensors tensors, const char *name); /* or NULL */
const char *tensor_text(const kiln_tensor *tensor);                 /* "float32 8x1000" */

/* NumPy's .npy or ONNX's .pb, told apart by content. */
kiln_tensor tensor_read(const char *path);
/* Writes STEM.npy, or STEM.pb for a type that NumPy lacks, and returns the path. */
const char *tensor_write(const char *stem, const kiln_tensor *tensor);

/* Reads NAME=FILE arguments. */
Tensors tensors_read(Words arguments);

/* Opens a model or engine for this data. A model takes shapes from it, and may freeze some of it. */
kiln_engine *model_open_for(const char *path, ModelOptions *options, Tensors given);

/* The given tensors, and random data in the context's present shape for every other input. */
Tensors inputs_complete(const kiln_engine *engine, kiln_context *context, Tensors given);

/* Picks the engine's inputs from the given tensors, in its order, and sets their shapes. */
Tensors context_take_inputs(const kiln_engine *engine, kiln_context *context, Tensors given);

/* Runs on those inputs, and returns all outputs in order. */
Tensors context_run(const kiln_engine *engine, kiln_context *context, Tensors inputs);

/* The two in one, on a context of its own. */
Tensors engine_run(const kiln_engine *engine, Tensors given);
