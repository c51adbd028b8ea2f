/* Numbers, pointers and tensor maps. */
#include "runtime/arguments.h"

#include <string.h>

/* Copies need only the size; the type matters to reductions, which no other type has. */
static CUtensorMapDataType map_type(kiln_type type) {
  switch (type) {
  case KILN_FLOAT16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  case KILN_BFLOAT16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  case KILN_FLOAT32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  case KILN_FLOAT64: return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  case KILN_INT32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
  case KILN_INT64: return CU_TENSOR_MAP_DATA_TYPE_INT64;
  case KILN_UINT32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
  case KILN_UINT64: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  default: return kiln_type_size(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

static CUtensorMapSwizzle map_swizzle(int bytes) {
  switch (bytes) {
  case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
  case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
  case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
  default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

static void encode_map(const Gpu *gpu, const TensorMapRecipe *recipe, DimValues *values, CUdeviceptr address,
                       CUtensorMap *map) {
  cuuint64_t sizes[TENSOR_MAP_RANK], strides[TENSOR_MAP_RANK];
  cuuint32_t box[TENSOR_MAP_RANK], steps[TENSOR_MAP_RANK];
  cuuint64_t span = kiln_type_size(recipe->type);
  for (int axis = 0; axis < recipe->rank; axis++) {
    sizes[axis] = (cuuint64_t)dim_evaluate(values, recipe->sizes[axis]);
    strides[axis] = axis ? (cuuint64_t)dim_evaluate(values, recipe->strides[axis]) : span;
    box[axis] = (cuuint32_t)recipe->box[axis];
    steps[axis] = (cuuint32_t)recipe->steps[axis];
    span += (sizes[axis] - 1) * strides[axis];
  }
  const CUtensorMapDataType type = recipe->tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : map_type(recipe->type);
  const CUtensorMapSwizzle swizzle = map_swizzle(recipe->swizzle);
  const cuuint32_t rank = (cuuint32_t)recipe->rank;
  if (!recipe->im2col) {
    CU(cuTensorMapEncodeTiled(map, type, rank, gpu_pointer(address), sizes, strides + 1, box, steps,
                              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return;
  }
  int lower[TENSOR_MAP_RANK - 2], upper[TENSOR_MAP_RANK - 2];
  for (int axis = 0; axis < recipe->rank - 2; axis++) {
    lower[axis] = (int)dim_evaluate(values, recipe->lower[axis]);
    upper[axis] = (int)dim_evaluate(values, recipe->upper[axis]);
  }
  CU(cuTensorMapEncodeIm2col(map, type, rank, gpu_pointer(address), sizes, strides + 1, lower, upper,
                             (cuuint32_t)recipe->box[0], (cuuint32_t)recipe->box[1], steps,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  /* Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. */
  if (gpu->driver_version <= 13010 && span < 128 << 10) map->opaque[1] &= ~((cuuint64_t)1 << 21);
}

static void add_if_open(ArgumentSizes *sizes, Dim size) {
  if (!dim_is_constant(size)) sizes->items[sizes->count++] = size;
}

ArgumentSizes argument_open_sizes(const Argument *argument) {
  ArgumentSizes sizes = {0};
  if (argument->kind == ARGUMENT_POSTED) return sizes;
  add_if_open(&sizes, argument_has_address(argument) ? argument->address.offset : argument->number);
  const TensorMapRecipe *map = argument->map;
  for (int axis = 0; argument->kind == ARGUMENT_TENSOR_MAP && axis < map->rank; axis++) {
    add_if_open(&sizes, map->sizes[axis]);
    if (axis) add_if_open(&sizes, map->strides[axis]);
    if (map->im2col && axis < map->rank - 2)
      add_if_open(&sizes, map->lower[axis]), add_if_open(&sizes, map->upper[axis]);
  }
  return sizes;
}

bool argument_set(const Argument *argument, const void *value, char *parameters) {
  char *field = parameters + argument->position;
  const size_t bytes = (size_t)argument_bytes(argument);
  if (memcmp(field, value, bytes) == 0) return false;
  memcpy(field, value, bytes);
  return true;
}

bool argument_encode(const Gpu *gpu, const Argument *argument, DimValues *sizes, const CUdeviceptr *buffers,
                     char *parameters) {
  union {
    int32_t narrow;
    int64_t wide;
    CUdeviceptr pointer;
    CUtensorMap map;
  } value = {.map = {{0}}};
  switch (argument->kind) {
  case ARGUMENT_INT32: value.narrow = (int32_t)dim_evaluate(sizes, argument->number); break;
  case ARGUMENT_INT64: value.wide = dim_evaluate(sizes, argument->number); break;
  case ARGUMENT_POSTED: return false; /* its address never changes */
  case ARGUMENT_POINTER: value.pointer = address_resolve(argument->address, sizes, buffers); break;
  case ARGUMENT_TENSOR_MAP:
    encode_map(gpu, argument->map, sizes, address_resolve(argument->address, sizes, buffers), &value.map);
  }
  return argument_set(argument, &value, parameters);
}
