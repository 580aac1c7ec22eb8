#include "hip/stand_in.hpp"

#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "arch/emu/launcher.hpp"
#include "hip/code_object.hpp"

#if HIP_VERSION_MAJOR >= 6
#include <hip/hip_deprecated.h>
#undef hipGetDeviceProperties
using OldProperties = hipDeviceProp_tR0000;
#else
using OldProperties = hipDeviceProp_t;
#endif

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-*): HIP's header chooses the names.

using Work = std::function<hipError_t()>;

struct ihipGraph : std::vector<Work> {};
struct hipGraphExec : std::vector<Work> {};
struct ihipEvent_t : std::chrono::steady_clock::time_point {};
struct ihipStream_t {
  int device = 0;
  std::optional<ihipGraph> capture;
};
struct ihipModuleSymbol_t {
  std::string name;
  int device = 0;
  uint32_t argument_bytes = 0;
};
struct ihipModule_t : std::map<std::string, ihipModuleSymbol_t> {};

namespace regard::stand_in {
namespace {

struct Gpu {
  const char* target;
  unsigned machine;
  const char* layout;
  int wave_size;
};
constexpr std::array<Gpu, device_count> gpus = {{{"gfx942:sramecc+:xnack-", 0x4C, "cdna", 64},
                                                 {"gfx1100", 0x41, "rdna3", 32},
                                                 {"gfx1100", 0x41, "rdna4", 32},
                                                 {"gfx1030", 0x36, "", 32}}};
constexpr unsigned shared_bytes_per_block = 65536;

std::mutex allocations_mutex;
std::vector<emu::Region> allocations;
std::array<std::atomic<int>, device_count> loads;

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local std::string complaint, doomed_function;
thread_local std::vector<Launch> launches;
thread_local std::vector<std::string> calls;

hipError_t refuse(hipError_t error, std::string why) {
  complaint = std::move(why);
  return last_error = error;
}

hipError_t enter(const char* function) {
  calls.emplace_back(function);
  if (doomed_function != function) return hipSuccess;
  doomed_function.clear();
  return refuse(hipErrorUnknown, "a planned failure");
}

// Work is done at once, unless the stream is being captured.
hipError_t enqueue(hipStream_t stream, const Work& work) {
  if (stream == nullptr || !stream->capture) return work();
  stream->capture->push_back(work);
  return hipSuccess;
}

hipError_t emulate(const Launch& launch, const emu::Kernel& kernel, const void* params) {
  const auto regions = (std::scoped_lock(allocations_mutex), std::vector(allocations));
  try {
    emu::run({launch.kernel,
              kernel.body,
              params,
              {launch.blocks, kernel.waves, launch.shared_bytes},
              gpus[launch.device].wave_size,
              regions});
  } catch (const std::exception& fault) {
    return refuse(hipErrorLaunchFailure, fault.what());
  }
  return hipSuccess;
}

}  // namespace

std::vector<Launch> take_launches() { return std::exchange(launches, {}); }
std::vector<std::string> take_calls() { return std::exchange(calls, {}); }
void fail_next(const std::string& function) { doomed_function = function; }
int modules_loaded(int device) { return loads[device]; }

}  // namespace regard::stand_in

using namespace regard;
using namespace regard::stand_in;

#define ENTER() \
  if (const hipError_t planned = enter(__func__); planned != hipSuccess) return planned

extern "C" {

// ---- Errors and devices ----

const char* hipGetErrorString(hipError_t /*error*/) { return complaint.c_str(); }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDeviceCount(int* count) {
  *count = device_count;
  return hipSuccess;
}

__attribute__((visibility("default"))) hipError_t hipGetDeviceProperties(OldProperties* properties,
                                                                         int device) {
  *properties = {};
  std::strcpy(properties->name, "Stand-in");
  std::strcpy(properties->gcnArchName, gpus.at(device).target);
  properties->sharedMemPerBlock = shared_bytes_per_block;
  properties->multiProcessorCount = 6;
  properties->l2CacheSize = 4 << 20;
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  ENTER();
  current_device = device;
  return hipSuccess;
}

// ---- Kernels ----

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  ENTER();
  const CodeObject code(image);
  if (code.machine != gpus[current_device].machine) return refuse(hipErrorNoBinaryForGpu, "the wrong code");
  ++loads[current_device];
  *module = new ihipModule_t;
  for (const auto& [name, bytes] : code.argument_bytes) (**module)[name] = {name, current_device, bytes};
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  ENTER();
  if (!module->contains(name)) return refuse(hipErrorNotFound, "no such kernel");
  *function = &module->at(name);
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads, unsigned threads_y, unsigned threads_z,
                                 unsigned shared_bytes, hipStream_t stream, void** arguments, void** extra) {
  ENTER();
  if (function->device != current_device || (stream != nullptr && stream->device != current_device)) {
    return refuse(hipErrorInvalidDevice, "another device is current");
  }
  const Gpu& gpu = gpus[current_device];
  const emu::Kernel* kernel = emu::find_kernel(gpu.layout, function->name);
  if (kernel == nullptr) return refuse(hipErrorNotFound, function->name + " is not emulated");
  if (blocks == 0 || uint64_t{blocks} * threads > UINT32_MAX || shared_bytes > shared_bytes_per_block ||
      std::cmp_not_equal(threads, kernel->waves * gpu.wave_size) ||
      blocks_y * blocks_z * threads_y * threads_z != 1) {
    return refuse(hipErrorInvalidConfiguration, "a grid that the device or the kernel cannot have");
  }
  if (extra != nullptr ||
      function->argument_bytes != round_up(kernel->params_bytes, sizeof(int64_t)) + sizeof(int64_t)) {
    return refuse(hipErrorInvalidValue, "the host and the device disagree about the arguments");
  }

  const Launch launch = launches.emplace_back(
      Launch{function->name, current_device, stream, *static_cast<int64_t*>(arguments[1]), blocks,
             static_cast<int>(threads), static_cast<int>(shared_bytes)});
  const auto* first = static_cast<const std::byte*>(arguments[0]);
  const std::vector params(first, first + kernel->params_bytes);
  return enqueue(stream, [=] { return emulate(launch, *kernel, params.data()); });
}

// ---- Memory ----

hipError_t hipMalloc(void** memory, size_t bytes) {
  ENTER();
  auto* begin = new (std::align_val_t{256}) std::byte[bytes];
  const std::scoped_lock lock(allocations_mutex);
  allocations.push_back({begin, begin + bytes, true});
  *memory = begin;
  return hipSuccess;
}

hipError_t hipFree(void* memory) {
  const std::scoped_lock lock(allocations_mutex);
  std::erase_if(allocations, [&](const emu::Region& region) { return region.begin == memory; });
  ::operator delete[](memory, std::align_val_t{256});
  return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  thread_local hipStreamCaptureMode current = hipStreamCaptureModeGlobal;
  std::swap(current, *mode);
  return hipSuccess;
}

hipError_t hipHostRegister(void* memory, size_t bytes, unsigned flags) {
  if (flags != (hipHostRegisterPortable | hipHostRegisterMapped))
    return refuse(hipErrorInvalidValue, "flags");
  const std::scoped_lock lock(allocations_mutex);
  allocations.push_back({static_cast<std::byte*>(memory), static_cast<std::byte*>(memory) + bytes, true});
  return hipSuccess;
}

hipError_t hipHostGetDevicePointer(void** mapped, void* memory, unsigned /*flags*/) {
  const std::scoped_lock lock(allocations_mutex);
  if (std::ranges::find(allocations, memory, &emu::Region::begin) == allocations.end())
    return refuse(hipErrorInvalidValue, "memory that is not registered");
  *mapped = memory;
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  ENTER();
  return enqueue(stream, [=] { return std::memset(to, value, bytes), hipSuccess; });
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  ENTER();
  if (kind != hipMemcpyDeviceToHost && kind != hipMemcpyDefault)
    return refuse(hipErrorInvalidValue, "a kind");
  return enqueue(stream, [=] { return std::memmove(to, from, bytes), hipSuccess; });
}

// ---- Streams, graphs and events ----

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  if (flags != hipStreamNonBlocking) return refuse(hipErrorInvalidValue, "a blocking stream");
  *stream = new ihipStream_t{current_device};
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  ENTER();
  if (stream != nullptr && stream->capture)
    return refuse(hipErrorStreamCaptureUnsupported, "a captured wait");
  return hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t /*stream*/) {
  thread_local bool ready = true;
  ready = !ready;
  return ready ? hipSuccess : hipErrorNotReady;
}

hipError_t hipStreamAddCallback(hipStream_t stream, hipStreamCallback_t callback, void* data,
                                unsigned /*flags*/) {
  callback(stream, hipSuccess, data);
  return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  *status = stream != nullptr && stream->capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  if (mode != hipStreamCaptureModeThreadLocal) return refuse(hipErrorInvalidValue, "a global capture");
  stream->capture.emplace();
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  *graph = new ihipGraph(std::exchange(stream->capture, {}).value());
  return hipSuccess;
}

hipError_t hipGraphInstantiate(hipGraphExec_t* replay, hipGraph_t graph, hipGraphNode_t* /*culprit*/,
                               char* /*log*/, size_t /*log_bytes*/) {
  *replay = new hipGraphExec{*graph};
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t replay, hipStream_t /*stream*/) {
  for (const Work& work : *replay) {
    if (const hipError_t error = work(); error != hipSuccess) return error;
  }
  return hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t* event) { return *event = new ihipEvent_t, hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t /*event*/) { return hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t /*stream*/) {
  *event = {std::chrono::steady_clock::now()};
  return hipSuccess;
}
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count();
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) { return delete stream, hipSuccess; }
hipError_t hipGraphDestroy(hipGraph_t graph) { return delete graph, hipSuccess; }
hipError_t hipGraphExecDestroy(hipGraphExec_t replay) { return delete replay, hipSuccess; }
hipError_t hipEventDestroy(hipEvent_t event) { return delete event, hipSuccess; }

}  // extern "C"

// NOLINTEND(readability-identifier-naming, readability-inconsistent-*)
