// What the library asks of HIP. Calls are captured in a graph that is never replayed, so no kernel runs.
#include <gtest/gtest.h>
#include <hip/hip_runtime_api.h>

#include <thread>

#include "capi/small_call.hpp"
#include "hip/hip_call.hpp"
#include "hip/stand_in.hpp"

namespace regard::test {
namespace {

using namespace stand_in;

class CapturedStream {
 public:
  explicit CapturedStream(int device) {
    EXPECT_EQ(hipSetDevice(device), hipSuccess);
    EXPECT_EQ(hipStreamCreateWithFlags(&stream_, hipStreamNonBlocking), hipSuccess);
    EXPECT_EQ(hipStreamBeginCapture(stream_, hipStreamCaptureModeThreadLocal), hipSuccess);
    EXPECT_EQ(hipSetDevice(gfx1030), hipSuccess);
    take_calls();
    take_launches();
  }
  CapturedStream(const CapturedStream&) = delete;
  CapturedStream& operator=(const CapturedStream&) = delete;
  ~CapturedStream() { EXPECT_EQ(hipStreamDestroy(stream_), hipSuccess); }

  void* get() const { return stream_; }

 private:
  hipStream_t stream_ = nullptr;
};

int current_device() {
  int device = -1;
  EXPECT_EQ(hipGetDevice(&device), hipSuccess);
  return device;
}

// It comes first, and is alone in using a device that has loaded nothing yet.
TEST(HipHost, LoadsKernelsOnceAndRecoversFromAFailedLoad) {
  const HipCall call(gfx1100);
  fail_next("hipModuleLoadData");
  EXPECT_EQ(call.run(CapturedStream(gfx1100).get()), REGARD_DEVICE_ERROR);
  EXPECT_STREQ(regard_last_error(), "HIP failed to load the kernels for gfx1100: a planned failure");

  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] { EXPECT_EQ(call.run(CapturedStream(gfx1100).get()), REGARD_OK); });
  }
  threads.clear();
  EXPECT_EQ(modules_loaded(gfx1100), 1);
}

TEST(HipHost, IsExperimentalAndRunsOnlyOnRequest) {
  const auto infos = backends();
  const auto& tile = *std::ranges::find(infos, std::string_view("tile"), &regard_backend_info::name);
  if (tile.device.type == REGARD_DEVICE_HIP) {  // an NVIDIA GPU would be named first
    EXPECT_TRUE(tile.experimental);
    EXPECT_STREQ(tile.detail, "Stand-in (gfx942)");
  }

  HipCall call(gfx942);
  EXPECT_EQ(call.tile_verdict().state, REGARD_CHOSEN);
  call.problem.backend = nullptr;
  EXPECT_EQ(call.run(nullptr), REGARD_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("REGARD_EXPERIMENTAL=1")) << regard_last_error();
  const ScopedVariable allowed("REGARD_EXPERIMENTAL", "1");
  EXPECT_EQ(call.tile_verdict().state, REGARD_CHOSEN);
}

TEST(HipHost, NamesAnArchitectureThatWasNotBuiltAndADeviceThatIsNotThere) {
  EXPECT_EQ(HipCall(gfx1030).run(nullptr), REGARD_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("is gfx1030, but REGARD_HIP_ARCHITECTURES had only gfx")) << regard_last_error();
  EXPECT_STREQ(HipCall(device_count).tile_verdict().reason, "there is no HIP device 4; this machine has 4");
}

TEST(HipHost, LaunchesOnTheCallersStreamAndDoesNothingElse) {
  for (const auto& [device, wave_size] : {std::pair{gfx942, 64}, {gfx1100, 32}}) {
    ASSERT_EQ(HipCall(device).run(CapturedStream(device).get()), REGARD_OK) << regard_last_error();

    const CapturedStream stream(device);
    ASSERT_EQ(HipCall(device).run(stream.get()), REGARD_OK);
    EXPECT_EQ(take_calls(),
              (std::vector<std::string>{"hipSetDevice", "hipModuleLaunchKernel", "hipSetDevice"}));
    EXPECT_EQ(current_device(), gfx1030);
    const Launch launch = take_launches().at(0);
    EXPECT_TRUE(launch.kernel.starts_with("tile_out_bfloat16_plain_d64")) << launch.kernel;
    EXPECT_EQ(launch.device, device);
    EXPECT_EQ(launch.stream, stream.get());
    EXPECT_EQ(launch.blocks, 2 * 3);
    EXPECT_EQ(launch.threads, 4 * wave_size);
  }
}

TEST(HipHost, SplitsAGridOfMoreThreadsThanOneDispatchCounts) {
  constexpr int64_t batch = 10'000'000;
  ASSERT_EQ(HipCall(gfx942, batch).run(CapturedStream(gfx942).get()), REGARD_OK) << regard_last_error();
  int64_t blocks = 0;
  for (const Launch& launch : take_launches()) {
    EXPECT_EQ(launch.first_block, blocks);
    blocks += launch.blocks;
  }
  EXPECT_EQ(blocks, batch * 3);
}

TEST(HipHost, AFailureLeavesNoErrorAndNoOtherDeviceBehind) {
  const CapturedStream stream(gfx942);
  for (const char* function : {"hipSetDevice", "hipModuleLaunchKernel"}) {
    fail_next(function);
    EXPECT_EQ(HipCall(gfx942).run(stream.get()), REGARD_DEVICE_ERROR);
    EXPECT_TRUE(last_error_has("a planned failure")) << regard_last_error();
    EXPECT_EQ(hipGetLastError(), hipSuccess);
    EXPECT_EQ(current_device(), gfx1030);
  }
}

TEST(HipHost, ChecksIndicesOnRequestExceptDuringCapture) {
  const ScopedVariable checked("REGARD_CHECK", "1");
  const int32_t lengths[] = {100, 101};
  HipCall call(gfx942);
  call.problem.seqlens_kv = tensor(lengths, REGARD_INT32, {2});
  EXPECT_EQ(call.run(nullptr), REGARD_INVALID_VALUE);
  EXPECT_TRUE(last_error_has("101")) << regard_last_error();
  EXPECT_EQ(call.run(CapturedStream(gfx942).get()), REGARD_OK) << regard_last_error();
}

}  // namespace
}  // namespace regard::test
