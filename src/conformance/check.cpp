#include "conformance/check.hpp"

#include <atomic>
#include <mutex>

#include "conformance/threads.hpp"

namespace regard::conformance {
namespace {

using DeviceKey = std::pair<regard_device_type, int32_t>;

// Why the target skips the case, or null.
const char* why_not_run(const Case& spec, const Target& target) {
  if (spec.needs != Needs::any_device && target.device.type == REGARD_DEVICE_CPU) return "is about GPUs";
  if (target.affords && !target.affords(spec)) return "too slow unless this back end is named";
  return nullptr;
}

class Worker {
 public:
  Worker(const std::vector<Target>& targets, const TrialOptions& options)
      : targets_(targets), options_(options) {}

  // It delivers the report before it frees anything, which on a hung GPU might never end.
  void run(const Case& spec, const std::function<void(const Report&)>& deliver) {
    Report report;
    std::optional<Subject> subject;
    std::map<Device*, Resident> residents;
    for (const Target& target : targets_) {
      try {
        const char* reason = why_not_run(spec, target);
        Device* device = reason == nullptr ? device_for(spec, target) : nullptr;
        if (device == nullptr && reason == nullptr && spec.needs != Needs::second_gpu)
          throw std::runtime_error("cannot open its device");
        if (device == nullptr) {
          ++report.tallies[target.name].not_run[reason != nullptr ? reason : "needs a second GPU"];
          continue;
        }
        if (!subject) subject.emplace(spec);
        Resident& resident = residents.try_emplace(device, subject->inputs(), *device).first->second;
        run_trial(*subject, resident, target, options_, report);
      } catch (const std::exception& error) {
        if (gpu_is_lost()) break;
        ++report.tallies[target.name].failed;
        report.failures.push_back({target.name, name_of(spec), "setting up", error.what()});
      }
      if (report.cut_short) break;
    }
    deliver(report);
  }

 private:
  Device* device_for(const Case& spec, const Target& target) {
    const regard_device id{target.device.type,
                           target.device.index + (spec.needs == Needs::second_gpu ? 1 : 0)};
    std::unique_ptr<Device>& device = devices_[{id.type, id.index}];
    if (!device) device = open_device(id);
    return device.get();
  }

  const std::vector<Target>& targets_;
  const TrialOptions& options_;
  std::map<DeviceKey, std::unique_ptr<Device>> devices_;
};

}  // namespace

Report run_check(const std::vector<Case>& cases, const std::vector<Target>& targets,
                 const CheckOptions& options) {
  Report total;
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  const auto deliver = [&](const Report& report) {
    const std::scoped_lock lock(mutex);
    total.add(report);
    if (options.observer) options.observer(report, total);
    if (total.cut_short) next = cases.size();
  };
  on_threads(options.jobs > 0 ? options.jobs : default_threads(), [&](int) {
    Worker worker(targets, options.trial);
    for (size_t index = next++; index < cases.size(); index = next++) worker.run(cases[index], deliver);
  });
  return total;
}

}  // namespace regard::conformance
