/* JSON for inspection and profiles. Values are added to a parent at once, so that one root owns them all. */
#pragma once

#include "runtime/engine.h"

/* Gives a new value to the arena. */
json_t *report_own(Arena *arena, json_t *root);
/* An object that the arena owns, which names the engine's device. */
json_t *report_create(Arena *arena, const kiln_engine *engine);
/* The caller frees it. */
char *report_text(const json_t *report);

/* Adds to an object, or with a NULL key to an array. Returns `value`. Never make `parent` in the same
 * expression: if that failed, nothing would own `value`. */
json_t *report_add(json_t *parent, const char *key, json_t *value);
void report_string(json_t *parent, const char *key, const char *string);
/* A number if it is constant, else its formula. */
void report_dim(Arena *scratch, json_t *parent, const char *key, Dim dim);
/* Adds an object to the array `steps`. */
json_t *report_step(json_t *steps, const char *nodes, const char *tactic);

/* Adds an object to the array `buckets`. With NULL `ranges`, it spans the symbols' own. */
json_t *report_bucket(Arena *scratch, json_t *buckets, const DimPool *dims, const Range *ranges);

void report_engine(const kiln_engine *engine, Arena *scratch, json_t *report);
