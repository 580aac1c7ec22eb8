// The append kernel, emulated, against the host's loops.
#include <gtest/gtest.h>

#include <numeric>
#include <span>

#include "conformance/device.hpp"
#include "conformance/random.hpp"
#include "hip/stand_in.hpp"
#include "regard/regard.hpp"

namespace regard::conformance {
namespace {

using Bytes = std::vector<std::byte>;

// Three packed sequences, after a token that belongs to none, go into pages of e4m3.
class PagedAppend {
 public:
  PagedAppend(regard_device id, const std::vector<int32_t>& lengths, const std::vector<int32_t>& table)
      : device_(open_device(id)) {
    call_ = {.device = id, .layout = REGARD_THD};
    call_.k = floats({7, 2, 72});
    call_.v = floats({7, 2, 8});
    call_.q = floats({7, 3, 72});
    call_.q_out = floats({7, 3, 72});
    call_.cos = floats({8, 20});
    call_.sin = floats({8, 20});
    call_.k_descale = floats({3, 2});
    call_.k_cache = place(Bytes(size_t{6} * 4 * 2 * 72), REGARD_FLOAT8_E4M3, {6, 4, 2, 72});
    call_.v_cache = floats({6, 4, 2, 8});
    call_.cu_seqlens = indices({1, 4, 5, 7}, {4});
    call_.seqlens_kv = indices(lengths, {3});
    call_.new_seqlens_kv = indices({0, 0, 0}, {3});
    call_.page_table = indices(table, {3, 2});
  }

  // In place of those tokens, unrotated ones in 16 bits, with more heads than one wave copies.
  PagedAppend& in_whole_chunks() {
    call_.q = call_.q_out = call_.cos = call_.sin = {};
    call_.k = bfloats({7, 20, 64});
    call_.v = bfloats({7, 20, 24});
    call_.k_descale = floats({3, 20});
    call_.k_cache = place(Bytes(size_t{6} * 4 * 20 * 64), REGARD_FLOAT8_E4M3, {6, 4, 20, 64});
    call_.v_cache = bfloats({6, 4, 20, 24});
    return *this;
  }

  // Every tensor's bytes afterwards.
  std::vector<Bytes> run() {
    append(call_, {.stream = device_->stream()});
    for (size_t n = 0; n < contents_.size(); ++n)
      device_->copy(contents_[n].data(), memory_[n].get(), contents_[n].size());
    device_->wait(10);
    return contents_;
  }

  int32_t new_length(int sequence) const {
    int32_t length = 0;
    device_->copy(reinterpret_cast<std::byte*>(&length),
                  static_cast<std::byte*>(call_.new_seqlens_kv.data) + sequence * sizeof length,
                  sizeof length);
    device_->wait(10);
    return length;
  }

 private:
  regard_tensor place(Bytes bytes, regard_dtype type, std::initializer_list<int64_t> shape) {
    std::byte* data = memory_.emplace_back(device_->allocate(bytes.size())).get();
    device_->copy(data, bytes.data(), bytes.size());
    contents_.push_back(std::move(bytes));
    return tensor(data, type, shape);
  }

  template <class T>
  regard_tensor place(const std::vector<T>& values, regard_dtype type, std::initializer_list<int64_t> shape) {
    const auto bytes = std::as_bytes(std::span(values));
    return place(Bytes(bytes.begin(), bytes.end()), type, shape);
  }

  regard_tensor indices(const std::vector<int32_t>& values, std::initializer_list<int64_t> shape) {
    return place(values, REGARD_INT32, shape);
  }

  // With few bits, so that no product is rounded.
  regard_tensor floats(std::initializer_list<int64_t> shape) {
    std::vector<float> values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}));
    for (float& value : values) value = static_cast<float>(random_.between(1, 64)) / 8;
    return place(values, REGARD_FLOAT32, shape);
  }

  regard_tensor bfloats(std::initializer_list<int64_t> shape) {
    std::vector<uint16_t> bits(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{}));
    for (uint16_t& value : bits) value = static_cast<uint16_t>(random_.between(0x3C00, 0x4500));
    return place(bits, REGARD_BFLOAT16, shape);
  }

  std::unique_ptr<Device> device_;
  Random random_{1};
  regard_append_call call_{};
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::vector<Bytes> contents_;
};

constexpr regard_device host{REGARD_DEVICE_CPU, 0};

TEST(HipAppend, GivesTheHostsBytes) {
  const auto on = [](regard_device device) {
    return PagedAppend(device, {3, 0, 6}, {5, 2, 0, -1, 3, 1}).run();
  };
  for (const int gpu : {stand_in::gfx942, stand_in::gfx1100})
    EXPECT_EQ(on({REGARD_DEVICE_HIP, gpu}), on(host));
}

TEST(HipAppend, GivesTheHostsBytesWhereItCopiesChunks) {
  const auto on = [](regard_device device) {
    return PagedAppend(device, {3, 0, 6}, {5, 2, 0, -1, 3, 1}).in_whole_chunks().run();
  };
  for (const int gpu : {stand_in::gfx942, stand_in::gfx1100})
    EXPECT_EQ(on({REGARD_DEVICE_HIP, gpu}), on(host));
}

TEST(HipAppend, SkipsASequenceThatDoesNotFitAndReportsItOnce) {
  constexpr regard_device gpu{REGARD_DEVICE_HIP, stand_in::gfx942};
  PagedAppend overfull(gpu, {3, 0, 7}, {5, 2, 0, -1, 3, 1});
  overfull.run();
  EXPECT_EQ(overfull.new_length(0), 6);
  EXPECT_EQ(overfull.new_length(2), -1);
  EXPECT_EQ(regard_take_pending_error(gpu), REGARD_INVALID_VALUE);
  EXPECT_NE(std::string(regard_last_error()).find("seqlens_kv holds 7 for sequence 2"), std::string::npos);
  EXPECT_EQ(regard_take_pending_error(gpu), REGARD_OK);
  EXPECT_THROW(PagedAppend(host, {3, 0, 7}, {5, 2, 0, -1, 3, 1}).run(), Error);
}

}  // namespace
}  // namespace regard::conformance
