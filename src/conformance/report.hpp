// The outcome of a check: counts for each target, and the failures.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace regard::conformance {

struct Failure {
  std::string target, case_name, kernel, complaint;
  bool foreign = false;  // another library's known fault, which does not fail the check

  std::string line() const;
};

using Counts = std::map<std::string, int64_t>;

// What one target did.
struct Tally {
  int64_t passed = 0, failed = 0;
  Counts refused;  // by code; "backward CODE" where forward ran
  Counts not_run;  // by reason
  Counts kernels;  // passes run
  // Refusals that the contract does not allow: the case, and the reason.
  std::vector<std::string> wrongly_refused;
  // For each result, the largest passing error as a fraction of its bound.
  std::map<std::string, double> error_ratios;

  void add(const Tally& other);
};

struct Report {
  std::map<std::string, Tally> tallies;
  std::vector<Failure> failures;
  std::vector<std::string> unchecked;  // what should have been checked, and ran no case
  double disagreement = 0;  // the most that two passing results differ, as a fraction of what the rule allows
  bool cut_short = false;   // a device failed or hung, and could run nothing more

  void add(const Report& other);
  bool passed() const;
};

}  // namespace regard::conformance
