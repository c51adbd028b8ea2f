/* A fused node: its model, the engines built from that so far, and running them. */
#pragma once

#include "provider.h"
#include "writer.h"

enum { MOST_VARIANTS = 8 };

typedef struct VariantInput {
  kiln_shape_range range;
  const void *frozen; /* its value on the host, if the engine was built for that alone */
} VariantInput;

typedef struct Output {
  kiln_tensor_info info;
  bool is_staged; /* data decides its size, so it can be allocated only after the run */
  void *staging;
  size_t staging_bytes;
} Output;

/* An engine. A subgraph has several if it meets other ranks, or other values of frozen inputs. */
typedef struct Variant {
  Arena arena;
  kiln_engine *engine;
  kiln_context *context;
  VariantInput *inputs;
  Output *outputs;
} Variant;

typedef struct Subgraph {
  OrtNodeComputeInfo base;
  Arena arena;
  const Provider *provider;
  Model model;
  size_t input_count, output_count;
  pthread_mutex_t lock;            /* of the rest: sessions run from many threads, and a context takes one */
  kiln_tensor *inputs;             /* of the present run */
  Variant variants[MOST_VARIANTS]; /* the one used last comes first */
  int variant_count;
} Subgraph;

/* ---- subgraph.c ---- */

OrtStatus *subgraph_create(const Provider *provider, const OrtGraph *graph, const OrtNode *fusion,
                           OrtNodeComputeInfo **made);
void subgraph_destroy(Subgraph *subgraph);

/* ---- variants.c ---- */

/* Builds ahead of the first run, if the model and the profiles give every shape. */
OrtStatus *variants_start(Subgraph *subgraph);
/* Puts first a variant that takes the present inputs, with their shapes set. It builds one if need be. */
OrtStatus *variants_choose(Subgraph *subgraph);
void variant_destroy(const Subgraph *subgraph, Variant *variant);
