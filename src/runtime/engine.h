/* Engines and contexts, and the small interface behind which the CPU and a GPU run them. */
#pragma once

#include "base/table.h"
#include "cuda/driver.h"
#include "ir/graph.h"
#include "plan/plan.h"

#include <jansson.h>

/* On a GPU, these are called with it entered. All but the first find every tensor validly bound. */
typedef struct Backend {
  void (*context_create)(kiln_context *context);
  void (*enqueue)(kiln_context *context, void *stream);
  void (*run)(kiln_context *context);
  double (*time)(kiln_context *context, int repeats); /* seconds for all */
  /* These add to an object. */
  void (*profile)(kiln_context *context, Arena *scratch, json_t *report);
  void (*describe)(const kiln_engine *engine, Arena *scratch, json_t *report);
} Backend;

/* An engine there can be described and saved, but not run. */
#define NO_DEVICE "none"

struct kiln_engine {
  Arena *arena;
  Bytes file;
  const char *device, *device_name, *metadata;
  kiln_precision precision;
  struct Notes *notes; /* on its build */
  bool portable;
  bool serves_a_build; /* so it runs too seldom to be worth a CUDA graph's memory */
  const Gpu *gpu;      /* NULL on the CPU, and on NO_DEVICE */
  const Backend *backend;
  void *state; /* the backend's */

  Signature signature;
  kiln_tensor_info *tensors;
  Table names; /* to items of `tensors` */
};

typedef struct Binding {
  void *data;
  size_t bytes;
  size_t needed;          /* at the present shapes, whatever the data */
  int64_t dims[MAX_RANK]; /* an input's, as last set */
} Binding;

struct kiln_context {
  Arena *arena;
  const kiln_engine *engine;
  void *state; /* the backend's */
  DimValues *sizes;
  Binding *bindings;
  int *symbol_sources; /* for each symbol, the first input that has it */
  bool shapes_checked, bindings_checked;
  bool has_run; /* at the present shapes, so that sizes from data are known */
  bool changed; /* shapes or bindings; the backend clears it */
};

/* These start an engine whose arena, file and, for a GPU, `gpu` are set. The graph or plan lives in it. */
void cpu_engine_start(kiln_engine *engine, const Graph *graph, bool plain);
void gpu_engine_start(kiln_engine *engine, const Plan *plan);
/* Why the card cannot run the plan, and the way out; NULL if it can. */
const char *gpu_objection(Arena *arena, const Plan *plan, const Gpu *gpu);

Signature signature_of_graph(const Graph *graph);
void engine_set_signature(kiln_engine *engine, const Signature *signature);
int engine_find_tensor(const kiln_engine *engine, const char *name);

kiln_context *context_create(Arena *arena, const kiln_engine *engine);
void context_set_shape(kiln_context *context, int tensor, int rank, const int64_t *dims);
void context_bind(kiln_context *context, int tensor, void *data, size_t bytes);
/* Turns the inputs' shapes into `sizes` and `needed`; fails if they do not fit the model or each other. */
void context_check_shapes(kiln_context *context);
/* That, and the bindings. */
void context_check(kiln_context *context);
/* A size that depends on data is -1 until a run has decided it. */
void context_get_shape(kiln_context *context, int tensor, int64_t *dims);
/* After a run. */
size_t context_tensor_bytes(kiln_context *context, int tensor);
