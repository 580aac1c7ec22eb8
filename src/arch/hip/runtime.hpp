// The host's view of HIP. With no runtime or no GPU, there are simply no devices.
#pragma once

#include <vector>

#include "arch/hip/api.hpp"
#include "arch/launcher.hpp"

namespace regard::hip {

// The shared memory that a block can have on every AMD GPU. gfx950 has more, which no kernel uses.
inline constexpr int most_shared_bytes = 64 * 1024;

struct DeviceInfo {
  std::string name;
  std::string architecture;  // such as "gfx942"
  arch::DeviceLimits limits;
};

// By index; asked of the runtime once.
const std::vector<DeviceInfo>& devices();

// Why `devices()` has no such index.
std::string why_no_device(int index);

// Throws REGARD_DEVICE_ERROR, naming the action, unless `result` is success.
void check(Error result, std::string_view action);

// Makes a device that exists current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = 0;
  int current_;
};

}  // namespace regard::hip
