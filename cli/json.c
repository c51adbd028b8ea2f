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

const char *member_text(const json_t *object, const char *key) {
  const char *text = json_string_value(json_object_get(object, key));
  return text ? safe(text) : "";
}

double member_number(const json_t *object, const char *key) {
  return json_number_value(json_object_get(object, key));
}

Words json_words(const json_t *strings) {
  Words words = {0};
  for (size_t i = 0; i < json_array_size(strings); i++)
    words_add(&words, json_string_value(json_array_get(strings, i)));
  return words;
}
