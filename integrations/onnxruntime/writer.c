/* Protobuf's wire format, for the fields of an ONNX model that the library reads. */
#include "writer.h"

#include "values.h"

#include <stdio.h>

/* ONNX's field numbers. */
enum { MODEL_GRAPH = 7, MODEL_OPSET = 8, OPSET_DOMAIN = 1, OPSET_VERSION = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum {
  NODE_INPUT = 1,
  NODE_OUTPUT = 2,
  NODE_NAME = 3,
  NODE_OPERATOR = 4,
  NODE_ATTRIBUTE = 5,
  NODE_DOMAIN = 7
};
enum { ATTRIBUTE_NAME = 1, ATTRIBUTE_TENSOR = 5, ATTRIBUTE_GRAPH = 6, ATTRIBUTE_KIND = 20 };
enum { TENSOR_DIM = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_DATA = 9 };
enum { PORT_NAME = 1, PORT_TYPE = 2, TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2 };
enum { SHAPE_DIM = 1, DIM_NAME = 2 };

enum { WIRE_VARINT = 0, WIRE_BYTES = 2, WIRE_FLOAT = 5, LENGTH_BYTES = 5 };

/* For each of ONNX Runtime's kinds of attribute, ONNX's number for it and the field with its value. */
static const struct {
  int kind, field;
} attribute_forms[] = {[ORT_OP_ATTR_FLOAT] = {1, 2},
                       [ORT_OP_ATTR_INT] = {2, 3},
                       [ORT_OP_ATTR_STRING] = {3, 4},
                       [ORT_OP_ATTR_TENSOR] = {4, ATTRIBUTE_TENSOR},
                       [ORT_OP_ATTR_GRAPH] = {5, ATTRIBUTE_GRAPH},
                       [ORT_OP_ATTR_FLOATS] = {6, 7},
                       [ORT_OP_ATTR_INTS] = {7, 8},
                       [ORT_OP_ATTR_STRINGS] = {8, 9}};

typedef struct Writer {
  FILE *file; /* in memory; its errors are looked at once, at the end */
  Arena *arena;
} Writer;

static void put_varint(Writer *writer, uint64_t value, int least_bytes) {
  for (; value > 0x7f || least_bytes > 1; value >>= 7, least_bytes--)
    putc((int)(value & 0x7f) | 0x80, writer->file);
  putc((int)value, writer->file);
}

static void put_key(Writer *writer, int field, int wire) { put_varint(writer, field << 3 | wire, 1); }

static void put_integer(Writer *writer, int field, int64_t value) {
  put_key(writer, field, WIRE_VARINT);
  put_varint(writer, (uint64_t)value, 1);
}

static void put_bytes(Writer *writer, int field, const void *data, size_t size) {
  put_key(writer, field, WIRE_BYTES);
  put_varint(writer, size, 1);
  if (size) fwrite(data, 1, size, writer->file);
}

static void put_text(Writer *writer, int field, const char *text) {
  put_bytes(writer, field, text, strlen(text));
}

/* A message's length is padded to a fixed width, so that `end` can fill it in. */
static long begin(Writer *writer, int field) {
  put_key(writer, field, WIRE_BYTES);
  put_varint(writer, 0, LENGTH_BYTES);
  return ftell(writer->file);
}

static void end(Writer *writer, long start) {
  const long finish = ftell(writer->file);
  fseek(writer->file, start - LENGTH_BYTES, SEEK_SET);
  put_varint(writer, (uint64_t)(finish - start), LENGTH_BYTES);
  fseek(writer->file, finish, SEEK_SET);
}

static OrtStatus *put_tensor(Writer *writer, int field, const char *name, const OrtValue *value) {
  kiln_tensor tensor;
  CHECK(value_tensor(value, &tensor));
  const long message = begin(writer, field);
  for (int axis = 0; axis < tensor.rank; axis++) put_integer(writer, TENSOR_DIM, tensor.dims[axis]);
  put_integer(writer, TENSOR_TYPE, tensor.type);
  put_text(writer, TENSOR_NAME, name);
  put_bytes(writer, TENSOR_DATA, tensor.data, tensor_bytes(&tensor));
  end(writer, message);
  return NULL;
}

static OrtStatus *put_initializer(Writer *writer, const OrtValueInfo *value) {
  const char *name;
  const OrtValue *data;
  CHECK(ort->GetValueInfoName(value, &name));
  CHECK(ort->ValueInfo_GetInitializerValue(value, &data));
  return put_tensor(writer, GRAPH_INITIALIZER, name, data);
}

/* Sizes are left to the build's options. Their names tell it which are equal. */
static void put_port(Writer *writer, int field, const Declared *declared) {
  const long port = begin(writer, field);
  put_text(writer, PORT_NAME, declared->tensor.name);
  if (declared->is_supported) {
    const long type = begin(writer, PORT_TYPE), tensor = begin(writer, TYPE_TENSOR);
    put_integer(writer, TYPE_ELEMENT, declared->tensor.type);
    if (declared->tensor.rank) {
      const long shape = begin(writer, TYPE_SHAPE);
      for (int axis = 0; axis < declared->tensor.rank; axis++) {
        const long dim = begin(writer, SHAPE_DIM);
        put_text(writer, DIM_NAME, declared->size_names[axis]);
        end(writer, dim);
      }
      end(writer, shape);
    }
    end(writer, tensor);
    end(writer, type);
  }
  end(writer, port);
}

/* A constant input goes in as an initializer. */
static OrtStatus *put_ports(Writer *writer, int field, const OrtValueInfo **values, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (!values[i]) continue;
    Declared declared;
    CHECK(value_declared(values[i], &declared));
    if (declared.is_constant && field == GRAPH_INPUT)
      CHECK(put_initializer(writer, values[i]));
    else
      put_port(writer, field, &declared);
  }
  return NULL;
}

static OrtStatus *put_plain_value(Writer *writer, const OrtOpAttr *attribute, OrtOpAttrType type) {
  size_t size = 0;
  char *data;
  ort->ReleaseStatus(ort->ReadOpAttr(attribute, type, NULL, 0, &size)); /* it fails, giving the size */
  ALLOCATE(writer->arena, data, size + 1);
  CHECK(ort->ReadOpAttr(attribute, type, data, size, &size));
  const int field = attribute_forms[type].field;
  if (type == ORT_OP_ATTR_STRING) {
    put_text(writer, field, data);
  } else if (type == ORT_OP_ATTR_STRINGS) {
    for (size_t at = 0; at < size; at += strlen(data + at) + 1) put_text(writer, field, data + at);
  } else if (type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS) {
    for (size_t i = 0; i < size / sizeof(int64_t); i++) put_integer(writer, field, ((int64_t *)data)[i]);
  } else {
    for (size_t at = 0; at < size; at += sizeof(float)) {
      put_key(writer, field, WIRE_FLOAT);
      fwrite(data + at, sizeof(float), 1, writer->file);
    }
  }
  return NULL;
}

static OrtStatus *put_tensor_value(Writer *writer, const OrtOpAttr *attribute) {
  OrtValue *value;
  CHECK(ort->OpAttr_GetTensorAttributeAsOrtValue(attribute, &value));
  OrtStatus *status = put_tensor(writer, ATTRIBUTE_TENSOR, "", value);
  ort->ReleaseValue(value);
  return status;
}

static OrtStatus *put_contents(Writer *writer, const OrtGraph *graph);

static OrtStatus *put_body(Writer *writer, const OrtGraph *body) {
  LIST(writer->arena, OrtValueInfo, inputs, Graph, Inputs, body);
  LIST(writer->arena, OrtValueInfo, outputs, Graph, Outputs, body);
  const long message = begin(writer, ATTRIBUTE_GRAPH);
  CHECK(put_contents(writer, body));
  CHECK(put_ports(writer, GRAPH_INPUT, inputs.items, inputs.count));
  CHECK(put_ports(writer, GRAPH_OUTPUT, outputs.items, outputs.count));
  end(writer, message);
  return NULL;
}

static OrtStatus *put_graph_value(Writer *writer, const OrtNode *node, const char *name) {
  size_t count;
  const OrtGraph **bodies;
  const char **names;
  CHECK(ort->Node_GetNumSubgraphs(node, &count));
  ALLOCATE(writer->arena, bodies, count);
  ALLOCATE(writer->arena, names, count);
  CHECK(ort->Node_GetSubgraphs(node, bodies, count, names));
  for (size_t i = 0; i < count; i++)
    if (!strcmp(names[i], name)) CHECK(put_body(writer, bodies[i]));
  return NULL;
}

static OrtStatus *put_attribute(Writer *writer, const OrtNode *node, const OrtOpAttr *attribute) {
  const char *name;
  OrtOpAttrType type;
  CHECK(ort->OpAttr_GetName(attribute, &name));
  CHECK(ort->OpAttr_GetType(attribute, &type));
  if (type == ORT_OP_ATTR_UNDEFINED || type >= COUNT_OF(attribute_forms))
    return failure(ORT_NOT_IMPLEMENTED, "the attribute \"%s\" is of a kind that is not supported", name);
  const long message = begin(writer, NODE_ATTRIBUTE);
  put_text(writer, ATTRIBUTE_NAME, name);
  put_integer(writer, ATTRIBUTE_KIND, attribute_forms[type].kind);
  CHECK(type == ORT_OP_ATTR_GRAPH    ? put_graph_value(writer, node, name)
        : type == ORT_OP_ATTR_TENSOR ? put_tensor_value(writer, attribute)
                                     : put_plain_value(writer, attribute, type));
  end(writer, message);
  return NULL;
}

static OrtStatus *put_names(Writer *writer, int field, const OrtValueInfo **values, size_t count) {
  for (size_t i = 0; i < count; i++) {
    const char *name = ""; /* for an operand that is left out */
    if (values[i]) CHECK(ort->GetValueInfoName(values[i], &name));
    put_text(writer, field, name);
  }
  return NULL;
}

static int compare_attributes(const void *a, const void *b) {
  const char *first = "", *second = "";
  ort->ReleaseStatus(ort->OpAttr_GetName(*(const OrtOpAttr *const *)a, &first));
  ort->ReleaseStatus(ort->OpAttr_GetName(*(const OrtOpAttr *const *)b, &second));
  return strcmp(first, second);
}

static OrtStatus *put_node(Writer *writer, const OrtNode *node) {
  const char *name, *operator_type, *domain;
  CHECK(ort->Node_GetName(node, &name));
  CHECK(ort->Node_GetOperatorType(node, &operator_type));
  CHECK(ort->Node_GetDomain(node, &domain));
  LIST(writer->arena, OrtValueInfo, inputs, Node, Inputs, node);
  LIST(writer->arena, OrtValueInfo, outputs, Node, Outputs, node);
  LIST(writer->arena, OrtOpAttr, attributes, Node, Attributes, node);
  const long message = begin(writer, GRAPH_NODE);
  CHECK(put_names(writer, NODE_INPUT, inputs.items, inputs.count));
  CHECK(put_names(writer, NODE_OUTPUT, outputs.items, outputs.count));
  put_text(writer, NODE_NAME, name);
  put_text(writer, NODE_OPERATOR, operator_type);
  put_text(writer, NODE_DOMAIN, domain);
  /* The list's order varies from run to run, and the model's bytes are its key in the cache. */
  qsort(attributes.items, attributes.count, sizeof *attributes.items, compare_attributes);
  for (size_t i = 0; i < attributes.count; i++) CHECK(put_attribute(writer, node, attributes.items[i]));
  end(writer, message);
  return NULL;
}

static OrtStatus *put_contents(Writer *writer, const OrtGraph *graph) {
  LIST(writer->arena, OrtNode, nodes, Graph, Nodes, graph);
  LIST(writer->arena, OrtValueInfo, initializers, Graph, Initializers, graph);
  for (size_t i = 0; i < nodes.count; i++) CHECK(put_node(writer, nodes.items[i]));
  for (size_t i = 0; i < initializers.count; i++) {
    bool is_constant;
    CHECK(ort->ValueInfo_IsConstantInitializer(initializers.items[i], &is_constant));
    if (is_constant) CHECK(put_initializer(writer, initializers.items[i]));
  }
  return NULL;
}

static OrtStatus *put_opsets(Writer *writer, const OrtGraph *graph) {
  size_t count;
  const char **domains;
  int64_t *versions;
  CHECK(ort->Graph_GetNumOperatorSets(graph, &count));
  ALLOCATE(writer->arena, domains, count);
  ALLOCATE(writer->arena, versions, count);
  CHECK(ort->Graph_GetOperatorSets(graph, domains, versions, count));
  for (size_t i = 0; i < count; i++) {
    const long message = begin(writer, MODEL_OPSET);
    put_text(writer, OPSET_DOMAIN, domains[i]);
    put_integer(writer, OPSET_VERSION, versions[i]);
    end(writer, message);
  }
  return NULL;
}

static OrtStatus *put_model(Writer *writer, const OrtGraph *graph, const OrtNode *node, bool is_fusion) {
  const OrtValueInfo **inputs;
  size_t input_count;
  CHECK(node_operands(writer->arena, node, &inputs, &input_count));
  LIST(writer->arena, OrtValueInfo, outputs, Node, Outputs, node);
  const long message = begin(writer, MODEL_GRAPH);
  CHECK(is_fusion ? put_contents(writer, graph) : put_node(writer, node));
  CHECK(put_ports(writer, GRAPH_INPUT, inputs, input_count));
  CHECK(put_ports(writer, GRAPH_OUTPUT, outputs.items, outputs.count));
  end(writer, message);
  return put_opsets(writer, graph);
}

OrtStatus *write_model(const OrtGraph *graph, const OrtNode *node, bool is_fusion, Model *model) {
  *model = (Model){0};
  Arena arena = {0};
  Writer writer = {open_memstream(&model->data, &model->size), &arena};
  OrtStatus *status = writer.file ? put_model(&writer, graph, node, is_fusion) : NULL;
  arena_clear(&arena);
  const bool lost = !writer.file || ferror(writer.file) | fclose(writer.file);
  CHECK(status);
  if (lost) return failure(ORT_FAIL, "out of host memory for a copy of the model");
  if (model->size > INT32_MAX) return failure(ORT_NOT_IMPLEMENTED, "a subgraph is past the limit of 2 GiB");
  return NULL;
}
