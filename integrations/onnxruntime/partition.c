/* Decides which nodes are TensorKiln's, and groups them into subgraphs. */
#include "provider.h"
#include "values.h"
#include "writer.h"

enum { TRIAL_SIZE = 8 };

/* Imports the node as a model of its own, so that the library's importer is the one judge of operators,
 * attributes and bodies. Open sizes and small inputs are made up, so only a refusal counts, and not a
 * complaint about them. */
static OrtStatus *try_import(Arena *arena, const OrtGraph *graph, const OrtNode *node, const Declared *inputs,
                             size_t count) {
  static const int64_t zeros[SMALL_BYTES / sizeof(int64_t)];
  kiln_build_options options = kiln_build_defaults();
  kiln_shape_range *shapes;
  kiln_tensor *examples;
  ALLOCATE(arena, shapes, count);
  ALLOCATE(arena, examples, count);
  options.shapes = shapes;
  options.examples = examples;
  for (size_t i = 0; i < count; i++) {
    if (inputs[i].is_constant) continue;
    kiln_tensor input = inputs[i].tensor;
    input.data = zeros;
    for (int axis = 0; axis < input.rank; axis++)
      if (input.dims[axis] < 0) input.dims[axis] = TRIAL_SIZE;
    shapes[options.shape_count++] = tensor_range(&input);
    if (tensor_is_small(&input)) examples[options.example_count++] = input;
  }
  Model model;
  OrtStatus *status = write_model(graph, node, false, &model);
  if (!status && kiln_model_check(model.data, model.size, &options) == KILN_UNSUPPORTED)
    status = from_kiln(KILN_UNSUPPORTED);
  free(model.data);
  return status;
}

static OrtStatus *require_tensor(const OrtValueInfo *value, Declared *declared) {
  CHECK(value_declared(value, declared));
  if (declared->is_supported) return NULL;
  return failure(ORT_NOT_IMPLEMENTED, "the type or rank of \"%s\" is not supported", declared->tensor.name);
}

/* Fails with the reason to leave the node. */
static OrtStatus *judge(const Provider *provider, Arena *arena, const OrtGraph *graph, const OrtNode *node) {
  const char *owner, *operator_type;
  CHECK(ort->Node_GetEpName(node, &owner));
  CHECK(ort->Node_GetOperatorType(node, &operator_type));
  if (owner && *owner) return failure(ORT_NOT_IMPLEMENTED, "%s has it already", owner);
  if (options_exclude(&provider->options, operator_type))
    return failure(ORT_NOT_IMPLEMENTED, "trt_op_types_to_exclude names %s", operator_type);
  size_t captured;
  CHECK(ort->Node_GetNumImplicitInputs(node, &captured));
  if (captured && strverscmp(ort_version, "1.27") < 0)
    return failure(ORT_NOT_IMPLEMENTED, "ONNX Runtime before 1.27 loses what a body reads from around it");
  LIST(arena, OrtValueInfo, outputs, Node, Outputs, node);
  for (size_t i = 0; i < outputs.count; i++)
    if (outputs.items[i]) CHECK(require_tensor(outputs.items[i], &(Declared){0}));
  const OrtValueInfo **operands;
  size_t count;
  Declared *inputs;
  CHECK(node_operands(arena, node, &operands, &count));
  ALLOCATE(arena, inputs, count);
  for (size_t i = 0; i < count; i++) CHECK(require_tensor(operands[i], &inputs[i]));
  return try_import(arena, graph, node, inputs, count);
}

static bool is_supported(const Provider *provider, Arena *arena, const OrtGraph *graph, const OrtNode *node) {
  OrtStatus *refusal = judge(provider, arena, graph, node);
  if (!refusal) return true;
  const char *name = "";
  ort->ReleaseStatus(ort->Node_GetName(node, &name));
  report(provider->logger, ORT_LOGGING_LEVEL_INFO, "leaving node \"%s\": %s", name,
         ort->GetErrorMessage(refusal));
  ort->ReleaseStatus(refusal);
  return false;
}

/* Stages alternate: ours are odd, and the others' even. A node joins the first stage of its kind that is not
 * before any of its producers', so no path leaves a stage and comes back to it. */
static OrtStatus *find_stage(Arena *arena, const OrtNode *node, bool ours, const int *stages_by_id,
                             int *stage) {
  const OrtValueInfo **operands;
  size_t count;
  CHECK(node_operands(arena, node, &operands, &count));
  *stage = 0;
  for (size_t i = 0; i < count; i++) {
    const OrtNode *producer;
    size_t id;
    CHECK(ort->ValueInfo_GetValueProducer(operands[i], &producer, NULL));
    if (!producer) continue;
    CHECK(ort->Node_GetId(producer, &id));
    if (stages_by_id[id] > *stage) *stage = stages_by_id[id];
  }
  *stage += *stage % 2 != ours;
  return NULL;
}

static OrtStatus *note_sharing(Provider *provider, Arena *arena, const OrtGraph *graph,
                               const int *stages_by_id) {
  LIST(arena, OrtNode, nodes, Graph, Nodes, graph);
  LIST(arena, OrtValueInfo, outputs, Graph, Outputs, graph);
  provider->shares_graph = false;
  for (size_t i = 0; i < nodes.count; i++) {
    const char *owner;
    size_t id;
    CHECK(ort->Node_GetEpName(nodes.items[i], &owner));
    CHECK(ort->Node_GetId(nodes.items[i], &id));
    provider->shares_graph |= stages_by_id[id] % 2 == 0 && !(owner && !strcmp(owner, PROVIDER_NAME));
  }
  for (size_t i = 0; i < outputs.count; i++) {
    const OrtNode *producer;
    CHECK(ort->ValueInfo_GetValueProducer(outputs.items[i], &producer, NULL));
    provider->shares_graph |= !producer;
  }
  return NULL;
}

OrtStatus *partition(Provider *provider, Arena *scratch, const OrtGraph *graph,
                     OrtEpGraphSupportInfo *claims) {
  const OrtNode *parent;
  CHECK(ort->Graph_GetParentNode(graph, &parent));
  if (parent) return NULL; /* a branch or a loop is taken whole, or left whole */

  LIST(scratch, OrtNode, nodes, Graph, Nodes, graph);
  size_t *ids, largest_id = 0;
  ALLOCATE(scratch, ids, nodes.count);
  for (size_t i = 0; i < nodes.count; i++) {
    CHECK(ort->Node_GetId(nodes.items[i], &ids[i]));
    if (ids[i] > largest_id) largest_id = ids[i];
  }
  int *stages, last_stage = 0;
  ALLOCATE(scratch, stages, largest_id + 1);
  for (size_t i = 0; i < nodes.count; i++) {
    const bool ours = is_supported(provider, scratch, graph, nodes.items[i]);
    CHECK(find_stage(scratch, nodes.items[i], ours, stages, &stages[ids[i]]));
    if (stages[ids[i]] > last_stage) last_stage = stages[ids[i]];
  }

  const OrtNodeFusionOptions fusion = {ORT_API_VERSION, .drop_constant_initializers = true};
  const OrtNode **members;
  ALLOCATE(scratch, members, nodes.count);
  for (int stage = 1; stage <= last_stage; stage += 2) {
    size_t count = 0;
    for (size_t i = 0; i < nodes.count; i++)
      if (stages[ids[i]] == stage) members[count++] = nodes.items[i];
    CHECK(ort_ep->EpGraphSupportInfo_AddNodesToFuse(claims, members, count, &fusion));
  }
  return note_sharing(provider, scratch, graph, stages);
}
