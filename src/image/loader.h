/* Files into a tensor, in bounded memory. A loader serves one thread, with its device current. */
#pragma once

#include "image/gpu_decoder.h"

/* What became of one file. */
typedef struct Outcome {
  kiln_status status;
  const char *error; /* names the file */
  kiln_placement placement;
} Outcome;

/* Records a caught failure, if there was one. */
void outcome_take(Outcome *outcome, const Attempt *attempt, Arena *arena, const kiln_image_file *file);

typedef struct Load {
  const kiln_image_file *files;
  int count;
  const kiln_preprocessing *preprocessing;
  const kiln_image_tensor *tensor; /* the entries of bad files stay as they are */
  GpuDecoder *decoder;             /* or NULL */
  Arena *arena;                    /* for the outcomes */
  kiln_stage_times *times;         /* added to */
  bool alone;                      /* no other thread is loading */
} Load;

typedef struct Loader Loader;

Loader *loader_create(Arena *arena, const ImageDevice *device, CUstream upload);
/* Returns an outcome for each file once the tensor is filled. */
Outcome *loader_fill(Loader *loader, const Load *load);
