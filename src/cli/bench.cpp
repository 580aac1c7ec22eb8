// `regard bench`: checks one call on sampled rows, and then times it.
#include <algorithm>
#include <cstdio>

#include "base/error.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "cli/request.hpp"
#include "conformance/compare.hpp"
#include "conformance/resident.hpp"

namespace regard::cli {
namespace {

using namespace conformance;

struct Measurement {
  Pass pass;
  Plan plan;
  double error_ratio = 0;  // the largest error, as a fraction of the accuracy rule's bound
  double seconds = 0;
};

// Pairs that a mask hides still count; those that causality or a window hides do not.
double visible_pairs(const Case& spec) {
  const int64_t keys = spec.key_span(0).length;
  int64_t pairs = 0;
  for (int64_t diagonal = keys - spec.sq; diagonal < keys; ++diagonal) {
    const int64_t first = spec.left ? std::max<int64_t>(diagonal - *spec.left, 0) : 0;
    const int64_t reach = spec.causal ? 0 : spec.right.value_or(keys + spec.sq);
    pairs += std::max<int64_t>(std::min(diagonal + reach + 1, keys) - first, 0);
  }
  return static_cast<double>(pairs) * static_cast<double>(spec.batch * spec.heads);
}

// Counts two matrix products forward and five backward, as FlashAttention's benchmarks do.
double teraflops(const Case& spec, const Measurement& measured) {
  const int64_t width =
      measured.pass == Pass::forward ? spec.dim + spec.dim_v : 3 * spec.dim + 2 * spec.dim_v;
  return 2 * visible_pairs(spec) * static_cast<double>(width) / measured.seconds / 1e12;
}

// The rate of reading k and v once, which is what limits decode.
double gigabytes_per_second(const Case& spec, const Measurement& measured) {
  const int64_t rows = spec.batch * spec.kv_heads() * spec.key_span(0).length;
  return static_cast<double>(rows * (spec.dim + spec.dim_v) * size_of(spec.dtype)) / measured.seconds / 1e9;
}

void check_samples(const Request& request, Device& device, std::vector<Measurement>& passes) {
  Case spec = request.spec;
  spec.sampled = true;
  const Inputs inputs(spec);
  const ByField<Expected> expected = expect(inputs);
  Resident resident(inputs, device);
  for (Measurement& measured : passes) {
    resident.reserve(measured.pass, measured.plan.workspace_bytes);
    resident.poison_outputs(measured.pass);
    resident.launch(measured.pass, request.setting);
    for (const Field field : results_of(spec, measured.pass)) {
      if (field == Field::stats) continue;
      const Comparison comparison = compare(spec, field, expected[field], resident.fetch(field));
      if (!comparison.complaint.empty())
        throw std::runtime_error(sentence(measured.plan.kernel, " is wrong: ", comparison.complaint));
      measured.error_ratio = std::max(measured.error_ratio, comparison.error_ratio);
    }
  }
}

// The median of several bursts, after one call to warm up and one to size them.
double seconds_per_call(Device& device, const Work& call) {
  call();
  const double once = std::max(device.seconds_for(call), 1e-6);
  const int calls = static_cast<int>(std::clamp(0.01 / once, 1.0, 200.0));
  std::vector<double> bursts(once > 0.2 ? 3 : 9);
  for (double& seconds : bursts) {
    seconds = device.seconds_for([&] {
      for (int n = 0; n < calls; ++n) call();
    });
  }
  std::ranges::sort(bursts);
  return bursts[bursts.size() / 2] / calls;
}

// Makes fresh data, since the check zeroes some of dout, and a GPU runs faster on zeros.
void time_passes(const Request& request, Device& device, std::vector<Measurement>& passes) {
  const Inputs inputs(request.spec);
  Resident resident(inputs, device);
  for (Measurement& measured : passes) {
    resident.reserve(measured.pass, measured.plan.workspace_bytes);
    measured.seconds = seconds_per_call(device, [&] { resident.launch(measured.pass, request.setting); });
  }
}

void print(const Request& request, const std::vector<Measurement>& passes) {
  std::puts(name_of(request).c_str());
  for (const Measurement& measured : passes) {
    std::printf("  %-8s %10.4f ms %9.4g TFLOP/s", name_of(measured.pass), measured.seconds * 1e3,
                teraflops(request.spec, measured));
    if (request.spec.sq <= 16) std::printf(" %7.4g GB/s", gigabytes_per_second(request.spec, measured));
    std::printf("  error %.2f of the bound  %s\n", measured.error_ratio, measured.plan.kernel.c_str());
  }
}

void print_json(const Request& request, const std::vector<Measurement>& passes) {
  Json::Members members{{"call", name_of(request)}};
  for (const Measurement& measured : passes) {
    members.emplace_back(
        name_of(measured.pass),
        Json::object({{"backend", measured.plan.backend},
                      {"kernel", measured.plan.kernel},
                      {"seconds", measured.seconds},
                      {"tflops", teraflops(request.spec, measured)},
                      {"kv_gigabytes_per_second", gigabytes_per_second(request.spec, measured)},
                      {"error_share", measured.error_ratio}}));
  }
  Json::object(members).print();
}

}  // namespace

int bench(std::span<char*> arguments) {
  const auto request = parse_request(
      arguments, "Checks one call on sampled rows, and then times its forward and backward passes.");
  if (!request) return exit_success;
  std::vector<Measurement> passes;
  for (const Pass pass : passes_of(*request)) {
    const Plan plan = plan_for(Arguments(request->spec, request->device), pass, request->setting);
    if (!plan.runs()) fail(plan.status, plan.message);
    passes.push_back({pass, plan});
  }
  const std::unique_ptr<Device> device = open_device(request->device);
  if (!device) fail(REGARD_UNSUPPORTED, "cannot open ", name_of_device(request->device));
  check_samples(*request, *device, passes);
  time_passes(*request, *device, passes);
  (request->json ? print_json : print)(*request, passes);
  return exit_success;
}

}  // namespace regard::cli
