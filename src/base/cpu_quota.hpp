// How many processors' worth of time Linux's control groups allow this process.
#pragma once

#include <algorithm>
#include <climits>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace regard {
namespace cgroup {

inline bool lists(const std::string& commas, const std::string& word) {
  return (',' + commas + ',').find(',' + word + ',') != std::string::npos;
}

// The process's group in the hierarchy that has this controller. Version 2's hierarchy names none.
inline std::filesystem::path own_group(const std::filesystem::path& proc, const std::string& controller) {
  std::ifstream file(proc / "cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (lists(controllers, controller)) return path;
  }
  return {};
}

// What one group allows. Where it sets no limit, the quota reads "max" in version 2 and -1 in version 1.
inline int quota_of(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  if (quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::min<int64_t>((quota - 1) / period + 1, INT_MAX));
}

}  // namespace cgroup

// The least quota of the process's groups and their ancestors, rounded up, or INT_MAX if there is none.
inline int read_cpu_quota(const std::filesystem::path& proc) {
  int least = INT_MAX;
  std::ifstream mounts(proc / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // A line reads: id parent device root mount-point ... - type source options.
    std::istringstream fields(line);
    std::string skipped, root, mount_point, type, options;
    fields >> skipped >> skipped >> skipped >> root >> mount_point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type != "cgroup2" && !(type == "cgroup" && cgroup::lists(options, "cpu"))) continue;

    // A container mounts only its own part of the hierarchy, from `root` down.
    std::filesystem::path group = mount_point;
    for (const auto& name :
         "." / cgroup::own_group(proc, type == "cgroup" ? "cpu" : "").lexically_relative(root)) {
      if (name == "..") break;
      least = std::min(least, cgroup::quota_of(group /= name));
    }
  }
  return least;
}

inline int cpu_quota() {
  static const int quota = read_cpu_quota("/proc/self");
  return quota;
}

}  // namespace regard
