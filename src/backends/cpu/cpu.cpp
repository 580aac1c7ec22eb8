#include "backends/cpu/cpu.hpp"

#include <algorithm>

#include "arch/simd/isa.hpp"
#include "backends/cpu/passes.hpp"
#include "base/environment.hpp"

namespace regard {
namespace {

using simd::all_isas;
using simd::Isa;

const cpu::Kernels& kernels_of([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx2) return cpu::avx2_kernels;
  if (isa == Isa::avx512) return cpu::avx512_kernels;
  if (isa == Isa::avx512_bf16) return cpu::avx512_bf16_kernels;
#elif defined(__aarch64__)
  if (isa == Isa::neon) return cpu::neon_kernels;
#endif
  return cpu::baseline_kernels;
}

// The end of `all_isas` where none has that name.
const Isa* find_isa(std::string_view name) {
  return std::ranges::find(all_isas, name, [](Isa isa) { return std::string_view(simd::name_of(isa)); });
}

DeviceSupport support_up_to(Isa cap) {
  DeviceSupport support{.usable = true};
  for (const Isa isa : all_isas) {
    if (isa <= cap && simd::processor_has(isa)) support.variants.emplace_back(simd::name_of(isa));
  }
  support.detail = "this CPU, with " + support.variants.back();
  return support;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend() {
    std::string names;
    for (const Isa cap : all_isas) {
      support_by_cap_.push_back(support_up_to(cap));
      names += sentence(names.empty() ? "" : ", ", simd::name_of(cap));
    }
    support_by_cap_.push_back({.detail = "REGARD_CPU_ISA must be one of " + names});
  }

  const DeviceSupport& support(int /*device_index*/) const override {
    const std::string_view cap = environment_text("REGARD_CPU_ISA");
    return support_by_cap_[(cap.empty() ? std::end(all_isas) - 1 : find_isa(cap)) - all_isas];
  }

  Features features() const override {
    using enum Feature;
    return {forward,       backward,    float32,       float16,       bfloat16,      scattered_segments,
            extreme_scale, mask,        bias,          alibi,         sinks,         lengths,
            packing,       segments,    pages,         causal,        window,        softcap,
            dropout,       determinism, shift,         lse_gradient,  bias_gradient, sink_gradient,
            partial_keys,  drafts,      tangent,       second,        e4m3_cache,    max_scores,
            e4m3_queries,  blocks,      relative_bias, score_function};
  }

  Plan plan(const Call& planned) const override {
    const Isa isa = isa_for(planned);
    const auto run = has_gradients(planned.operation) ? cpu::run_backward : cpu::run_forward;
    return host_plan(sentence(simd::name_of(isa), ' ', name_of(planned.operation)),
                     [=](const Call& call, int threads) { run(call, kernels_of(isa), threads); });
  }

 private:
  Isa isa_for(const Call& call) const {
    const std::vector<std::string>& allowed = support(0).variants;
    if (allowed.empty()) return Isa::baseline;
    const Isa isa = *find_isa(call.variant.empty() ? allowed.back() : call.variant);
    return isa == Isa::avx512_bf16 && call.problem.k.dtype != DType::bfloat16 ? Isa::avx512 : isa;
  }

  std::vector<DeviceSupport> support_by_cap_;  // as `all_isas`, and then for a name that is not one of them
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace regard
