#include "backends/tile/selection.hpp"

#include <algorithm>

#include "backends/gpu/elements.hpp"
#include "backends/tile/params.hpp"
#include "base/error.hpp"

namespace regard::tile {
namespace {

bool has_plain_tensors(const Call& call) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const auto all_chunked = [](std::initializer_list<const View*> views, int32_t columns) {
    return std::ranges::all_of(
        views, [&](const View* view) { return !view->given() || gpu::is_chunked(*view, columns); });
  };
  return all_chunked({&problem.q, &problem.k, &gradients.dq, &gradients.dk}, problem.dim) &&
         all_chunked({&problem.v, &call.outputs.out, &gradients.dout, &gradients.dv}, problem.dim_v);
}

// Short sequences would leave the tiles of dq's sums mostly empty.
bool may_share_dq(const Call& call) {
  const Problem& problem = call.problem;
  const int64_t sequences = problem.queries.packed() ? problem.batch : 1;
  return !problem.deterministic && call.gradients.dq.given() &&
         problem.queries.capacity >= sequences * DqSums::rows;
}

}  // namespace

std::string describe(const Config& config) {
  const auto part = [&](Job job, const char* name) { return config.does(job) ? name : ""; };
  return sentence(part(Job::tangent, "t"), config.does(Job::out) ? "out" : "d", part(Job::dq, "q"),
                  part(Job::dk, "k"), part(Job::dv, "v"), part(Job::dbias, "bias"),
                  config.general() ? " general " : " plain ",
                  config.pieced() && !config.has_tangents() ? "pieced" : sentence("d", config.dim), " ",
                  config.rows, "x", config.columns);
}

std::string Selection::description() const {
  std::string text;
  for (const Instance* instance : {out, queries, keys, values, bias}) {
    if (instance == nullptr) continue;
    Config config = instance->config;
    if (config.can_share_dq() && !shares_dq) config.job = config.does(Job::dv) ? Job::dkv : Job::dk;
    text += (text.empty() ? "" : ", ") + describe(config);
  }
  return text;
}

Features features_of(Family family) {
  using enum Feature;
  constexpr Features plain{forward, backward,     float32,      float16,       bfloat16,  sinks,
                           lengths, packing,      segments,     causal,        window,    determinism,
                           shift,   partial_keys, lse_gradient, sink_gradient, max_scores};
  if (family == Family::plain) return plain;
  return plain |
         Features{scattered_segments, extreme_scale, mask,    bias,  alibi, pages, softcap, dropout, drafts,
                  bias_gradient,      e4m3_cache,    tangent, second};
}

bool is_plain(const Call& call) {
  return features_of(Family::plain).includes(call.features) && has_plain_tensors(call);
}

Selection select_kernels(const Call& call, std::span<const Instance> instances, Family needed,
                         int shared_bytes) {
  const Problem& problem = call.problem;
  // Where none covers the head dims, the last that fits will do: it is pieced.
  const auto first_for = [&](Job job) {
    const Instance* found = nullptr;
    for (const Instance& instance : instances) {
      const Config& config = instance.config;
      if (!config.does(job) || (job == Job::dq && config.owns_keys()) || config.type != problem.q.dtype ||
          config.has_tangents() != has_tangents(call.operation) || config.family < needed ||
          instance.shared_bytes > shared_bytes)
        continue;
      if (problem.dim <= config.dim && problem.dim_v <= config.dim_v) return &instance;
      if (config.pieced()) found = &instance;
    }
    if (found == nullptr)
      fail(REGARD_INTERNAL_ERROR, "no tile kernel fits in ", shared_bytes, " bytes of shared memory");
    return found;
  };
  if (!has_gradients(call.operation)) return {.out = first_for(Job::out)};

  const Gradients& gradients = call.gradients;
  Selection selection;
  if (gradients.dk.given()) selection.keys = first_for(Job::dk);
  const auto keys_do = [&](Job job) { return selection.keys != nullptr && selection.keys->config.does(job); };
  selection.shares_dq = keys_do(Job::dq) && may_share_dq(call);
  if (gradients.dq.given() && !selection.shares_dq) selection.queries = first_for(Job::dq);
  if (gradients.dv.given() && !keys_do(Job::dv)) selection.values = first_for(Job::dv);
  if (gradients.dbias.given()) selection.bias = first_for(Job::dbias);
  return selection;
}

}  // namespace regard::tile
