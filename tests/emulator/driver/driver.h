/* The stand-in for the CUDA driver. One lock covers all of it. */
#pragma once

#include "machine/machine.h"

#include <cuda.h>
#include <stdlib.h>
#include <string.h>

/* ---- calls.c ---- */

typedef enum CallKind {
  ANY_TIME,
  IN_CONTEXT,
  RELEASING /* in a context; fails on demand only when asked for by name */
} CallKind;

/* Opens each entry point: holds the lock until it returns, counts it, and fails it on demand. */
#define CALL(kind)                                                                                           \
  const CUresult call_result __attribute__((cleanup(end_call))) = begin_call(__func__, kind);                \
  if (call_result) return call_result
CUresult begin_call(const char *function, CallKind kind);
void end_call(const CUresult *result);

/* Makes `reason` what cuGetErrorString says of this call. */
CUresult explain(CUresult code, const char *reason);
/* For what a correct program never does: also prints the reason, and counts it. */
CUresult refuse(CUresult code, const char *format, ...) PRINTF_LIKE(2);
#define REQUIRE(condition, ...)                                                                              \
  if (!(condition)) return refuse(CUDA_ERROR_INVALID_VALUE, __VA_ARGS__)
#define PASS_ON(call)                                                                                        \
  do {                                                                                                       \
    const CUresult passed = (call);                                                                          \
    if (passed) return passed;                                                                               \
  } while (0)

typedef enum HandleKind { STREAM, EVENT, MODULE, GRAPH, GRAPH_EXEC } HandleKind;
typedef struct Handle {
  HandleKind kind;
  int device;
} Handle;

/* Zeroed memory that starts with a Handle. */
void *handle_create(HandleKind kind, size_t bytes);
void handle_destroy(void *handle);
CUresult handle_check(const void *handle, HandleKind kind);
/* Also that it belongs to the current context. */
CUresult handle_check_local(const void *handle, HandleKind kind);

/* The environment variable KILN_EMULATOR_`name`, read anew each time. */
long setting(const char *name, long otherwise);

/* For tests. `function` lacks any _v2; NULL stands for every function. */
void emulator_fail(const char *function, long nth, CUresult code);
long emulator_calls(const char *function);
long emulator_live_handles(void);
long emulator_refusals(void);

/* ---- device.c ---- */

/* -1 with no current context. */
int current_device(void);
int card_sm(void);
int card_multiprocessors(void);
int card_shared_per_block(void);

/* ---- memory.c ---- */

long allocation_count(void);
/* The device whose memory holds this address, or -1. */
int device_of(const void *at);
void copy_now(void *to, const void *from, size_t bytes);

/* ---- module.c ---- */

struct CUfunc_st {
  Handle handle;
  const EmulatedKernel *kernel;
  int max_shared_bytes;
  bool large_clusters;
};

/* ---- stream.c ---- */

typedef enum WorkKind { WORK_KERNEL, WORK_COPY, WORK_FILL, WORK_RECORD, WORK_WAIT } WorkKind;

typedef struct Work {
  WorkKind kind;
  Grid grid;
  void *to;
  const void *from; /* NULL: from `data` */
  size_t bytes;
  CUevent event;    /* to record */
  CUstream awaited; /* up to `awaited_ticket` */
  uint64_t awaited_ticket;
  void *data; /* parameters or staged bytes, which the work owns */
  size_t data_bytes;
} Work;

/* A copy with its own data. */
Work work_copy(const Work *work);

/* Takes over the work's data. Nothing runs until the host waits for it. */
CUresult submit(CUstream stream, Work work);
CUresult stream_finish(CUstream stream);
void finish_all_streams(void);

/* ---- launch.c ---- */

/* Checks a launch against the limits of the kernel and the card. */
CUresult kernel_work(Work *work, CUfunction function, Index3 blocks, Index3 threads, unsigned shared_bytes,
                     void **parameters);

/* ---- graph.c ---- */

CUgraph graph_create(void);
/* Adds work that follows all that the graph holds. */
void graph_append(CUgraph graph, Work work);
