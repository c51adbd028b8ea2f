/* TensorKiln's image API: files and frames to tensors, tensors to classes and pictures, and two pipelines
 * that do the whole job. kiln.h's rules on errors and ownership hold.
 *
 * Devices  The CPU device computes what a GPU does; its "device memory" is host memory.
 * Streams  A call that takes a stream (a CUstream or cudaStream_t) queues its work there. With images in
 *          device memory it neither allocates there nor waits.
 * Threads  An imager, classifier or upscaler belongs to one thread at a time, and callbacks come on that
 *          thread. Destroy a pipeline before its engines. */
#ifndef KILN_IMAGE_H
#define KILN_IMAGE_H

#include "kiln.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Files past these are refused before they are decoded. */
#define KILN_MAX_IMAGE_SIDE 65500
#define KILN_MAX_IMAGE_PIXELS (1 << 27)
#define KILN_MAX_IMAGE_FILE_BYTES (1 << 29)

/* ---- Images ---- */

typedef enum kiln_pixel_format {
  KILN_GRAY,
  KILN_RGB,
  KILN_BGR,
  KILN_RGBA,
  KILN_BGRA,
  KILN_NV12,      /* as input only: BT.601, video range */
  KILN_NV12_BT709 /* likewise */
} kiln_pixel_format;

/* Rows of interleaved pixels, such as a cv::Mat's or a cv::cuda::GpuMat's. */
typedef struct kiln_image {
  void *data;
  size_t pitch; /* bytes from one row to the next; 0 if rows are packed */
  int width, height;
  kiln_pixel_format format;
  bool is_float; /* FP32 samples, never rounded or clamped; else 8-bit */
  bool on_device;
  void *chroma; /* NV12's second plane, with the same pitch; NULL if it follows the first */
} kiln_image;

/* A JPEG or PNG file. Its content decides which, never its name. */
typedef struct kiln_image_file {
  const char *name; /* the path to read, unless there is `data` */
  const void *data;
  size_t bytes;
} kiln_image_file;

/* Gives 8-bit GRAY, RGB or RGBA in host memory, turned upright. Release image->data with kiln_free. */
KILN_API kiln_status kiln_image_load(const kiln_image_file *file, kiln_image *image);
/* Writes an 8-bit host image, whole or not at all: as JPEG of `quality` (1 to 100) if the path ends in .jpg
 * or .jpeg, else as PNG. JPEG refuses an image with transparent pixels. */
KILN_API kiln_status kiln_image_save(const kiln_image *image, const char *path, int quality);

/* ---- Preprocessing ---- */

typedef enum kiln_fit { KILN_FIT_STRETCH, KILN_FIT_CROP, KILN_FIT_LETTERBOX } kiln_fit;

typedef enum kiln_filter {
  KILN_FILTER_NEAREST,   /* OpenCV's INTER_NEAREST */
  KILN_FILTER_BILINEAR,  /* OpenCV's INTER_LINEAR */
  KILN_FILTER_ANTIALIAS, /* Pillow's BILINEAR, as in torchvision */
  KILN_FILTER_BICUBIC    /* Pillow's BICUBIC, also antialiased */
} kiln_filter;

/* Channel c of the tensor is (pixel * scale - mean[c]) / std[c]. */
typedef struct kiln_preprocessing {
  float scale, mean[3], std[3];
  bool bgr;          /* the tensor's channel order, which `mean` and `std` are in too */
  int width, height; /* the size to run a model at if it leaves that open; 0 for the engine's optimum */
  kiln_fit fit;
  kiln_filter filter;
  float crop_fraction; /* the share of the shorter side that a crop keeps */
  float pad_value;     /* the pixel value round a letterbox */
} kiln_preprocessing;

/* torchvision's recipe for ImageNet: RGB, its mean and deviation, the antialiased centre 87.5%. */
KILN_API kiln_preprocessing kiln_preprocessing_defaults(void);

/* Applies each line of `text` of the form "preprocessing: preset=unit fit=letterbox size=640x480", whose keys
 * are the command's flags, and passes over other lines. Such text goes in an engine's metadata. */
KILN_API kiln_status kiln_preprocessing_parse(const char *text, kiln_preprocessing *preprocessing);

/* A dense batch of images in device memory: FP32, FP16, BF16 or UINT8, with 1 channel (luminance) or 3. */
typedef struct kiln_image_tensor {
  void *data;
  kiln_type type;
  int count, channels, height, width;
  bool channels_last;
} kiln_image_tensor;

/* Describes a tensor of four dimensions, such as an engine's input. Leaves `data` NULL. */
KILN_API kiln_status kiln_image_tensor_describe(kiln_type type, int rank, const int64_t *dims,
                                                kiln_image_tensor *tensor);
/* The one input of an ONNX model, with -1 for open sizes. Release `name` with kiln_free. */
KILN_API kiln_status kiln_model_image_input(const char *model_path, kiln_image_tensor *tensor, char **name);

/* Where an image went: x in the tensor = x in the image * scale_x + offset_x. */
typedef struct kiln_placement {
  float scale_x, scale_y, offset_x, offset_y;
} kiln_placement;

typedef enum kiln_decoder {
  KILN_DECODER_AUTO,     /* nvJPEG, if it is installed and there are enough files to repay starting it */
  KILN_DECODER_CPU,      /* libjpeg-turbo, which also takes every file that the others refuse */
  KILN_DECODER_HARDWARE, /* nvJPEG on the card's JPEG engines */
  KILN_DECODER_HYBRID    /* nvJPEG on CUDA cores */
} kiln_decoder;

/* The image kernels on one device. `device` is as in the build options; kiln_engine_device gives one. */
typedef struct kiln_imager kiln_imager;
KILN_API kiln_status kiln_imager_create(const char *device, kiln_imager **imager);
KILN_API void kiln_imager_destroy(kiln_imager *imager);

/* Fills `tensor` from tensor->count images of any sizes and formats. Alpha is ignored. Host images may be
 * reused on return. `placements` is NULL, or host memory for one for each image. */
KILN_API kiln_status kiln_preprocess(kiln_imager *imager, const kiln_image *images,
                                     const kiln_preprocessing *preprocessing, const kiln_image_tensor *tensor,
                                     kiln_placement *placements, void *stream);
/* The same from files. It returns when the tensor is filled, and fails on the first bad file. */
KILN_API kiln_status kiln_preprocess_files(kiln_imager *imager, const kiln_image_file *files,
                                           kiln_decoder decoder, const kiln_preprocessing *preprocessing,
                                           const kiln_image_tensor *tensor, kiln_placement *placements);

/* The way back: undoes scale, mean, deviation and channel order for entry `index` of `tensor`, into an image
 * of the same size. 8-bit samples are clamped and rounded, and alpha is 255. Waits for a host image. */
KILN_API kiln_status kiln_tensor_to_image(kiln_imager *imager, const kiln_image_tensor *tensor, int index,
                                          const kiln_preprocessing *preprocessing, const kiln_image *image,
                                          void *stream);

/* ---- Classes ---- */

typedef enum kiln_softmax {
  KILN_SOFTMAX_AUTO, /* unless the scores are probabilities already: none negative, and summing to 1 */
  KILN_SOFTMAX_ON,
  KILN_SOFTMAX_OFF
} kiln_softmax;

/* Keeps the best class, and the next ones above `threshold`, up to `top` in all. */
typedef struct kiln_ranking {
  int top;
  float threshold;
  kiln_softmax softmax;
} kiln_ranking;

typedef struct kiln_class {
  int index;
  float confidence;
} kiln_class;

/* From `rows` x `class_count` scores to `rows` x ranking->top classes, best first, both in device memory.
 * Unused places have index -1, as do all of a row that holds NaN or has no finite maximum. */
KILN_API kiln_status kiln_top_classes(kiln_imager *imager, const void *scores, kiln_type type, int rows,
                                      int class_count, const kiln_ranking *ranking, kiln_class *classes,
                                      void *stream);

/* Reads `class_count` labels, one a line; for 1,001 classes and 1,000 lines, the first is "background". One
 * kiln_free releases the array and its strings. */
KILN_API kiln_status kiln_labels_load(const char *path, int class_count, char ***labels);

/* ---- Pipelines: reading, decoding, copying, inference and encoding overlap, in bounded memory ----
 *
 * Each takes one engine, or one of the same model for each GPU. */

typedef struct kiln_image_result {
  size_t index;       /* of the file */
  kiln_status status; /* a bad file fails alone */
  const char *error;  /* names the file; NULL on success */
  const kiln_class *classes;
  int class_count; /* 0 from an upscaler */
} kiln_image_result;

/* Called for each file in input order; the result lasts for the call. Returning false cancels the run. */
typedef bool (*kiln_result_callback)(void *user, const kiln_image_result *result);

/* Seconds of one run. Stages overlap, and those on the host are summed over the threads. */
typedef struct kiln_stage_times {
  double total;
  double read, decode, encode;
  double upload, compute, download; /* on the device; a classifier's upload includes preprocessing */
  int threads;
  size_t decoded_on_gpu; /* files */
} kiln_stage_times;

typedef struct kiln_classifier_options {
  size_t size;               /* set by kiln_classifier_defaults, so that fields can be added */
  const char *preprocessing; /* text for kiln_preprocessing_parse, applied after the engine's own */
  kiln_ranking ranking;      /* by default, all classes above 0.5% */
  kiln_decoder decoder;
  int threads; /* 0: one for each core */
} kiln_classifier_options;

typedef struct kiln_classifier kiln_classifier;

KILN_API kiln_classifier_options kiln_classifier_defaults(void);
KILN_API kiln_status kiln_classifier_create(kiln_engine *const *engines, int engine_count,
                                            const kiln_classifier_options *options,
                                            kiln_classifier **classifier);
KILN_API void kiln_classifier_destroy(kiln_classifier *classifier);
KILN_API int kiln_classifier_class_count(const kiln_classifier *classifier);
/* `times` may be NULL. */
KILN_API kiln_status kiln_classify(kiln_classifier *classifier, const kiln_image_file *files, size_t count,
                                   kiln_result_callback callback, void *user, kiln_stage_times *times);

typedef struct kiln_upscaler_options {
  size_t size;               /* set by kiln_upscaler_defaults */
  const char *preprocessing; /* as a classifier's, over RGB from 0 to 1; sizes and fits play no part */
  int tile;                  /* the longest side to run at once; 0: the most that the engine takes */
  int overlap;               /* pixels of context round a tile; -1: the model's receptive field */
  int quality;               /* of JPEG output */
  int threads;
} kiln_upscaler_options;

typedef struct kiln_upscaler kiln_upscaler;

KILN_API kiln_upscaler_options kiln_upscaler_defaults(void);
KILN_API kiln_status kiln_upscaler_create(kiln_engine *const *engines, int engine_count,
                                          const kiln_upscaler_options *options, kiln_upscaler **upscaler);
KILN_API void kiln_upscaler_destroy(kiln_upscaler *upscaler);
KILN_API int kiln_upscaler_scale(const kiln_upscaler *upscaler);
/* Writes files[i] to outputs[i], as kiln_image_save does. An output that is one of the inputs is refused. */
KILN_API kiln_status kiln_upscale_files(kiln_upscaler *upscaler, const kiln_image_file *files,
                                        const char *const *outputs, size_t count,
                                        kiln_result_callback callback, void *user, kiln_stage_times *times);
/* From frames to the caller's images, kiln_upscaler_scale times their size. Each may be on the host or, with
 * one engine, on its device, with no work pending on it. Returns when all are done. */
KILN_API kiln_status kiln_upscale_images(kiln_upscaler *upscaler, const kiln_image *frames,
                                         const kiln_image *results, size_t count, kiln_stage_times *times);

#ifdef __cplusplus
}
#endif
#endif
