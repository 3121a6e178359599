#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

// Ways to be called back at a given point of backward, without touching the tensors that are computed.
//
// Of the nodes that are ready, autograd runs the one that was made last. So a chain of markers, once backward
// has reached its end, is walked in step with everything that was computed between them.
namespace shoal::ops {

// Extends the chain whose end is `token`, or starts one, and returns the new end: an empty tensor. It does so
// even with gradients off. `on_backward` runs in every backward that passes, a retained graph's too.
at::Tensor mark(const at::Tensor& token, std::function<void()> on_backward);

// An alias of `tensor`, from which backward also reaches the chain.
at::Tensor tie(const at::Tensor& tensor, const at::Tensor& token);

// Rises whenever this thread adds a node to a graph.
uint64_t nodes_made();

// Whether this thread is inside a backward pass, as it is while a checkpointed block runs again.
bool in_backward();

}  // namespace shoal::ops
