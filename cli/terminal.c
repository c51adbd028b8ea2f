/* Logs, progress and text that is safe to show. */
#include "cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

kiln_severity log_level = KILN_LOG_INFO;

/* The length of the printable UTF-8 character at `text`, or 0. */
static int printable_length(const unsigned char *text) {
  if (text[0] < 0x80) return text[0] >= ' ' && text[0] != 0x7f;
  int length = text[0] >= 0xf8 ? 0 : text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : text[0] >= 0xc0 ? 2 : 0;
  uint32_t code = text[0] & (0x7fU >> length);
  for (int i = 1; i < length; i++) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  static const uint32_t lowest[] = {0, 0, 0xa0, 0x800, 0x10000};
  bool surrogate = code >= 0xd800 && code < 0xe000;
  bool reorders_text = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return code < lowest[length] || code > 0x10ffff || surrogate || reorders_text ? 0 : length;
}

/* Where `newline` is given it stands for a line break, which is otherwise spelled out too. */
static void write_safely(FILE *stream, const char *text, const char *newline) {
  for (const unsigned char *at = (const unsigned char *)text; *at;) {
    int length = printable_length(at);
    if (length)
      fwrite(at, 1, (size_t)length, stream);
    else if (*at == '\n' && newline)
      fputs(newline, stream);
    else
      fprintf(stream, "\\x%02x", *at);
    at += length ? length : 1;
  }
}

const char *safe(const char *text) {
  char *result;
  size_t size;
  FILE *stream = open_memstream(&result, &size);
  if (!stream) die("out of memory");
  write_safely(stream, text, NULL);
  fclose(stream);
  return defer(free, result);
}

/* Guarded by the lock of standard error. */
static bool progress_showing;

static void erase_progress(void) {
  if (progress_showing) fputs("\r\033[K", stderr);
  progress_showing = false;
}

void log_from_library(void *user, kiln_severity severity, const char *message) {
  (void)user;
  static const char *const labels[] = {"", "", "warning: ", "error: "};
  if (severity < log_level) return;
  flockfile(stderr);
  erase_progress();
  fprintf(stderr, "kiln: %s", labels[severity]);
  write_safely(stderr, message, "\n  ");
  fputc('\n', stderr);
  fflush(stderr);
  funlockfile(stderr);
}

void say(kiln_severity severity, const char *format, ...) {
  char *message;
  va_list arguments;
  va_start(arguments, format);
  if (vasprintf(&message, format, arguments) < 0) abort();
  va_end(arguments);
  log_from_library(NULL, severity, message);
  free(message);
}

/* A terminal gets one line that is redrawn; a log gets a line for each stage, and one every few seconds. */
bool show_progress(void *user, const char *stage, int done, int total) {
  (void)user;
  static char last_stage[64];
  static double last_time;
  bool terminal = isatty(STDERR_FILENO), finished = done >= total;
  bool new_stage = strncmp(stage, last_stage, sizeof last_stage - 1) != 0;
  bool due = new_stage || seconds_now() - last_time > (terminal ? 0.05 : 5) || (terminal && finished);
  if (log_level > KILN_LOG_INFO || !due) return true;
  snprintf(last_stage, sizeof last_stage, "%s", stage);
  last_time = seconds_now();

  flockfile(stderr);
  erase_progress();
  if (!terminal || !finished) {
    fprintf(stderr, "kiln: %s", stage);
    if (total > 1) fprintf(stderr, " %d/%d", done, total);
    if (!terminal) fputc('\n', stderr);
    progress_showing = terminal;
  }
  fflush(stderr);
  funlockfile(stderr);
  return true;
}

const char *shape_text(int rank, const int64_t *dims) {
  const char *text = rank ? format_text("%" PRId64, dims[0]) : "scalar";
  for (int i = 1; i < rank; i++) text = format_text("%sx%" PRId64, text, dims[i]);
  return text;
}

const char *bytes_text(double bytes) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  int unit = 0;
  for (; bytes >= 1024 && unit < COUNT_OF(units) - 1; unit++) bytes /= 1024;
  return format_text("%.*f %s", unit > 0, bytes, units[unit]);
}

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
