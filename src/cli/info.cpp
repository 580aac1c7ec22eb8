// `regard info`: the back ends, and the GPUs that this build has code for.
#include <algorithm>
#include <cstdio>

#include "base/error.hpp"
#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "conformance/targets.hpp"

namespace regard::cli {
namespace {

struct GpuCode {
  const char* vendor;
  const char* architectures;  // with spaces between
  const char* build_switch;
};

constexpr GpuCode gpu_code[] = {{"NVIDIA", REGARD_NVIDIA_CODE, "REGARD_TILE_CUDA"},
                                {"AMD", REGARD_AMD_CODE, "REGARD_TILE_HIP"}};

Json gpu_code_to_json() {
  Json::Members vendors;
  for (const GpuCode& code : gpu_code) {
    std::istringstream words(code.architectures);
    std::vector<Json> names;
    for (std::string word; words >> word;) names.emplace_back(word);
    vendors.emplace_back(code.vendor, Json::array(names));
  }
  return Json::object(vendors);
}

void print_gpu_code(const GpuCode& code) {
  const std::string none = sentence("none; its build switch is ", code.build_switch);
  std::printf("Code for %s GPUs: %s\n", code.vendor,
              *code.architectures != '\0' ? code.architectures : none.c_str());
}

Json backend_to_json(const regard_backend_info& backend) {
  const std::vector<std::string> variants = conformance::variants_of(backend);
  return Json::object(
      {{"name", backend.name},
       {"state", name_of_state(backend.state)},
       {"device", backend.state == REGARD_ABLE ? Json(name_of_device(backend.device)) : Json()},
       {"detail", backend.detail},
       {"experimental", backend.experimental},
       {"variants", Json::array({variants.begin(), variants.end()})}});
}

void print_backend(const regard_backend_info& backend) {
  const std::string state =
      backend.state == REGARD_ABLE ? "on " + name_of_device(backend.device) : name_of_state(backend.state);
  std::printf("  %-10s %-10s %s%s\n", backend.name, state.c_str(), backend.detail,
              backend.experimental ? " (experimental)" : "");
  if (backend.variants[0] != '\0') std::printf("%24svariants: %s\n", "", backend.variants);
}

}  // namespace

const char* name_of_state(regard_state state) {
  constexpr std::array names{"chosen", "able", "refused", "not built", "no device"};
  return names.at(state);
}

std::string name_of_device(regard_device device) {
  if (device.type == REGARD_DEVICE_CPU) return "cpu";
  return sentence(device.type == REGARD_DEVICE_CUDA ? "cuda:" : "hip:", device.index);
}

int info(std::span<char*> arguments) {
  bool json = false;
  if (!parse_flags(arguments, "Lists the back ends, and whether each can run here.", {json_flag(json)}))
    return exit_success;
  const std::vector<regard_backend_info> backends = conformance::describe_backends();
  if (json) {
    std::vector<Json> items(backends.size());
    std::ranges::transform(backends, items.begin(), backend_to_json);
    Json::object(
        {{"version", regard_version()}, {"backends", Json::array(items)}, {"gpu_code", gpu_code_to_json()}})
        .print();
  } else {
    std::printf("Regard %s\n", regard_version());
    std::ranges::for_each(backends, print_backend);
    std::ranges::for_each(gpu_code, print_gpu_code);
  }
  return exit_success;
}

}  // namespace regard::cli
