/* What an image-to-image engine does to sizes, found by trying shapes on it. */
#pragma once

#include "api/image_pipeline.h"
#include "image/tiles.h"

#include <stdatomic.h>

typedef struct Tiling {
  int scale;
  TileRule across, down;
  kiln_image_tensor input;  /* at the largest tile */
  kiln_image_tensor output; /* its type, channels and layout */
  int64_t reach;            /* of the model, or -1 */
  atomic_bool seams_unmentioned;
} Tiling;

/* `tile` and `overlap` are as in the upscaler's options. */
Tiling tiling_find(const Pipeline *pipeline, int tile, int overlap);

/* The model's result for `input`, as an image tensor. Fails unless it is `scale` times the size. */
kiln_image_tensor tiling_output(const Tiling *tiling, const kiln_image_tensor *input,
                                const kiln_tensor *made);

/* Warns once, if the overlap that we chose falls short of the model's reach. */
void tiling_warn_of_seams(Tiling *tiling);
