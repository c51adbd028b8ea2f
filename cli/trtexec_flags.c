/* trtexec's flags: those that work, those that do not matter here, and those that must be refused. */
#include "trtexec.h"

#include <stdlib.h>
#include <string.h>

static const double MIB = 1 << 20;

static void take_fp16(const Option *option, const char *text) {
  (void)text;
  if (!strcmp(option->name, "best")) say(KILN_LOG_INFO, "note: --best means FP16 here");
  *(kiln_precision *)option->target = KILN_FP16;
}

static void take_workspace(const Option *option, const char *text) {
  *(size_t *)option->target = parse_size(option, text, MIB);
}

static void take_pools(const Option *option, const char *text) {
  Words pools = split(text, ",");
  for (int i = 0; i < pools.count; i++) {
    Words parts = split(pools.items[i], ":");
    if (parts.count != 2) bad_value(option, text, "POOL:SIZE[,POOL:SIZE...]");
    if (!strcmp(parts.items[0], "workspace"))
      take_workspace(option, parts.items[1]);
    else
      say(KILN_LOG_INFO, "note: there is no memory pool '%s' here", parts.items[0]);
  }
}

static void take_level(const Option *option, const char *text) {
  if (strlen(text) != 1 || *text < '0' || *text > '5') bad_value(option, text, "0 to 5");
  *(kiln_search *)option->target = *text == '0'   ? KILN_SEARCH_HEURISTIC
                                   : *text <= '3' ? KILN_SEARCH_TIMED
                                                  : KILN_SEARCH_EXHAUSTIVE;
}

static void take_heuristic(const Option *option, const char *text) {
  (void)text;
  take_level(option, "0");
}

static void take_ordinal(const Option *option, const char *text) {
  if (!*text || text[strspn(text, "0123456789")]) bad_value(option, text, "the number of a GPU");
  take_text(option, format_text("cuda:%s", text));
}

static void take_percentiles(const Option *option, const char *text) {
  Words items = split(text, ",");
  for (int i = 0; i < items.count; i++) {
    double percent;
    take_number(&(Option){.name = option->name, .target = &percent}, items.items[i]);
    if (percent > 100) bad_value(option, text, "numbers from 0 to 100");
  }
  take_text(option, text);
}

/* The target of these two is the reason. */
static void pass_over(const Option *option, const char *text) {
  (void)text;
  say(KILN_LOG_INFO, "note: --%s has no effect: %s", option->name, (const char *)option->target);
}

static void refuse(const Option *option, const char *text) {
  (void)text;
  die("--%s is not supported: %s", option->name, (const char *)option->target);
}

static void take_sparsity(const Option *option, const char *text) {
  if (!strcmp(text, "force")) die("--sparsity=force is not supported: it would change the weights");
  pass_over(option, text);
}

/* A name that ends in '=' takes a value. */
static const struct {
  const char *names, *reason;
  void (*take)(const Option *option, const char *text);
} other_flags[] = {
    {"noTF32", "FP32 always means FP32", pass_over},
    {"stronglyTyped", "the model's own types are the default", pass_over},
    {"explicitBatch", "the batch is always a dimension", pass_over},
    {"useCudaGraph noCudaGraph", "inference always runs as a CUDA graph", pass_over},
    {"tacticSources= noCompilationCache preview= maxAuxStreams= maxTactics= tilingOptimizationLevel= "
     "directIO",
     "the builder writes and chooses its own kernels", pass_over},
    {"minTiming= avgTiming=", "the tuner decides how often to time a kernel", pass_over},
    {"timingCacheFile=", "timings are kept in the user's cache folder", pass_over},
    {"profilingVerbosity= nvtxMode= separateProfileRun monitorMemory",
     "layers are always described and profiled in full", pass_over},
    {"useSpinWait threads exposeDMA useManagedMemory avgRuns= includeDataTransfers allocationStrategy= "
     "persistentCacheRatio=",
     "there is one way of timing", pass_over},
    {"allowGPUFallback", "every layer runs on the GPU", pass_over},
    {"versionCompatible vc excludeLeanRuntime", "an engine holds its own kernels", pass_over},
    {"precisionConstraints=", "no layer has a precision of its own", pass_over},
    {"sparsity=", "there are no sparse kernels", take_sparsity},

    {"bf16 int8 fp8 int4 calib=", "this release computes in FP32, or in FP16 with --fp16", refuse},
    {"layerPrecisions= layerOutputTypes= layerDeviceTypes=", "one precision and device serve the whole model",
     refuse},
    {"plugins= staticPlugins= dynamicPlugins= setPluginsToSerialize=", "TensorRT's plugins cannot be loaded",
     refuse},
    {"useDLACore= buildDLAStandalone safe restricted consistency", "it needs NVIDIA's embedded runtimes",
     refuse},
    {"refit stripWeights stripAllWeights allowWeightStreaming weightStreamingBudget=",
     "an engine holds all its weights, for good", refuse},
    {"hardwareCompatibilityLevel=", "an engine is built for one kind of GPU", refuse},
    {"batch= maxBatch=", "give the batch as a dimension, with --shapes", refuse},
    {"profile= useProfile=", "an engine has one range of shapes, which is tuned throughout", refuse},
    {"sleepTime= idleTime=", "inferences run one after another", refuse},
    {"deploy= model= uff= uffInput= output=", "only ONNX models are read", refuse},
};

static OptionGroup other_options(void) {
  Words all = {0};
  for (int i = 0; i < COUNT_OF(other_flags); i++) words_add(&all, other_flags[i].names);
  Option *rows = NEW(Option, split(join(all, " "), " ").count);
  int count = 0;
  for (int i = 0; i < COUNT_OF(other_flags); i++) {
    Words names = split(other_flags[i].names, " ");
    for (int n = 0; n < names.count; n++) {
      Words parts = split(names.items[n], "=");
      rows[count++] = (Option){parts.items[0], parts.count > 1 ? "" : NULL, NULL, other_flags[i].take,
                               (void *)other_flags[i].reason};
    }
  }
  return (OptionGroup){NULL, rows, count};
}

void trtexec_parse(Trtexec *call, int argc, char **argv) {
  *call =
      (Trtexec){.warm_up_ms = 200, .seconds = 3, .iterations = 10, .streams = 1, .percentiles = "90,95,99"};
  ModelOptions *model = &call->model;
  model_options(model);
  kiln_build_options *build = &model->build;
  OptionGroup groups[] = {
      OPTIONS("Building", {"onnx", "FILE", "the model", take_text, &call->onnx},
              {"loadEngine", "FILE", "an engine that kiln built", take_text, &call->load_engine},
              {"saveEngine", "FILE", "write the engine", take_text, &call->save_engine},
              {"fp16", NULL, "FP16 products; the default is FP32", take_fp16, &build->precision},
              {"best", NULL, "the same", take_fp16, &build->precision},
              {"minShapes", "NAME:1x3x224x224,...", "the smallest shapes of a range", take_word,
               &model->min_shapes},
              {"optShapes", "SHAPES", "the shapes to tune for", take_word, &model->opt_shapes},
              {"maxShapes", "SHAPES", "the largest shapes of a range", take_word, &model->max_shapes},
              {"workspace", "MIB", "most scratch memory for one kernel", take_workspace, &build->workspace},
              {"memPoolSize", "workspace:SIZE", "the same; in MiB, or with a unit", take_pools,
               &build->workspace},
              {"builderOptimizationLevel", "N", "0: heuristic; 1 to 3: timed; 4 and 5: exhaustive",
               take_level, &build->search},
              {"heuristic", NULL, "the same as level 0", take_heuristic, &build->search},
              {"noBuilderCache", NULL, "neither read nor write the cache", take_flag, &build->no_cache},
              {"inputIOFormats", "TYPE:chw,...", "must be the model's own", take_text, &call->input_formats},
              {"outputIOFormats", "TYPE:chw,...", "likewise", take_text, &call->output_formats},
              {"device", "N", "which GPU", take_ordinal, &build->device},
              {"skipInference", NULL, "stop once the engine is built", take_flag, &call->skip_inference},
              {"buildOnly", NULL, NULL, take_flag, &call->skip_inference}),
      OPTIONS(
          "Running", {"shapes", "SHAPES", "the shapes to run at", take_word, &model->shapes},
          {"loadInputs", "NAME:FILE,...", "raw bytes for inputs, instead of random data", take_word,
           &call->input_files},
          {"warmUp", "MS", "default: 200", take_number, &call->warm_up_ms},
          {"duration", "SECONDS", "measure for at least this long; default: 3", take_number, &call->seconds},
          {"iterations", "N", "and at least this often; default: 10", take_number, &call->iterations},
          {"infStreams", "N", "run so many contexts at once", take_count, &call->streams},
          {"streams", "N", NULL, take_count, &call->streams},
          {"noDataTransfers", NULL, "leave inputs and outputs on the device", take_flag,
           &call->no_transfers}),
      OPTIONS(
          "Reporting", {"percentile", "P,...", "default: 90,95,99", take_percentiles, &call->percentiles},
          {"dumpOutput", NULL, "print the outputs", take_flag, &call->dump_output},
          {"dumpProfile", NULL, "print each kernel's time", take_flag, &call->dump_profile},
          {"dumpLayerInfo", NULL, "print the engine's steps", take_flag, &call->dump_layers},
          {"exportTimes", "FILE", "write each inference's times as JSON", take_text, &call->export_times},
          {"exportOutput", "FILE", "write the outputs as JSON", take_text, &call->export_output},
          {"exportProfile", "FILE", "write each kernel's time as JSON", take_text, &call->export_profile},
          {"exportLayerInfo", "FILE", "write the engine's steps as JSON", take_text, &call->export_layers}),
      other_options(),
  };
  parse_command_line(argc, argv, groups, COUNT_OF(groups), 0, 0);
  if (!call->onnx && !call->load_engine)
    wrong_call("name a model with --onnx=FILE, or an engine with --loadEngine=FILE");
  if (call->load_engine && build->precision != KILN_FP32)
    say(KILN_LOG_INFO, "note: a loaded engine keeps the precision that it was built with");
}
