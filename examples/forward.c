/* Causal attention from C, with each back end's verdict on the call. */
#include <regard/regard.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 4, DIM = 2 };

/* One batch entry and one head, in the default layout: [batch, sequence, heads, dim]. */
static regard_tensor tokens(void* data) {
  return (regard_tensor){data, REGARD_FLOAT32, 4, {1, TOKENS, 1, DIM}, {0, DIM, 0, 1}};
}

static void print_verdicts(const regard_problem* problem, const regard_outputs* outputs) {
  for (int32_t backend = 0; backend < regard_backend_count(); ++backend) {
    regard_verdict verdict = {.struct_size = sizeof verdict};
    if (regard_explain(problem, outputs, NULL, backend, &verdict) != REGARD_OK) return;
    printf("%s: %s\n", verdict.backend, verdict.state == REGARD_CHOSEN ? "chosen" : verdict.reason);
  }
}

static regard_status run_on_cpu(const regard_problem* problem, const regard_outputs* outputs) {
  regard_plan plan = {.struct_size = sizeof plan};
  regard_status status = regard_get_plan(problem, outputs, NULL, &plan);
  if (status != REGARD_OK) return status;

  const regard_execution execution = {.struct_size = sizeof execution,
                                      .workspace = malloc(plan.workspace_bytes),
                                      .workspace_bytes = plan.workspace_bytes};
  status = regard_forward(problem, outputs, &execution);
  free(execution.workspace);
  return status;
}

int main(void) {
  /* All scores are equal, so each query gets the mean of the values up to its own. */
  float q[TOKENS][DIM] = {{0}};
  float k[TOKENS][DIM] = {{0}};
  float v[TOKENS][DIM] = {{1, 10}, {3, 20}, {5, 30}, {7, 40}};
  float out[TOKENS][DIM];

  const regard_problem problem = {
      .struct_size = sizeof problem, .q = tokens(q), .k = tokens(k), .v = tokens(v), .causal = true};
  const regard_outputs outputs = {.struct_size = sizeof outputs, .out = tokens(out)};

  print_verdicts(&problem, &outputs);
  if (run_on_cpu(&problem, &outputs) != REGARD_OK) {
    fprintf(stderr, "%s\n", regard_last_error());
    return EXIT_FAILURE;
  }
  for (int i = 0; i < TOKENS; ++i) printf("out[%d] = %g %g\n", i, out[i][0], out[i][1]);
  return EXIT_SUCCESS;
}
