#include "shoal/backend/ops/expert_groups.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/cpu/weighted_sums.h"
#include "shoal/backend/ops/raw.h"

namespace shoal::ops {
namespace {

// Grouped products need every address and stride to be a multiple of 16 bytes.
constexpr int64_t kAlignment = 8;

// Up to this many rows, as in decoding, gathering a matrix for each row is cheaper than synchronizing to read
// the groups' sizes.
constexpr int64_t kGatheredRows = 8;

// `weights` is a matrix or a stack of matrices.
bool suits_grouped_products(const at::Tensor& weights) {
  const accelerator::DeviceCapabilities* capabilities = accelerator::capabilities_for(weights);
  const auto is_aligned = [](int64_t elements) { return elements % kAlignment == 0; };
  return capabilities != nullptr && capabilities->grouped_mm && weights.scalar_type() == at::kBFloat16 &&
         is_aligned(weights.size(-1)) && is_aligned(weights.size(-2)) &&
         is_aligned(weights.storage_offset()) && (weights.dim() == 2 || is_aligned(weights.stride(0)));
}

// Returns the matrices as one [experts, outputs, inputs] view, if they are evenly spaced in one GPU buffer.
std::optional<at::Tensor> as_stack(const Tensors& matrices) {
  const at::Tensor& first = matrices.front();
  if (accelerator::capabilities_for(first) == nullptr || matrices.size() == 1) return std::nullopt;
  const int64_t step = matrices[1].storage_offset() - first.storage_offset();
  for (int64_t i = 0; i < std::ssize(matrices); ++i) {
    if (step <= 0 || !matrices[i].is_alias_of(first) ||
        matrices[i].storage_offset() != first.storage_offset() + i * step)
      return std::nullopt;
  }
  return first.as_strided({std::ssize(matrices), first.size(0), first.size(1)},
                          {step, first.stride(0), first.stride(1)});
}

// Returns each expert's matrix, as [outputs, inputs] or with `for_backward` as [inputs, outputs]. The views
// are made again for each use, since ZeRO frees and refills a parameter's memory.
Tensors matrices_of(const std::vector<Parameter*>& weights, bool for_backward = false) {
  const auto view = [&](const Parameter* weight) {
    const at::Tensor value = weight->value().detach();
    return weight->spec().transposed == for_backward ? value : value.mT();
  };
  if (weights.front()->value().dim() == 3) return view(weights.front()).unbind();
  Tensors matrices;
  for (const Parameter* weight : weights) matrices.push_back(view(weight));
  return matrices;
}

}  // namespace

ExpertGroups::ExpertGroups(const Routing& routing, int64_t experts)
    : weights_(routing.weights), host_sizes_(std::make_shared<std::vector<int64_t>>()) {
  const at::Tensor choices = routing.experts.flatten();
  std::tie(experts_, order_) = choices.sort(/*stable=*/std::optional(true), 0);
  rows_of_pairs_ = order_.argsort();
  // bincount would synchronize with the device to learn the length of its result.
  sizes_ = at::zeros({experts}, choices.options()).scatter_add_(0, choices, at::ones_like(choices));
  ends_ = sizes_.cumsum(0, at::kInt);
}

// Here and in by_token, backward is a gather too. ATen's own backward scatters, which on a GPU is slow and
// not deterministic.
at::Tensor ExpertGroups::spread(const at::Tensor& x) const {
  const int64_t per_token = weights_.size(1);
  return attach_backward(x.detach().index_select(0, order_.floor_divide(per_token)), {x},
                         [per_token, rows = rows_of_pairs_](const at::Tensor& gradient) -> Tensors {
                           const at::Tensor pairs =
                               gradient.index_select(0, rows).unflatten(0, {-1, per_token});
                           return {pairs.sum(1, false, at::kFloat).to(gradient.scalar_type())};
                         });
}

at::Tensor ExpertGroups::by_token(const at::Tensor& rows) const {
  const at::Tensor pairs = attach_backward(
      rows.detach().index_select(0, rows_of_pairs_), {rows},
      [order = order_](const at::Tensor& gradient) { return Tensors{gradient.index_select(0, order)}; });
  return pairs.unflatten(0, weights_.sizes());
}

at::Tensor ExpertGroups::combine(const at::Tensor& rows) const {
  const at::Tensor pairs = by_token(rows);
  if (!accelerator::has_cpu_kernels(rows))
    return (pairs * weights_.unsqueeze(2)).sum(1).to(rows.scalar_type());
  const at::Tensor out = at::empty({pairs.size(0), pairs.size(2)}, rows.options());
  kernels::weighted_sums(array_of(pairs), matrix_of(weights_), matrix_of(out));
  return attach_backward(out, {pairs, weights_},
                         [pairs, weights = weights_](const at::Tensor& gradient) -> Tensors {
                           const at::Tensor wide = gradient.to(at::kFloat).unsqueeze(1);
                           const at::Tensor of_weights = (pairs * wide).sum(2);
                           return {(wide * weights.unsqueeze(2)).to(pairs.scalar_type()), of_weights};
                         });
}

at::Tensor ExpertGroups::combine_in_order(const at::Tensor& rows) const {
  const Tensors terms = (by_token(rows) * weights_.unsqueeze(2)).unbind(1);
  at::Tensor sum = terms[0].clone(at::MemoryFormat::Contiguous);
  for (size_t i = 1; i < terms.size(); ++i) sum.add_(terms[i]);
  return sum;
}

Tensors ExpertGroups::split(const at::Tensor& rows) const {
  if (host_sizes_->empty()) {
    const at::Tensor sizes = sizes_.cpu();
    host_sizes_->assign(sizes.data_ptr<int64_t>(), sizes.data_ptr<int64_t>() + sizes.numel());
  }
  return rows.split_with_sizes(*host_sizes_);
}

at::Tensor ExpertGroups::multiply(const at::Tensor& rows, const Tensors& matrices,
                                  const Product& product) const {
  const at::NoGradGuard no_graph;
  if (rows.size(0) == 0) return at::empty({0, matrices.front().size(0)}, rows.options());
  const std::optional<at::Tensor> stack = as_stack(matrices);
  if (stack && suits_grouped_products(*stack)) {
    return at::_grouped_mm(rows.to(stack->scalar_type()), stack->transpose(1, 2), ends_)
        .to(rows.scalar_type());
  }
  if (stack && rows.size(0) <= kGatheredRows) {
    const at::Tensor columns = rows.to(stack->scalar_type()).unsqueeze(2);
    return at::bmm(stack->index_select(0, experts_), columns).squeeze(2).to(rows.scalar_type());
  }
  at::Tensor out = at::empty({rows.size(0), matrices.front().size(0)}, rows.options());
  const Tensors inputs = split(rows);
  const Tensors outputs = split(out);
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (inputs[i].size(0) > 0) matmul_into(outputs[i], inputs[i], matrices[i].t(), product);
  }
  return out;
}

at::Tensor ExpertGroups::linear(const at::Tensor& rows, const std::vector<Parameter*>& weights,
                                const ForwardOptions& options) const {
  Tensors inputs = {rows};
  for (const Parameter* weight : weights) inputs.push_back(weight->value());
  return attach_backward(
      multiply(rows, matrices_of(weights), {.may_round = options.rounds_input}), inputs,
      [groups = *this, rows, weights](const at::Tensor& gradient) -> Tensors {
        if (std::ranges::any_of(weights, &Parameter::trainable)) {
          const bool transposed = weights.front()->spec().transposed;
          groups.add_weight_gradients(transposed ? rows : gradient, transposed ? gradient : rows, weights);
        }
        if (!rows.requires_grad()) return {};
        return {groups.multiply(gradient, matrices_of(weights, /*for_backward=*/true), {.may_round = true})};
      });
}

at::Tensor ExpertGroups::add_bias(const at::Tensor& rows, const at::Tensor& bias) const {
  const at::Tensor sums = bias.detach().to(rows.scalar_type()).index_select(0, experts_).add_(rows.detach());
  return attach_backward(
      sums, {rows, bias},
      [experts = experts_, count = bias.size(0),
       trains = bias.requires_grad()](const at::Tensor& gradient) -> Tensors {
        if (!trains) return {gradient};
        // A product sums each group in a fixed order, which index_add does not on a GPU.
        const at::Tensor members = at::arange(count, experts.options()).unsqueeze(1) == experts;
        const at::Tensor totals = at::zeros({count, gradient.size(1)}, gradient.options().dtype(at::kFloat));
        matmul_into(totals, members.to(gradient.scalar_type()), gradient, {.accumulate = true});
        return {gradient, totals};
      });
}

void ExpertGroups::add_weight_gradients(const at::Tensor& left, const at::Tensor& right,
                                        const std::vector<Parameter*>& weights) const {
  const bool stacked = weights.front()->value().dim() == 3;
  const auto for_each_sink = [&](const auto& add) {
    for (int64_t i = 0; i < sizes_.numel(); ++i) {
      Parameter& weight = *weights[stacked ? 0 : i];
      if (weight.trainable()) add(i, stacked ? weight.gradient_sink()[i] : weight.gradient_sink());
    }
  };
  if (suits_grouped_products(matrices_of(weights).front())) {
    // What the product leaves for an empty group is not specified.
    const at::Tensor sums =
        at::_grouped_mm(left.t(), right, ends_).masked_fill_((sizes_ == 0).view({-1, 1, 1}), 0);
    return for_each_sink([&](int64_t i, const at::Tensor& sink) { sink.add_(sums[i]); });
  }
  const Tensors lefts = split(left);
  const Tensors rights = split(right);
  for_each_sink([&](int64_t i, const at::Tensor& sink) {
    if (rights[i].size(0) > 0)
      matmul_into(sink, lefts[i].t(), narrowed_for(weights.front()->value(), rights[i]),
                  {.accumulate = true, .may_round = true});
  });
}

}  // namespace shoal::ops
