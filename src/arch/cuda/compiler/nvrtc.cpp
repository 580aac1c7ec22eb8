#include "arch/cuda/compiler/nvrtc.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "arch/cuda/compiler/disk_cache.hpp"
#include "arch/cuda/compiler/headers.hpp"
#include "base/environment.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

constexpr int oldest_version = 12080;  // as CUDA_VERSION counts

// These are given to NVRTC as empty files. prelude.cuh has what the kernels use of them.
constexpr const char* standard_headers[] = {"cfloat",      "cstddef",    "cstdint",  "cuda.h",
                                            "math.h",      "stdbool.h",  "stddef.h", "stdint.h",
                                            "string_view", "type_traits"};

// Python's site-packages folders, found from the paths of the libraries that the process has loaded.
std::vector<std::string> package_folders() {
  std::vector<std::string> folders;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        constexpr std::string_view ending = "-packages/";
        const std::string_view path = library->dlpi_name;
        const size_t place = path.rfind(ending);
        if (place == std::string_view::npos) return 0;
        auto& all = *static_cast<std::vector<std::string>*>(found);
        const std::string_view folder = path.substr(0, place + ending.size());
        if (std::ranges::find(all, folder) == all.end()) all.emplace_back(folder);
        return 0;
      },
      &folders);
  return folders;
}

// The paths to try, in order. None is of a newer major version, whose code the driver might reject.
std::vector<std::string> places_to_look() {
  if (const std::string_view chosen = environment_text("REGARD_NVRTC"); !chosen.empty()) {
    if (chosen == "0") return {};
    return {std::string(chosen)};
  }
  std::vector<std::string> paths;
  for (int major = CUDA_VERSION / 1000; major >= oldest_version / 1000; --major) {
    const std::string file = sentence("libnvrtc.so.", major);
    for (const std::string& packages : package_folders()) {
      paths.push_back(sentence(packages, "nvidia/cu", major, "/lib/", file));
      paths.push_back(sentence(packages, "nvidia/cuda_nvrtc/lib/", file));
    }
    paths.push_back(file);
    paths.push_back("/usr/local/cuda/lib64/" + file);
  }
  return paths;
}

// NVRTC's functions, declared here since a toolkit may lack nvrtc.h. Each returns 0 for success.
struct Nvrtc {
  struct Program;

  int (*create)(Program**, const char*, const char*, int, const char* const*, const char* const*) = nullptr;
  int (*destroy)(Program**) = nullptr;
  int (*compile)(Program*, int, const char* const*) = nullptr;
  int (*log_size)(Program*, size_t*) = nullptr;
  int (*log)(Program*, char*) = nullptr;
  int (*cubin_size)(Program*, size_t*) = nullptr;
  int (*cubin)(Program*, char*) = nullptr;
  int version = 0;
  std::vector<int> architectures;

  bool take_from(void* library) {
    const auto find = [library]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
      return function != nullptr;
    };
    int (*get_version)(int*, int*) = nullptr;
    int (*count_architectures)(int*) = nullptr;
    int (*list_architectures)(int*) = nullptr;
    int major = 0;
    int minor = 0;
    int count = 0;
    if (!(find(create, "nvrtcCreateProgram") && find(destroy, "nvrtcDestroyProgram") &&
          find(compile, "nvrtcCompileProgram") && find(log_size, "nvrtcGetProgramLogSize") &&
          find(log, "nvrtcGetProgramLog") && find(cubin_size, "nvrtcGetCUBINSize") &&
          find(cubin, "nvrtcGetCUBIN") && find(get_version, "nvrtcVersion") &&
          find(count_architectures, "nvrtcGetNumSupportedArchs") &&
          find(list_architectures, "nvrtcGetSupportedArchs") && get_version(&major, &minor) == 0 &&
          count_architectures(&count) == 0))
      return false;
    version = 1000 * major + 10 * minor;
    architectures.resize(count);
    return version >= oldest_version && list_architectures(architectures.data()) == 0;
  }
};

Nvrtc open_nvrtc() {
  for (const std::string& path : places_to_look()) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) continue;
    if (Nvrtc nvrtc; nvrtc.take_from(library)) {
      // NVRTC opens this library by its bare name, and pip's folder is on no search path, so load it first.
      const std::string builtins = sentence(path.substr(0, path.rfind('/') + 1), "libnvrtc-builtins.so.",
                                            nvrtc.version / 1000, '.', nvrtc.version % 1000 / 10);
      dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
      return nvrtc;
    }
    dlclose(library);
  }
  return {};
}

const Nvrtc& nvrtc() {
  static const Nvrtc once = open_nvrtc();
  return once;
}

std::vector<std::string> options_for(int architecture) {
  std::vector<std::string> options{
      sentence("--gpu-architecture=sm_", architecture, architecture == 90 ? "a" : ""),
      "--std=c++20",
      "--device-as-default-execution-space",
      "--pre-include=arch/cuda/compiler/prelude.cuh",
      "-DNDEBUG",
      sentence("-DREGARD_TENSOR_MAP_ALIGNMENT=", alignof(CUtensorMap))};
  if (nvrtc().version >= 13000) options.emplace_back("--no-cache");  // disk_cache.hpp already caches
  return options;
}

uint64_t checksum_of_headers() {
  std::string all;
  for (const Header& header : embedded_headers()) all.append(header.name).append(header.text);
  return checksum_of(all);
}

}  // namespace

bool can_compile(int architecture) { return std::ranges::count(nvrtc().architectures, architecture) != 0; }

std::string describe_compiler(int architecture) {
  static const uint64_t headers = checksum_of_headers();
  return sentence("NVRTC ", nvrtc().version, ", headers ", headers, ", ",
                  joined(options_for(architecture), " "));
}

std::string compile(std::string_view source, int architecture) {
  std::vector<const char*> names(std::begin(standard_headers), std::end(standard_headers));
  std::vector<const char*> texts(names.size(), "");
  for (const Header& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  Nvrtc::Program* program = nullptr;
  if (nvrtc().create(&program, std::string(source).c_str(), "kernel.cu", static_cast<int>(names.size()),
                     texts.data(), names.data()) != 0)
    fail(REGARD_INTERNAL_ERROR, "NVRTC failed to start a program");
  const auto destroy = [](Nvrtc::Program* done) { nvrtc().destroy(&done); };
  const std::unique_ptr<Nvrtc::Program, decltype(destroy)> owner(program);

  const auto result = [program](auto get_size, auto get) {
    size_t size = 0;
    std::string bytes(get_size(program, &size) == 0 ? size : 0, '\0');
    return get(program, bytes.data()) == 0 ? bytes : "";
  };
  const std::vector<std::string> options = options_for(architecture);
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), &std::string::c_str);
  const bool compiled = nvrtc().compile(program, static_cast<int>(words.size()), words.data()) == 0;
  std::string cubin = compiled ? result(nvrtc().cubin_size, nvrtc().cubin) : "";
  if (cubin.empty())
    fail(REGARD_INTERNAL_ERROR, "NVRTC failed to compile a kernel, which REGARD_NVRTC=0 would do without: ",
         result(nvrtc().log_size, nvrtc().log).c_str());
  return cubin;
}

}  // namespace regard::cuda
