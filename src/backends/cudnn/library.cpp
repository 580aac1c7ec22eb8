#include "backends/cudnn/library.hpp"

#include <cudnn.h>
#include <dlfcn.h>

#include "base/error.hpp"

namespace regard::cudnn {
namespace {

// The oldest that this back end has been checked with.
constexpr size_t oldest_version = 91900;

std::string version_name(size_t version) {
  return sentence("cuDNN ", version / 10000, '.', version / 100 % 100, '.', version % 100);
}

Library open_library() {
  void* handle = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_LOCAL);
  if (handle == nullptr)
    return {nullptr, "cuDNN 9 is not installed: libcudnn.so.9 is not on the library path"};
  const auto get_version = reinterpret_cast<decltype(&cudnnGetVersion)>(dlsym(handle, "cudnnGetVersion"));
  const size_t version = get_version != nullptr ? get_version() : 0;
  if (version < oldest_version) {
    return {nullptr, sentence("it needs ", version_name(oldest_version), " or later, but found ",
                              version_name(version))};
  }
  return {handle, version_name(version)};
}

void* symbol(const char* name) {
  void* address = dlsym(library().handle, name);
  if (address == nullptr) fail(REGARD_UNSUPPORTED, library().detail, " has no function ", name);
  return address;
}

}  // namespace

const Library& library() {
  static const Library once = open_library();
  return once;
}

}  // namespace regard::cudnn

// The functions that the front end links against. They are not exported. The front end's own dynamic loading
// is not used, since it would also need a shared CUDA runtime, and fails where two are installed.
#define REGARD_OPENED(function) reinterpret_cast<decltype(&(function))>(regard::cudnn::symbol(#function))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
size_t cudnnGetVersion() { return REGARD_OPENED(cudnnGetVersion)(); }

const char* cudnnGetErrorString(cudnnStatus_t status) { return REGARD_OPENED(cudnnGetErrorString)(status); }

void cudnnGetLastErrorString(char* message, size_t size) {
  REGARD_OPENED(cudnnGetLastErrorString)(message, size);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return REGARD_OPENED(cudnnCreate)(handle); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return REGARD_OPENED(cudnnSetStream)(handle, stream);
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return REGARD_OPENED(cudnnGetStream)(handle, stream);
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  return REGARD_OPENED(cudnnBackendCreateDescriptor)(type, descriptor);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return REGARD_OPENED(cudnnBackendDestroyDescriptor)(descriptor);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return REGARD_OPENED(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  return REGARD_OPENED(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                                       void* values) {
  return REGARD_OPENED(cudnnBackendGetAttribute)(descriptor, name, type, room, count, values);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t tensors) {
  return REGARD_OPENED(cudnnBackendExecute)(handle, plan, tensors);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
