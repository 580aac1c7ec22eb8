// Runs cases on targets. The program that links this chooses the library under test.
#pragma once

#include "conformance/cases/cases.hpp"
#include "conformance/trial.hpp"

namespace regard::conformance {

struct CheckOptions {
  TrialOptions trial;
  int jobs = 0;  // cases in flight; 0 is one for each processor
  // Called after each case, one call at a time, with that case's report and the total so far. A hung GPU may
  // keep `run_check` from returning, so a program should end here once the total is `cut_short`.
  std::function<void(const Report& latest, const Report& total)> observer;
};

Report run_check(const std::vector<Case>& cases, const std::vector<Target>& targets,
                 const CheckOptions& options = {});

}  // namespace regard::conformance
