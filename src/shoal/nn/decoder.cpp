#include "shoal/nn/decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shoal/backend/accelerator/device.h"

namespace shoal::nn {
namespace {

std::vector<Stretch> stretches_of(const Batch& batch) {
  std::vector<Stretch> stretches;
  for (size_t i = 0; i + 1 < batch.offsets.size(); ++i) {
    const int64_t count = batch.offsets[i + 1] - batch.offsets[i];
    const int64_t first =
        batch.attention_metadata == nullptr ? 0 : batch.attention_metadata->chunks[i].cached;
    stretches.push_back({{first, first + count},
                         batch.attention_metadata == nullptr ? count : batch.attention_metadata->lengths[i]});
  }
  return stretches;
}

at::Tensor position_rows(std::span<const Stretch> stretches, int64_t offset) {
  std::vector<int64_t> rows;
  for (const Stretch& stretch : stretches) {
    for (int64_t position = stretch.positions.begin; position < stretch.positions.end; ++position) {
      rows.push_back(position + offset);
    }
  }
  return accelerator::upload(rows);
}

// Each head's slope times the key's position. The slopes halve every 8 / n heads, where n is the largest
// power of two among them; the heads beyond n take the values in between.
at::Tensor alibi(const ModelConfig& config, std::span<const Stretch> stretches) {
  const auto regular = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(config.num_heads)));
  std::vector<float> slopes;
  for (int64_t head = 0; head < config.num_heads; ++head) {
    const double steps =
        head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-8 * steps / static_cast<double>(regular))));
  }
  int64_t positions = 0;
  for (const Stretch& stretch : stretches) positions = std::max(positions, stretch.positions.end);
  // Falcon was trained with these products rounded to bf16, and then scaled like the scores.
  const at::Tensor rounded =
      at::tensor(slopes, at::kFloat).to(at::kBFloat16).unsqueeze(1) * at::arange(positions, at::kLong);
  return accelerator::upload(rounded).to(at::kFloat) / std::sqrt(config.head_dim);
}

ForwardContext describe(const ModelConfig& config, const Batch& batch, std::span<const Stretch> stretches) {
  ForwardContext context{batch.offsets, batch.noise, batch.attention_metadata, batch.mode, batch.adapters};
  if (config.rope) context.rotation = config.rope->rotation(stretches);
  if (config.structure.positions == Positions::Alibi) context.key_bias = alibi(config, stretches);
  if (batch.mode == Mode::Train && config.experts.balance_weight != 0 &&
      std::ranges::any_of(config.layers, &LayerConfig::sparse)) {
    context.balance = std::make_shared<LoadBalancingLoss>(config.experts, batch.offsets, batch.wanted);
  }
  return context;
}

at::Tensor scaled(const at::Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

}  // namespace

Decoder::Decoder(const ModelConfig& config, TuningOptions tuning, TensorParallel tensor_parallel)
    : config_(config),
      table_(std::move(tuning), std::move(tensor_parallel), "the embedding and head"),
      embedding_(table_, config.names.embedding_weight(), config.vocabulary_size, config.embedding_size,
                 config.tied ? kHeadName : "") {
  const Names& names = config.names;
  table_.add_token_rows(names.embedding_weight(), /*is_input_embedding=*/true);
  const Structure& structure = config.structure;
  if (structure.positions == Positions::Learned) {
    positions_.emplace(table_, names.root + names.positions + ".weight",
                       config.max_positions + structure.position_offset, config.hidden_size);
  }
  if (config.embedding_size != config.hidden_size) {
    widening_.emplace(
        Linear(table_, {{names.root + "project_in", config.hidden_size}}, {config.embedding_size}));
    narrowing_.emplace(
        Linear(table_, {{names.root + "project_out", config.embedding_size}}, {config.hidden_size}));
  }
  if (structure.final_norm) {
    final_norm_.emplace(table_, names.root + names.final_norm, config, config.hidden_size);
  }
  if (!config.tied) {
    head_.emplace(table_, kHeadName, config.vocabulary_size, config.embedding_size);
    table_.add_token_rows(kHeadName, /*is_input_embedding=*/false);
  }
  if (structure.head_bias) (head_ ? *head_ : embedding_).add_head_bias(table_, concat(kHeadModule, ".bias"));
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    const std::string module = concat(names.root, names.blocks, ".", layer);
    table_.begin_unit(module);
    blocks_.emplace_back(table_, module + ".", config, layer);
  }
  table_.check_selection();
}

Decoder::Forward Decoder::forward(const Batch& batch, const BlockRunner& run) const {
  const std::vector<Stretch> stretches = stretches_of(batch);
  // Shared with the blocks, which a runner may keep to run again in backward.
  const auto context = std::make_shared<const ForwardContext>(describe(config_, batch, stretches));
  // The last MLP can skip unwanted tokens, unless dropout or the routers' loss needs whole sequences.
  const bool selects_early = batch.mode == Mode::Generate;
  at::Tensor hidden = embed(batch, stretches, *context);
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    const at::Tensor kept = selects_early && layer + 1 == blocks_.size() ? batch.wanted : at::Tensor();
    const auto block = [this, layer, context, kept](const at::Tensor& input) {
      return blocks_[layer](input, *context, kept);
    };
    hidden = run(kRootUnit + 1 + layer, block, hidden);
  }
  if (final_norm_) hidden = (*final_norm_)(hidden, *context);
  if (narrowing_) hidden = (*narrowing_)(hidden, *context)[0];
  if (!selects_early) hidden = hidden.index_select(0, batch.wanted);
  return {scaled(hidden, config_.logit_scale), context->balance};
}

at::Tensor Decoder::embed(const Batch& batch, std::span<const Stretch> stretches,
                          const ForwardContext& context) const {
  at::Tensor hidden =
      scaled(embedding_.rows(batch.ids, context, config_.padding_id), config_.embedding_scale);
  if (widening_) hidden = (*widening_)(hidden, context)[0];
  if (positions_)
    hidden = hidden + positions_->rows(position_rows(stretches, config_.structure.position_offset), context);
  return Noise{"embedding", config_.noise.embedding}.dropout(hidden, context);
}

ops::HeadLoss Decoder::loss(const Forward& forward, const at::Tensor& targets,
                            std::optional<float> gradient_scale) const {
  ops::HeadLoss loss = head().loss(forward.states, targets, gradient_scale);
  if (forward.balance) {
    loss.sum += forward.balance->settle(gradient_scale.value_or(0) /
                                        static_cast<float>(table_.group().ranks().size()));
  }
  return loss;
}

ops::KvShape Decoder::cache_shape(DType dtype) const {
  const int64_t num_kv_heads = blocks_.front().num_kv_heads();
  require(std::ranges::all_of(
              blocks_, [&](const DecoderLayer& block) { return block.num_kv_heads() == num_kv_heads; }),
          "the tensor-parallel plan must cut the attention of every layer alike");
  return {std::ssize(blocks_), num_kv_heads, config_.head_dim, dtype};
}

at::Tensor Decoder::logits(const Batch& batch) const {
  const auto run = [](size_t /*unit*/, const ops::Block& block, const at::Tensor& input) {
    return block(input);
  };
  return head().logits(forward(batch, run).states, {.mode = batch.mode});
}

}  // namespace shoal::nn
