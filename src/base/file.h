/* Whole files in and out. Failures name the path and the system's reason. */
#pragma once

#include "base/arena.h"

/* The content, read-only, for as long as the arena lives. Regular files are mapped, so it must not be kept
 * past the call that was given the path: another program may rewrite the file. */
Bytes file_map(Arena *arena, const char *path);

/* The content, copied into the arena. */
Bytes file_read(Arena *arena, const char *path);

/* Writes the parts in order. The file appears whole, by rename, or not at all. */
void file_write(const char *path, const Bytes *parts, int part_count);

/* As mkdir -p. */
void folder_create(const char *path);
