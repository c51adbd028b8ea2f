/* The scalar operations, as loops over arrays. */
#pragma once

#include "ir/graph.h"

/* `out` may be one of the operands, if their elements are of one size. */
typedef void (*ScalarLoop)(void *out, const void *a, const void *b, const void *c, int64_t count);

typedef struct ScalarKernel {
  ScalarLoop loop;
  kiln_type operand_type, result_type; /* a selection's first operand is bool */
} ScalarKernel;

/* For operands of `type`, and any operation but the copy and the casts. An `exact` kernel calls the C library
 * where the other approximates to a few units in the last place. */
ScalarKernel scalar_kernel(ScalarOp op, kiln_type type, bool exact);

ScalarOp combiner_scalar_op(Combiner combiner);
