#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

// Callbacks at chosen points of the backward pass, which need no hooks on the model's own tensors. A marker
// is an autograd node on an empty tensor, and each takes the previous marker's output as its input.
//
// Among the nodes that are ready, autograd runs the newest first. So once backward reaches the end of the
// chain, each marker runs after the nodes that were created after it, and before those created before it.
namespace shoal::ops {

// Appends a marker to the chain that ends in `token`, or starts a chain if that is undefined, and returns the
// new end. It works even with gradients disabled. `on_backward` runs in every backward pass through the
// marker, including repeated passes over a retained graph.
at::Tensor mark(const at::Tensor& token, std::function<void()> on_backward);

// Returns an alias of `tensor` whose backward also reaches the chain.
at::Tensor tie(const at::Tensor& tensor, const at::Tensor& token);

// Autograd's sequence number, which rises whenever this thread adds a node to a graph.
uint64_t nodes_made();

// Whether this thread is inside a backward pass, as it is while a checkpointed block runs again.
bool in_backward();

}  // namespace shoal::ops
