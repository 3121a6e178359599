#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

// Custom backward functions as closures. This wrapper keeps LibTorch's autograd headers, which are slow to
// compile and change between versions, out of the other operations.
namespace shoal::ops {

using Tensors = std::vector<at::Tensor>;
using NamedTensors = std::map<std::string, at::Tensor>;

// Maps the outputs' gradients to the inputs'. An input whose entry is undefined or missing gets no gradient.
using Backward = std::function<Tensors(const Tensors& output_gradients)>;

// Returns a tensor that backward needs, either from memory or by recomputing it.
using Recipe = std::function<at::Tensor()>;

// Makes `outputs`, which were computed from `inputs` without a graph, differentiable. It returns aliases, so
// `backward` may capture the originals without a reference cycle. `backward` runs once and is then destroyed.
Tensors attach_backward(const Tensors& outputs, const Tensors& inputs, Backward backward);

// `recompute`, if given, must cheaply compute the output again from tensors that `backward` holds anyway.
at::Tensor attach_backward(const at::Tensor& output, const Tensors& inputs,
                           std::function<Tensors(const at::Tensor& output_gradient)> backward,
                           Recipe recompute = nullptr);

// Like save_for_backward, except that x is not kept alive if the operation that made it can recompute it.
Recipe keep_for_backward(const at::Tensor& x);

// An empty tensor that requires a gradient. As an extra input, it makes autograd run a backward function
// whose real inputs need no gradient.
at::Tensor make_anchor();

// Runs backward, on the calling thread, from those of `outputs` that require a gradient.
void run_backward(const Tensors& outputs, const Tensors& gradients);

// A part of a model, such as a layer. It need not use all its inputs.
using Block = std::function<NamedTensors(const NamedTensors&)>;

// Activation checkpointing: keeps only the inputs, and runs the block again in backward. `trains` says
// whether the block has trainable parameters. Randomness is counter-based, so there is no generator state to
// restore. `again`, if set, runs in backward instead. It must build the same graph, but nothing reads the
// values of its outputs.
NamedTensors recompute_in_backward(const Block& block, const NamedTensors& inputs, bool trains,
                                   const Block& again = nullptr);

}  // namespace shoal::ops
