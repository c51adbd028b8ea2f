/* What the files behind formula.h share. */
#pragma once

#include "tactics/formula.h"

/* A load or store of one element. Whether it is part of a vector is decided when the statements are taken. */
typedef struct Transfer {
  const char *pointer;
  kiln_type type;
  Dim offset, guard;
  const char *base, *condition; /* text for the offset without its constant, and for the guard */
  const char *text;             /* the variable loaded, or what is stored */
  const char *vector;           /* the variable that holds its vector; not NULL once it is written out */
  int lane;
} Transfer;

/* Text; or a load, which first brings a vector and later takes its element from that. */
typedef struct Statement {
  const char *text;
  Transfer *fetch, *extract;
} Statement;
typedef ARRAY(Statement) Statements;

/* What lasts until the statements are taken. */
typedef struct Scope {
  bool waits, looks_ahead; /* see formula_wait_late; nothing looks ahead of an index that depends on data */
  Statements before_wait, done;
  Statements early, late; /* since the last barrier: indices and loads, and arithmetic on values */
  ARRAY(Transfer *) stores;
  Reads reads;
  Table expressions, atoms, values, transfers;
} Scope;

struct Formula {
  Arena *arena;
  Launch *launch;
  DimPool *dims;
  bool exact;
  Table unsaturated;              /* by a byte's variable: the float that it was saturated from */
  Table inside, bindings, places; /* by a node's or value's address */
  int64_t binding_count;
  int variable_count;
  Dim guard;
  Scope scope;
};

Scope scope_create(Arena *arena);
/* A variable among the indices and loads. */
const char *formula_let_early(Formula *formula, const char *type, const char *expression);
const char *formula_condition(Formula *formula, Dim condition);
const char *formula_literal(Formula *formula, kiln_type type, const void *element); /* NULL for zero */
/* A value from memory. */
const char *formula_load(Formula *formula, const Value *value, const Dim *index);
/* If the map ends a GELU whose nodes are all inside: what that is taken of. Else NULL. */
const Value *formula_gelu_operand(const Formula *formula, const Node *node);
/* Whether the map ends a leaky ReLU whose slope is such that it always selects the larger operand. */
bool formula_selects_larger(const Formula *formula, const Node *node);
