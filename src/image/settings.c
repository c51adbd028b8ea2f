#include "image/settings.h"

#include "base/arena.h"
#include "base/integer.h"

#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A part of the text. */
typedef struct Word {
  const char *chars;
  size_t length;
} Word;

typedef struct Preset {
  float scale, mean[3], std[3];
} Preset;

static const char *const preset_names[] = {"imagenet", "unit", "raw", NULL};
static const Preset presets[] = {{1.0F / 255, {0.485F, 0.456F, 0.406F}, {0.229F, 0.224F, 0.225F}},
                                 {1.0F / 255, {0, 0, 0}, {1, 1, 1}},
                                 {1, {0, 0, 0}, {1, 1, 1}}};

static void apply_preset(kiln_preprocessing *to, int index) {
  to->scale = presets[index].scale;
  memcpy(to->mean, presets[index].mean, sizeof to->mean);
  memcpy(to->std, presets[index].std, sizeof to->std);
}

kiln_preprocessing kiln_preprocessing_defaults(void) {
  kiln_preprocessing defaults = {
      .fit = KILN_FIT_CROP, .filter = KILN_FILTER_ANTIALIAS, .crop_fraction = 0.875F, .pad_value = 114};
  apply_preset(&defaults, 0);
  return defaults;
}

static bool word_is(Word word, const char *text) {
  return strlen(text) == word.length && memcmp(word.chars, text, word.length) == 0;
}

static _Noreturn void refuse(Word key, Word value, const char *expected) {
  fail(KILN_INVALID_ARGUMENT, "%.*s takes %s, not '%.*s'", (int)key.length, key.chars, expected,
       (int)value.length, value.chars);
}

static int choice(Word key, Word value, const char *const *names, const char *expected) {
  for (int i = 0; names[i]; i++)
    if (word_is(value, names[i])) return i;
  refuse(key, value, expected);
}

/* An engine's text must read the same whatever the program's locale. */
static double read_decimal(const char *text, char **end) {
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
  if (!plain) fail(KILN_OUT_OF_MEMORY, "out of host memory");
  const double number = strtod_l(text, end, plain);
  freelocale(plain);
  return number;
}

/* Fills `count` numbers from as many, or from one. Each may be a fraction, as in 1/255. */
static void read_numbers(Word key, Word value, float *numbers, int count) {
  const char *at = value.chars, *stop = at + value.length;
  const char *expected = count == 1 ? "a number" : "a number, or three with commas between";
  for (int i = 0; i < count; i++) {
    char *end;
    double number = read_decimal(at, &end);
    if (end > at && *end == '/') number /= read_decimal(end + 1, &end);
    numbers[i] = (float)number;
    const bool alone = i == 0 && end == stop, last = i == count - 1;
    if (end == at || !isfinite(numbers[i]) || !(alone || (last ? end == stop : end < stop && *end == ',')))
      refuse(key, value, expected);
    if (alone) {
      for (int rest = 1; rest < count; rest++) numbers[rest] = numbers[0];
      return;
    }
    at = end + 1;
  }
}

static void read_size(Word key, Word value, kiln_preprocessing *to) {
  char *end;
  const long width = strtol(value.chars, &end, 10), height = *end == 'x' ? strtol(end + 1, &end, 10) : width;
  if (end != value.chars + value.length || min_of(width, height) < 1 ||
      max_of(width, height) > KILN_MAX_IMAGE_SIDE)
    refuse(key, value, "a side, or WIDTHxHEIGHT");
  to->width = (int)width;
  to->height = (int)height;
}

static void apply(kiln_preprocessing *to, Word key, Word value) {
  static const char *const fits[] = {"stretch", "crop", "letterbox", NULL};
  static const char *const filters[] = {"nearest", "bilinear", "antialias", "bicubic", NULL};
  static const char *const flags[] = {"0", "1", NULL};
  if (word_is(key, "preset"))
    apply_preset(to, choice(key, value, preset_names, "imagenet, unit or raw"));
  else if (word_is(key, "mean"))
    read_numbers(key, value, to->mean, 3);
  else if (word_is(key, "std"))
    read_numbers(key, value, to->std, 3);
  else if (word_is(key, "scale"))
    read_numbers(key, value, &to->scale, 1);
  else if (word_is(key, "bgr"))
    to->bgr = choice(key, value, flags, "0 or 1");
  else if (word_is(key, "size"))
    read_size(key, value, to);
  else if (word_is(key, "fit"))
    to->fit = (kiln_fit)choice(key, value, fits, "stretch, crop or letterbox");
  else if (word_is(key, "filter"))
    to->filter = (kiln_filter)choice(key, value, filters, "nearest, bilinear, antialias or bicubic");
  else if (word_is(key, "crop-fraction"))
    read_numbers(key, value, &to->crop_fraction, 1);
  else if (word_is(key, "pad-value"))
    read_numbers(key, value, &to->pad_value, 1);
  else
    fail(KILN_INVALID_ARGUMENT, "preprocessing has no setting '%.*s'", (int)key.length, key.chars);
}

/* Applies the line's presets, or all but them. */
static void apply_line(kiln_preprocessing *to, const char *line, bool presets_only) {
  for (line += strspn(line, " \r"); *line && *line != '\n'; line += strspn(line, " \r")) {
    const Word key = {line, strcspn(line, "= \r\n")};
    line += key.length + (line[key.length] == '=');
    const Word value = {line, strcspn(line, " \r\n")};
    line += value.length;
    if (word_is(key, "preset") == presets_only) apply(to, key, value);
  }
}

void preprocessing_parse(const char *text, kiln_preprocessing *preprocessing) {
  static const char label[] = "preprocessing:";
  kiln_preprocessing result = *preprocessing;
  for (const char *line = text; line; line = strchr(line, '\n')) {
    line += *line == '\n';
    if (strncmp(line, label, strlen(label)) != 0) continue;
    apply_line(&result, line + strlen(label), true);
    apply_line(&result, line + strlen(label), false);
  }
  preprocessing_check(&result);
  *preprocessing = result;
}

void preprocessing_check(const kiln_preprocessing *settings) {
  if (!settings) fail(KILN_INVALID_ARGUMENT, "no preprocessing was given");
  if (!isnormal(settings->scale)) fail(KILN_INVALID_ARGUMENT, "scale must be a number other than 0");
  for (int c = 0; c < 3; c++)
    if (!isnormal(settings->std[c]) || !isfinite(settings->mean[c]))
      fail(KILN_INVALID_ARGUMENT, "mean and std must be finite, and std other than 0");
  if ((unsigned)settings->fit > KILN_FIT_LETTERBOX || (unsigned)settings->filter > KILN_FILTER_BICUBIC)
    fail(KILN_INVALID_ARGUMENT, "the preprocessing's fit or filter is unknown");
  if (settings->fit == KILN_FIT_CROP && !(settings->crop_fraction >= 0.01F && settings->crop_fraction <= 1))
    fail(KILN_INVALID_ARGUMENT, "crop-fraction runs from 0.01 to 1");
}
