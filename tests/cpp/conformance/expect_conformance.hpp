#pragma once

#include <gtest/gtest.h>

#include "conformance/check.hpp"

namespace regard::conformance {

// No wrong result, no refusal that the contract forbids, and no target that sat idle.
inline Report expect_conformance(const std::vector<Case>& cases, const std::vector<Target>& targets) {
  Report report = run_check(cases, targets);
  for (const Failure& failure : report.failures) EXPECT_TRUE(failure.foreign) << failure.line();
  EXPECT_FALSE(report.cut_short);
  for (const Target& target : targets) {
    const Tally& tally = report.tallies.at(target.name);
    EXPECT_FALSE(tally.kernels.empty()) << target.name << " ran nothing";
    for (const std::string& refusal : tally.wrongly_refused)
      ADD_FAILURE() << target.name << " refused " << refusal;
  }
  return report;
}

}  // namespace regard::conformance
