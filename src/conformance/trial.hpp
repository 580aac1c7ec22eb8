// One case on one target, from the plan to the verdict.
#pragma once

#include "conformance/compare.hpp"
#include "conformance/report.hpp"
#include "conformance/resident.hpp"
#include "conformance/targets.hpp"

namespace regard::conformance {

struct TrialOptions {
  std::optional<int> repeats;  // further runs that must give the same bits; by default 1 on a GPU
  double timeout = 10;         // in seconds, for one pass on a GPU
  int threads = 1;             // for a call on the CPU; 0 is all
};

// What a case's trials share. The costly parts are made only if some target runs it.
class Subject {
 public:
  explicit Subject(const Case& spec) : inputs_(spec) {}

  const Case& spec() const { return inputs_.spec(); }
  const Inputs& inputs() const { return inputs_; }
  const Expected& expected(Field field);
  const Inputs& twin();
  Spread& spread(Field field) { return spreads_[field]; }

 private:
  Inputs inputs_;
  std::optional<ByField<Expected>> expected_;
  std::optional<Inputs> twin_;
  ByField<Spread> spreads_;
};

// Records at most one failure, the first.
void run_trial(Subject& subject, Resident& resident, const Target& target, const TrialOptions& options,
               Report& report);

// Whether a kernel has crashed or hung, after which that GPU's every call fails.
bool gpu_is_lost();

}  // namespace regard::conformance
