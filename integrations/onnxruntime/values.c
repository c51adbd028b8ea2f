/* Reads types, shapes and data. Element types have ONNX's numbers on both sides. */
#include "values.h"

static OrtStatus *read_shape(const OrtTensorTypeAndShapeInfo *info, kiln_tensor *tensor, bool *is_supported) {
  ONNXTensorElementDataType type;
  size_t rank;
  CHECK(ort->GetTensorElementType(info, &type));
  CHECK(ort->GetDimensionsCount(info, &rank));
  *is_supported = rank <= KILN_MAX_RANK && kiln_type_name((kiln_type)type);
  if (!*is_supported) return NULL;
  tensor->type = (kiln_type)type;
  tensor->rank = (int)rank;
  return ort->GetDimensions(info, tensor->dims, rank);
}

OrtStatus *value_declared(const OrtValueInfo *value, Declared *declared) {
  *declared = (Declared){0};
  CHECK(ort->GetValueInfoName(value, &declared->tensor.name));
  CHECK(ort->ValueInfo_IsConstantInitializer(value, &declared->is_constant));
  const OrtTypeInfo *type = NULL;
  const OrtTensorTypeAndShapeInfo *info = NULL;
  ort->ReleaseStatus(ort->GetValueInfoTypeInfo(value, &type)); /* it fails where no type was inferred */
  if (type) CHECK(ort->CastTypeInfoToTensorInfo(type, &info));
  if (!info) return NULL;
  CHECK(read_shape(info, &declared->tensor, &declared->is_supported));
  return ort->GetSymbolicDimensions(info, declared->size_names, (size_t)declared->tensor.rank);
}

OrtStatus *value_tensor(const OrtValue *value, kiln_tensor *tensor) {
  OrtTensorTypeAndShapeInfo *info;
  CHECK(ort->GetTensorTypeAndShape(value, &info));
  bool is_supported = false;
  OrtStatus *status = read_shape(info, tensor, &is_supported);
  ort->ReleaseTensorTypeAndShapeInfo(info);
  CHECK(status);
  if (!is_supported) return failure(ORT_NOT_IMPLEMENTED, "a tensor's type or rank is not supported");
  return ort->GetTensorData(value, &tensor->data);
}

size_t tensor_bytes(const kiln_tensor *tensor) {
  size_t bytes = kiln_type_size(tensor->type);
  for (int axis = 0; axis < tensor->rank; axis++) bytes *= (size_t)tensor->dims[axis];
  return bytes;
}

bool tensor_is_small(const kiln_tensor *tensor) { return tensor_bytes(tensor) <= SMALL_BYTES; }

kiln_shape_range tensor_range(const kiln_tensor *tensor) {
  kiln_shape_range range = {.name = tensor->name, .rank = tensor->rank};
  for (int axis = 0; axis < tensor->rank; axis++)
    range.min[axis] = range.opt[axis] = range.max[axis] = tensor->dims[axis];
  return range;
}

OrtStatus *node_operands(Arena *arena, const OrtNode *node, const OrtValueInfo ***operands, size_t *count) {
  LIST(arena, OrtValueInfo, given, Node, Inputs, node);
  LIST(arena, OrtValueInfo, captured, Node, ImplicitInputs, node);
  ALLOCATE(arena, *operands, given.count + captured.count);
  *count = 0;
  for (size_t i = 0; i < given.count + captured.count; i++) {
    const OrtValueInfo *value = i < given.count ? given.items[i] : captured.items[i - given.count];
    for (size_t earlier = 0; earlier < *count && value; earlier++)
      if ((*operands)[earlier] == value) value = NULL;
    if (value) (*operands)[(*count)++] = value;
  }
  return NULL;
}
