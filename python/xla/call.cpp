#include "call.hpp"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <span>
#include <vector>

#include "base/error.hpp"

namespace regard::xla {
namespace {

// The index of `value` in `known`. An unknown one must come from a program that a later release exported.
template <class Range, class Value, class Key = std::identity>
int32_t place_of(const Value& value, const Range& known, Key key = {}) {
  const auto found = std::ranges::find(known, value, key);
  if (found != std::end(known)) return found - std::begin(known);
  fail(REGARD_UNSUPPORTED, "this program uses ", value, ", which is newer than Regard ", regard_version());
}

const Argument& argument_of(std::string_view name) {
  return arguments[place_of(name, arguments, &Argument::name)];
}

std::string_view text_of(const void* string) {
  return {static_cast<const String*>(string)->text, static_cast<const String*>(string)->length};
}

template <class T>
T number_of(const void* scalar) {
  return *static_cast<const T*>(static_cast<const Scalar*>(scalar)->value);
}

std::span<const int64_t> integers_of(const void* array) {
  const auto& [element, count, data] = *static_cast<const Array*>(array);
  return {static_cast<const int64_t*>(data), count};
}

// The value of the attribute with this name, or null.
const void* find(const Attributes& attributes, std::string_view name) {
  for (int64_t n = 0; n < attributes.count; ++n) {
    if (text_of(attributes.names[n]) == name) return attributes.values[n];
  }
  return nullptr;
}

regard_dtype dtype_of(Element element) {
  switch (element) {
    case Element::float32:
      return REGARD_FLOAT32;
    case Element::float16:
      return REGARD_FLOAT16;
    case Element::bfloat16:
      return REGARD_BFLOAT16;
    case Element::int32:
      return REGARD_INT32;
    case Element::int64:
      return REGARD_INT64;
    case Element::boolean:
      return REGARD_BOOL;
    case Element::e4m3:
      return REGARD_FLOAT8_E4M3;
    default:
      fail(REGARD_INVALID_TYPE, "this program has XLA's type ", int(element), ", which Regard does not take");
  }
}

regard_tensor tensor_of(const Argument& argument, const Buffer& buffer) {
  regard_tensor tensor{.data = buffer.data, .rank = static_cast<int32_t>(buffer.rank)};
  std::copy_n(buffer.shape, std::min<int64_t>(buffer.rank, REGARD_MAX_RANK), tensor.shape);
  // JAX holds the bits of some tensors as 32-bit words; see `_operation.py`.
  if (buffer.element != Element::uint32) {
    tensor.dtype = dtype_of(buffer.element);
  } else if (argument.types == Types::int64) {
    tensor.dtype = REGARD_INT64;
    tensor.shape[0] /= 2;
  } else {
    tensor.dtype = REGARD_FLOAT32;
  }
  int64_t step = 1;
  for (int axis = std::min<int>(tensor.rank, REGARD_MAX_RANK); axis-- > 0; step *= tensor.shape[axis]) {
    tensor.strides[axis] = step;
  }
  return tensor;
}

}  // namespace

regard_device_type device_type(const Attributes& attributes) {
  return place_of(text_of(find(attributes, "device")), device_type_names);
}

Call::Call(const Invocation& invocation) {
  const Attributes& attributes = invocation.attributes;
  if (find(attributes, "frame") != nullptr) {
    read_frame(invocation);
  } else {
    device().type = device_type(attributes);
    call_.operation += place_of(text_of(find(attributes, "operation")), operation_names);
    read_buffers(text_of(find(attributes, "inputs")), invocation.arguments);
    read_buffers(text_of(find(attributes, "results")), invocation.results);
    for (int64_t n = 0; n < attributes.count; ++n) {
      read_option(text_of(attributes.names[n]), attributes.values[n]);
    }
  }
  if (!backend_.empty()) structs_.problem.backend = backend_.c_str();
  if (!score_function_.empty()) structs_.problem.score_function = score_function_.c_str();
  if (has_gradients(static_cast<Operation>(call_.operation))) call_.gradients = &structs_.gradients;
  if (has_tangents(static_cast<Operation>(call_.operation))) call_.tangents = &structs_.tangents;
}

void Call::read_buffers(std::string_view names, const Buffers& buffers) {
  Buffer* const* buffer = buffers.buffers;
  for (const auto name : std::views::split(names, ',')) {
    const Argument& argument = argument_of({name.begin(), name.end()});
    structs_.field<regard_tensor>(argument.holder, argument.field) = tensor_of(argument, **buffer++);
  }
}

void Call::read_option(std::string_view name, const void* value) {
  if (name == "operation" || name == "device" || name == "inputs" || name == "results") return;
  const Argument& option = argument_of(name);
  const auto store = [&]<class T>(T content) { structs_.field<T>(option.holder, option.field) = content; };
  if (option.flag != Argument::no_flag) structs_.field<bool>(option.holder, option.flag) = true;
  // Attributes come in the order of their names, so this overrides `align`.
  if (option.feature == Feature::shift) structs_.problem.align = REGARD_ALIGN_SHIFT;
  switch (option.kind) {
    case Kind::flag:
      return store(number_of<bool>(value));
    case Kind::real:
      return store(number_of<double>(value));
    case Kind::integer:
      return store(number_of<int64_t>(value));
    case Kind::layout:
      return store(place_of(text_of(value), layout_names));
    case Kind::align:
      return store(place_of(text_of(value), align_names));
    case Kind::precision:
      return store(place_of(text_of(value), precision_names));
    case Kind::text:
      (name == "backend" ? backend_ : score_function_) = text_of(value);
      return;
    case Kind::origin:
      std::ranges::copy(integers_of(value), structs_.field<int64_t[4]>(option.holder, option.field));
      return;
    case Kind::tensor:
      fail(REGARD_INVALID_VALUE, name, " is a tensor, and not an option");
  }
}

// Reads the form that release 0.1 exported. The attribute `frame` holds the C structs, one after another, and
// `slots` gives the word of the frame that takes each buffer's address. Each struct begins with its size, and
// has since only grown.
void Call::read_frame(const Invocation& invocation) {
  const std::span frame = integers_of(find(invocation.attributes, "frame"));
  std::vector<int64_t> words(frame.begin(), frame.end());
  auto slot = integers_of(find(invocation.attributes, "slots")).begin();
  for (const Buffers* list : {&invocation.arguments, &invocation.results}) {
    for (const Buffer* buffer : std::span(list->buffers, list->count)) {
      words.at(*slot++) = reinterpret_cast<int64_t>(buffer->data);
    }
  }
  size_t start = 0;
  for (const Holder holder : {Holder::problem, Holder::outputs, Holder::gradients}) {
    const size_t count = words[start] / sizeof(int64_t);
    std::memcpy(&structs_.field<int64_t>(holder, sizeof(size_t)), &words[start + 1],
                (count - 1) * sizeof(int64_t));
    start += count;
  }
  backend_ = text_of(find(invocation.attributes, "backend"));
  if (structs_.gradients.dout.dtype != REGARD_ABSENT) call_.operation = REGARD_BACKWARD;
}

size_t Call::hash() const {
  Structs key = structs_;
  key.problem.backend = key.problem.score_function = nullptr;
  for (const Argument& argument : arguments) {
    if (argument.kind == Kind::tensor)
      key.field<regard_tensor>(argument.holder, argument.field).data = nullptr;
  }
  constexpr std::hash<std::string_view> hash_of;
  return hash_of({reinterpret_cast<const char*>(&key), sizeof(key)}) ^ hash_of(backend_) ^
         hash_of(score_function_);
}

}  // namespace regard::xla
