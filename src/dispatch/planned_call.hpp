// What a regard_plan_handle points to: a validated call, its back end, and that back end's plan.
#pragma once

#include <array>
#include <memory>

#include "dispatch/choose.hpp"

namespace regard {

class PlannedCall {
 public:
  explicit PlannedCall(const Description& given);

  std::string_view backend() const { return backend_; }
  const Plan& plan() const { return plan_; }

  bool fits(const Description& given) const;

  // Makes every check that is left, and only then lets the back end write.
  void run(const Description& given, const regard_execution& execution) const;

 private:
  // The environment variables that the choice of a back end or of its kernels may read.
  static constexpr std::array steering_variables{"REGARD_BACKEND", "REGARD_CPU_ISA", "REGARD_EXPERIMENTAL"};

  bool is_for(const Description& given) const;
  void plan_forward_apart(const Backend& backend);
  void log() const;

  std::array<std::string, steering_variables.size()> steering_;
  Candidacy candidacy_;
  std::string_view backend_;
  Plan plan_;
  std::unique_ptr<const PlannedCall> forward_;  // for a tangent whose own kernels do not write its outputs
};

}  // namespace regard
