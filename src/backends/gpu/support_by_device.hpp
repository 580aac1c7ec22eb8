#pragma once

#include <map>
#include <mutex>

#include "backends/backend.hpp"

namespace regard::gpu {

// A GPU back end's answers to `Backend::support`. Each device is surveyed once.
class SupportByDevice {
 public:
  using Survey = DeviceSupport (*)(int device_index);

  explicit SupportByDevice(Survey survey, std::vector<std::string> variants = {})
      : survey_(survey), variants_(std::move(variants)) {}

  const DeviceSupport& operator[](int device_index) const {
    const std::scoped_lock lock(mutex_);
    if (const auto known = known_.find(device_index); known != known_.end()) return known->second;
    DeviceSupport support = survey_(device_index);
    if (support.usable) support.variants = variants_;
    return known_[device_index] = std::move(support);
  }

 private:
  Survey survey_;
  std::vector<std::string> variants_;
  mutable std::mutex mutex_;
  mutable std::map<int, DeviceSupport> known_;
};

}  // namespace regard::gpu
