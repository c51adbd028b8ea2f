/* Device strings. */
#pragma once

/* The ordinal of the GPU that `device` names, or CPU_DEVICE. NULL names the first GPU; where there is none,
 * it names the CPU, with a warning. */
enum { CPU_DEVICE = -1 };
int device_parse(const char *device);
