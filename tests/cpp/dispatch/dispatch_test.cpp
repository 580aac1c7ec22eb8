// The dispatcher and the C ABI over a table of stand-in back ends, so that every path runs with no GPU.
#include <gtest/gtest.h>

#include <cstring>
#include <functional>

#include "capi/small_call.hpp"
#include "dispatch/table.hpp"

namespace regard {
namespace {

struct Behaviour {
  DeviceSupport support{.usable = true, .detail = "a stand-in", .variants = {"wide", "narrow"}};
  bool refuses = false;
  size_t workspace_bytes = 0;
  std::function<void(const Call&, const Execution&)> on_run = [](const Call&, const Execution&) {};
};

// It has one CUDA device, whose memory is the host's.
class StandIn final : public Backend {
 public:
  Behaviour behaviour;

  const DeviceSupport& support(int index) const override { return index == 0 ? behaviour.support : absent_; }
  std::string kernel_name(const Call& call) const override { return sentence("kernel ", call.variant); }
  size_t workspace_bytes(const Call& /*call*/) const override { return behaviour.workspace_bytes; }
  void run(const Call& call, const Execution& execution) const override { behaviour.on_run(call, execution); }

  std::optional<Refusal> check(const Call& call) const override {
    if (behaviour.refuses)
      return refuse("head_dim", "the head dim is ", call.problem.dim, ", but must be 64");
    return std::nullopt;
  }

 private:
  DeviceSupport absent_{.detail = "no such device"};
};

StandIn fast, general, vendor;
bool capturing = false;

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

Readback readback_for(regard_device_type /*type*/) {
  return {[](int, void*) { return capturing; },
          [](int, void*, const void* source, void* host, size_t bytes) { std::memcpy(host, source, bytes); }};
}

namespace test {
namespace {

using States = std::vector<regard_state>;

class Dispatch : public testing::Test, protected SmallCall {
 protected:
  Dispatch() {
    fast.behaviour = general.behaviour = vendor.behaviour = {};
    capturing = false;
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

TEST_F(Dispatch, DeviceIndicesAreCheckedOnlyOnRequestAndNeverUnderCapture) {
  page();
  problem.page_table.data = static_cast<int64_t*>(problem.page_table.data) + 2;
  problem.page_table.strides[0] = -2;  // the rows swap, and the longer sequence meets the unused entry
  EXPECT_EQ(forward(), REGARD_OK);
  const ScopedVariable variable("REGARD_CHECK", "1");
  EXPECT_EQ(forward(), REGARD_INVALID_VALUE);
  EXPECT_TRUE(last_error_has("page_table[0, 1] is -1"));
  capturing = true;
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
