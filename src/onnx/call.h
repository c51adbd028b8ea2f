/* What a lowering asks of its node: operands, attributes and results. Whatever is missing or malformed fails.
 */
#pragma once

#include "onnx/importer.h"

typedef ARRAY(int64_t) Integers;
typedef ARRAY(Dim) Sizes;
typedef ARRAY(double) Numbers;

/* Fails as an invalid model unless `holds`. */
#define expect(holds, ...) ((holds) ? (void)0 : fail(KILN_INVALID_DATA, __VA_ARGS__))
void expect_rank(const Value *value, int least, int most, const char *role);

/* ---- Operands and results ---- */

Binding operand_binding(const Call *call, int index);
bool has_operand(const Call *call, int index);
Value *operand(const Call *call, int index);
Value *optional_operand(const Call *call, int index); /* NULL if it is left out */
Value *ranked_operand(const Call *call, int index, int rank);
Value *scalar_operand(const Call *call, int index); /* of one element, as rank 0 */
Values operands_from(const Call *call, int first);

/* A result that is not wanted is ignored. */
bool wants_result(const Call *call, int index);
void bind_result(const Call *call, int index, Binding binding);
void set_result(const Call *call, int index, Value *value);

/* ---- Operands that decide the graph's structure ----
 * One that comes from small inputs of the model freezes them, if the build has examples of them. */

/* The most that a size computed from data may be, where nothing else bounds it. */
enum { MAX_DATA_SIZE = 16384 };

Numbers constant_numbers(const Call *call, Value *value);
Integers constant_integers(const Call *call, Value *value);
int64_t constant_integer(const Call *call, int index);
/* Elements that depend on large inputs are read back while running, and must lie from 0 to `most`. */
Sizes sizes_up_to(const Call *call, Value *value, Dim most);
Sizes sizes_of(const Call *call, Value *value); /* up to MAX_DATA_SIZE */
/* Elements that depend on any input are read back, and clamped. */
Sizes clamped_sizes(const Call *call, Value *value, Dim least, Dim most);
Dim size_operand(const Call *call, int index);
Shape shape_operand(const Call *call, int index);
/* Whether a one-element integer or bool is known without running, and as what. */
bool known_size(const Call *call, Value *value, Dim *size);
/* Freezes the inputs that `value` comes from, or fails saying how to. */
_Noreturn void demand_constant(const Call *call, Value *value);
/* A one-element INT64 as a size; running fails unless it lies from 0 to `most`. */
Dim read_checked_size(Value *count, Dim most);

/* ---- Attributes ---- */

bool has_attribute(const Call *call, const char *name);
int64_t integer_attribute(const Call *call, const char *name, int64_t otherwise);
bool flag_attribute(const Call *call, const char *name, bool otherwise);
int64_t positive_attribute(const Call *call, const char *name, int64_t otherwise); /* 0: it is required */
float number_attribute(const Call *call, const char *name, float otherwise);
const char *text_attribute(const Call *call, const char *name, const char *otherwise);
/* The position of its text among the space-separated `choices`; 0 if it is left out. */
int choice_attribute(const Call *call, const char *name, const char *choices);
int find_choice(const char *role, const char *text, const char *choices);
kiln_type type_attribute(const Call *call, const char *name, kiln_type otherwise);
Integers integers_attribute(const Call *call, const char *name); /* empty if it is left out, as below */
Numbers numbers_attribute(const Call *call, const char *name);
Names texts_attribute(const Call *call, const char *name);
Value *tensor_attribute(const Call *call, const char *name); /* NULL if it is left out */
const Block *graph_attribute(const Call *call, const char *name);

/* ---- Axes ---- */

int checked_axis(int64_t axis, int rank); /* a negative one counts from the end */
int axis_attribute(const Call *call, int otherwise, int rank);
/* A list that moved from an attribute to an operand in some opset. */
Integers integers_argument(const Call *call, const char *name, int index);
Sizes sizes_argument(const Call *call, const char *name, int index);
/* Checked and distinct; every axis if the list is empty. */
Integers checked_axes(const Call *call, Integers axes, int rank);
unsigned axis_mask(Integers axes);
