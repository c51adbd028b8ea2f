/* The families for Hopper's tensor cores, and what their estimates share. */
#pragma once

#include "tactics/family.h"

#include <math.h>

extern const Family hopper_product, hopper_stem, hopper_chain, hopper_patch;

/* Shared memory that each of `resident` blocks on a multiprocessor can have; the driver keeps 1 KiB of each.
 */
static inline int shared_budget(const DeviceInfo *device, int resident) {
  return (device->shared_per_multiprocessor / resident - 1024) / 128 * 128;
}

/* Measured on an H100, in seconds and bytes a second. */
#define STEP_LATENCY 1.9e-6 /* from one kernel's end to that of a dependent one that does next to nothing */
#define MULTIPROCESSOR_INTAKE 1e11 /* from L2 into one multiprocessor */
#define L2_OVER_MEMORY 2.2         /* all of L2's bandwidth, in memory bandwidths */

/* Tensors that are small beside the L2 cache mostly stay in it. */
static inline double memory_seconds(const Site *site, int unit_count) {
  const double bytes = (double)dim_optimum(site_work(site, unit_count).bytes);
  return bytes / site->device->bytes_per_second * (bytes > (double)site->device->l2_bytes / 2 ? 1 : 0.5);
}

/* Three kinds of work side by side hide one another, but not quite. */
static inline double overlapped(double a, double b, double c) {
  return 0.9 * fmax(a, fmax(b, c)) + 0.1 * (a + b + c);
}
