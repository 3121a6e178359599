#include "shoal/nn/decoder_layer.h"

#include <ranges>

namespace shoal::nn {

using Input = SublayerSpec::Input;

DecoderLayer::DecoderLayer(const Scope& scope, const LayerSpec& spec)
    : hidden_size_(scope.hidden_size), layer_drop_{scope.prefix + "layer_drop", spec.layer_drop} {
  const auto build = [&](const std::optional<NormSpec>& norm) {
    return Norm::build(scope.table, scope.prefix, norm, scope.hidden_size);
  };
  for (const SublayerSpec& sublayer : spec.sublayers) {
    sublayers_.push_back({sublayer.input,
                          build(sublayer.input_norm),
                          build(sublayer.output_norm),
                          build(sublayer.sum_norm),
                          sublayer.module.build(scope),
                          sublayer.scale,
                          {scope.prefix + sublayer.dropout.name, sublayer.dropout.rate}});
  }
  if (!spec.scale_buffer.empty()) {
    scale_ = &scope.table.add_buffer(
        {scope.prefix + spec.scale_buffer, {1}, layout::Role::Vector, layout::Fill::Ones});
  }
}

at::Tensor DecoderLayer::forward(const at::Tensor& input, const ForwardContext& context,
                                 const at::Tensor& kept, bool needs_values) const {
  // A tensor may have only the kept rows already, as the output of attention does in training.
  const auto keep = [&](const at::Tensor& x) {
    return kept.defined() && x.size(0) != kept.numel() ? x.index_select(0, kept) : x;
  };
  const auto normed = [&](const std::optional<Norm>& norm, const at::Tensor& x) {
    return norm ? (*norm)(x, context) : x;
  };
  at::Tensor hidden = input;
  at::Tensor mixer_input;
  for (const Sublayer& sublayer : sublayers_) {
    const bool is_mixer = !mixer_input.defined();
    at::Tensor x = hidden;
    if (!is_mixer && sublayer.input != Input::Residual) {
      x = keep(sublayer.input == Input::LayerInput ? input : mixer_input);
    }
    x = normed(sublayer.input_norm, x);
    if (is_mixer) mixer_input = x;
    // Of all that follows the last module, only a norm's backward reads that module's output.
    const bool is_read =
        needs_values || &sublayer != &sublayers_.back() || sublayer.output_norm || sublayer.sum_norm;
    x = is_read ? sublayer.module->forward(x, context) : sublayer.module->forward_for_graph(x, context);
    x = sublayer.dropout(normed(sublayer.output_norm, x), context);
    // ATen's fused add with a factor rounds differently in a row's last elements, so it would make a token's
    // result depend on its place in the batch.
    hidden = keep(hidden) + keep(sublayer.scale == 1 ? x : x * sublayer.scale);
    if (is_mixer) {
      for (auto& [name, tensor] : context.shared) tensor = keep(tensor);
    }
    hidden = normed(sublayer.sum_norm, hidden);
  }
  if (scale_ != nullptr) hidden = hidden * scale_->get(context).value();
  if (!layer_drop_.is_active(context)) return hidden;
  // LayerDrop. The layer has run for the sequences that skip it too, since every rank must reach the same
  // collectives. With a width of 0, all the tokens of a sequence draw the same number.
  const at::Tensor draws = ops::uniform_rows(layer_drop_.token_keys(hidden, context, 0), 1);
  return at::where(draws < layer_drop_.rate, keep(input), hidden);
}

void DecoderLayer::describe(Description& description) const {
  const double hidden = hidden_size_;
  bool mixer_input_is_needed = false;
  // The mixer comes last, because whether its input is saved also depends on the sublayers that share it.
  for (const Sublayer& sublayer : sublayers_ | std::views::reverse) {
    bool input_is_needed = sublayer.module->describe(description);
    if (sublayer.input == Input::MixerInput) mixer_input_is_needed |= input_is_needed;
    if (&sublayer == &sublayers_.front()) input_is_needed |= mixer_input_is_needed;
    if (sublayer.input_norm) sublayer.input_norm->describe(description, hidden, input_is_needed);
    if (sublayer.output_norm) sublayer.output_norm->describe(description, hidden, /*output_is_needed=*/false);
    // In a post-norm model every module reads some sum norm's output, which is counted with its own.
    if (sublayer.sum_norm) sublayer.sum_norm->describe(description, hidden, input_is_needed);
    // A module that reads the residual stream itself, as in OLMo 2, keeps it alive.
    if (input_is_needed && sublayer.input == Input::Residual && !sublayer.input_norm && !sublayer.sum_norm) {
      description.save(description.value_bytes() * hidden);
    }
    // In fp32 no norm converts its input, so two norms of the layer's input save the same tensor.
    if (sublayer.input == Input::LayerInput && sublayer.input_norm && description.dtype == DType::Fp32) {
      description.save(-kFp32Bytes * hidden);
    }
    if (sublayer.dropout.rate > 0) description.save(hidden);  // The mask has one byte for each value.
  }
  // The gradients of the residual stream and of one branch.
  description.current().scratch.per_token += 2 * description.value_bytes() * hidden;
}

}  // namespace shoal::nn
