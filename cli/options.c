/* Tables of options, parsed by getopt_long and shown by --help. */
#include "cli.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static Words given;

bool option_given(const char *name) { return words_contain(given, name); }

OptionGroup option_group(const char *title, const Option *options, int count) {
  return (OptionGroup){title, memcpy(NEW(Option, count), options, sizeof(Option) * (size_t)count), count};
}

void bad_value(const Option *option, const char *text, const char *expected) {
  wrong_call("--%s takes %s, not '%s'", option->name, expected, text);
}

void take_flag(const Option *option, const char *text) {
  (void)text;
  *(bool *)option->target = true;
}

void take_text(const Option *option, const char *text) { *(const char **)option->target = text; }

void take_word(const Option *option, const char *text) { words_add(option->target, text); }

void take_count(const Option *option, const char *text) {
  char *end;
  long count = strtol(text, &end, 10);
  if (*end || count < 1 || count > INT_MAX) bad_value(option, text, "a whole number from 1 up");
  *(int *)option->target = (int)count;
}

void take_number(const Option *option, const char *text) {
  char *end;
  double number = strtod(text, &end);
  if (end == text || *end || !isfinite(number) || number < 0) bad_value(option, text, "a number from 0 up");
  *(double *)option->target = number;
}

void take_choice(const Option *option, const char *text) {
  Words choices = split(option->value, "|");
  int index = 0;
  while (index < choices.count && strcmp(text, choices.items[index]) != 0) index++;
  if (index == choices.count) bad_value(option, text, option->value);
  *(int *)option->target = index;
}

static void print_group(const OptionGroup *group) {
  enum { COLUMN = 30 };
  if (group->title) printf("\n%s:\n", group->title);
  for (const Option *option = group->options; option < group->options + group->count; option++) {
    if (!option->help) continue;
    int width = printf("  %s--%s%s%s", option->letter ? format_text("-%c, ", option->letter) : "",
                       option->name, option->value ? " " : "", option->value ? option->value : "");
    if (width > COLUMN - 2) {
      putchar('\n');
      width = 0;
    }
    printf("%*s%s\n", COLUMN - width, "", option->help);
  }
}

static void print_help(const OptionGroup *groups, int group_count) {
  printf("Usage: kiln %s %s\n\n%s.\n", current_command->name, current_command->usage,
         current_command->summary);
  if (current_command->details) printf("%s\n", current_command->details);
  for (int i = 0; i < group_count; i++) print_group(&groups[i]);
}

static void take_options(int argc, char **argv, const OptionGroup *groups, int group_count, Words *operands) {
  enum { OPERAND = 1, FIRST_ROW = 256 };
  int count = 0;
  for (int g = 0; g < group_count; g++) count += groups[g].count;
  Option *rows = NEW(Option, count);
  struct option *names = NEW(struct option, count + 1);
  const char *letters = "-:"; /* operands come in order; a missing value gives ':' */
  for (int g = 0, row = 0; g < group_count; g++)
    for (int i = 0; i < groups[g].count; i++, row++) {
      Option option = rows[row] = groups[g].options[i];
      names[row] = (struct option){option.name, option.value != NULL, NULL, FIRST_ROW + row};
      if (option.letter) letters = format_text("%s%c%s", letters, option.letter, option.value ? ":" : "");
    }

  for (int at = 1, found; (found = getopt_long(argc, argv, letters, names, NULL)) != -1; at = optind) {
    if (found == ':') wrong_call("%s needs a value", argv[at]);
    if (found == '?' && optopt >= FIRST_ROW) wrong_call("--%s takes no value", rows[optopt - FIRST_ROW].name);
    if (found == '?') wrong_call("there is no option %s", argv[at]);
    if (found == OPERAND) words_add(operands, optarg);
    for (int row = 0; row < count; row++)
      if (found == FIRST_ROW + row || found == rows[row].letter) {
        words_add(&given, rows[row].name);
        rows[row].take(&rows[row], optarg);
      }
  }
  while (optind < argc) words_add(operands, argv[optind++]);
}

Words parse_command_line(int argc, char **argv, const OptionGroup *groups, int group_count, int least,
                         int most) {
  bool help = false, verbose = false, quiet = false;
  OptionGroup *all = NEW(OptionGroup, group_count + 1);
  for (int i = 0; i < group_count; i++) all[i] = groups[i];
  all[group_count] = OPTIONS("General options", {"verbose", NULL, "log every step", take_flag, &verbose, 'v'},
                             {"quiet", NULL, "log only warnings and errors", take_flag, &quiet, 'q'},
                             {"help", NULL, "show this text", take_flag, &help, 'h'});
  Words operands = {0};
  take_options(argc, argv, all, group_count + 1, &operands);
  if (help) {
    print_help(all, group_count + 1);
    exit(EXIT_SUCCESS);
  }
  log_level = verbose ? KILN_LOG_DEBUG : quiet ? KILN_LOG_WARNING : KILN_LOG_INFO;
  if (operands.count < least) wrong_call("usage: kiln %s %s", current_command->name, current_command->usage);
  if (operands.items && operands.count > most)
    wrong_call("'%s' is one argument too many", operands.items[most]);
  return operands;
}

size_t parse_size(const Option *option, const char *text, double unit) {
  static const char PREFIXES[] = "BKMGT";
  char *end;
  double count = strtod(text, &end);
  const char *prefix = end > text && *end ? strchr(PREFIXES, toupper((unsigned char)*end)) : NULL;
  if (prefix) {
    unit = pow(1024, (double)(prefix - PREFIXES));
    end += strlen(end) * (!end[1] || !strcasecmp(end + 1, "B") || !strcasecmp(end + 1, "iB"));
  }
  if (end == text || *end || !(count >= 0 && count * unit < 0x1p62))
    bad_value(option, text, "a size such as 512M or 1G");
  return (size_t)(count * unit);
}
