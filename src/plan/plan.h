/* A plan is all that running a GPU engine needs, as data. It names no operator and no kernel family. */
#pragma once

#include "ir/shape.h"
#include "plan/library_call.h"

typedef enum BufferKind {
  BUFFER_TENSOR,   /* the caller's memory for tensors[index] */
  BUFFER_CONSTANT, /* constants[index] */
  BUFFER_SCRATCH,  /* `bytes` at `offset` in the context's arena */
  BUFFER_ELASTIC   /* `size` bytes in slot `index`, which grows when a step needs more of it */
} BufferKind;

/* Every buffer starts on a multiple of this, except that the caller's need only TENSOR_ALIGNMENT. */
enum { BUFFER_ALIGNMENT = 256, TENSOR_ALIGNMENT = 16 };

#define MAX_BUFFER_BYTES ((int64_t)1 << 46)

typedef struct Buffer {
  BufferKind kind;
  int index;
  int64_t bytes, offset;
  Dim size; /* in bytes, where it is known more closely than by its bound */
} Buffer;

typedef struct Address {
  int buffer;
  Dim offset; /* bytes */
} Address;

/* The arguments of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col. Axis 0 is contiguous. Elements outside
 * the tensor read as zero. */
enum { TENSOR_MAP_RANK = 5 };
typedef struct TensorMapRecipe {
  kiln_type type;
  bool tf32; /* FP32 elements are rounded to TF32 as they load */
  int rank;
  Dim sizes[TENSOR_MAP_RANK];
  Dim strides[TENSOR_MAP_RANK]; /* bytes; strides[0] is unused */
  int box[TENSOR_MAP_RANK];     /* im2col: channels, then pixels */
  int steps[TENSOR_MAP_RANK];   /* element strides */
  int swizzle;                  /* bytes: 0, 32, 64 or 128 */
  bool im2col;
  Dim lower[TENSOR_MAP_RANK - 2], upper[TENSOR_MAP_RANK - 2]; /* im2col's corners */
} TensorMapRecipe;

typedef enum ArgumentKind {
  ARGUMENT_INT32,
  ARGUMENT_INT64,
  ARGUMENT_POINTER,
  ARGUMENT_TENSOR_MAP,
  ARGUMENT_POSTED /* the address of an INT64 on the device that holds `number` */
} ArgumentKind;

/* A kernel takes one struct by value; an argument is a field of it. */
typedef struct Argument {
  ArgumentKind kind;
  int position; /* bytes into the struct */
  Dim number;
  Address address; /* of a pointer or tensor map */
  bool written;
  const TensorMapRecipe *map;
} Argument;

static inline int argument_bytes(const Argument *argument) {
  return argument->kind == ARGUMENT_TENSOR_MAP ? 128 : argument->kind == ARGUMENT_INT32 ? 4 : 8;
}
static inline bool argument_has_address(const Argument *argument) {
  return argument->kind == ARGUMENT_POINTER || argument->kind == ARGUMENT_TENSOR_MAP;
}

typedef enum StepKind {
  STEP_LAUNCH,    /* skipped when the grid is empty */
  STEP_READ_SIZE, /* waits, and sets `symbol` to the INT64 at `address`, clamped to its bound */
  STEP_SET_SIZE,  /* sets `symbol` to `number` */
  STEP_IF,        /* runs bodies[0] if the byte at `address` is not 0, else bodies[1] */
  STEP_LOOP,      /* runs bodies[0] for `symbol` from 0 while it is below `number` and, if `conditional`, the
                     byte at `address` is not 0; leaves `symbol` at the count of trips */
  STEP_LIBRARY    /* calls `library`; its arguments fill a LibraryCall */
} StepKind;

typedef struct Step Step;
typedef ARRAY(Step) Steps;

struct Step {
  StepKind kind;
  ARRAY(int) after; /* the earlier steps of its list that it waits for */

  Library library;
  int kernel;
  Dim grid[3];
  int threads, shared_bytes; /* a cluster's size is compiled into the kernel */
  Dim spread_bytes; /* asked for instead where it is more, so that few blocks share a multiprocessor */
  bool overlaps;    /* starts before those it waits for have ended (programmatic dependent launch) */
  int parameter_bytes;
  ARRAY(Argument) arguments;

  int symbol;
  Dim number;
  Address address;
  bool conditional;
  Steps bodies[2];

  /* For people. */
  const char *nodes, *tactic;
  Dim flops, bytes;
  bool tensor_cores;
};

enum { MAX_STEP_DEPTH = 256, MAX_PARAMETER_BYTES = 32764 };

/* Whether it is work for the GPU, which the host only queues. */
static inline bool step_is_queued(const Step *step) {
  return step->kind == STEP_LAUNCH || step->kind == STEP_LIBRARY;
}
static inline int step_body_count(const Step *step) {
  return step->kind == STEP_IF ? 2 : step->kind == STEP_LOOP;
}
static inline bool step_sets_symbol(const Step *step) {
  return !step_is_queued(step) && step->kind != STEP_IF;
}
/* Whether the host waits for the value at `address`. */
static inline bool step_reads_back(const Step *step) {
  return step->kind == STEP_READ_SIZE || step->kind == STEP_IF ||
         (step->kind == STEP_LOOP && step->conditional);
}
/* Only such a list can be a CUDA graph; any other runs in its listed order, whatever `after` says. */
bool steps_only_launch(const Steps *steps);

/* What runs for the shapes of one bucket. */
typedef struct Schedule {
  Range *ranges; /* for each symbol */
  Dim load;      /* it is passed over where this is more than `most_load` */
  int64_t most_load;
  ARRAY(Buffer) buffers;
  Steps steps;
  int64_t scratch_bytes;
} Schedule;

/* A cubin or PTX text, whose entry point is KERNEL_ENTRY. */
#define KERNEL_ENTRY "kernel"
typedef struct PlanKernel {
  Bytes cubin;
  int shared_bytes;
} PlanKernel;

typedef struct PlanTensor {
  const char *name;
  kiln_type type;
  Shape shape;
} PlanTensor;

/* What callers see of an engine on any device. */
typedef struct Signature {
  DimPool *dims;             /* with the symbols' whole ranges, and the checks */
  ARRAY(PlanTensor) tensors; /* inputs, then outputs; an input's sizes are constants or plain symbols */
  int input_count;
  /* For cutting an image into tiles: the input pixels on each side that an output depends on, or -1 if that
   * is unbounded or unknown; and the shift that the model commutes with. */
  int64_t reach, period;
} Signature;

typedef struct Plan {
  Signature signature;
  const char *device_name;
  int sm;
  bool ptx;       /* the kernels are PTX, which later cards run too */
  int generation; /* the major version of CUDA that the driver needs */
  ARRAY(PlanKernel) kernels;
  ARRAY(Bytes) constants;    /* shared by all schedules */
  ARRAY(Schedule) schedules; /* the first whose ranges and load allow the shapes runs */
} Plan;

/* Gives a step that was copied by value arguments of its own. */
void step_keep_arguments(Arena *arena, Step *step);

/* Makes each step wait for the one before it. */
void steps_chain(Arena *arena, Steps *steps);

/* Places the scratch buffers, sharing memory only where `after` orders all uses. Unused ones take none.
 * Returns the most bytes that are in use at once, which no placement can beat. */
int64_t schedule_place_buffers(Arena *arena, Schedule *schedule);

/* Fails on an index out of range, a use that `after` does not order, or live buffers that overlap. */
void plan_verify(const Plan *plan);
