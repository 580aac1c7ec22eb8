// `regard explain`: the kernel that a call would run, and each back end's verdict.
#include <cstdio>

#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "cli/request.hpp"

namespace regard::cli {
namespace {

using conformance::Plan;
using Verdicts = std::vector<regard_verdict>;

Json to_json(const Plan& plan, const Verdicts& verdicts) {
  std::vector<Json> items;
  for (const regard_verdict& verdict : verdicts) {
    items.push_back(Json::object({{"backend", verdict.backend},
                                  {"state", name_of_state(verdict.state)},
                                  {"code", verdict.code},
                                  {"reason", verdict.reason}}));
  }
  return Json::object({{"backend", plan.runs() ? Json(plan.backend) : Json()},
                       {"kernel", plan.runs() ? Json(plan.kernel) : Json()},
                       {"copies", plan.copies},
                       {"workspace_bytes", plan.workspace_bytes},
                       {"verdicts", Json::array(items)}});
}

void print(const char* pass, const Plan& plan, const Verdicts& verdicts) {
  if (plan.runs()) {
    std::printf("\n%s: %s, with %zu bytes of workspace\n", pass, plan.kernel.c_str(), plan.workspace_bytes);
    if (!plan.copies.empty())
      std::printf("  after copying %s to dense, aligned memory\n", plan.copies.c_str());
  } else {
    std::printf("\n%s: nothing would run it\n", pass);
  }
  for (const regard_verdict& verdict : verdicts) {
    const std::string code = verdict.code[0] != '\0' ? std::string(verdict.code) + ": " : "";
    std::printf("  %-10s %-10s %s%s\n", verdict.backend, name_of_state(verdict.state), code.c_str(),
                verdict.reason);
  }
}

}  // namespace

int explain(std::span<char*> arguments) {
  const auto request =
      parse_request(arguments, "Says which kernel a call would run, and each back end's verdict on it.");
  if (!request) return exit_success;
  const conformance::Arguments call(request->spec, request->device);
  Json::Members members{{"call", name_of(*request)}};
  for (const conformance::Pass pass : passes_of(*request)) {
    const Verdicts verdicts = verdicts_on(call, pass, request->setting);
    const Plan plan = plan_for(call, pass, request->setting);
    members.emplace_back(name_of(pass), to_json(plan, verdicts));
    if (request->json) continue;
    if (pass == conformance::Pass::forward) std::puts(name_of(*request).c_str());
    print(name_of(pass), plan, verdicts);
  }
  if (request->json) Json::object(members).print();
  return exit_success;
}

}  // namespace regard::cli
