#pragma once

#include "backends/cudnn/graph.hpp"
#include "base/workspace.hpp"

namespace regard::cudnn {

// A call in cuDNN's terms. What cuDNN needs and the call lacks, or has in another form, comes from the
// workspace: lse, int32 lengths, gradients nobody asked for, and copies of padded inputs with zeroed padding.
class Translation {
 public:
  Translation(const Call& call, Workspace& workspace);

  const GraphSpec& spec() const { return spec_; }
  // The device must be current. `memory` is cuDNN's own workspace.
  void run(void* memory, void* stream) const;

 private:
  void bind(Port port, const View& view, Shape shape);
  void bind_scratch(Port port, DType dtype, Shape shape);
  void bind_input(Port port, const View& view, Shape shape);
  void bind_gradient(Port port, const View& view, Shape shape);
  void execute_graph(void* memory, void* stream) const;

  const Call& call_;
  bool padded_;
  Workspace& workspace_;
  GraphSpec spec_;
  ByPort<View> views_;
};

}  // namespace regard::cudnn
