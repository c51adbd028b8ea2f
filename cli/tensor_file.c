/* Tensor files: NumPy's .npy and ONNX's TensorProto. */
#include "tensor.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char NPY_MAGIC[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof NPY_MAGIC - 1, NPY_ALIGNMENT = 64 };

static const struct {
  kiln_type type;
  const char *code;
} numpy_types[] = {
    {KILN_FLOAT16, "f2"}, {KILN_FLOAT32, "f4"}, {KILN_FLOAT64, "f8"}, {KILN_INT8, "i1"},
    {KILN_INT16, "i2"},   {KILN_INT32, "i4"},   {KILN_INT64, "i8"},   {KILN_UINT8, "u1"},
    {KILN_UINT16, "u2"},  {KILN_UINT32, "u4"},  {KILN_UINT64, "u8"},  {KILN_BOOL, "b1"},
};

/* The header is a Python dictionary. Returns the start of a key's value. */
static const char *header_value(const char *path, const char *header, const char *key) {
  const char *at = strstr(header, key);
  if (!at || !(at = strchr(at, ':'))) die("%s: the .npy header has no %s", path, key);
  return at + 1 + strspn(at + 1, " ");
}

static kiln_type header_type(const char *path, const char *header, bool *big_endian) {
  const char *value = header_value(path, header, "descr");
  char order, code[8];
  if (sscanf(value, "%*1['\"]%c%7[^'\"]", &order, code) == 2 && strchr("<>|=", order))
    for (int i = 0; i < COUNT_OF(numpy_types); i++)
      if (!strcmp(code, numpy_types[i].code)) {
        *big_endian = order == '>';
        return numpy_types[i].type;
      }
  die("%s: the element type %.*s is not supported; bfloat16 and float8 go in .pb files", path,
      (int)strcspn(value, ","), value);
}

/* Returns the bytes that the shape needs, which may be beyond any integer. */
static double header_shape(const char *path, const char *header, kiln_tensor *tensor) {
  const char *at = header_value(path, header, "shape");
  double bytes = (double)kiln_type_size(tensor->type);
  if (*at++ != '(') die("%s: the .npy header has a broken shape", path);
  while (*(at += strspn(at, " ,L")) != ')') {
    char *end;
    int64_t size = strtoll(at, &end, 10);
    if (end == at || size < 0 || size == INT64_MAX) die("%s: the .npy header has a broken shape", path);
    if (tensor->rank == KILN_MAX_RANK) die("%s: a tensor has at most %d dimensions", path, KILN_MAX_RANK);
    tensor->dims[tensor->rank++] = size;
    bytes *= (double)size;
    at = end;
  }
  return bytes;
}

static void swap_bytes(unsigned char *data, size_t count, size_t size) {
  for (; count--; data += size)
    for (size_t i = 0; i < size / 2; i++) {
      unsigned char low = data[i];
      data[i] = data[size - 1 - i];
      data[size - 1 - i] = low;
    }
}

static const void *from_column_major(const kiln_tensor *tensor) {
  size_t count = tensor_count(tensor), size = kiln_type_size(tensor->type);
  char *result = allocate(count, size);
  for (size_t from = 0; from < count; from++) {
    size_t to = 0, rest = from;
    for (int axis = 0; axis < tensor->rank; axis++) {
      to = to * (size_t)tensor->dims[axis] + rest % (size_t)tensor->dims[axis];
      rest /= (size_t)tensor->dims[axis];
    }
    memcpy(result + to * size, (const char *)tensor->data + from * size, size);
  }
  return result;
}

static kiln_tensor parse_npy(const char *path, unsigned char *file, size_t size) {
  size_t length_bytes = file[MAGIC_BYTES] == 1 ? 2 : 4, start = MAGIC_BYTES + 2 + length_bytes, length = 0;
  if (size >= start) memcpy(&length, file + MAGIC_BYTES + 2, length_bytes);
  if (size < start + length) die("%s: the file is truncated inside its .npy header", path);
  const char *header = memcpy(allocate(length + 1, 1), file + start, length);

  bool big_endian;
  kiln_tensor tensor = {.name = "", .type = header_type(path, header, &big_endian), .data = file};
  size_t present = size - start - length;
  double needed = header_shape(path, header, &tensor);
  if (needed != (double)present)
    die("%s: %s needs %.0f bytes, but the file holds %zu%s", path, tensor_text(&tensor), needed, present,
        needed > (double)present ? ": it is truncated" : "");
  memmove(file, file + start + length, present);
  if (big_endian) swap_bytes(file, tensor_count(&tensor), kiln_type_size(tensor.type));
  if (*header_value(path, header, "fortran_order") == 'T') tensor.data = from_column_major(&tensor);
  return tensor;
}

kiln_tensor tensor_read(const char *path) {
  size_t size;
  unsigned char *file = read_file(path, &size);
  if (size >= MAGIC_BYTES && !memcmp(file, NPY_MAGIC, MAGIC_BYTES)) return parse_npy(path, file, size);
  kiln_tensor *tensor;
  if (kiln_tensor_parse(file, size, &tensor) != KILN_OK)
    die("%s is no .npy file, and cannot be read as an ONNX tensor: %s. A sequence or an optional "
        "cannot be an input",
        path, kiln_last_error());
  return *(kiln_tensor *)defer(kiln_free, tensor);
}

static void write_npy(const char *path, const kiln_tensor *tensor, const char *code) {
  const char *shape = "";
  for (int i = 0; i < tensor->rank; i++) shape = format_text("%s%" PRId64 ", ", shape, tensor->dims[i]);
  const char *header = format_text("{'descr': '<%s', 'fortran_order': False, 'shape': (%s)}", code, shape);
  enum { PREFIX = MAGIC_BYTES + 4 };
  int total = (PREFIX + (int)strlen(header)) / NPY_ALIGNMENT * NPY_ALIGNMENT + NPY_ALIGNMENT;
  int length = total - PREFIX;
  const char *head =
      format_text("%s\1%c%c%c%-*s\n", NPY_MAGIC, 0, length & 0xff, length >> 8, length - 1, header);
  write_file(path, head, (size_t)total, tensor->data, tensor_bytes(tensor));
}

/* A field's tag, then its number or its length. */
static unsigned char *put_field(unsigned char *at, int field, bool has_length, uint64_t number) {
  *at++ = (unsigned char)(field << 3 | (has_length ? 2 : 0));
  for (; number >= 0x80; number >>= 7) *at++ = (unsigned char)(number | 0x80);
  *at++ = (unsigned char)number;
  return at;
}

static void write_proto(const char *path, const kiln_tensor *tensor) {
  enum { DIMS = 1, DATA_TYPE = 2, NAME = 8, RAW_DATA = 9, MOST_FIELD_BYTES = 11 };
  size_t name_length = strlen(tensor->name);
  unsigned char *head = allocate((size_t)(KILN_MAX_RANK + 3) * MOST_FIELD_BYTES + name_length, 1), *at = head;
  for (int i = 0; i < tensor->rank; i++) at = put_field(at, DIMS, false, (uint64_t)tensor->dims[i]);
  at = put_field(at, DATA_TYPE, false, tensor->type);
  at = mempcpy(put_field(at, NAME, true, name_length), tensor->name, name_length);
  at = put_field(at, RAW_DATA, true, tensor_bytes(tensor));
  write_file(path, head, (size_t)(at - head), tensor->data, tensor_bytes(tensor));
}

const char *tensor_write(const char *stem, const kiln_tensor *tensor) {
  const char *code = NULL;
  for (int i = 0; i < COUNT_OF(numpy_types); i++)
    if (numpy_types[i].type == tensor->type) code = numpy_types[i].code;
  const char *path = format_text("%s.%s", stem, code ? "npy" : "pb");
  if (code)
    write_npy(path, tensor, code);
  else
    write_proto(path, tensor);
  return path;
}
