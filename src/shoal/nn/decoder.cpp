#include "shoal/nn/decoder.h"

#include <algorithm>
#include <limits>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/attention.h"
#include "shoal/nn/wanted_tokens.h"

namespace shoal::nn {
namespace {

// The residual stream's name among the tensors that pass from layer to layer.
constexpr const char* kHiddenStates = "hidden_states";

std::vector<SequenceSpan> spans_of(const Batch& batch) {
  std::vector<SequenceSpan> spans;
  const AttentionMetadata* metadata = batch.attention_metadata;
  for (size_t i = 0; i + 1 < batch.offsets.size(); ++i) {
    const int64_t count = batch.offsets[i + 1] - batch.offsets[i];
    const int64_t first = metadata == nullptr ? ops::prefix_of(batch.offsets, batch.prefixes, i).size()
                                              : metadata->chunks[i].cached;
    spans.push_back({{first, first + count}, metadata == nullptr ? first + count : metadata->lengths[i]});
  }
  return spans;
}

size_t last_layer_in(const CacheSpec& cache) {
  const auto last_key = [](const auto& by_layer) { return by_layer.empty() ? 0 : by_layer.rbegin()->first; };
  return std::max(last_key(cache.kv), last_key(cache.states));
}

// A prefix can be shared only if attention alone carries it to later tokens, and if its own results do not
// depend on what follows. Recurrent layers break the first rule. The second is broken by the routers' loss,
// which pools each sequence's tokens, and by RoPE once its frequencies follow the sequence's length.
int64_t longest_with_prefix(const ModelConfig& config, const Description& description) {
  if (!description.cache.states.empty() || config.router_loss_weight != 0) return 0;
  int64_t longest = std::numeric_limits<int64_t>::max();
  for (const Rope* rope : description.ropes) {
    longest = std::min(longest, rope->scaling().changes_after.value_or(longest));
  }
  return longest;
}

at::Tensor scaled(const at::Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

}  // namespace

Decoder::Decoder(const ModelConfig& config, TuningOptions tuning, TensorParallel tensor_parallel)
    : config_(config),
      table_(std::move(tuning), std::move(tensor_parallel), "the embedding and head", config.model_type),
      embedding_(table_, config.names.embedding_weight(), config.vocabulary_size, config.embedding_size,
                 config.tied ? kHeadName : "") {
  const std::string& root = config.names.root;
  if (const auto& learned = config.learned_positions) {
    positions_.emplace(table_, root + learned->name + ".weight", config.max_positions + learned->offset,
                       config.hidden_size);
  }
  const bool projects = config.embedding_size != config.hidden_size;
  if (projects) {
    project_in_.emplace(Linear(table_, {{root + "project_in", config.hidden_size}}, {config.embedding_size}));
  }
  if (config.per_layer_embedding) per_layer_embedding_.emplace(table_, config);
  trains_embeddings_ = std::ranges::any_of(table_.units()[kRootUnit].parameters, &ops::Parameter::trainable);
  if (projects) {
    project_out_.emplace(
        Linear(table_, {{root + "project_out", config.embedding_size}}, {config.hidden_size}));
  }
  if (config.final_norm) final_norm_.emplace(table_, root, *config.final_norm, config.hidden_size);
  if (!config.tied) head_.emplace(table_, kHeadName, config.vocabulary_size, config.embedding_size);
  if (config.head_bias) (head_ ? *head_ : embedding_).add_head_bias(table_, concat(kHeadModule, ".bias"));
  for (int64_t i = 0; i < std::ssize(config.layers); ++i) {
    table_.begin_unit(config.names.layer(i));
    layers_.emplace_back(Scope{table_, config.names.layer(i) + ".", i, config.hidden_size}, config.layers[i]);
  }
  table_.check_selection();
  const Description description = describe();
  last_caching_layer_ = last_layer_in(description.cache);
  longest_with_prefix_ = longest_with_prefix(config, description);
}

// With adapters the cache is fp32, because rounding it to bf16 can change a lightly trained adapter's effect
// by a tenth. That is not done with quantized weights, whose error is larger anyway. A GPU's attention
// kernels always need 16 bits.
DType Decoder::cache_dtype(const PackedFormat& format, bool has_adapters) const {
  const bool in_fp32 = config_.needs_fp32_cache || (has_adapters && !format.quantization);
  return in_fp32 && accelerator::device().is_cpu() ? DType::Fp32 : format.dtype;
}

std::shared_ptr<const ForwardContext> Decoder::make_context(const Batch& batch) const {
  ForwardContext context{batch, Positions(spans_of(batch))};
  if (!batch.is_generation() && config_.router_loss_weight != 0) {
    context.balance =
        std::make_shared<LoadBalancingLoss>(config_.router_loss_weight, batch.offsets, batch.wanted);
  }
  if (batch.rounds_as_generation) {
    const PackedFormat format = table_.packed_base().value_or(PackedFormat{embedding_.dtype(context)});
    context.cache_dtype = cache_dtype(format, table_.lora().has_value());
  }
  // Nothing reads the last layer's output for an unwanted token, unless the routers' loss does. Picking out
  // the others takes a few copies, which pay only if enough tokens are left out.
  const int64_t wanted = batch.wanted.numel();
  if (!batch.is_generation() && !context.balance && !config_.layers.empty() && wanted > 0 &&
      8 * wanted <= 7 * batch.ids.numel()) {
    context.narrowing_layer = std::ssize(config_.layers) - 1;
  }
  // It is shared, because activation checkpointing keeps a layer's closure until backward.
  return std::make_shared<const ForwardContext>(std::move(context));
}

Decoder::Forward Decoder::forward(const Batch& batch, const BlockRunner& run) const {
  std::optional<WantedTokens> wanted;
  std::shared_ptr<const ForwardContext> context = make_context(batch);
  // Generation drops the unwanted tokens as soon as they are in every cache.
  const bool drops_tokens = batch.is_generation() && batch.wanted.numel() < batch.ids.numel();

  ops::NamedTensors carried = {{kHiddenStates, embed(batch.ids, *context)}};
  if (per_layer_embedding_) carried.merge((*per_layer_embedding_)(carried.at(kHiddenStates), *context));
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (drops_tokens && i == last_caching_layer_ + 1) {
      if (batch.wanted.numel() == 0) break;
      context = make_context(wanted.emplace(batch).batch());
    }
    const bool narrows =
        drops_tokens ? i == last_caching_layer_ : context->narrowing_layer == static_cast<int64_t>(i);
    const at::Tensor kept = narrows ? batch.wanted : at::Tensor();
    const Blocks layer{block_of(i, context, kept, /*needs_values=*/true),
                       batch.is_generation() ? nullptr : block_of(i, context, kept, /*needs_values=*/false)};
    for (auto& [name, output] : run(kRootUnit + 1 + i, layer, carried)) {
      carried[name] = std::move(output);
    }
  }

  at::Tensor hidden = carried.at(kHiddenStates);
  if (final_norm_) hidden = (*final_norm_)(hidden, *context);
  if (project_out_) hidden = (*project_out_)(hidden, *context)[0];
  if (!batch.is_generation() && !context->narrowing_layer) hidden = hidden.index_select(0, batch.wanted);
  return {scaled(hidden, config_.logit_scale), context->balance, head().pass(*context)};
}

// The block's outputs are the residual stream, and whichever shared tensors the layer added or replaced
// for later layers.
ops::Block Decoder::block_of(size_t layer, const std::shared_ptr<const ForwardContext>& context,
                             const at::Tensor& kept, bool needs_values) const {
  return [this, layer, context, kept, needs_values](const ops::NamedTensors& inputs) {
    context->shared = inputs;
    context->shared.erase(kHiddenStates);
    const at::Tensor hidden = layers_[layer].forward(inputs.at(kHiddenStates), *context, kept, needs_values);
    // The graph keeps the context alive, so the context must not keep the graph's tensors.
    ops::NamedTensors outputs = std::exchange(context->shared, {});
    std::erase_if(outputs, [&](const auto& output) {
      return layer + 1 == layers_.size() ||
             (inputs.contains(output.first) && inputs.at(output.first).is_same(output.second));
    });
    outputs[kHiddenStates] = hidden;
    return outputs;
  };
}

at::Tensor Decoder::embed(const at::Tensor& ids, const ForwardContext& context) const {
  at::Tensor hidden = embedding_.rows(ids, context, config_.padding_id);
  const double scale = config_.embedding_scale;
  hidden = scaled(hidden, config_.rounds_embedding_scale ? embedding_.round_like(scale, context) : scale);
  if (project_in_) hidden = (*project_in_)(hidden, context)[0];
  if (const auto& learned = config_.learned_positions) {
    hidden = hidden + positions_->rows(context.positions.ids(learned->offset), context);
  }
  return Dropout{"embedding", config_.embedding_dropout}(hidden, context);
}

ops::HeadLoss Decoder::loss(const Forward& forward, const at::Tensor& targets,
                            std::optional<float> gradient_scale) const {
  ops::HeadLoss loss = head_loss(forward, targets, gradient_scale);
  loss.sum += balance_loss(forward, gradient_scale.value_or(0));
  return loss;
}

ops::HeadLoss Decoder::head_loss(const Forward& forward, const at::Tensor& targets,
                                 std::optional<float> gradient_scale, const ops::LossOptions& options) const {
  return head().loss(forward.states, forward.head, targets, config_.logit_softcap, gradient_scale, options);
}

at::Tensor Decoder::balance_loss(const Forward& forward, float gradient_scale) const {
  if (!forward.balance) return at::zeros({}, forward.states.options().dtype(at::kDouble));
  // Every tensor-parallel rank computes this loss, and the routers' gradients are summed over them.
  return forward.balance->finish(gradient_scale / static_cast<float>(table_.group().ranks().size()));
}

at::Tensor Decoder::logits(const Batch& batch) const {
  return ops::soft_cap(head().logits(forward(batch).states), config_.logit_softcap);
}

Description Decoder::describe(DType dtype, bool on_gpu) const {
  using tensor_parallel::LayerKind;
  Description description{.dtype = dtype, .on_gpu = on_gpu, .activations = {{}}};
  description.regions.push_back({.members = {{config_.names.embedding_weight(), LayerKind::Embedding}}});
  if (head_) description.regions.push_back({.members = {{kHeadName, LayerKind::Head}}});
  if (per_layer_embedding_) per_layer_embedding_->describe(description);
  if (final_norm_) {
    final_norm_->describe(description, config_.hidden_size, /*output_is_needed=*/false);
  } else {
    description.save(kFp32Bytes * config_.hidden_size);  // An allowance for the last layer's output.
  }
  // The head's input and its gradient, and the ids, the targets and the indices of the wanted tokens.
  description.save(2 * description.value_bytes() * config_.embedding_size + 3 * kIndexBytes);
  for (const DecoderLayer& layer : layers_) {
    description.activations.emplace_back();
    layer.describe(description);
  }
  return description;
}

}  // namespace shoal::nn
