#include "arch/cuda/compiler/compiled_kernel.hpp"

#include <map>
#include <mutex>

#include "arch/cuda/compiler/disk_cache.hpp"
#include "arch/cuda/compiler/nvrtc.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

struct Entry {
  std::mutex mutex;  // one for each entry, so that compiling holds up no other kernel's launch
  std::string cubin;
  Kernel kernel;
};

Entry& entry_for(std::string_view source, int architecture) {
  using BySource = std::map<std::string, Entry, std::less<>>;
  static std::mutex mutex;
  static auto& entries = *new std::map<int, BySource>;  // never freed: a thread may launch during exit
  const std::scoped_lock lock(mutex);
  BySource& by_source = entries[architecture];
  const auto found = by_source.find(source);
  return found != by_source.end() ? found->second : by_source[std::string(source)];
}

// A CUDA library belongs to no context. The driver loads it into each one that launches its kernel.
const void* load(const std::string& cubin) {
  const RelaxedCapture relaxed;
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load a compiled kernel");
  check(cudaLibraryEnumerateKernels(&kernel, 1, library), "find a compiled kernel");
  return kernel;
}

}  // namespace

Kernel& compiled_kernel(std::string_view source, int architecture) {
  Entry& entry = entry_for(source, architecture);
  const std::scoped_lock lock(entry.mutex);
  if (entry.kernel.function == nullptr) {
    entry.cubin = cached_on_disk(sentence(describe_compiler(architecture), '\n', source),
                                 [&] { return compile(source, architecture); });
    entry.kernel.function = load(entry.cubin);
  }
  return entry.kernel;
}

}  // namespace regard::cuda
