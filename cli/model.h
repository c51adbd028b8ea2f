/* Turns MODEL|ENGINE and the build options into an engine. */
#pragma once

#include "cli.h"

typedef struct ModelOptions {
  kiln_build_options build; /* a command may add examples, metadata or shapes of its own */
  Words shapes, min_shapes, opt_shapes, max_shapes, constants, marked_outputs;
  const char *needs_model; /* an option that was given and means nothing to a finished engine */
} ModelOptions;

/* Sets the defaults, and returns the rows that change them. */
OptionGroup model_options(ModelOptions *options);

/* The library's options, with all that the command line gave. */
kiln_build_options model_build_options(const ModelOptions *options);

bool is_engine_file(const char *path);

/* Loads an engine or builds a model, and says on which device. The engine is deferred. */
kiln_engine *model_open(const char *path, const ModelOptions *options);
/* Builds without a word. */
kiln_engine *model_build(const char *path, const kiln_build_options *options);

/* A deferred context. With `options`, its inputs have the sizes that --shapes gave. */
kiln_context *context_open(const kiln_engine *engine, const ModelOptions *options);

typedef struct Signature {
  kiln_tensor_info *inputs, *outputs;
  int input_count, output_count;
} Signature;

Signature engine_signature(const kiln_engine *engine);

/* The names in a model's file, in order. */
Words model_input_names(const char *path);
