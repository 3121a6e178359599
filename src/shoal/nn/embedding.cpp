#include "shoal/nn/embedding.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/functional.h"
#include "shoal/core/error.h"
#include "shoal/nn/dropout.h"

namespace shoal::nn {
namespace {

const Weight& add_table(ParameterTable& table, layout::TensorSpec spec, const std::string& alias) {
  ops::Parameter& matrix = table.add(std::move(spec), alias);
  const layout::Split& split = matrix.spec().split;
  require(!split.cuts() || split.axis == 0, "the tensor-parallel plan cuts the columns of ",
          matrix.spec().name, "; cut its rows instead");
  if (Adapter* adapter = table.adapter()) adapter->add_table(matrix.spec());
  return table.add_weight({{&matrix}});
}

}  // namespace

Embedding::Embedding(ParameterTable& table, const std::string& name, int64_t ids, int64_t width,
                     const std::string& alias)
    : table_(table),
      group_(table.group()),
      weight_(add_table(table, {name, {ids, width}, layout::Role::Embedding}, alias)) {
  if (const Adapter* adapter = table.adapter()) token_rows_ = adapter->token_rows_of(name);
  const LoraFactors* lora = weight_.lora();
  if (lora != nullptr && lora->bias != nullptr) lora_bias_ = &table.add_vector(std::vector{lora->bias});
}

void Embedding::add_head_bias(ParameterTable& table, const std::string& name) {
  bias_ = &table.add_vector({name, {spec().whole_shape()[0]}, layout::Role::Vector, layout::Fill::Zeros});
}

at::Tensor Embedding::rows(const at::Tensor& ids, const ForwardContext& context,
                           std::optional<int64_t> padding_id) const {
  if (!spec().split.cuts()) return own_rows(ids, context, padding_id);
  const layout::Range own = spec().split.own().front();
  if (padding_id) *padding_id -= own.begin;
  const at::Tensor indices = (ids - own.begin).clamp(0, own.size() - 1);
  const at::Tensor found = own_rows(indices, context, padding_id);
  return group_.sum(found.masked_fill((indices + own.begin != ids).unsqueeze(1), 0), spec().name);
}

DType Embedding::dtype(const ForwardContext& context) const {
  return context.is_generation() || weight_.is_packed_only()
             ? weight_.packed_dtype()
             : accelerator::dtype_of(weight_.parameter().value());
}

double Embedding::round_like(double factor, const ForwardContext& context) const {
  return at::scalar_tensor(factor, accelerator::scalar_type(dtype(context))).item<double>();
}

at::Tensor Embedding::own_rows(const at::Tensor& indices, const ForwardContext& context,
                               std::optional<int64_t> padding_index) const {
  at::Tensor found = weight_.rows(indices, context, padding_index);
  if (context.is_generation() || context.adapters.is_off()) return found;
  const bool has_padding = padding_index >= 0 && padding_index < spec().shape[0];
  if (token_rows_ != nullptr) {
    found = token_rows_->replace_rows(found, indices + first_id(),
                                      has_padding ? *padding_index + first_id() : -1);
  }
  const LoraFactors* lora = weight_.lora();
  if (lora == nullptr) return found;
  return lora->apply_to_rows(found, indices, has_padding ? *padding_index : -1,
                             weight_.lora_norms(0, group_));
}

at::Tensor Embedding::logits(const at::Tensor& hidden) const {
  const at::Tensor own = ops::linear(hidden, weight_.packed().front(),
                                     bias_ == nullptr ? at::Tensor() : bias_->packed().value());
  if (lora_bias_ != nullptr) own.add_(lora_bias_->packed().value() * weight_.lora()->scale);
  return spec().split.cuts() ? group_.gather(own, spec().split, "logits") : own;
}

Embedding::Pass Embedding::pass(const ForwardContext& context) const {
  Pass pass{!context.adapters.is_off(), weight_.forward_options(context)};
  if (!pass.uses_adapter || weight_.lora() == nullptr) return pass;
  const Dropout dropout{kHeadName, table_.lora()->dropout};
  if (!dropout.is_active(context)) return pass;
  const at::Tensor ones = context.ids.new_ones({context.ids.size(0), spec().shape[1]}, at::kFloat);
  pass.dropout_mask = dropout(ones, context).index_select(0, context.wanted);
  return pass;
}

bool Embedding::trains() const {
  return spec().trainable || (bias_ != nullptr && bias_->parameter().trainable()) ||
         weight_.lora() != nullptr || token_rows_ != nullptr;
}

ops::HeadLoss Embedding::loss(const at::Tensor& hidden, const Pass& pass, const at::Tensor& targets,
                              float softcap, std::optional<float> gradient_scale,
                              const ops::LossOptions& options) const {
  ops::OutputLayer layer{weight_.parameter(), bias_ == nullptr ? nullptr : &bias_->parameter()};
  if (weight_.is_packed_only()) layer.packed = &weight_.packed().front();
  layer.forward = pass.product;
  layer.softcap = softcap;
  const LoraFactors* lora = pass.uses_adapter ? weight_.lora() : nullptr;
  const at::Tensor norms = lora == nullptr ? at::Tensor() : weight_.lora_norms(0, group_);
  if (lora != nullptr || (pass.uses_adapter && token_rows_ != nullptr)) {
    layer.adapt = [&](const at::Tensor& inputs, at::Tensor products, int64_t first) {
      if (token_rows_ != nullptr) products = token_rows_->replace_logits(products, inputs, first_id());
      if (lora == nullptr) return products;
      const bool has_dropout = pass.dropout_mask.defined();
      const auto multiply = [this](const at::Tensor& rows) { return ops::linear(rows, weight_.parameter()); };
      return lora->apply(multiply, products,
                         has_dropout ? inputs * pass.dropout_mask.narrow(0, first, inputs.size(0)) : inputs,
                         has_dropout, norms);
    };
  }
  comm::Communicator& ranks = group_.ranks();
  if (spec().split.cuts()) {
    layer.first_id = first_id();
    layer.sum_parts = [&](const at::Tensor& part) {
      ranks.all_reduce(part, comm::Reduction::Sum, "softmax");
    };
    layer.max_of_parts = [&](const at::Tensor& part) {
      ranks.all_reduce(part, comm::Reduction::Max, "softmax");
    };
  } else if (gradient_scale) {
    *gradient_scale /= static_cast<float>(ranks.size());
  }
  return ops::head_loss(hidden, layer, targets, gradient_scale, options);
}

}  // namespace shoal::nn
