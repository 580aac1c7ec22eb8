#include "backends/tile/selection.hpp"

#include <algorithm>

#include "backends/gpu/elements.hpp"
#include "backends/gpu/term_gradients.hpp"
#include "backends/tile/params.hpp"
#include "base/error.hpp"

namespace regard::tile {
namespace {

constexpr const char* family_names[] = {"plain", "general", "interpreted", "compiled"};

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

// Whether dq may be added atomically. Short sequences would leave the tiles of its float32 sums mostly empty.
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
                  part(Job::dk, "k"), part(Job::dv, "v"), part(Job::dbias, "bias"), " ",
                  family_names[static_cast<int>(config.family)], " ",
                  config.pieced() && !config.has_tangents() ? "pieced" : sentence("d", config.dim), " ",
                  config.rows, "x", config.columns);
}

std::string Selection::description() const {
  std::string text;
  for (const Instance* instance : {out, queries, keys, values, bias}) {
    if (instance == nullptr) continue;
    Config config = instance->config;
    if (config.can_share_dq() && !shares_dq) config.job = config.does(Job::dv) ? Job::dkv : Job::dk;
    if (!function_source.empty()) config.family = Family::compiled;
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
  constexpr Features general = plain | Features{scattered_segments,
                                                extreme_scale,
                                                mask,
                                                bias,
                                                alibi,
                                                pages,
                                                softcap,
                                                dropout,
                                                drafts,
                                                blocks,
                                                relative_bias,
                                                bias_gradient,
                                                e4m3_cache,
                                                e4m3_queries,
                                                tangent,
                                                second};
  return family == Family::general ? general : general | Features{score_function};
}

std::string source_of(const Config& config, bool bare) {
  const int sizes[] = {config.dim,     config.dim_v, config.piece,           config.rows,
                       config.columns, config.waves, config.resident_blocks, config.waves_across,
                       config.stages,  bare ? 1 : 0};
  return sentence(
      "#include \"backends/tile/kernels/define.hpp\"\n"
      "namespace regard::tile {\n"
      "constexpr Config config{DType{",
      static_cast<int>(config.type), "}, Job{", static_cast<int>(config.job), "}, Family::compiled, ",
      joined(sizes, ", ", [](int size) { return std::to_string(size); }),
      "};\n"
      "REGARD_ENTRY_POINT(tile_compiled, KernelFor<config>)\n"
      "}\n");
}

bool is_plain(const Call& call) {
  return features_of(Family::plain).includes(call.features) && has_plain_tensors(call);
}

bool is_bare(const Call& call) {
  const Features bare = features_of(Family::plain) | Features{Feature::score_function, Feature::blocks};
  return bare.includes(call.features) && has_plain_tensors(call);
}

Selection select_kernels(const Call& call, std::span<const Instance> instances, Family needed,
                         int shared_bytes) {
  const Problem& problem = call.problem;
  // The first instance that covers the head dims; or else the last pieced one, since those take any.
  const auto first_for = [&](Job job) {
    const Instance* found = nullptr;
    for (const Instance& instance : instances) {
      const Config& config = instance.config;
      if (!config.does(job) || (job == Job::dq && config.owns_keys()) ||
          config.type != problem.result_type() || config.has_tangents() != has_tangents(call.operation) ||
          config.family < needed || (config.has_function() && needed < Family::interpreted) ||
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
  const bool adds_terms = gpu::wants_term_gradients(call);
  selection.shares_dq = keys_do(Job::dq) && may_share_dq(call) && !adds_terms;
  if ((gradients.dq.given() && !selection.shares_dq) || adds_terms) selection.queries = first_for(Job::dq);
  if (gradients.dv.given() && !keys_do(Job::dv)) selection.values = first_for(Job::dv);
  if (gradients.dbias.given()) selection.bias = first_for(Job::dbias);
  return selection;
}

}  // namespace regard::tile
