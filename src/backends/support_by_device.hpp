#pragma once

#include <map>
#include <mutex>

#include "backends/backend.hpp"

namespace regard {

// A GPU back end's answers to `Backend::support`. Each device is surveyed once.
class SupportByDevice {
 public:
  using Survey = DeviceSupport (*)(int device_index);

  explicit SupportByDevice(Survey survey) : survey_(survey) {}

  const DeviceSupport& operator[](int device_index) const {
    const std::scoped_lock lock(mutex_);
    const auto known = known_.find(device_index);
    return known != known_.end() ? known->second : known_[device_index] = survey_(device_index);
  }

 private:
  Survey survey_;
  mutable std::mutex mutex_;
  mutable std::map<int, DeviceSupport> known_;
};

}  // namespace regard
