#include "shoal/models/adapted_tensor.h"

#include "shoal/backend/ops/matmul.h"

namespace shoal::models {
namespace {

at::Tensor local_shard(const at::Tensor& whole, int axis, const layout::Split& split) {
  if (!whole.defined() || !split.cuts()) return whole;
  ops::Tensors runs;
  for (const layout::Range run : split.own()) runs.push_back(whole.slice(axis, run.begin, run.end));
  return at::cat(runs, axis);
}

}  // namespace

AdaptedTensor::AdaptedTensor(const Model& model, const layout::TensorSpec& spec)
    : model_(model), spec_(spec), module_(nn::module_of(spec.name)), transposed_(spec.transposed) {
  const auto has = [&](const char* suffix) { return model.parameters().has_lora(spec.name, suffix); };
  const std::optional<nn::Lora>& lora = model.parameters().lora();
  if (spec.role == layout::Role::Vector) {
    if (has(nn::kLoraBias))
      added_bias_ = local_shard(read_full(nn::kLoraBias), 0, spec.split) * lora->scale_of(module_);
    return;
  }
  if (has(nn::kTokenRows)) {
    token_ids_ = lora->saved->trainable_tokens(module_, spec.name == model.config().names.embedding_weight());
    token_rows_ = read_full(nn::kTokenRows);
  }
  if (has(nn::kEmbeddingDown)) {
    transposed_ = true;
    read_update(nn::kEmbeddingDown, nn::kEmbeddingUp);
  } else if (has(nn::kLoraDown)) {
    read_update(nn::kLoraDown, nn::kLoraUp);
  }
}

// Undefined if the module has no such tensor.
at::Tensor AdaptedTensor::read_full(const char* suffix) const {
  const layout::TensorSpec* shard = model_.parameters().find(module_ + suffix);
  if (shard == nullptr) return {};
  const layout::TensorSpec whole = shard->unsplit();
  return model_.read(whole, {0, whole.elements()}).view(whole.shape).to(at::kFloat);
}

void AdaptedTensor::read_update(const char* down, const char* up) {
  const double scale = model_.parameters().lora()->scale_of(module_);
  update_ = {.down = read_full(down), .up = read_full(up) * scale};
  if (const at::Tensor bias = read_full(nn::kLoraBias); bias.defined()) update_->bias = bias * scale;
  update_->gains = dora_gains();
  keep_local_shard();
}

void AdaptedTensor::add_product(const at::Tensor& values, layout::Range rows) const {
  const at::Tensor left = transposed_ ? update_->down.t() : update_->up;
  const at::Tensor right = transposed_ ? update_->up.t() : update_->down;
  ops::matmul_into(values, left.narrow(0, rows.begin, rows.size()), right, {.accumulate = true});
}

// DoRA rescales each output's updated weights, so that their norm is the adapter's magnitude.
at::Tensor AdaptedTensor::dora_gains() const {
  const at::Tensor magnitudes = read_full(nn::kDoraMagnitude);
  if (!magnitudes.defined()) return {};
  const layout::TensorSpec whole = spec_.unsplit();
  const at::Tensor squares = at::zeros_like(magnitudes, at::kDouble);
  for (const layout::Range rows : nn::row_chunks(whole, {0, nn::stored_rows(whole)})) {
    const at::Tensor values = model_.read_rows(whole, rows).to(at::kFloat);
    add_product(values, rows);
    const at::Tensor sums = values.square().sum(transposed_ ? 0 : 1, /*keepdim=*/false, at::kDouble);
    (transposed_ ? squares : squares.slice(0, rows.begin, rows.end)).add_(sums);
  }
  return magnitudes / squares.sqrt().to(at::kFloat);
}

void AdaptedTensor::keep_local_shard() {
  const layout::Split& split = spec_.split;
  if (split.cuts() && (split.axis == 0) == transposed_) {
    update_->down = local_shard(update_->down, 1, split);
    if (split.rank != 0) update_->bias = at::Tensor();  // The all-reduce must add it only once.
    return;
  }
  for (at::Tensor* by_output : {&update_->up, &update_->gains, &update_->bias}) {
    *by_output = local_shard(*by_output, 0, split);
  }
}

at::Tensor AdaptedTensor::merged_rows(layout::Range rows) const {
  at::Tensor values = model_.read_rows(spec_, rows);
  if (!needs_merging()) return values;
  values = values.to(at::kFloat);
  if (added_bias_.defined()) values.add_(added_bias_);
  if (const ExpertLora* experts = model_.expert_lora(spec_))
    return values.add_(experts->update_rows(spec_, rows));
  const int64_t first_id = rows.begin + (spec_.split.cuts() ? spec_.split.own().front().begin : 0);
  for (int64_t i = 0; i < std::ssize(token_ids_); ++i) {
    const int64_t row = token_ids_[i] - first_id;
    if (row >= 0 && row < rows.size()) values[row].copy_(token_rows_[i]);
  }
  if (!update_) return values;
  add_product(values, rows);
  const at::Tensor& gains = update_->gains;
  if (gains.defined()) values.mul_(transposed_ ? gains : gains.slice(0, rows.begin, rows.end).unsqueeze(1));
  return values;
}

}  // namespace shoal::models
