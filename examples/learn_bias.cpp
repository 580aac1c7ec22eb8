// Forward and backward from C++: gradient descent on a bias, until each token attends to the one before it.
#include <cstdio>
#include <regard/regard.hpp>
#include <vector>

namespace {

constexpr int tokens = 8;

// One batch entry and one head, whose head dim is the number of tokens.
regard_tensor as_tokens(const std::vector<float>& values) {
  return regard::tensor(values.data(), REGARD_FLOAT32, {1, tokens, 1, tokens});
}

// Returns the last loss.
double learn() {
  const std::vector<float> zeros(tokens * tokens);
  std::vector<float> v = zeros, target = zeros, bias = zeros, out = zeros, dout = zeros, dbias = zeros;
  std::vector<float> stats(tokens * 2);
  for (int i = 0; i < tokens; ++i) {
    v[i * tokens + i] = 1;  // so that out shows the attention weights
    target[i * tokens + (i > 0 ? i - 1 : 0)] = 1;
  }

  regard_problem problem{};
  problem.q = problem.k = as_tokens(zeros);
  problem.v = as_tokens(v);
  problem.bias = regard::tensor(bias.data(), REGARD_FLOAT32, {tokens, tokens});
  problem.causal = true;

  regard_outputs outputs{};
  outputs.out = as_tokens(out);
  outputs.stats = regard::tensor(stats.data(), REGARD_FLOAT32, {1, 1, tokens, 2});

  regard_gradients gradients{};  // dq, dk and dv are not given, so they are not computed
  gradients.dout = as_tokens(dout);
  gradients.dbias = regard::tensor(dbias.data(), REGARD_FLOAT32, {tokens, tokens});

  double loss = 0;
  for (int step = 0; step <= 60; ++step) {
    regard::forward(problem, outputs);
    loss = 0;
    for (size_t n = 0; n < out.size(); ++n) {
      dout[n] = out[n] - target[n];
      loss += dout[n] * dout[n] / 2;
    }
    regard::backward(problem, outputs, gradients);
    for (size_t n = 0; n < bias.size(); ++n) bias[n] -= 10 * dbias[n];
    if (step % 20 == 0) std::printf("step %2d: loss %.4f\n", step, loss);
  }
  return loss;
}

}  // namespace

int main() {
  try {
    return learn() < 0.01 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
