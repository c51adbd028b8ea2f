/* Writes device code that computes single elements of a value: the nodes inside the given units are expanded
 * in place, through maps, views, pads and gathers, down to loads from memory. Equal work is written once.
 *
 * An index is a Dim for each axis, over variables (dim_index) that are in scope where the code will stand.
 * The text that comes back is a variable or literal of the type that the value is computed in.
 *
 * Loads, and stores, of elements that provably fill an aligned vector become one instruction: ask for the
 * indices 8 * i, 8 * i + 1... Loads move up and stores move to the end. Variables are named t0, t1... */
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

/* ---- Conditions: Dims that are 1 or 0 ---- */

/* From here on memory is touched only where `condition` holds too; elsewhere values mean nothing, though
 * loads give 0. A constant of one element is a literal, not a load. Returns what formula_unguard needs to
 * undo it. */
Dim formula_guard(Formula *formula, Dim condition);
void formula_unguard(Formula *formula, Dim before);
/* Whether every guard in force holds. */
const char *formula_guarded(Formula *formula);

/* ---- Code of a family's own ---- */

/* Has the next formula_take call wait_for_inputs(), as late as it can: after indices have been computed and
 * constants have been asked for, which costs registers. Call it first. */
void formula_wait_late(Formula *formula);

/* A variable, or an earlier one with the same expression, which must have no effects. */
const char *formula_let(Formula *formula, kiln_type type, const char *format, ...) PRINTF_LIKE(3);
/* A statement, after all so far but the stores. */
void formula_line(Formula *formula, const char *format, ...) PRINTF_LIKE(2);
/* `number` as a new index, which is below `extent` wherever the guards hold. */
Dim formula_index(Formula *formula, Dim number, Dim extent);
/* The same for a number that the kernel computes. */
Dim formula_computed_index(Formula *formula, const char *text, Dim extent);
/* int if that holds `number`, else i64. */
const char *integer_type(Dim number);

/* Element `offset` of the memory at `start`, which is aligned to 16 bytes. */
const char *formula_read(Formula *formula, Address start, kiln_type type, Dim offset);
void formula_write(Formula *formula, Address start, kiln_type type, Dim offset, const char *text);
/* From here on the value is read from a copy. */
void formula_relocate(Formula *formula, const Value *value, Address start, const Dim *strides);

/* The reads since the last formula_take, for choosing an order to work in. */
typedef struct Read {
  kiln_type type;
  Dim offset;
} Read;
typedef ARRAY(Read) Reads;
Reads formula_reads(const Formula *formula);
