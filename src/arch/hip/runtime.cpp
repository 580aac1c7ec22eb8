#include "arch/hip/runtime.hpp"

#include "arch/hip/fragments.hpp"
#include "base/error.hpp"

namespace regard::hip {
namespace {

struct Survey {
  std::vector<DeviceInfo> devices;
  std::string failure;
};

// Also clears the error, or the framework's next check would report it as its own.
std::string take_error(Error result) {
  api().take_last_error();
  return api().error_string(result);
}

DeviceInfo describe(const Properties& device) {
  const std::string target = device.target.data();
  const int wave_size = target.starts_with("gfx9") ? Cdna::wave_size : Rdna3::wave_size;
  const size_t shared_bytes = lesser<size_t>(device.shared_bytes_per_block, most_shared_bytes);
  return {.name = device.name.data(),
          .architecture = target.substr(0, target.find(':')),
          .limits = {wave_size, device.multiprocessors, static_cast<int>(shared_bytes), device.l2_bytes}};
}

Survey take_survey() {
  if (!api().why_absent.empty()) return {.failure = api().why_absent};
  Survey survey;
  int count = 0;
  Error result = api().count_devices(&count);
  for (int index = 0; index < count && result == success; ++index) {
    Properties device{};
    result = api().get_properties(&device, index);
    if (result == success) survey.devices.push_back(describe(device));
  }
  if (result != success) {
    const std::string error = take_error(result);
    survey.failure = result == no_device ? "HIP finds no AMD GPU" : "HIP reports: " + error;
  }
  return survey;
}

const Survey& survey() {
  static const Survey once = take_survey();
  return once;
}

}  // namespace

const std::vector<DeviceInfo>& devices() { return survey().devices; }

std::string why_no_device(int index) {
  if (!survey().failure.empty()) return survey().failure;
  return sentence("there is no HIP device ", index, "; this machine has ", devices().size());
}

void check(Error result, std::string_view action) {
  if (result != success) fail(REGARD_DEVICE_ERROR, "HIP failed to ", action, ": ", take_error(result));
}

DeviceScope::DeviceScope(int index) : current_(index) {
  check(api().get_device(&previous_), "name the current device");
  if (previous_ != current_) check(api().set_device(index), "select the device");
}

DeviceScope::~DeviceScope() {
  if (previous_ != current_) api().set_device(previous_);
}

}  // namespace regard::hip
