/* Kernel launches, and the limits that the card sets on them. */
#include "driver.h"

enum { MAX_BLOCK_THREADS = 1024, MAX_BLOCK_DEPTH = 64, MAX_GRID_SIDE = 65535, MAX_PARAMETER_BYTES = 32764 };

static CUresult check_shape(CUfunction function, Index3 blocks, Index3 threads) {
  const EmulatedKernel *kernel = function->kernel;
  const uint64_t count = (uint64_t)threads.x * threads.y * threads.z;
  REQUIRE(count && count <= MAX_BLOCK_THREADS && (int)count <= kernel->max_threads &&
              threads.z <= MAX_BLOCK_DEPTH,
          "kernel %s, bounded to %d threads, is launched with (%u, %u, %u)", kernel->name,
          kernel->max_threads, threads.x, threads.y, threads.z);
  REQUIRE(blocks.x && blocks.y && blocks.z && blocks.x <= INT32_MAX && blocks.y <= MAX_GRID_SIDE &&
              blocks.z <= MAX_GRID_SIDE,
          "kernel %s: a grid of (%u, %u, %u) is beyond the card's limits", kernel->name, blocks.x, blocks.y,
          blocks.z);
  const int largest_cluster = card_sm() < 90 ? 1 : function->large_clusters ? 16 : 8;
  REQUIRE(kernel->cluster <= largest_cluster && blocks.x % kernel->cluster == 0,
          "kernel %s: %u blocks cannot run as clusters of %d", kernel->name, blocks.x, kernel->cluster);
  return CUDA_SUCCESS;
}

CUresult kernel_work(Work *work, CUfunction function, Index3 blocks, Index3 threads, unsigned shared_bytes,
                     void **parameters) {
  PASS_ON(handle_check_local(function, MODULE));
  PASS_ON(check_shape(function, blocks, threads));
  const EmulatedKernel *kernel = function->kernel;
  REQUIRE(shared_bytes <= (unsigned)function->max_shared_bytes,
          "kernel %s is launched with %u bytes of shared memory, but may have %d", kernel->name, shared_bytes,
          function->max_shared_bytes);
  REQUIRE(parameters && kernel->parameter_bytes <= MAX_PARAMETER_BYTES,
          "kernel %s: its parameters are missing or too large", kernel->name);
  for (size_t at = 0; at + sizeof(void *) <= (size_t)kernel->parameter_bytes; at += sizeof(void *)) {
    void *word;
    memcpy(&word, (char *)parameters[0] + at, sizeof word);
    const int owner = device_of(word);
    REQUIRE(owner < 0 || owner == current_device(), "kernel %s runs on device %d with memory of device %d",
            kernel->name, current_device(), owner);
  }
  const Work borrowed = {WORK_KERNEL, .grid = {kernel, blocks, threads, shared_bytes}, .data = parameters[0],
                         .data_bytes = kernel->parameter_bytes};
  *work = work_copy(&borrowed);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  CALL(IN_CONTEXT);
  REQUIRE(!extra, "extra launch arguments are not emulated");
  bool overlaps = false;
  for (const CUlaunchAttribute *at = config->attrs; at != config->attrs + config->numAttrs; at++) {
    REQUIRE(at->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            "launch attribute %d is not emulated", at->id);
    overlaps = at->value.programmaticStreamSerializationAllowed;
  }
  Work work = {0};
  PASS_ON(kernel_work(&work, function, (Index3){config->gridDimX, config->gridDimY, config->gridDimZ},
                      (Index3){config->blockDimX, config->blockDimY, config->blockDimZ},
                      config->sharedMemBytes, parameters));
  work.grid.overlaps = overlaps && card_sm() >= 90;
  return submit(config->hStream, work);
}
