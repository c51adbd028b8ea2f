/* The kiln program: finds the command and runs it. */
#include "cli.h"

#include <stdlib.h>
#include <string.h>

extern const Command build_command, run_command, bench_command, inspect_command, verify_command,
    classify_command, upscale_command, trtexec_command;

static const Command *const commands[] = {
    &build_command,  &run_command,      &bench_command,   &inspect_command,
    &verify_command, &classify_command, &upscale_command, &trtexec_command,
};

const Command *current_command;

static void print_commands(FILE *stream) {
  fputs("TensorKiln turns an ONNX model into an engine tuned for an NVIDIA GPU, and runs it.\n\n"
        "Usage: kiln COMMAND [ARGUMENTS]\n\n",
        stream);
  for (int i = 0; i < COUNT_OF(commands); i++)
    fprintf(stream, "  %-10s%s\n", commands[i]->name, commands[i]->summary);
  fputs("\n`kiln COMMAND --help` lists a command's options; `kiln --version` prints the version.\n", stream);
}

typedef struct Call {
  int argc, status;
  char **argv;
} Call;

static void dispatch(void *argument) {
  Call *call = argument;
  const char *name = call->argv[0];
  if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
    print_commands(stdout);
  } else if (!strcmp(name, "--version")) {
    puts("kiln " KILN_VERSION);
  } else {
    for (int i = 0; i < COUNT_OF(commands); i++)
      if (!strcmp(name, commands[i]->name)) current_command = commands[i];
    if (!current_command) wrong_call("there is no command '%s'", name);
    call->status = current_command->run(call->argc, call->argv);
  }
  if (fflush(stdout) || ferror(stdout)) die("cannot write to standard output: %m");
}

int main(int argc, char **argv) {
  bool is_trtexec = argc > 0 && !strcmp(basename(argv[0]), "kiln-trtexec");
  if (is_trtexec) argv[0] = "trtexec";
  Call call = {.argc = argc - !is_trtexec, .argv = argv + !is_trtexec};
  if (call.argc < 1) {
    print_commands(stderr);
    return EXIT_WRONG_CALL;
  }
  setvbuf(stderr, NULL, _IOLBF, 0);
  kiln_set_log_callback(log_from_library, NULL);
  const char *failure = try_task(dispatch, &call);
  if (!failure) return call.status;
  say(KILN_LOG_ERROR, "%s", failure);
  return EXIT_FAILURE;
}
