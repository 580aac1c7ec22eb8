#include "conformance/plan.hpp"

#include "base/error.hpp"

namespace regard::conformance {

Arguments with_setting(Arguments arguments, const Setting& setting) {
  arguments.problem.backend = setting.backend.empty() ? nullptr : setting.backend.c_str();
  arguments.problem.deterministic = setting.deterministic;
  return arguments;
}

regard_outputs outputs_of(const Arguments& arguments, Pass pass) {
  return pass == Pass::tangent ? regard_outputs{sizeof(regard_outputs)} : arguments.outputs;
}

std::optional<PlanHandle> plan_with_tangents(const Arguments& arguments, Pass pass) {
  const auto& [problem, outputs, gradients, tangents] = arguments;
  if (pass == Pass::forward || tangents.tout.dtype == REGARD_ABSENT) return {};
  if (pass != Pass::backward)
    return PlanHandle(REGARD_TANGENT, problem, outputs_of(arguments, pass), nullptr, &tangents);
  return PlanHandle(REGARD_SECOND, problem, outputs, &gradients, &tangents);
}

Plan plan_for(const Arguments& arguments, Pass pass, const Setting& setting) {
  const Arguments set = with_setting(arguments, setting);
  const auto described = [](const regard_plan& answer) {
    return Plan{REGARD_OK, "", "", answer.backend, answer.kernel, answer.copies, answer.workspace_bytes};
  };
  try {
    if (const auto handle = plan_with_tangents(set, pass)) return described(handle->describe());
  } catch (const Error& error) {
    return {error.status(), error.what(), "operation"};
  }
  regard_plan answer{sizeof answer};
  const regard_status status =
      regard_get_plan(&set.problem, &set.outputs, pass == Pass::backward ? &set.gradients : nullptr, &answer);
  if (status == REGARD_OK) return described(answer);
  Plan plan{status, regard_last_error(), "no_backend"};
  if (status != REGARD_UNSUPPORTED) return plan;
  for (const regard_verdict& verdict : verdicts_on(arguments, pass, setting)) {
    if (verdict.state == REGARD_REFUSED &&
        setting.backend.substr(0, setting.backend.find(':')) == verdict.backend) {
      plan.refusal = verdict.code;
    }
  }
  return plan;
}

std::vector<regard_verdict> verdicts_on(const Arguments& arguments, Pass pass, const Setting& setting) {
  const auto [problem, outputs, gradients, tangents] = with_setting(arguments, setting);
  std::vector<regard_verdict> verdicts(regard_backend_count(), regard_verdict{sizeof(regard_verdict)});
  for (int32_t index = 0; index < regard_backend_count(); ++index) {
    const regard_status status = regard_explain(
        &problem, &outputs, pass == Pass::backward ? &gradients : nullptr, index, &verdicts[index]);
    if (status != REGARD_OK) fail(status, regard_last_error());
  }
  return verdicts;
}

}  // namespace regard::conformance
