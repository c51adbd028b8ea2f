/* JSON in from the library and out to the user. */
#include "cli.h"

json_t *json_text(const char *text) {
  json_t *string = json_string(text);
  return string ? string : json_string(safe(text));
}

static void release_json(void *value) { json_decref(value); }

json_t *json_from_library(char *text) {
  json_error_t error;
  json_t *value = json_loads(defer(kiln_free, text), 0, &error);
  if (!value) die("internal error: the library's JSON is broken: %s", error.text);
  return defer(release_json, value);
}

void json_print(json_t *value) {
  /* Escaping all but ASCII keeps a terminal's 8-bit controls out. */
  json_dumpf(value, stdout, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
  putchar('\n');
  json_decref(value);
}
