/* Asynchronous copies. A load poisons its destination when issued and lands only when nothing else can run.
 * A store takes effect at the wait that covers it, and its source must not have changed by then. */
#include "threads.h"

struct Copy {
  Copy *next;
  Thread *issuer;
  unsigned shared, barrier, bytes, swizzle;
  unsigned group;
  bool inputs_ready;
  TensorMap map; /* a store's */
  int at[5];
  char data[]; /* unswizzled */
};

static Copy *new_copy(unsigned shared, unsigned barrier, unsigned bytes, unsigned swizzle) {
  Copy *copy = cluster_allocate(sizeof *copy + bytes);
  *copy = (Copy){NULL, current, shared, barrier, bytes, swizzle, .inputs_ready = current->inputs_ready};
  cluster.copied_bytes += bytes;
  return copy;
}

static unsigned chunk_address(const Copy *copy, unsigned offset) {
  return swizzled(copy->shared + offset, copy->swizzle);
}

/* ---- Loads ---- */

/* Returns where the caller puts the data. */
static char *issue_load(unsigned shared, unsigned barrier, unsigned bytes, unsigned swizzle,
                        unsigned alignment) {
  memset(cluster_memory(shared, bytes, alignment), POISON, bytes);
  if (block_of(shared) != block_of(barrier))
    fault("a copy's mbarrier must be in the block that it writes to");
  barrier_at(barrier);
  record_shared_write(NULL, shared, bytes);
  Copy *copy = new_copy(shared, barrier, bytes, swizzle);
  *(cluster.oldest_load ? &cluster.newest_load->next : &cluster.oldest_load) = copy;
  cluster.newest_load = copy;
  return copy->data;
}

bool land_awaited_load(void) {
  Copy *before = NULL, *copy = cluster.oldest_load;
  for (; copy && !barrier_at(copy->barrier)->waiting.first; copy = copy->next) before = copy;
  if (!copy) return false;
  *(before ? &before->next : &cluster.oldest_load) = copy->next;
  if (!copy->next) cluster.newest_load = before;
  for (unsigned offset = 0; offset < copy->bytes; offset += CHUNK)
    memcpy(shared_window + chunk_address(copy, offset), copy->data + offset, CHUNK);
  barrier_count_bytes(barrier_at(copy->barrier), (int)copy->bytes, copy->inputs_ready);
  cluster_free(copy);
  return true;
}

void check_no_copy_outlives(const Block *block) {
  for (const Copy *copy = cluster.oldest_load; copy; copy = copy->next)
    if (block_of(copy->shared) == block)
      fault("the block exits while thread %d's copy to shared byte %u is in flight (mbarrier at shared byte "
            "%u)",
            copy->issuer->number, shared_offset(copy->shared) - SHARED_START,
            shared_offset(copy->barrier) - SHARED_START);
}

void emulator_cluster_store(unsigned remote, unsigned barrier, const void *data, unsigned bytes) {
  memcpy(issue_load(remote, barrier, bytes, 0, bytes), data, bytes);
}

void emulator_prefetch_bytes(const void *from, unsigned bytes) {
  if ((uintptr_t)from % CHUNK || bytes % CHUNK)
    fault("misaligned bulk copy or prefetch of %u bytes, at %s", bytes, describe_address(from));
}

void emulator_load_bytes(unsigned to, const void *from, unsigned barrier, unsigned bytes) {
  emulator_prefetch_bytes(from, bytes);
  check_global_read(current, from, bytes);
  memcpy(issue_load(to, barrier, bytes, 0, CHUNK), from, bytes);
}

/* ---- Boxes: rows along axis 0, in the order that shared memory holds them ---- */

enum { BOX_ALIGNMENT = 128 };

void emulator_prefetch_map(const void *map) {
  if ((uintptr_t)map % 64 || ((const TensorMap *)map)->magic != TENSOR_MAP_MAGIC)
    fault("uses a tensor map that the driver did not encode, or that is misaligned");
}

static unsigned row_bytes(const TensorMap *map) { return map->box[0] * map->strides[0]; }

static unsigned row_count(const TensorMap *map) {
  if (map->im2col) return map->box[1];
  unsigned rows = 1;
  for (int axis = 1; axis < map->rank; axis++)
    rows *= (map->box[axis] + map->steps[axis] - 1) / map->steps[axis];
  return rows;
}

/* In im2col mode, the last place along a spatial axis at which a window may start. */
static int64_t last_window(const TensorMap *map, int axis) {
  return (int64_t)map->last[axis] + map->upper[axis - 1];
}

static void next_row(const TensorMap *map, const int *start, int *at) {
  for (int axis = 1; axis < map->rank; axis++) {
    at[axis] += map->steps[axis];
    if (!map->im2col) {
      if (at[axis] < start[axis] + map->box[axis]) return;
      at[axis] = start[axis];
    } else {
      if (axis == map->rank - 1 || at[axis] <= last_window(map, axis)) return;
      at[axis] = map->lower[axis - 1];
    }
  }
}

/* The part of a row that lies inside the tensor. */
typedef struct Span {
  char *global;
  size_t skipped, bytes;
} Span;

static Span clip_row(const TensorMap *map, const int *at, const int *tap) {
  const int64_t first = at[0] < 0 ? 0 : at[0], size = map->last[0] + 1LL, end = (int64_t)at[0] + map->box[0];
  const int64_t count = (end < size ? end : size) - first;
  if (count <= 0) return (Span){0};
  char *global = map->address + first * map->strides[0];
  for (int axis = 1; axis < map->rank; axis++) {
    const int64_t index = (int64_t)at[axis] + (tap && axis < map->rank - 1 ? tap[axis - 1] : 0);
    if (index < 0 || index > map->last[axis]) return (Span){0};
    global += index * map->strides[axis];
  }
  return (Span){global, (first - at[0]) * map->strides[0], count * map->strides[0]};
}

static const TensorMap *checked_map(const TensorCopy *operands) {
  const TensorMap *map = operands->map;
  emulator_prefetch_map(map);
  if (map->rank != operands->rank || map->im2col != operands->im2col)
    fault("a tensor copy of rank %d uses %s map of rank %d", operands->rank,
          map->im2col ? "an im2col" : "a tiled", map->rank);
  if (operands->at[0] * map->strides[0] % CHUNK)
    fault("a tensor copy is misaligned: it starts at element %d of axis 0", operands->at[0]);
  if (map->swizzle && row_bytes(map) != map->swizzle)
    fault("rows of %u bytes under a swizzle of %d are not emulated", row_bytes(map), map->swizzle);
  for (int axis = 1; map->im2col && axis < map->rank - 1; axis++)
    if (operands->at[axis] < map->lower[axis - 1] || operands->at[axis] > last_window(map, axis))
      fault("an im2col load starts at %d on axis %d, outside its corners", operands->at[axis], axis);
  return map;
}

static void read_box(const TensorMap *map, const TensorCopy *operands, char *data) {
  int at[5];
  memcpy(at, operands->at, sizeof at);
  for (unsigned rows = row_count(map); rows--; data += row_bytes(map), next_row(map, operands->at, at)) {
    const Span span = clip_row(map, at, map->im2col ? operands->tap : NULL);
    if (span.bytes < row_bytes(map)) memset(data, map->fill, row_bytes(map));
    if (!span.bytes) continue;
    if (map->rank == 2)
      check_matrix_read(current, span.global, span.global - at[1] * map->strides[1], span.bytes);
    else
      check_global_read(current, span.global, span.bytes);
    memcpy(data + span.skipped, span.global, span.bytes);
    for (uint32_t *word = (uint32_t *)data; map->tf32 && (char *)word < data + row_bytes(map); word++)
      if ((*word & 0x7fffffff) < 0x7f800000) *word = (*word + 0xfff + (*word >> 13 & 1)) & 0xffffe000;
  }
}

void emulator_load_tensor(const TensorCopy *operands) {
  const TensorMap *map = checked_map(operands);
  const unsigned bytes = row_count(map) * row_bytes(map);
  read_box(map, operands,
           issue_load(operands->shared, operands->barrier, bytes, map->swizzle, BOX_ALIGNMENT));
}

/* ---- Stores ---- */

/* Calls `visit` for each row that is not clipped away, with its offset in the box. */
static void each_stored_row(Copy *copy, void (*visit)(Copy *, unsigned, Span)) {
  int at[5];
  memcpy(at, copy->at, sizeof at);
  for (unsigned offset = 0; offset < copy->bytes; offset += row_bytes(&copy->map)) {
    Span span = clip_row(&copy->map, at, NULL);
    span.bytes =
        (span.bytes + CHUNK - 1) / CHUNK * CHUNK; /* the card writes whole chunks, past a row's end */
    if (span.bytes) visit(copy, offset, span);
    next_row(&copy->map, copy->at, at);
  }
}

static void take_row(Copy *copy, unsigned row, Span span) {
  for (unsigned offset = row; offset < row + span.bytes; offset += CHUNK) {
    const unsigned address = chunk_address(copy, offset);
    const Thread *writer = unfenced_writer(address);
    if (writer)
      fault("a tensor store reads shared byte %u, which thread %d wrote with no async_fence() after it",
            shared_offset(address) - SHARED_START, writer->number);
    memcpy(copy->data + offset, shared_window + address, CHUNK);
  }
  record_global_write(current, span.global, span.bytes);
  memset(span.global, POISON, span.bytes);
}

static void land_row(Copy *copy, unsigned row, Span span) {
  for (unsigned offset = row; offset < row + span.bytes; offset += CHUNK)
    if (memcmp(copy->data + offset, shared_window + chunk_address(copy, offset), CHUNK) != 0)
      fault("shared byte %u changed while a tensor store was reading it",
            shared_offset(chunk_address(copy, offset)) - SHARED_START);
  memcpy(span.global, copy->data + row, span.bytes);
}

void emulator_store_tensor(const TensorCopy *operands) {
  const TensorMap *map = checked_map(operands);
  for (int axis = 0; axis < map->rank; axis++)
    if (operands->at[axis] < 0) fault("a tensor store starts at %d on axis %d", operands->at[axis], axis);
  const unsigned bytes = row_count(map) * row_bytes(map);
  block_memory(operands->shared, bytes, BOX_ALIGNMENT);
  Copy *copy = new_copy(operands->shared, 0, bytes, map->swizzle), **end = &current->stores;
  copy->group = current->store_groups;
  copy->map = *map;
  memcpy(copy->at, operands->at, sizeof copy->at);
  each_stored_row(copy, take_row);
  while (*end) end = &(*end)->next;
  *end = copy;
}

void emulator_store_commit(void) { current->store_groups++; }

void emulator_store_wait(int pending) {
  for (Copy *copy; (copy = current->stores) && copy->group + pending < current->store_groups;) {
    each_stored_row(copy, land_row);
    current->stores = copy->next;
    cluster_free(copy);
  }
}
