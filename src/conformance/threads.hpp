#pragma once

#include <algorithm>
#include <functional>
#include <thread>
#include <vector>

#include "base/cpu_quota.hpp"

namespace regard::conformance {

inline int default_threads() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, std::min(cpu_quota(), 16));
}

// Calls work(0) here and the others on new threads, and waits for them all.
inline void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  for (int thread = 1; thread < count; ++thread) threads.emplace_back(work, thread);
  work(0);
}

}  // namespace regard::conformance
