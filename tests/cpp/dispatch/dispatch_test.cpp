// The dispatcher and the C ABI over a table of stand-in back ends, so that every path runs with no GPU.
#include <gtest/gtest.h>

#include <functional>

#include "capi/small_call.hpp"
#include "dispatch/table.hpp"

namespace regard {
namespace {

struct Behaviour {
  DeviceSupport support{.usable = true, .detail = "a stand-in", .variants = {"wide", "narrow"}};
  Features features{Feature::forward, Feature::float32};
  bool refuses = false;
  int plans_made = 0;
  size_t workspace_bytes = 0;
  std::function<void(const Call&, const Execution&)> on_run = [](const Call&, const Execution&) {};
};

// It has one CUDA device, whose memory is the host's.
class StandIn final : public Backend {
 public:
  mutable Behaviour behaviour;

  const DeviceSupport& support(int index) const override { return index == 0 ? behaviour.support : absent_; }
  Features features() const override { return behaviour.features; }

  Plan plan(const Call& call) const override {
    ++behaviour.plans_made;
    return {sentence("kernel ", call.variant), "q,k", behaviour.workspace_bytes,
            [this](const Call& bound, const Execution& execution) { behaviour.on_run(bound, execution); }};
  }

  std::optional<Refusal> check(const Call& call) const override {
    if (behaviour.refuses)
      return refuse("head_dim", "the head dim is ", call.problem.dim, ", but must be 64");
    return std::nullopt;
  }

 private:
  DeviceSupport absent_{.detail = "no such device"};
};

StandIn fast, general, vendor;

}  // namespace

std::span<const NamedBackend> backend_table() {
  static const Implementation implementations[] = {{REGARD_DEVICE_CPU, "REGARD_OFF", nullptr},
                                                   {REGARD_DEVICE_CUDA, "", &fast},
                                                   {REGARD_DEVICE_CUDA, "", &general},
                                                   {REGARD_DEVICE_HIP, "REGARD_GENERAL_HIP", nullptr},
                                                   {REGARD_DEVICE_CUDA, "", &vendor}};
  static const NamedBackend table[] = {{"off", {implementations, 1}},
                                       {"fast", {implementations + 1, 1}},
                                       {"general", {implementations + 2, 2}},
                                       {"vendor", {implementations + 4, 1}, true}};
  return table;
}

namespace test {
namespace {

using States = std::vector<regard_state>;

class Dispatch : public testing::Test, protected SmallCall {
 protected:
  Dispatch() {
    fast.behaviour = general.behaviour = vendor.behaviour = {};
    problem.device.type = REGARD_DEVICE_CUDA;
  }

  std::string chosen() const { return plan(problem, outputs).backend; }
  regard_verdict verdict(int backend) const { return regard::explain(problem, outputs)[backend]; }

  States states() const {
    States all;
    for (const regard_verdict& verdict : regard::explain(problem, outputs)) all.push_back(verdict.state);
    return all;
  }

  std::string printed_by_forward() const {
    testing::internal::CaptureStderr();
    EXPECT_EQ(forward(), REGARD_OK);
    return testing::internal::GetCapturedStderr();
  }
};

TEST_F(Dispatch, TakesTheFirstThatIsAble) {
  EXPECT_EQ(chosen(), "fast");
  EXPECT_EQ(states(), (States{REGARD_NOT_BUILT, REGARD_CHOSEN, REGARD_ABLE, REGARD_ABLE}));
  EXPECT_STREQ(verdict(2).reason, "fast ranks higher");

  fast.behaviour.refuses = true;
  EXPECT_EQ(chosen(), "general");
  EXPECT_EQ(states(), (States{REGARD_NOT_BUILT, REGARD_REFUSED, REGARD_CHOSEN, REGARD_ABLE}));
  EXPECT_STREQ(verdict(1).code, "head_dim");
  EXPECT_STREQ(verdict(1).reason, "the head dim is 8, but must be 64");
}

TEST_F(Dispatch, GivesEveryReasonWhereNoneWillRun) {
  fast.behaviour.refuses = true;
  general.behaviour.support = {.detail = "the driver is too old"};
  EXPECT_EQ(forward(), REGARD_UNSUPPORTED);
  EXPECT_STREQ(regard_last_error(),
               "no back end will run this call on cuda\n  fast: the head dim is 8, but must be 64\n"
               "  general: the driver is too old\n  vendor: it runs only when named");
  EXPECT_EQ(states(), (States{REGARD_NOT_BUILT, REGARD_REFUSED, REGARD_NO_DEVICE, REGARD_ABLE}));
}

TEST_F(Dispatch, JudgesEachDeviceOnItsOwn) {
  problem.device.index = 1;
  EXPECT_EQ(states(), (States{REGARD_NOT_BUILT, REGARD_NO_DEVICE, REGARD_NO_DEVICE, REGARD_NO_DEVICE}));
  problem.device = {REGARD_DEVICE_HIP, 0};
  EXPECT_STREQ(verdict(1).reason, "it runs on cuda, but the tensors are on hip");
  EXPECT_STREQ(verdict(2).reason, "it is not built; its switch is REGARD_GENERAL_HIP");
}

TEST_F(Dispatch, ANamedBackEndRunsOrFails) {
  problem.backend = "vendor";
  EXPECT_EQ(chosen(), "vendor");
  vendor.behaviour.refuses = true;
  EXPECT_EQ(forward(), REGARD_UNSUPPORTED);
  EXPECT_STREQ(regard_last_error(),
               "the back end vendor cannot run this call: the head dim is 8, but must be 64");
  problem.backend = "off";
  EXPECT_EQ(forward(), REGARD_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("not built"));
  problem.backend = "flash";
  EXPECT_EQ(forward(), REGARD_INVALID_VALUE);
  EXPECT_STREQ(regard_last_error(), "backend is 'flash', but must be one of off, fast, general, vendor");
}

TEST_F(Dispatch, AVariantReachesOnlyItsBackEnd) {
  problem.backend = "general:narrow";
  EXPECT_STREQ(plan(problem, outputs).kernel, "kernel narrow");
  problem.backend = "general:tall";
  EXPECT_EQ(states(), (States{REGARD_NOT_BUILT, REGARD_ABLE, REGARD_REFUSED, REGARD_ABLE}));
  EXPECT_STREQ(verdict(2).code, "variant");
  EXPECT_STREQ(backends()[2].variants, "wide,narrow");
}

TEST_F(Dispatch, TheEnvironmentIsReadOnEachCallAndYieldsToTheArgument) {
  EXPECT_EQ(chosen(), "fast");
  const ScopedVariable variable("REGARD_BACKEND", "general");
  EXPECT_EQ(chosen(), "general");
  problem.backend = "vendor";
  EXPECT_EQ(chosen(), "vendor");
}

TEST_F(Dispatch, AnExperimentalBackEndRunsOnlyOnRequest) {
  fast.behaviour.support.experimental = true;
  EXPECT_TRUE(backends()[1].experimental);
  EXPECT_EQ(chosen(), "general");
  problem.backend = "fast";
  EXPECT_EQ(chosen(), "fast");
  problem.backend = nullptr;
  const ScopedVariable variable("REGARD_EXPERIMENTAL", "1");
  EXPECT_EQ(chosen(), "fast");
}

TEST_F(Dispatch, PrintsOnlyWhenAsked) {
  EXPECT_EQ(printed_by_forward(), "");
  const ScopedVariable variable("REGARD_LOG", "1");
  problem.backend = "fast:wide";
  EXPECT_EQ(
      printed_by_forward(),
      "regard: forward on cuda:0, float32, batch 2, heads 4/2, tokens 3/5, dims 8/6: fast (kernel wide)\n");
}

TEST_F(Dispatch, ABackEndNeverGetsLessWorkspaceThanItAskedFor) {
  alignas(REGARD_WORKSPACE_ALIGNMENT) char memory[128];
  std::vector<void*> seen;
  fast.behaviour.workspace_bytes = 100;
  fast.behaviour.on_run = [&](const Call&, const Execution& given) { seen.push_back(given.workspace); };
  const auto forward_with = [&](void* workspace, size_t bytes) {
    execution.workspace = workspace;
    execution.workspace_bytes = bytes;
    return forward();
  };
  EXPECT_EQ(plan(problem, outputs).workspace_bytes, 100U);
  EXPECT_EQ(forward_with(memory, 99), REGARD_INVALID_VALUE);
  EXPECT_TRUE(last_error_has("workspace_bytes is 99, but this call needs 100"));
  EXPECT_EQ(forward_with(nullptr, 100), REGARD_INVALID_VALUE);
  EXPECT_EQ(forward_with(memory + 8, 100), REGARD_INVALID_VALUE);
  EXPECT_EQ(forward_with(memory, 100), REGARD_OK);
  EXPECT_EQ(seen, std::vector<void*>{memory});
}

TEST_F(Dispatch, RefusesOnABackEndsBehalfWhatItHasNotDeclared) {
  general.behaviour.features.add(Feature::softcap);
  problem.has_softcap = true;
  problem.softcap = 30;
  EXPECT_EQ(chosen(), "general");
  EXPECT_STREQ(verdict(1).code, "option");
  EXPECT_STREQ(verdict(1).reason, "it does not take softcap");

  general.behaviour.features = {Feature::forward, Feature::float16, Feature::softcap};
  EXPECT_STREQ(verdict(2).code, "dtype");
  EXPECT_STREQ(verdict(2).reason, "it does not take float32");
  general.behaviour.features = {Feature::backward, Feature::float32, Feature::softcap};
  EXPECT_STREQ(verdict(2).reason, "it does not take forward");
  EXPECT_EQ(forward(), REGARD_UNSUPPORTED);
}

// So that a new row cannot reach a back end that knows nothing of it, unless the row says that all take it.
TEST(Features, EveryArgumentThatIsGivenCounts) {
  Problem problem;
  problem.q.dtype = DType::float32;
  for (const Argument& argument : arguments) {
    Description given;
    auto* field = const_cast<std::byte*>(given.field(argument));
    if (argument.kind == Kind::tensor) field += offsetof(regard_tensor, dtype);
    if (argument.flag != Argument::no_flag)
      field = reinterpret_cast<std::byte*>(&given.problem) + argument.flag;
    *field = std::byte{1};
    if (argument.kind == Kind::text) *reinterpret_cast<const char**>(field) = "text";
    const Features features = features_of(given, problem);
    const Features basic{Feature::forward, Feature::float32};
    EXPECT_TRUE(features.has(argument.feature)) << argument.name;
    EXPECT_EQ(basic.includes(features), argument.feature == Feature::basic) << argument.name;
  }
}

TEST_F(Dispatch, APlanIsMadeOnceAndRunsOnAnyDataOfItsForm) {
  const regard_call call{sizeof call, REGARD_FORWARD, &problem, &outputs};
  regard_plan_handle handle = nullptr;
  ASSERT_EQ(regard_plan_create(&call, &handle), REGARD_OK);
  regard_plan described{sizeof described};
  ASSERT_EQ(regard_plan_describe(handle, &described), REGARD_OK);
  EXPECT_STREQ(described.backend, "fast");
  EXPECT_STREQ(described.copies, "q,k");

  std::vector<std::pair<void*, uint64_t>> seen;
  fast.behaviour.on_run = [&](const Call& bound, const Execution&) {
    seen.emplace_back(bound.problem.q.data, bound.problem.dropout.seed);
  };
  auto* const first = static_cast<std::byte*>(problem.q.data);
  EXPECT_EQ(regard_plan_run(handle, &call, nullptr), REGARD_OK);
  problem.q.data = first + REGARD_ALIGNMENT;
  problem.dropout_seed = 7;
  EXPECT_TRUE(regard_plan_fits(handle, &call));
  EXPECT_EQ(regard_plan_run(handle, &call, nullptr), REGARD_OK);
  EXPECT_EQ(seen, (decltype(seen){{first, 0}, {first + REGARD_ALIGNMENT, 7}}));
  EXPECT_EQ(fast.behaviour.plans_made, 1);
  {
    const ScopedVariable variable("REGARD_BACKEND", "general");
    EXPECT_FALSE(regard_plan_fits(handle, &call));
    EXPECT_EQ(regard_plan_run(handle, &call, nullptr), REGARD_OK);
  }
  regard_plan_destroy(handle);
}

TEST_F(Dispatch, APlanRefusesAnyOtherCall) {
  const regard_call call{sizeof call, REGARD_FORWARD, &problem, &outputs};
  regard_plan_handle handle = nullptr;
  ASSERT_EQ(regard_plan_create(&call, &handle), REGARD_OK);
  const std::pair<std::function<void(regard_problem&)>, const char*> changes[] = {
      {[](auto& p) { p.q.data = static_cast<float*>(p.q.data) + 1; }, "in the alignment of q,"},
      {[](auto& p) { p.k.strides[0] *= 2; }, "in the type, shape or strides of k,"},
      {[](auto& p) { --p.v.shape[1]; }, "in the type, shape or strides of v,"},
      {[](auto& p) { p.sinks = p.q; }, "in whether it gives sinks,"},
      {[](auto& p) { p.sinks.data = p.q.data; }, "in whether it gives sinks,"},
      {[](auto& p) { p.causal = true; }, "in causal,"},
      {[](auto& p) { p.has_scale = true; }, "in scale,"},
      {[](auto& p) { p.scale = 1; }, "in scale,"},
      {[](auto& p) { p.dropout_origin[3] = 1; }, "in dropout_origin,"},
      {[](auto& p) { p.device.index = 1; }, "in its device,"},
      {[](auto& p) { p.backend = "general"; }, "in backend,"},
  };
  for (const auto& [change, message] : changes) {
    const regard_problem before = problem;
    change(problem);
    EXPECT_FALSE(regard_plan_fits(handle, &call));
    EXPECT_EQ(regard_plan_run(handle, &call, nullptr), REGARD_INVALID_VALUE);
    EXPECT_TRUE(last_error_has(message)) << regard_last_error();
    problem = before;
  }
  EXPECT_TRUE(regard_plan_fits(handle, &call));
  regard_plan_destroy(handle);
}

TEST_F(Dispatch, ADevicesFaultFailsOneLaterCall) {
  int runs = 0;
  fast.behaviour.on_run = [&](const Call&, const Execution& given) {
    if (runs++ == 0) *given.pending = {Rule::page, Role::key, 1, -1};
  };
  EXPECT_EQ(forward(), REGARD_OK);
  EXPECT_EQ(regard_take_pending_error({REGARD_DEVICE_CUDA, 1}), REGARD_OK);
  EXPECT_EQ(forward(), REGARD_INVALID_VALUE);
  EXPECT_TRUE(last_error_has("an earlier call on cuda:0 gave NaN: page_table holds -1 for sequence 1"));
  EXPECT_EQ(runs, 1);
  EXPECT_EQ(forward(), REGARD_OK);
}

TEST_F(Dispatch, NoExceptionCrossesTheAbi) {
  const auto status_after = [&](const auto& thrown) {
    fast.behaviour.on_run = [=](const Call&, const Execution&) { throw thrown; };
    return forward();
  };
  EXPECT_EQ(status_after(std::bad_alloc()), REGARD_OUT_OF_MEMORY);
  EXPECT_EQ(status_after(42), REGARD_INTERNAL_ERROR);
  EXPECT_EQ(status_after(std::logic_error(std::string(5000, 'x'))), REGARD_INTERNAL_ERROR);
  EXPECT_EQ(status_after(StatusError(REGARD_DEVICE_ERROR, "it fell off the bus")), REGARD_DEVICE_ERROR);
  EXPECT_STREQ(regard_last_error(), "it fell off the bus");
}

}  // namespace
}  // namespace test
}  // namespace regard
