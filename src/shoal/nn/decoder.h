#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "shoal/nn/decoder_layer.h"
#include "shoal/nn/embedding.h"

namespace shoal::nn {

// Sequences end to end, with no padding.
struct Batch {
  at::Tensor ids;                // [tokens]
  std::vector<int64_t> offsets;  // Each sequence's first token, then the token count.
  std::vector<RandomKey> noise;  // Each sequence's key for dropout; none in evaluation.
  at::Tensor wanted;             // The tokens whose final states are needed.
  const AttentionMetadata* attention_metadata = nullptr;  // Without one, each sequence starts here.
  Mode mode = Mode::Train;
  AdapterMap adapters;
};

// The mathematics of every family, for training and for generation.
class Decoder {
 public:
  // The embeddings, the last norm and the head. Each block is a unit after it.
  static constexpr size_t kRootUnit = 0;

  // Runs one block, with whatever the caller needs to do around it.
  using BlockRunner =
      std::function<at::Tensor(size_t unit, const ops::Block& block, const at::Tensor& input)>;

  struct Forward {
    at::Tensor states;  // What the head takes: a row for each wanted token.
    std::shared_ptr<LoadBalancingLoss> balance;
  };

  // The config must outlive it.
  Decoder(const ModelConfig& config, TuningOptions tuning, TensorParallel tensor_parallel = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const ParameterTable& parameters() const { return table_; }
  ParameterTable& parameters() { return table_; }

  Forward forward(const Batch& batch, const BlockRunner& run) const;

  // See ops::head_loss. The sum includes the routers' auxiliary loss.
  ops::HeadLoss loss(const Forward& forward, const at::Tensor& targets,
                     std::optional<float> gradient_scale) const;

  ops::KvShape cache_shape(DType dtype) const;
  at::Tensor logits(const Batch& batch) const;

 private:
  at::Tensor embed(const Batch& batch, std::span<const Stretch> stretches,
                   const ForwardContext& context) const;
  const Embedding& head() const { return head_ ? *head_ : embedding_; }

  const ModelConfig& config_;
  ParameterTable table_;
  Embedding embedding_;
  std::optional<Embedding> positions_;
  std::optional<Linear> widening_, narrowing_;  // Between the embedding's width and the blocks'.
  std::optional<Norm> final_norm_;
  std::optional<Embedding> head_;  // None if it is tied.
  std::deque<DecoderLayer> blocks_;
};

}  // namespace shoal::nn
