#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// The only door to LibTorch's autograd headers, which are slow to compile and change between versions.
namespace shoal::ops {

using Tensors = std::vector<at::Tensor>;

// From the outputs' gradients to the inputs'. Those left undefined or left off the end get none.
using Backward = std::function<Tensors(const Tensors& output_gradients)>;

// Gives a tensor's values when backward needs them.
using Recipe = std::function<at::Tensor()>;

// Makes `outputs`, computed from `inputs` without a graph, differentiable. Returns aliases of them, so
// `backward` may capture the originals without a cycle. It runs once, and then lets go of what it captured.
Tensors attach_backward(const Tensors& outputs, const Tensors& inputs, Backward backward);

// `recompute`, if given, computes the output from what `backward` holds anyway, at next to no cost.
at::Tensor attach_backward(const at::Tensor& output, const Tensors& inputs,
                           std::function<Tensors(const at::Tensor& output_gradient)> backward,
                           Recipe recompute = nullptr);

// What a backward step captures in place of its input `x`. It holds x only if there is no other way to get
// it.
Recipe keep_for_backward(const at::Tensor& x);

// An empty tensor that requires a gradient. As an input, it makes backward visit a step whose real inputs
// need none.
at::Tensor make_anchor();

// Backward from those of `outputs` that require a gradient.
void run_backward(const Tensors& outputs, const Tensors& gradients);

using Block = std::function<at::Tensor(const at::Tensor&)>;

// Activation checkpointing: keeps only the input, and runs the block recompute in backward. `trains` says
// whether it has trainable parameters. Randomness is counter-based, so there is no generator to restore.
at::Tensor recompute_in_backward(const Block& block, const at::Tensor& input, bool trains);

}  // namespace shoal::ops
