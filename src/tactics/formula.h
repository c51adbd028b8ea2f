/* Writes device code that computes single elements of a value: the nodes inside the given units are expanded
 * in place, through maps, views, pads and gathers, down to loads from memory. Equal work is written once.
 *
 * An index is a Dim for each axis, over variables (dim_index) that are in scope where the code will stand.
 * The text that comes back is a variable or literal of the type that the value is computed in. */
#pragma once

#include "tactics/family.h"

typedef struct Formula Formula;

Formula *formula_create(Launch *launch, const Site *site, int unit_count);

/* From here on `text` stands for the value, at any index: an accumulator, or what the kernel loaded itself.
 */
void formula_bind(Formula *formula, const Value *value, const char *text);

const char *formula_value(Formula *formula, const Value *value, const Dim *index);
/* Rounds `text` to the value's type, and stores it by the value's layout. */
void formula_store(Formula *formula, const Value *value, const Dim *index, const char *text);
/* An integer expression for an index or size. */
const char *formula_integer(Formula *formula, Dim number);

/* The statements so far, for the body of a function that has `p`. The formula starts afresh, bindings kept.
 */
const char *formula_take(Formula *formula);
