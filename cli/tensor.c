/* Gathers an engine's inputs, and runs it on host memory. */
#include "tensor.h"

#include <math.h>
#include <string.h>

size_t tensor_count(const kiln_tensor *tensor) {
  size_t count = 1;
  for (int i = 0; i < tensor->rank; i++) count *= (size_t)tensor->dims[i];
  return count;
}

size_t tensor_bytes(const kiln_tensor *tensor) { return tensor_count(tensor) * kiln_type_size(tensor->type); }

const kiln_tensor *tensors_find(Tensors tensors, const char *name) {
  for (int i = 0; i < tensors.count; i++)
    if (!strcmp(tensors.items[i].name, name)) return &tensors.items[i];
  return NULL;
}

const char *tensor_text(const kiln_tensor *tensor) {
  return format_text("%s %s", kiln_type_name(tensor->type), shape_text(tensor->rank, tensor->dims));
}

Tensors tensors_read(Words arguments) {
  Tensors tensors = {NEW(kiln_tensor, arguments.count), 0};
  for (int i = 0; i < arguments.count; i++) {
    const char *argument = arguments.items[i], *equals = strchr(argument, '=');
    if (!equals) wrong_call("'%s' should read NAME=FILE; `kiln inspect` shows the names", argument);
    const char *name = format_text("%.*s", (int)(equals - argument), argument);
    if (tensors_find(tensors, name)) wrong_call("the input '%s' is given twice", name);
    tensors.items[i] = tensor_read(equals + 1);
    tensors.items[tensors.count++].name = name;
  }
  return tensors;
}

kiln_engine *model_open_for(const char *path, ModelOptions *options, Tensors given) {
  options->build.examples = given.items;
  options->build.example_count = given.count;
  kiln_engine *engine = model_open(path, options);
  if (!is_engine_file(path)) return engine; /* the builder has checked the names */
  Signature signature = engine_signature(engine);
  Words names = {0};
  for (int i = 0; i < signature.input_count; i++) words_add(&names, signature.inputs[i].name);
  for (int i = 0; i < given.count; i++)
    if (!words_contain(names, given.items[i].name))
      die("%s has no input '%s'; its inputs are: %s", path, given.items[i].name, join(names, ", "));
  return engine;
}

/* SplitMix64 from a fixed seed, so that a command can be repeated. */
static uint64_t random_bits(void) {
  static uint64_t state;
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/* Floats are near normal and bytes uniform. Wider integers are often indices or masks, so they are 0 or 1. */
static float random_element(kiln_type type) {
  uint64_t bits = random_bits();
  if (type == KILN_UINT8) return (float)(bits & 0xff);
  if (type == KILN_INT8) return (float)(bits & 0xff) - 128;
  if (type_precision(type) == 0) return (float)(bits & 1);
  int sum = (int)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
  return (float)(sum - 2 * 0xffff) * (sqrtf(3) / 0x10000);
}

static const void *random_data(const kiln_tensor *tensor) {
  size_t count = tensor_count(tensor), size = kiln_type_size(tensor->type);
  char *data = allocate(count, size);
  float block[4096];
  for (size_t done = 0, length; done < count; done += length) {
    for (length = 0; length < (size_t)COUNT_OF(block) && done + length < count; length++)
      block[length] = random_element(tensor->type);
    check(kiln_convert(data + done * size, tensor->type, block, KILN_FLOAT32, length));
  }
  return data;
}

int type_precision(kiln_type type) {
  switch (type) {
  case KILN_FLOAT64: return 53;
  case KILN_FLOAT32: return 24;
  case KILN_FLOAT16: return 11;
  case KILN_BFLOAT16: return 8;
  case KILN_FLOAT8_E4M3: return 4;
  case KILN_FLOAT8_E5M2: return 3;
  default: return 0;
  }
}

Tensors inputs_complete(const kiln_engine *engine, kiln_context *context, Tensors given) {
  Signature signature = engine_signature(engine);
  Tensors inputs = {NEW(kiln_tensor, given.count + signature.input_count), 0};
  for (int i = 0; i < given.count; i++) inputs.items[inputs.count++] = given.items[i];
  for (int i = 0; i < signature.input_count; i++) {
    kiln_tensor input = {.name = signature.inputs[i].name, .type = signature.inputs[i].type};
    if (tensors_find(given, input.name)) continue;
    check(kiln_context_get_shape(context, input.name, &input.rank, input.dims));
    input.data = random_data(&input);
    inputs.items[inputs.count++] = input;
  }
  return inputs;
}

Tensors context_take_inputs(const kiln_engine *engine, kiln_context *context, Tensors given) {
  Signature signature = engine_signature(engine);
  Tensors inputs = {NEW(kiln_tensor, signature.input_count), signature.input_count};
  for (int i = 0; i < inputs.count; i++) {
    const kiln_tensor_info *info = &signature.inputs[i];
    const kiln_tensor *input = tensors_find(given, info->name);
    if (!input) die("the input '%s' has no data: add --input %s=FILE", info->name, info->name);
    if (input->type != info->type)
      die("the input '%s' takes %s, but its file holds %s", info->name, kiln_type_name(info->type),
          kiln_type_name(input->type));
    check(kiln_context_set_shape(context, input->name, input->rank, input->dims));
    inputs.items[i] = *input;
  }
  return inputs;
}

Tensors context_run(const kiln_engine *engine, kiln_context *context, Tensors inputs) {
  for (const kiln_tensor *input = inputs.items; input < inputs.items + inputs.count; input++)
    check(kiln_context_bind(context, input->name, (void *)input->data, tensor_bytes(input)));
  Signature signature = engine_signature(engine);
  Tensors outputs = {NEW(kiln_tensor, signature.output_count), signature.output_count};
  for (int i = 0; i < outputs.count; i++) {
    const kiln_tensor_info *info = &signature.outputs[i];
    size_t bytes;
    check(kiln_context_max_bytes(context, info->name, &bytes));
    void *data = allocate(bytes, 1);
    check(kiln_context_bind(context, info->name, data, bytes));
    outputs.items[i] = (kiln_tensor){.name = info->name, .type = info->type, .data = data};
  }
  check(kiln_context_run(context));
  for (kiln_tensor *output = outputs.items; output < outputs.items + outputs.count; output++)
    check(kiln_context_get_shape(context, output->name, &output->rank, output->dims));
  return outputs;
}

Tensors engine_run(const kiln_engine *engine, Tensors given) {
  kiln_context *context = context_open(engine);
  return context_run(engine, context, context_take_inputs(engine, context, given));
}
