#include "backends/cudnn/graph.hpp"

#include <cudnn_frontend.h>

#include <map>
#include <mutex>

#include "arch/cuda/context.hpp"

namespace regard::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

fe::DataType_t type_of(DType dtype) {
  if (dtype == DType::float16) return fe::DataType_t::HALF;
  if (dtype == DType::bfloat16) return fe::DataType_t::BFLOAT16;
  return dtype == DType::int32 ? fe::DataType_t::INT32 : fe::DataType_t::FLOAT;
}

int64_t uid_of(Port port) { return static_cast<int64_t>(port) + 1; }

class GraphWriter {
 public:
  GraphWriter(const GraphSpec& spec, fe::graph::Graph& graph) : spec_(spec), graph_(graph) {}

  void write() {
    graph_.set_io_data_type(type_of(spec_.tensors[Port::q].dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    spec_.operation == Operation::forward ? write_forward() : write_backward();
  }

 private:
  bool has(Port port) const { return spec_.tensors[port].dtype != DType::absent; }

  void describe(fe::graph::Tensor_attributes& tensor, Port port) const {
    const TensorForm& form = spec_.tensors[port];
    tensor.set_uid(uid_of(port))
        .set_data_type(type_of(form.dtype))
        .set_dim({form.sizes.begin(), form.sizes.end()})
        .set_stride({form.strides.begin(), form.strides.end()});
  }

  Tensor declare(Port port) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, port);
    return graph_.tensor(tensor);
  }

  void expose(const Tensor& result, Port port) const { describe(result->set_output(true), port); }

  template <class Options>
  Options shared_options() {
    Options options;
    options.set_attn_scale(spec_.scale);
    if (spec_.causal != Causal::no) {
      options.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          spec_.causal == Causal::top_left ? fe::DiagonalAlignment_t::TOP_LEFT
                                           : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    if (has(Port::bias)) options.set_bias(declare(Port::bias));
    if (has(Port::query_lengths)) {
      options.set_padding_mask(true)
          .set_seq_len_q(declare(Port::query_lengths))
          .set_seq_len_kv(declare(Port::key_lengths));
    }
    return options;
  }

  void write_forward() {
    auto options = shared_options<fe::graph::SDPA_attributes>();
    options.set_generate_stats(true);
    const auto [out, lse] = graph_.sdpa(declare(Port::q), declare(Port::k), declare(Port::v), options);
    expose(out, Port::out);
    expose(lse, Port::lse);
  }

  void write_backward() {
    auto options = shared_options<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(spec_.deterministic);
    if (has(Port::dbias)) options.set_dbias(declare(Port::dbias));
    const auto [dq, dk, dv] =
        graph_.sdpa_backward(declare(Port::q), declare(Port::k), declare(Port::v), declare(Port::out),
                             declare(Port::dout), declare(Port::lse), options);
    expose(dq, Port::dq);
    expose(dk, Port::dk);
    expose(dv, Port::dv);
  }

  const GraphSpec& spec_;
  fe::graph::Graph& graph_;
};

struct CachedGraph {
  fe::graph::Graph graph;
  std::optional<std::string> refusal;
  bool compiled = false;
};

// Locks the device's cuDNN handle, which serves one thread at a time, and finds or builds a cached graph.
class Session {
 public:
  explicit Session(const GraphSpec& spec) : lock_(state().mutex), scope_(spec.device_index) {
    cudnnHandle_t& handle = state().handles[spec.device_index];
    if (handle == nullptr) require(cudnnCreate(&handle), "start");
    handle_ = handle;
    std::unique_ptr<CachedGraph>& cached = state().graphs[spec];
    if (!cached) cached = describe(spec);
    cached_ = cached.get();
  }

  const std::optional<std::string>& refusal() const { return cached_->refusal; }

  const fe::graph::Graph& compiled() {
    if (!cached_->compiled) {
      if (fe::error_t error = cached_->graph.build_plans(); error.is_bad()) {
        fail(REGARD_UNSUPPORTED, "cuDNN could not compile this call: ", error.get_message());
      }
      cached_->compiled = true;
    }
    return cached_->graph;
  }

  void execute(std::unordered_map<int64_t, void*>& addresses, void* workspace, void* stream) {
    require(cudnnSetStream(handle_, static_cast<cudaStream_t>(stream)), "take the stream");
    if (fe::error_t error = compiled().execute(handle_, addresses, workspace); error.is_bad()) {
      fail(REGARD_DEVICE_ERROR, "cuDNN failed to run: ", error.get_message());
    }
  }

 private:
  struct State {
    std::mutex mutex;
    std::map<int, cudnnHandle_t> handles;
    std::map<GraphSpec, std::unique_ptr<CachedGraph>> graphs;
  };

  // Nothing in it is ever freed: a captured graph may hold its kernels, and at exit CUDA may be gone.
  static State& state() {
    static auto* const forever = new State;
    return *forever;
  }

  static void require(cudnnStatus_t status, const char* action) {
    if (status == CUDNN_STATUS_SUCCESS) return;
    fail(REGARD_DEVICE_ERROR, "cuDNN failed to ", action, ": ", cudnnGetErrorString(status));
  }

  std::unique_ptr<CachedGraph> describe(const GraphSpec& spec) const {
    auto cached = std::make_unique<CachedGraph>();
    fe::graph::Graph& graph = cached->graph;
    GraphWriter(spec, graph).write();
    fe::error_t error = graph.validate();
    if (error.is_good()) error = graph.build_operation_graph(handle_);
    if (error.is_good()) error = graph.create_execution_plans({fe::HeurMode_t::A});
    if (error.is_good()) error = graph.check_support();
    if (error.is_bad()) cached->refusal = error.get_message();
    return cached;
  }

  std::scoped_lock<std::mutex> lock_;
  cuda::DeviceScope scope_;
  cudnnHandle_t handle_ = nullptr;
  CachedGraph* cached_ = nullptr;
};

}  // namespace

std::optional<std::string> why_unsupported(const GraphSpec& spec) { return Session(spec).refusal(); }

size_t workspace_bytes(const GraphSpec& spec) { return Session(spec).compiled().get_workspace_size(); }

void execute(const GraphSpec& spec, const ByPort<void*>& addresses, void* workspace, void* stream) {
  std::unordered_map<int64_t, void*> by_uid;
  for (size_t index = 0; index < addresses.all.size(); ++index) {
    const auto port = static_cast<Port>(index);
    if (spec.tensors[port].dtype != DType::absent) by_uid[uid_of(port)] = addresses[port];
  }
  Session(spec).execute(by_uid, workspace, stream);
}

}  // namespace regard::cudnn
