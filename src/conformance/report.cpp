#include "conformance/report.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace regard::conformance {
namespace {

void add_counts(Counts& sum, const Counts& more) {
  for (const auto& [key, count] : more) sum[key] += count;
}

}  // namespace

std::string Failure::line() const {
  return sentence(foreign ? "cuDNN's fault " : "FAIL ", target, " | ", case_name, " | ", kernel, " | ",
                  complaint);
}

void Tally::add(const Tally& other) {
  passed += other.passed;
  failed += other.failed;
  add_counts(refused, other.refused);
  add_counts(not_run, other.not_run);
  add_counts(kernels, other.kernels);
  owed.insert(owed.end(), other.owed.begin(), other.owed.end());
  for (const auto& [result, share] : other.shares) shares[result] = std::max(shares[result], share);
}

void Report::add(const Report& other) {
  for (const auto& [target, tally] : other.tallies) tallies[target].add(tally);
  failures.insert(failures.end(), other.failures.begin(), other.failures.end());
  disagreement = std::max(disagreement, other.disagreement);
  cut_short = cut_short || other.cut_short;
}

bool Report::passed() const {
  const auto owes = [](const auto& named) { return !named.second.owed.empty(); };
  return !cut_short && unchecked.empty() && std::ranges::all_of(failures, &Failure::foreign) &&
         std::ranges::none_of(tallies, owes);
}

}  // namespace regard::conformance
