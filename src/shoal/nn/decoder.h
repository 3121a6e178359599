#pragma once

#include <functional>
#include <vector>

#include "shoal/backend/ops/autograd.h"
#include "shoal/nn/embedding.h"
#include "shoal/nn/linear.h"
#include "shoal/nn/model_config.h"
#include "shoal/nn/per_layer_input.h"

namespace shoal::nn {

// A decoder-only language model of any family, for training and generation. Building one allocates no
// weights: it only declares them in its ParameterTable.
class Decoder {
 public:
  // The unit of the embeddings, the final norm and the head. Layer i is unit i + 1.
  static constexpr size_t kRootUnit = 0;

  // A layer, and its cheaper form for ops::recompute_in_backward, which is null in generation.
  struct Blocks {
    ops::Block forward, again;
  };

  // Runs one layer, so that training can gather its weights first or checkpoint its activations.
  using BlockRunner =
      std::function<ops::NamedTensors(size_t unit, const Blocks& layer, const ops::NamedTensors& inputs)>;
  static ops::NamedTensors run_directly(size_t /*unit*/, const Blocks& layer,
                                        const ops::NamedTensors& inputs) {
    return layer.forward(inputs);
  }

  struct Forward {
    at::Tensor states;  // The head's input: [wanted tokens, embedding_size].
    std::shared_ptr<LoadBalancingLoss> balance;
    Embedding::Pass head;
  };

  // The config must outlive the decoder.
  Decoder(const ModelConfig& config, TuningOptions tuning, TensorParallel tensor_parallel = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const ParameterTable& parameters() const { return table_; }
  ParameterTable& parameters() { return table_; }

  Forward forward(const Batch& batch, const BlockRunner& run = run_directly) const;

  // The sum of the next two, as supervised training takes it.
  ops::HeadLoss loss(const Forward& forward, const at::Tensor& targets,
                     std::optional<float> gradient_scale) const;

  // The cross-entropy of the wanted tokens, as ops::head_loss computes it.
  ops::HeadLoss head_loss(const Forward& forward, const at::Tensor& targets,
                          std::optional<float> gradient_scale, const ops::LossOptions& options = {}) const;

  // The routers' load-balancing loss, or 0, as an fp64 scalar. Call it before any backward, which then adds
  // the gradients of `gradient_scale` times it.
  at::Tensor balance_loss(const Forward& forward, float gradient_scale) const;

  // fp32 [wanted tokens, vocabulary], for generation.
  at::Tensor logits(const Batch& batch) const;

  // Walks the model. The arguments say how it would be trained, and only affect the activations' sizes.
  Description describe(DType dtype = DType::Fp32, bool on_gpu = false) const;

  // Whether a parameter before the first layer is trainable, so that backward must pass through every layer.
  bool trains_embeddings() const { return trains_embeddings_; }

  // The dtype of the KV cache for weights in this format.
  DType cache_dtype(const PackedFormat& format, bool has_adapters) const;

  bool trains_head() const { return head().trains(); }

  // Whether sequences of up to this length, prefix included, may share a prefix; see Batch::prefixes.
  bool shares_prefixes(int64_t length) const { return length <= longest_with_prefix_; }

 private:
  std::shared_ptr<const ForwardContext> make_context(const Batch& batch) const;
  at::Tensor embed(const at::Tensor& ids, const ForwardContext& context) const;
  ops::Block block_of(size_t layer, const std::shared_ptr<const ForwardContext>& context,
                      const at::Tensor& kept, bool needs_values) const;
  const Embedding& head() const { return head_ ? *head_ : embedding_; }

  const ModelConfig& config_;
  ParameterTable table_;
  Embedding embedding_;
  std::optional<Embedding> positions_;
  std::optional<Linear> project_in_, project_out_;  // From embedding_size to hidden_size, and back.
  std::optional<PerLayerEmbedding> per_layer_embedding_;
  bool trains_embeddings_;
  std::optional<Norm> final_norm_;
  std::optional<Embedding> head_;  // Empty if it is tied.
  std::vector<DecoderLayer> layers_;
  size_t last_caching_layer_;  // The last layer that stores anything about its tokens in generation.
  int64_t longest_with_prefix_;
};

}  // namespace shoal::nn
