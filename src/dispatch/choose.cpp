#include "dispatch/choose.hpp"

#include <algorithm>
#include <utility>

#include "base/environment.hpp"
#include "semantics/validate.hpp"

namespace regard {
namespace {

// How many GPUs of each type `availability_of` tries.
constexpr int devices_searched = 16;

std::string how_to_build(std::span<const Implementation> implementations) {
  return "it is not built; its switch is " + joined(implementations, " or ", &Implementation::build_switch);
}

Verdict judge_other_device(const Call& call, const NamedBackend& backend) {
  const Availability availability = availability_of(backend);
  if (availability.state != REGARD_ABLE) return {availability.state, "", availability.support.detail};
  return {REGARD_REFUSED, "device",
          sentence("it runs on ", device_type_names[availability.device.type], ", but the tensors are on ",
                   device_type_names[call.device.type])};
}

}  // namespace

const Implementation* implementation_for(const NamedBackend& backend, regard_device_type type) {
  const auto found = std::ranges::find(backend.implementations, type, &Implementation::device_type);
  return found != backend.implementations.end() ? &*found : nullptr;
}

const char* code_for(Feature feature) {
  using enum Feature;
  if (Features{forward, backward, tangent, second}.has(feature)) return "operation";
  return Features{float32, float16, bfloat16, e4m3_cache, e4m3_queries}.has(feature) ? "dtype" : "option";
}

Candidacy::Candidacy(const Description& given)
    : backend_(given.text(argument_named("backend"))),
      score_function_(given.text(argument_named("score_function"))),
      given_(given) {
  given_.problem.backend = backend_.c_str();
  given_.problem.score_function = score_function_.c_str();
  call_.operation = given.operation;
  call_.device = validate_device(given.problem.device);
  validate_tensors(given, call_);
  validate_options(given, call_.problem);
  ScoreFunction& function = call_.problem.score_function;
  score_nodes_ = parse_score_function(score_function_, function);
  function.nodes = score_nodes_.data();
  function.size = static_cast<int32_t>(score_nodes_.size());
  call_.features = features_of(given, call_.problem);
  read_request();
}

void Candidacy::read_request() {
  const bool in_call = !backend_.empty();
  request_ = in_call ? backend_ : environment_text("REGARD_BACKEND");
  if (request_.empty()) return;

  const std::string_view request = request_;
  const size_t colon = request.find(':');
  const std::span<const NamedBackend> table = backend_table();
  const auto found = std::ranges::find(table, request.substr(0, colon), &NamedBackend::name);
  if (found == table.end()) {
    reject(in_call ? "backend" : "REGARD_BACKEND", " is '", request, "', but must be one of ",
           joined(table, ", ", &NamedBackend::name));
  }
  named_ = &*found;
  call_.named = true;
  if (colon != std::string_view::npos) call_.variant = request.substr(colon + 1);
}

// Whether a back end can run a call, whether or not it is wanted.
Verdict Candidacy::judge(const Call& call, const NamedBackend& backend) const {
  const Implementation* implementation = implementation_for(backend, call.device.type);
  if (implementation == nullptr) return judge_other_device(call, backend);
  const Backend* built = implementation->backend;
  if (built == nullptr) return {REGARD_NOT_BUILT, "", how_to_build({implementation, 1})};

  const DeviceSupport& support = built->support(call.device.index);
  if (!support.usable) return {REGARD_NO_DEVICE, "", support.detail};
  if (!call.variant.empty() && std::ranges::find(support.variants, call.variant) == support.variants.end()) {
    return {
        REGARD_REFUSED, "variant",
        sentence("it has no variant '", call.variant, "' here, only [", joined(support.variants, ", "), "]")};
  }
  if (!built->features().includes(call.features)) {
    const Feature missing = built->features().first_missing(call.features);
    return {REGARD_REFUSED, code_for(missing), "it does not take " + describe(missing, given_)};
  }
  if (auto refusal = built->check(call)) return {REGARD_REFUSED, refusal->code, std::move(refusal->reason)};
  return {};
}

// Why a back end is not to be chosen even if it is able, or null. It must be built for the call's device.
const char* Candidacy::why_passed_over(const NamedBackend& backend) const {
  if (named_ != nullptr) return named_ == &backend ? nullptr : "another back end is named";
  if (backend.only_when_named) return "it runs only when named";
  const Backend* built = implementation_for(backend, call_.device.type)->backend;
  if (built->support(call_.device.index).experimental && !environment_flag("REGARD_EXPERIMENTAL")) {
    return "it is experimental here, and runs only when named or with REGARD_EXPERIMENTAL=1";
  }
  return nullptr;
}

const NamedBackend* Candidacy::first_willing() const {
  for (const NamedBackend& backend : backend_table()) {
    // Only back ends for the call's device are asked, so that a call on the CPU never starts a GPU's driver.
    const Implementation* implementation = implementation_for(backend, call_.device.type);
    if (implementation == nullptr || implementation->backend == nullptr) continue;
    if (why_passed_over(backend) == nullptr && judge(call_, backend).state == REGARD_ABLE) return &backend;
  }
  return nullptr;
}

Choice Candidacy::choose() const {
  if (const NamedBackend* chosen = first_willing())
    return {chosen->name, implementation_for(*chosen, call_.device.type)->backend};
  if (named_ != nullptr)
    fail(REGARD_UNSUPPORTED, "the back end ", named_->name,
         " cannot run this call: ", judge(call_, *named_).reason);
  std::string reasons;
  for (const NamedBackend& backend : backend_table()) {
    if (implementation_for(backend, call_.device.type) == nullptr) continue;
    reasons += sentence("\n  ", backend.name, ": ", explain(backend).reason);
  }
  fail(REGARD_UNSUPPORTED, "no back end will run this call on ", device_type_names[call_.device.type],
       reasons);
}

Verdict Candidacy::explain(const NamedBackend& backend) const {
  const NamedBackend* chosen = first_willing();
  if (chosen == &backend) return {.state = REGARD_CHOSEN};

  Call own = call_;
  if (named_ != &backend) {
    own.named = false;
    own.variant = {};
  }
  Verdict verdict = judge(own, backend);
  if (verdict.state != REGARD_ABLE) return verdict;
  const char* reason = why_passed_over(backend);
  return {.reason = reason != nullptr ? reason : sentence(chosen->name, " ranks higher")};
}

Availability availability_of(const NamedBackend& backend) {
  Availability availability{.support = {.detail = how_to_build(backend.implementations)}};
  for (const Implementation& implementation : backend.implementations) {
    if (implementation.backend == nullptr) continue;
    const int devices = implementation.device_type == REGARD_DEVICE_CPU ? 1 : devices_searched;
    for (int index = 0; index < devices; ++index) {
      const DeviceSupport& support = implementation.backend->support(index);
      if (support.usable) return {REGARD_ABLE, {implementation.device_type, index}, support};
    }
    if (availability.state == REGARD_NOT_BUILT) {
      availability = {REGARD_NO_DEVICE, {implementation.device_type, 0}, implementation.backend->support(0)};
    }
  }
  return availability;
}

}  // namespace regard
