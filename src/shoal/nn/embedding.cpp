#include "shoal/nn/embedding.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::nn {

Embedding::Embedding(ParameterTable& table, const std::string& name, int64_t ids, int64_t width,
                     const std::string& alias)
    : group_(table.group()),
      weight_(table.add_weight({{&table.add({name, {ids, width}, layout::Role::Embedding}, alias)}})) {
  require(!spec().split.cuts() || spec().split.axis == 0, "the tensor-parallel plan cuts the columns of ",
          name, "; cut its rows instead");
  table.add_embedding_lora(name);
}

void Embedding::add_head_bias(ParameterTable& table, const std::string& name) {
  bias_ = &table.add_vector({name, {spec().whole_shape()[0]}, layout::Role::Vector, layout::Fill::Zeros});
}

at::Tensor Embedding::rows(const at::Tensor& ids, const ForwardContext& context,
                           std::optional<int64_t> padding_id) const {
  if (!spec().split.cuts()) return weight_.rows(ids, context, padding_id);
  const layout::Range own = spec().split.own().front();
  if (padding_id) *padding_id -= own.begin;
  const at::Tensor indices = (ids - own.begin).clamp(0, own.size() - 1);
  const at::Tensor found = weight_.rows(indices, context, padding_id);
  return group_.sum(found.masked_fill((indices + own.begin != ids).unsqueeze(1), 0), spec().name);
}

double Embedding::round_like(const at::Tensor& rows, double factor, const ForwardContext& context) const {
  // Generation's rows are fp32 whatever the weights were packed for.
  const at::ScalarType type =
      context.is_generation() ? accelerator::scalar_type(weight_.packed_dtype()) : rows.scalar_type();
  return at::scalar_tensor(factor, type).item<double>();
}

at::Tensor Embedding::logits(const at::Tensor& hidden) const {
  const at::Tensor own = ops::linear(hidden, weight_.packed().front(),
                                     bias_ == nullptr ? at::Tensor() : bias_->packed().value());
  return spec().split.cuts() ? group_.gather(own, spec().split, "logits") : own;
}

ops::HeadLoss Embedding::loss(const at::Tensor& hidden, const at::Tensor& targets, float softcap,
                              std::optional<float> gradient_scale) const {
  ops::OutputLayer layer{weight_.parameter(), bias_ == nullptr ? nullptr : &bias_->parameter()};
  if (weight_.is_packed_only()) layer.packed = &weight_.packed().front();
  layer.softcap = softcap;
  comm::Communicator& ranks = group_.ranks();
  if (spec().split.cuts()) {
    layer.first_id = spec().split.own().front().begin;
    layer.sum_parts = [&](const at::Tensor& part) {
      ranks.all_reduce(part, comm::Reduction::Sum, "softmax");
    };
    layer.max_of_parts = [&](const at::Tensor& part) {
      ranks.all_reduce(part, comm::Reduction::Max, "softmax");
    };
  } else if (gradient_scale) {
    *gradient_scale /= static_cast<float>(ranks.size());
  }
  return ops::head_loss(hidden, layer, targets, gradient_scale);
}

}  // namespace shoal::nn
