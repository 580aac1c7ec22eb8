// Runs the C ABI as an XLA custom call, on any platform.
//
// regard.jax describes a call completely when it compiles it. The attribute `frame` holds that description,
// and `slots` tells where in it the address of each argument, and then of each result, belongs.
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "ffi.hpp"
#include "regard/regard.h"

namespace regard::xla {
namespace {

// The same as `_Frame` in regard/_call.py.
struct Frame {
  regard_problem problem;
  regard_outputs outputs;
  regard_gradients gradients;
  regard_execution execution;
};

constexpr size_t frame_words = sizeof(Frame) / sizeof(int64_t);

Error* new_error(const Invocation& call, ErrorCode code, const char* message) {
  NewError error{{sizeof error, nullptr}, message, code};
  return call.api->new_error(&error);
}

ErrorCode code_of(regard_status status) {
  switch (status) {
    case REGARD_INVALID_VALUE:
    case REGARD_INVALID_TYPE:
      return ErrorCode::invalid_argument;
    case REGARD_UNSUPPORTED:
      return ErrorCode::unimplemented;
    case REGARD_OUT_OF_MEMORY:
      return ErrorCode::resource_exhausted;
    default:
      return ErrorCode::internal;
  }
}

const void* find_attribute(const Attributes& attributes, std::string_view name, AttributeKind kind) {
  for (int64_t n = 0; n < attributes.count; ++n) {
    const std::string_view found(attributes.names[n]->text, attributes.names[n]->length);
    if (found == name && attributes.kinds[n] == kind) return attributes.values[n];
  }
  return nullptr;
}

// Both are empty where there is no such attribute.
std::span<const int64_t> words_named(const Attributes& attributes, std::string_view name) {
  const auto* array = static_cast<const Array*>(find_attribute(attributes, name, AttributeKind::array));
  if (array == nullptr || array->element != Element::int64) return {};
  return {static_cast<const int64_t*>(array->data), array->count};
}

std::string text_named(const Attributes& attributes, std::string_view name) {
  const auto* string = static_cast<const String*>(find_attribute(attributes, name, AttributeKind::string));
  return string != nullptr ? std::string(string->text, string->length) : std::string();
}

// False where the attributes do not fit this build, as those of an exported program may not.
bool read_frame(const Invocation& call, Frame& frame) {
  const std::span words = words_named(call.attributes, "frame");
  const std::span slots = words_named(call.attributes, "slots");
  if (words.size() != frame_words || std::ssize(slots) != call.arguments.count + call.results.count) {
    return false;
  }
  std::memcpy(&frame, words.data(), sizeof frame);
  auto slot = slots.begin();
  for (const Buffers* list : {&call.arguments, &call.results}) {
    for (const Buffer* buffer : std::span(list->buffers, list->count)) {
      const auto word = static_cast<size_t>(*slot++);
      if (word >= frame_words) return false;
      std::memcpy(reinterpret_cast<std::byte*>(&frame) + word * sizeof(int64_t),
                  static_cast<const void*>(&buffer->data), sizeof buffer->data);
    }
  }
  return true;
}

template <class Answer>
Error* ask(const Invocation& call, Error* (*function)(Question<Answer>*), Answer& answer) {
  Question<Answer> question{{sizeof question, nullptr}, call.context, {}};
  Error* const error = function(&question);
  answer = question.answer;
  return error;
}

Error* execute(const Invocation& call) {
  Frame frame;
  if (!read_frame(call, frame)) {
    return new_error(call, ErrorCode::invalid_argument,
                     "this call was compiled for another release of Regard");
  }
  const std::string backend = text_named(call.attributes, "backend");
  frame.problem.backend = backend.empty() ? nullptr : backend.c_str();
  if (frame.problem.device.type != REGARD_DEVICE_CPU) {
    if (Error* error = ask(call, call.api->device_index, frame.problem.device.index)) return error;
    if (Error* error = ask(call, call.api->stream, frame.execution.stream)) return error;
  }
  const regard_status status =
      frame.gradients.dout.dtype == REGARD_ABSENT
          ? regard_forward(&frame.problem, &frame.outputs, &frame.execution)
          : regard_backward(&frame.problem, &frame.outputs, &frame.gradients, &frame.execution);
  return status == REGARD_OK ? nullptr : new_error(call, code_of(status), regard_last_error());
}

void describe(Metadata& metadata) {
  metadata.version = {{sizeof(Version), nullptr}, major_version, minor_version};
  metadata.traits = may_be_captured;  // a call neither allocates nor waits
}

}  // namespace

extern "C" REGARD_API Error* regard_xla_handler(Invocation* call) noexcept {
  Extension* const extension = call->header.extensions;
  if (extension == nullptr || extension->kind != ExtensionKind::metadata) return execute(*call);
  describe(*reinterpret_cast<MetadataRequest*>(extension)->answer);
  return nullptr;
}

}  // namespace regard::xla
