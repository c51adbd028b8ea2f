/* What a family writes out for one tactic: kernel launches, each with its source and arguments.
 *
 * A launch's source is, in order: kernels/base.cuh, the macros defined here, `struct Params`, the generated
 * code, and the kernel's own file. The kernel takes `p`, a Params. Functions here that return text give a C
 * expression over `p`. Nothing that a model names ever enters source. */
#pragma once

#include "base/table.h"
#include "ir/graph.h"
#include "plan/plan.h"

/* Memory that a launch uses, before it has a place in a plan. */
typedef struct Memory {
  const Value *owner;    /* the buffer of this value; or NULL, and one of: */
  void *packed;          /* a constant that a family made */
  int64_t bytes;         /* the most that it holds in this bucket; scratch if there is neither of the above */
  Dim size;              /* of scratch, in bytes */
  const Value *replaces; /* an owner whose buffer this one may be, if nothing reads that afterwards */
} Memory;

/* Memory that outlives a recipe, so that tactics and buckets share it. */
typedef struct Pantry {
  Arena *arena;
  Table packed;
} Pantry;

typedef struct Recipe Recipe;

typedef struct Launch {
  Recipe *recipe;
  const char *file; /* under kernels/; NULL for a library call, which has no source */
  Text macros, fields;
  Table names;   /* of its pointers and floats */
  int direction; /* 1 + the argument that launch_define_direction added, or 0 */
  int prefetch;  /* likewise, the first of launch_define_prefetch's */
  bool steady;   /* see launch_steadily */
  int cluster;   /* blocks, if the kernel has clusters */
  Text code;     /* generated device functions */
  Step step;     /* the family sets grid, threads, shared_bytes and tensor_cores; buffers index `memories` */
} Launch;

struct Recipe {
  Arena *arena;
  Pantry *pantry;
  bool restless; /* shapes change from run to run, and none needs much more work than the optimum */
  ARRAY(Launch *) launches; /* each runs after the one before */
  ARRAY(Memory) memories;
};

typedef enum Access { READ, WRITE } Access;

/* The most that a layout's owner holds in this bucket. */
int64_t owner_bytes(const Value *owner);

/* A place in one of the recipe's memories. */
Address recipe_value(Recipe *recipe, const Value *value); /* its first element, by its layout */
Address recipe_scratch(Recipe *recipe, Dim bytes);        /* holds nothing between runs */
/* A constant in a family's own format. `key` says which data and format; `fill` runs once for each key, on
 * zeroed memory. */
Address recipe_packed(Recipe *recipe, Hash key, int64_t bytes, void (*fill)(void *memory, const void *state),
                      const void *state);

/* Starts with a grid of one block. */
Launch *recipe_launch(Recipe *recipe, const char *file);

/* Sets the grid. In a restless recipe the launch is then steady: a change of shape leaves its node of the
 * graph alone. It reads its sizes from device memory, and has at least the optimum's blocks, of which the
 * kernel must make the spare ones harmless. Call this before anything that names a size. */
void launch_steadily(Launch *launch, Dim blocks);
/* How many rows a tensor map of this matrix may span. Those past its end hold nothing of worth. */
Dim launch_mapped_rows(const Launch *launch, const Value *matrix, Dim rows, Dim pitch);

void launch_define(Launch *launch, const char *name, const char *format, ...) PRINTF_LIKE(3);
typedef struct Setting {
  const char *name;
  int value;
} Setting;
void launch_settings(Launch *launch, const Setting *settings, int count); /* a macro for each */
/* A size without indices: a literal if the bucket fixes it, else an argument; int if it fits, else i64. */
const char *launch_size(Launch *launch, Dim size);
void launch_define_size(Launch *launch, const char *name, Dim size);
/* An argument, where a literal would set this kernel apart from its like. */
const char *launch_float(Launch *launch, float number);
/* Adds p.backwards, which the builder sets on every other kernel. One that then walks its tensors from the
 * end starts where the kernel before stopped, on what is still in the L2 cache. */
void launch_define_direction(Launch *launch);
/* Adds p.next_bytes and p.next_weights, which the builder sets to the next weights that any kernel reads. */
void launch_define_prefetch(Launch *launch);
/* A pointer to elements of `type`. */
const char *launch_pointer(Launch *launch, Address address, kiln_type type, Access access);
/* Adds the field `TensorMap name`. */
void launch_tensor_map(Launch *launch, const char *name, Address address, const TensorMapRecipe *map,
                       Access access);

const char *launch_source(const Launch *launch);

/* Copies all but the launches' source into `kept`, which has an arena and nothing else. */
void recipe_keep(Recipe *kept, const Recipe *recipe);

/* The name of an element type in device source; a bool is stored as u8. */
const char *device_type(kiln_type type);
