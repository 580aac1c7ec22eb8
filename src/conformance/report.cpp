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
  wrongly_refused.insert(wrongly_refused.end(), other.wrongly_refused.begin(), other.wrongly_refused.end());
  for (const auto& [result, error_ratio] : other.error_ratios)
    error_ratios[result] = std::max(error_ratios[result], error_ratio);
}

void Report::add(const Report& other) {
  for (const auto& [target, tally] : other.tallies) tallies[target].add(tally);
  failures.insert(failures.end(), other.failures.begin(), other.failures.end());
  disagreement = std::max(disagreement, other.disagreement);
  cut_short = cut_short || other.cut_short;
}

bool Report::passed() const {
  const auto refused_wrongly = [](const auto& named) { return !named.second.wrongly_refused.empty(); };
  return !cut_short && unchecked.empty() && std::ranges::all_of(failures, &Failure::foreign) &&
         std::ranges::none_of(tallies, refused_wrongly);
}

}  // namespace regard::conformance
