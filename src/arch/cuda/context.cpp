#include "arch/cuda/context.hpp"

#include <cuda.h>

#include "arch/cuda/runtime.hpp"
#include "base/error.hpp"

namespace regard::cuda {
namespace {

struct Driver {
  decltype(&cuCtxGetCurrent) get_current = REGARD_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set_current = REGARD_DRIVER_FUNCTION(cuCtxSetCurrent);
  decltype(&cuCtxGetDevice) get_device = REGARD_DRIVER_FUNCTION(cuCtxGetDevice);
  decltype(&cuCtxGetId) get_id = REGARD_DRIVER_FUNCTION(cuCtxGetId);
  decltype(&cuStreamGetCtx) context_of_stream = REGARD_DRIVER_FUNCTION(cuStreamGetCtx);
  decltype(&cuDevicePrimaryCtxRetain) retain_primary = REGARD_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  decltype(&cuDevicePrimaryCtxRelease) release_primary = REGARD_DRIVER_FUNCTION(cuDevicePrimaryCtxRelease);
};

const Driver& driver() {
  static const Driver once;
  return once;
}

void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) fail(REGARD_DEVICE_ERROR, "CUDA failed to ", action, ": error ", result);
}

}  // namespace

DeviceScope::DeviceScope(int index, void* stream, Primary primary) : index_(index) {
  CUcontext context = nullptr;
  check(driver().get_current(&context), "name the current context");
  previous_ = current_ = context;
  if (stream != nullptr &&
      driver().context_of_stream(static_cast<CUstream>(stream), &context) == CUDA_SUCCESS)
    enter(context);
  if (CUdevice device = -1;
      current_ != nullptr && driver().get_device(&device) == CUDA_SUCCESS && device == index)
    return;

  enter(previous_);  // so that a failure leaves the thread as it was
  check(driver().retain_primary(&context, index), "start the device's context");
  borrowed_ = primary == Primary::borrowed;
  enter(context);
}

DeviceScope::~DeviceScope() {
  if (current_ != previous_) driver().set_current(static_cast<CUcontext>(previous_));
  if (borrowed_) driver().release_primary(index_);
}

void DeviceScope::enter(void* context) {
  if (context != current_) check(driver().set_current(static_cast<CUcontext>(context)), "select a context");
  current_ = context;
}

uint64_t DeviceScope::context_id() const {
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type
  check(driver().get_id(static_cast<CUcontext>(current_), &id), "tell a context's id");
  return id + 1;
}

}  // namespace regard::cuda
