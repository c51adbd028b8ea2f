/* Runs a fused node: binds ONNX Runtime's tensors, which lie on the engine's device, and enqueues. */
#include "subgraph.h"

#include "values.h"

static OrtStatus *allocate_output(OrtKernelContext *run, size_t index, const kiln_tensor *shape,
                                  void **data) {
  OrtValue *value;
  CHECK(ort->KernelContext_GetOutput(run, index, shape->dims, (size_t)shape->rank, &value));
  return ort->GetTensorMutableData(value, data);
}

static OrtStatus *output_shape(const Variant *variant, const Output *output, kiln_tensor *shape) {
  shape->type = output->info.type;
  return from_kiln(kiln_context_get_shape(variant->context, output->info.name, &shape->rank, shape->dims));
}

static OrtStatus *reserve_staging(const Variant *variant, Output *output) {
  size_t bytes;
  CHECK(from_kiln(kiln_context_max_bytes(variant->context, output->info.name, &bytes)));
  if (bytes <= output->staging_bytes) return NULL;
  kiln_device_free(variant->engine, output->staging);
  output->staging_bytes = 0;
  CHECK(from_kiln(kiln_device_alloc(variant->engine, bytes, &output->staging)));
  output->staging_bytes = bytes;
  return NULL;
}

static OrtStatus *bind_output(Subgraph *subgraph, OrtKernelContext *run, size_t index) {
  const Variant *variant = subgraph->variants;
  Output *output = &variant->outputs[index];
  const char *name = output->info.name;
  if (output->is_staged) {
    CHECK(reserve_staging(variant, output));
    return from_kiln(kiln_context_bind(variant->context, name, output->staging, output->staging_bytes));
  }
  kiln_tensor shape;
  void *data;
  CHECK(output_shape(variant, output, &shape));
  CHECK(allocate_output(run, index, &shape, &data));
  return from_kiln(kiln_context_bind(variant->context, name, data, tensor_bytes(&shape)));
}

static OrtStatus *deliver_staged(Subgraph *subgraph, OrtKernelContext *run, size_t index) {
  const Variant *variant = subgraph->variants;
  const Output *output = &variant->outputs[index];
  kiln_tensor shape;
  void *data;
  CHECK(output_shape(variant, output, &shape));
  CHECK(allocate_output(run, index, &shape, &data));
  return from_kiln(kiln_stream_copy(variant->engine, subgraph->provider->options.stream, data,
                                    output->staging, tensor_bytes(&shape)));
}

static OrtStatus *infer(Subgraph *subgraph, OrtKernelContext *run) {
  for (size_t i = 0; i < subgraph->input_count; i++) {
    const OrtValue *value;
    CHECK(ort->KernelContext_GetInput(run, i, &value));
    CHECK(value_tensor(value, &subgraph->inputs[i]));
  }
  CHECK(variants_choose(subgraph));
  const Variant *variant = subgraph->variants;
  for (size_t i = 0; i < subgraph->input_count; i++) {
    const kiln_tensor *input = &subgraph->inputs[i];
    if (variant->inputs[i].frozen) continue;
    CHECK(from_kiln(
        kiln_context_bind(variant->context, input->name, (void *)input->data, tensor_bytes(input))));
  }
  for (size_t i = 0; i < subgraph->output_count; i++) CHECK(bind_output(subgraph, run, i));
  CHECK(from_kiln(kiln_context_enqueue(variant->context, subgraph->provider->options.stream)));
  for (size_t i = 0; i < subgraph->output_count; i++)
    if (variant->outputs[i].is_staged) CHECK(deliver_staged(subgraph, run, i));
  return NULL;
}

/* Beside another provider for the same GPU, ONNX Runtime may have put this node on that one's stream. */
static OrtStatus *infer_in_order(Subgraph *subgraph, OrtKernelContext *run) {
  const Card *card = subgraph->provider->card;
  void *ours = subgraph->provider->options.stream, *theirs = ours;
  if (card) CHECK(ort->KernelContext_GetGPUComputeStream(run, &theirs));
  if (theirs == ours) return infer(subgraph, run);
  CHECK(from_kiln(kiln_stream_wait(card->engine, ours, theirs)));
  CHECK(infer(subgraph, run));
  return from_kiln(kiln_stream_wait(card->engine, theirs, ours));
}

static OrtStatus *compute(OrtNodeComputeInfo *self, void *state, OrtKernelContext *run) {
  Subgraph *subgraph = (Subgraph *)self;
  pthread_mutex_lock(&subgraph->lock);
  OrtStatus *status = infer_in_order(subgraph, run);
  pthread_mutex_unlock(&subgraph->lock);
  return status;
}

static OrtStatus *create_state(OrtNodeComputeInfo *self, OrtNodeComputeContext *context, void **state) {
  *state = self;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *self, void *state) {}

static OrtStatus *start(Subgraph *subgraph, const OrtGraph *graph, const OrtNode *fusion) {
  Arena *arena = &subgraph->arena;
  LIST(arena, OrtValueInfo, inputs, Node, Inputs, fusion);
  subgraph->input_count = inputs.count;
  ALLOCATE(arena, subgraph->inputs, inputs.count);
  for (size_t i = 0; i < inputs.count; i++) {
    Declared declared;
    CHECK(value_declared(inputs.items[i], &declared));
    subgraph->inputs[i] = declared.tensor;
    CHECK(arena_string(arena, declared.tensor.name, &subgraph->inputs[i].name));
  }
  CHECK(ort->Node_GetNumOutputs(fusion, &subgraph->output_count));
  CHECK(write_model(graph, fusion, true, &subgraph->model));
  return variants_start(subgraph);
}

OrtStatus *subgraph_create(const Provider *provider, const OrtGraph *graph, const OrtNode *fusion,
                           OrtNodeComputeInfo **made) {
  Arena arena = {0};
  Subgraph *subgraph;
  ALLOCATE(&arena, subgraph, 1);
  *subgraph = (Subgraph){.base = {ORT_API_VERSION, create_state, compute, release_state},
                         .arena = arena,
                         .provider = provider,
                         .lock = PTHREAD_MUTEX_INITIALIZER};
  OrtStatus *status = start(subgraph, graph, fusion);
  if (status)
    subgraph_destroy(subgraph);
  else
    *made = &subgraph->base;
  return status;
}

void subgraph_destroy(Subgraph *subgraph) {
  for (int i = 0; i < subgraph->variant_count; i++) variant_destroy(subgraph, &subgraph->variants[i]);
  free(subgraph->model.data);
  arena_clear(&subgraph->arena);
}
