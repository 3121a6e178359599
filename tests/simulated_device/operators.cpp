// ATen on the simulated device: most operators run the CPU's on views of the same bytes.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <set>

#include "shoal/core/error.h"
#include "simulated.h"

namespace shoal::simulated {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  ensure(pinned != true, "only host memory can be pinned");
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDeviceType), kKeys, c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                         std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDeviceType), kKeys,
                                           c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != sizes) {
    ensure(tensor.numel() == 0, "the simulated device resizes only empty tensors");
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(at::empty(sizes, tensor.options()).storage());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (from.is_cpu() || to.is_cpu()) {
    count(to.is_cpu() ? "bytes to the host" : "bytes to the device", static_cast<int64_t>(to.nbytes()));
    if (!non_blocking || !is_pinned((to.is_cpu() ? to : from).storage().data())) synchronize();
  }
  (to.is_cpu() ? to.variable_data() : host_view(to))
      .copy_(from.is_cpu() ? from.variable_data() : host_view(from));
  return to;
}

// As on a GPU, a host tensor may stand only for a scalar.
c10::IValue on_host(const c10::IValue& argument, const std::string& name) {
  const auto view = [&](const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    ensure(!tensor.is_cpu() || tensor.dim() == 0, name, " was given tensors on both the host and the device");
    return tensor.is_cpu() ? tensor : host_view(tensor);
  };
  if (argument.isDevice()) return at::Device(at::kCPU);
  if (argument.isTensor()) return view(argument.toTensor());
  if (!argument.isTensorList() && !argument.isOptionalTensorList()) return argument;
  c10::impl::GenericList list = argument.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    if (list.get(i).isTensor()) list.set(i, view(list.get(i).toTensor()));
  }
  return list;
}

// Their results, or their results' sizes, reach the host.
bool makes_the_host_wait(const std::string& name) {
  static const std::set<std::string> names = {
      "aten::_local_scalar_dense", "aten::nonzero",           "aten::bincount", "aten::equal",
      "aten::masked_select",       "aten::repeat_interleave", "aten::_unique2"};
  return names.contains(name);
}

void run_on_host(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  count(schema.name());
  if (makes_the_host_wait(schema.name())) synchronize();
  const std::vector<c10::IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  std::vector<c10::IValue> views;
  views.reserve(arguments.size());
  for (const c10::IValue& argument : arguments) views.push_back(on_host(argument, schema.name()));
  torch::jit::Stack results = views;
  operation.callBoxed(results);

  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const at::Tensor& tensor = arguments[i].toTensor();
    const at::Tensor& view = views[i].toTensor();
    if (view.sizes() != tensor.sizes()) host_view(tensor.resize_(view.sizes())).copy_(view);
  }
  for (const c10::IValue& result : results) {
    const auto same = std::ranges::find_if(
        views, [&](const c10::IValue& view) { return view.isTensor() && view.is(result); });
    if (same != views.end()) {
      stack->push_back(arguments[same - views.begin()]);
    } else {
      stack->push_back(result.isTensor() && result.toTensor().defined() ? adopt(result.toTensor()) : result);
    }
  }
}

// What follows stands in for operators that only GPUs have, with the demands that CUDA's make.

// On the host, since a GPU makes no fp32 copies of the operands.
at::Tensor wide_values(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  ensure(a.scalar_type() == b.scalar_type() && a.scalar_type() != at::kFloat && type == at::kFloat,
         "a wide product takes one 16-bit dtype");
  ensure(!a.is_cpu() && !b.is_cpu(), "a wide product was given a host tensor");
  count("wide products");
  return at::mm(host_view(a).to(type), host_view(b).to(type));
}

at::Tensor wide_product(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  return adopt(wide_values(a, b, type));
}

at::Tensor& wide_product_into(const at::Tensor& a, const at::Tensor& b, at::ScalarType type,
                              at::Tensor& out) {
  host_view(out).copy_(wide_values(a, b, type));
  return out;
}

// Arguments by name, since each version of torch has more of them.
class Flash {
 public:
  Flash(const c10::OperatorHandle& operation, torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = operation.schema();
    count(schema.name());
    const std::vector<c10::IValue> values = torch::jit::pop(stack, schema.arguments().size());
    for (size_t i = 0; i < values.size(); ++i) {
      arguments_[schema.arguments()[i].name()] = on_host(values[i], schema.name());
    }
    const at::Tensor queries = tensor("query");
    ensure(queries.dim() == 3 && queries.element_size() == 2 && queries.size(2) % 8 == 0 &&
               queries.stride(2) == 1 && tensor("key").scalar_type() == queries.scalar_type() &&
               tensor("cum_seq_q").scalar_type() == at::kInt && arguments_.at("is_causal").toBool(),
           "flash attention does not take these arguments");
  }

  at::Tensor tensor(const std::string& name) const { return arguments_.at(name).toTensor(); }

  // Calls visit(queries' rows, keys' rows, probabilities [heads, queries, keys]) for each sequence.
  template <typename Visit>
  void for_each_sequence(const Visit& visit) const {
    const auto rows = [&](const char* offsets, const char* longest, int64_t i) {
      at::Tensor places = at::arange(tensor(offsets)[i].item(), tensor(offsets)[i + 1].item(), at::kLong);
      ensure(places.numel() <= arguments_.at(longest).toInt(), "a sequence is longer than ", longest);
      return places;
    };
    for (int64_t i = 0; i + 1 < tensor("cum_seq_q").numel(); ++i) {
      const at::Tensor queries = rows("cum_seq_q", "max_q", i);
      const at::Tensor keys = rows("cum_seq_k", "max_k", i);
      const at::Tensor age = (queries - queries[-1]).unsqueeze(1) - (keys - keys[-1]);
      const int64_t oldest = arguments_.at("window_size_left").toOptional<int64_t>().value_or(keys.numel());
      const at::Tensor scores = at::bmm(heads("query", queries), heads("key", keys).mT()) * scale();
      visit(queries, keys, scores.masked_fill((age < 0) | (age > oldest), -INFINITY).softmax(2));
    }
  }

  // fp32 [query heads, rows, head size]
  at::Tensor heads(const std::string& name, const at::Tensor& rows) const {
    const at::Tensor picked = tensor(name).index_select(0, rows).to(at::kFloat);
    return picked.repeat_interleave(tensor("query").size(1) / picked.size(1), 1).transpose(0, 1);
  }

  double scale() const { return arguments_.at("scale").toDouble(); }

 private:
  std::map<std::string, c10::IValue> arguments_;
};

// The reverse of Flash::heads, which sums the query heads that share one.
void put_heads(const at::Tensor& all, const at::Tensor& rows, const at::Tensor& heads) {
  all.index_copy_(0, rows,
                  heads.transpose(0, 1).unflatten(1, {all.size(1), -1}).sum(2).to(all.scalar_type()));
}

void flash_forward(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const Flash flash(operation, *stack);
  const at::Tensor out = at::empty_like(flash.tensor("query"));
  flash.for_each_sequence([&](const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& weights) {
    put_heads(out, queries, at::bmm(weights, flash.heads("value", keys)));
  });
  stack->emplace_back(adopt(out));
  stack->insert(stack->end(), 4, at::empty({0}, device()));
}

void flash_backward(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const Flash flash(operation, *stack);
  std::vector<at::Tensor> results;
  for (const char* name : {"query", "key", "value"}) results.push_back(at::empty_like(flash.tensor(name)));
  flash.for_each_sequence([&](const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& weights) {
    const at::Tensor gradient = flash.heads("grad_out", queries);
    const at::Tensor of_weights = at::bmm(gradient, flash.heads("value", keys).mT());
    const at::Tensor of_scores = weights * (of_weights - (weights * of_weights).sum(2, true)) * flash.scale();
    put_heads(results[0], queries, at::bmm(of_scores, flash.heads("key", keys)));
    put_heads(results[1], keys, at::bmm(of_scores.mT(), flash.heads("query", queries)));
    put_heads(results[2], keys, at::bmm(weights.mT(), gradient));
  });
  for (const at::Tensor& result : results) stack->emplace_back(adopt(result));
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("mm.dtype", wide_product);
  library.impl("mm.dtype_out", wide_product_into);
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<&flash_forward>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<&flash_backward>());
  // Their device-generic forms are not what a GPU runs.
  for (const char* name : {"_grouped_mm", "native_layer_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace
}  // namespace shoal::simulated
