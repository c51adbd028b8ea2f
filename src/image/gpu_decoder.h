/* JPEG files into a tensor through nvJPEG, which is opened at run time. */
#pragma once

#include "image/transform.h"

typedef struct GpuDecoder GpuDecoder;

typedef struct GpuJpeg {
  Bytes content;
  Entry entry; /* its picture is blank */
  bool done;
} GpuJpeg;

/* Whether to use nvJPEG for these files, which `threads` would otherwise decode. Fails if it was asked for
 * by name and cannot be had. */
bool gpu_decoder_wanted(const ImageDevice *device, kiln_decoder choice, const kiln_image_file *files,
                        size_t file_count, int threads);

/* Costs little until its first batch. */
GpuDecoder *gpu_decoder_create(Arena *arena, const ImageDevice *device, kiln_decoder choice);

/* Starts it to find out. */
bool gpu_decoder_is_hardware(GpuDecoder *decoder);

/* Decodes and preprocesses the files that nvJPEG takes, marks them done, and waits. Threads take turns. */
void gpu_decoder_fill(GpuDecoder *decoder, GpuJpeg *jpegs, int count, const kiln_preprocessing *preprocessing,
                      const kiln_image_tensor *tensor, kiln_stage_times *times);
