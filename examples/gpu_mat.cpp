// A cv::cuda::GpuMat through a super-resolution model and into another GpuMat. Nothing is copied: pointer,
// pitch and stream are all that TensorKiln needs. The model must leave height and width open.
//
//   c++ examples/gpu_mat.cpp -Iinclude -Lbuild -lkiln $(pkg-config --cflags --libs opencv4) -o gpu_mat
//   ./gpu_mat model.onnx small.png large.png
#include "kiln_image.h"

#include <opencv2/core/cuda.hpp>
#include <opencv2/imgcodecs.hpp>

#include <cstdio>
#include <cstdlib>

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  std::fprintf(stderr, "%s\n", kiln_last_error());
  std::exit(1);
}

static kiln_image view(const cv::cuda::GpuMat &mat) {
  const kiln_pixel_format format = mat.channels() == 1   ? KILN_GRAY
                                   : mat.channels() == 3 ? KILN_BGR
                                                         : KILN_BGRA;
  return {mat.data, mat.step, mat.cols, mat.rows, format, mat.depth() == CV_32F, true, nullptr};
}

static kiln_image_tensor bind_tensor(const kiln_engine *engine, kiln_context *context, int index) {
  kiln_tensor_info info;
  kiln_image_tensor tensor;
  size_t bytes;
  check(kiln_engine_tensor(engine, index, &info));
  check(kiln_image_tensor_describe(info.type, info.rank, info.opt, &tensor));
  check(kiln_context_max_bytes(context, info.name, &bytes));
  check(kiln_device_alloc(engine, bytes, &tensor.data));
  check(kiln_context_bind(context, info.name, tensor.data, bytes));
  return tensor;
}

int main(int argc, char **argv) {
  if (argc != 4) return std::fputs("usage: gpu_mat MODEL.onnx INPUT OUTPUT\n", stderr), 2;
  const cv::Mat picture = cv::imread(argv[2]);
  if (picture.empty()) return std::fprintf(stderr, "cannot read %s\n", argv[2]), 1;

  kiln_image_tensor declared;
  char *name;
  check(kiln_model_image_input(argv[1], &declared, &name));
  const int64_t height = picture.rows, width = picture.cols;
  const kiln_shape_range shape = {
      name, 4, {1, 3, height, width}, {1, 3, height, width}, {1, 3, height, width}};
  kiln_build_options options = kiln_build_defaults();
  options.device = "cuda";
  options.precision = KILN_FP16;
  options.shapes = &shape;
  options.shape_count = 1;

  kiln_engine *engine;
  kiln_context *context;
  kiln_imager *imager;
  kiln_preprocessing levels = kiln_preprocessing_defaults();
  check(kiln_build(argv[1], &options, &engine));
  check(kiln_context_create(engine, &context));
  check(kiln_imager_create(options.device, &imager));
  check(kiln_preprocessing_parse("preprocessing: preset=unit fit=stretch", &levels));
  const kiln_image_tensor input = bind_tensor(engine, context, 0), output = bind_tensor(engine, context, 1);

  cv::cuda::Stream stream;
  cv::cuda::GpuMat frame, enlarged(output.height, output.width, CV_8UC3);
  frame.upload(picture, stream);

  // This much is done for each frame. It queues work among OpenCV's own, and never waits.
  const kiln_image from = view(frame), to = view(enlarged);
  check(kiln_preprocess(imager, &from, &levels, &input, nullptr, stream.cudaPtr()));
  check(kiln_context_enqueue(context, stream.cudaPtr()));
  check(kiln_tensor_to_image(imager, &output, 0, &levels, &to, stream.cudaPtr()));

  cv::Mat result;
  enlarged.download(result, stream);
  stream.waitForCompletion();

  kiln_free(name);
  kiln_device_free(engine, output.data);
  kiln_device_free(engine, input.data);
  kiln_imager_destroy(imager);
  kiln_context_destroy(context);
  kiln_engine_destroy(engine);
  return cv::imwrite(argv[3], result) ? 0 : 1;
}
