/* Time an exported function. The suite `callers` defines CALL, and passes the seconds to run for, the size of the
 * result, and a file for each argument. It prints the best time and the rise in resident memory. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "bindings.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static long status_bytes(const char *format) {
  char line[256];
  long kib = 0;
  FILE *file = fopen("/proc/self/status", "r");
  while (file && fgets(line, sizeof line, file)) sscanf(line, format, &kib);
  if (file) fclose(file);
  return kib * 1024;
}

static void *contents(const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) exit(2);
  size_t size = ftell(file);
  void *data = malloc(size);
  rewind(file);
  if (fread(data, 1, size, file) != size || fclose(file)) exit(2);
  return data;
}

int main(int count, char **words) {
  double seconds = atof(words[1]), best = 1e300;
  size_t result_bytes = atol(words[2]);
  void *inputs[8] = {0}, *result = memset(malloc(result_bytes), 1, result_bytes);
  for (int n = 3; n < count; n++) inputs[n - 3] = contents(words[n]);
  tw_context context = {0};

  long before = status_bytes("VmRSS: %ld");
  double start = now();
  for (int calls = 0; calls < 2 || now() - start < seconds; calls++) {
    double began = now();
    if (CALL) return fputs(context.message, stderr), 1;
    double took = now() - began;
    if (took < best) best = took;
  }
  printf("%.9f %ld\n", best, status_bytes("VmHWM: %ld") - before);
  FILE *file = fopen("result.bin", "wb");
  return !file || fwrite(result, 1, result_bytes, file) != result_bytes || fclose(file);
}
