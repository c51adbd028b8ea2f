/* Device and pinned memory. Allocations start poisoned and lie far apart, and addresses are slow to recur. */
#include "driver.h"

#include <stdio.h>
#include <sys/mman.h>

enum { GAP = 1 << 20, PAGE = 4096, ALIGNMENT = 256, HOST = -1 };

typedef struct Allocation {
  struct Allocation *next; /* by address */
  char *start;
  size_t bytes;
  int device;
} Allocation;

static Allocation *allocations;
static long count;

long allocation_count(void) { return count; }

static const Allocation *nearest(const void *at) {
  for (const Allocation *allocation = allocations; allocation; allocation = allocation->next)
    if ((uintptr_t)at - (uintptr_t)allocation->start + GAP / 2 < allocation->bytes + GAP) return allocation;
  return NULL;
}

int device_of(const void *at) {
  const Allocation *allocation = is_global(at) ? nearest(at) : NULL;
  return allocation ? allocation->device : HOST;
}

const char *describe_address(const void *at) {
  static char text[128];
  const Allocation *allocation = nearest(at);
  if (!allocation)
    snprintf(text, sizeof text, "%p, which is in no allocation", at);
  else
    snprintf(text, sizeof text, "byte %td of an allocation of %zu", (const char *)at - allocation->start,
             allocation->bytes);
  return text;
}

static size_t capacity(void) { return setting("MEMORY_BYTES", 8L << 30); }

static size_t unused_bytes(int device) {
  size_t used = 0;
  for (const Allocation *allocation = allocations; allocation; allocation = allocation->next)
    used += allocation->device == device ? allocation->bytes : 0;
  return used < capacity() ? capacity() - used : 0;
}

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }
static size_t footprint(size_t bytes) { return whole_pages(ALIGNMENT + bytes) + GAP; }

static CUresult allocate(void **memory, size_t bytes, int device) {
  static size_t cursor = GAP;
  REQUIRE(bytes, "an allocation of 0 bytes");
  if (bytes > unused_bytes(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (cursor > GLOBAL_BYTES / 2) cursor = GAP;
  Allocation **link = &allocations;
  for (; *link && (*link)->start < global_memory + cursor + footprint(bytes); link = &(*link)->next) {
    const size_t end = (*link)->start - ALIGNMENT - global_memory + footprint((*link)->bytes);
    if (end > cursor) cursor = end;
  }
  if (cursor + footprint(bytes) > GLOBAL_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  Allocation *allocation = malloc(sizeof *allocation);
  /* No better aligned than the driver promises. */
  *allocation = (Allocation){*link, global_memory + cursor + ALIGNMENT, bytes, device};
  *link = allocation;
  cursor += footprint(bytes);
  count++;
  memset(allocation->start, POISON, bytes);
  memset(byte_states(allocation->start), device == HOST ? PINNED : UNWRITTEN, bytes);
  *memory = allocation->start;
  return CUDA_SUCCESS;
}

static CUresult release(void *memory, bool pinned) {
  finish_all_streams();
  Allocation **link = &allocations;
  while (*link && (*link)->start != memory) link = &(*link)->next;
  Allocation *allocation = *link;
  REQUIRE(allocation && (allocation->device == HOST) == pinned, "frees %s", describe_address(memory));
  char *page = allocation->start - ALIGNMENT;
  madvise(page, whole_pages(ALIGNMENT + allocation->bytes), MADV_DONTNEED);
  madvise(byte_states(page), whole_pages(ALIGNMENT + allocation->bytes), MADV_DONTNEED);
  *link = allocation->next;
  free(allocation);
  count--;
  return CUDA_SUCCESS;
}

static void *pointer(CUdeviceptr address) { return (void *)address; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  CALL(IN_CONTEXT);
  void *memory = NULL;
  PASS_ON(allocate(&memory, bytes, current_device()));
  *address = (CUdeviceptr)memory;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  CALL(IN_CONTEXT);
  (void)flags;
  return allocate(memory, bytes, HOST);
}

CUresult cuMemFree(CUdeviceptr address) {
  CALL(RELEASING);
  return release(pointer(address), false);
}

CUresult cuMemFreeHost(void *memory) {
  CALL(RELEASING);
  return release(memory, true);
}

CUresult cuMemGetInfo(size_t *unused, size_t *total) {
  CALL(IN_CONTEXT);
  *unused = unused_bytes(current_device());
  *total = capacity();
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned queries, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr address) {
  CALL(ANY_TIME);
  const void *at = pointer(address);
  const bool known = is_global(at) && *byte_states(at) != UNALLOCATED;
  const int device = known ? device_of(at) : HOST;
  for (unsigned i = 0; i < queries; i++) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *(unsigned *)data[i] = !known ? 0 : device == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    } else {
      REQUIRE(attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, "pointer attribute %d is not emulated",
              attributes[i]);
      *(int *)data[i] = !known ? CU_DEVICE_INVALID : device == HOST ? 0 : device;
    }
  }
  return CUDA_SUCCESS;
}

/* ---- Copies ---- */

static CUresult check_range(const void *at, size_t bytes) {
  REQUIRE(at, "a copy or fill at a null pointer");
  REQUIRE(!is_global(at) || (bytes < capacity() && !memchr(byte_states(at), UNALLOCATED, bytes)),
          "a copy or fill of %zu bytes is out of bounds, at %s", bytes, describe_address(at));
  return CUDA_SUCCESS;
}

static bool on_device(const void *at) { return is_global(at) && *byte_states(at) != PINNED; }

void copy_now(void *to, const void *from, size_t bytes) {
  memmove(to, from, bytes);
  if (!on_device(to)) return;
  if (on_device(from))
    memmove(byte_states(to), byte_states(from), bytes);
  else
    memset(byte_states(to), COPIED, bytes);
}

/* As in the driver, a copy from pageable memory is staged at once and a copy to it waits. */
CUresult cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream stream) {
  CALL(IN_CONTEXT);
  if (!bytes) return CUDA_SUCCESS;
  Work work = {WORK_COPY, .to = pointer(destination), .from = pointer(source), .bytes = bytes};
  PASS_ON(check_range(work.to, bytes));
  PASS_ON(check_range(work.from, bytes));
  if (!is_global(work.from)) {
    work.data = memcpy(malloc(bytes), work.from, bytes);
    work.data_bytes = bytes;
    work.from = NULL;
  }
  PASS_ON(submit(stream, work));
  return is_global(work.to) ? CUDA_SUCCESS : stream_finish(stream);
}

CUresult cuMemsetD8Async(CUdeviceptr destination, unsigned char value, size_t bytes, CUstream stream) {
  CALL(IN_CONTEXT);
  if (!bytes) return CUDA_SUCCESS;
  void *to = pointer(destination);
  REQUIRE(is_global(to), "a fill at %s", describe_address(to));
  PASS_ON(check_range(to, bytes));
  return submit(stream, (Work){WORK_FILL, .to = to, .bytes = bytes, .data = memset(malloc(1), value, 1),
                               .data_bytes = 1});
}
