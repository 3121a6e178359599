#pragma once

#include <functional>
#include <vector>

#include "shoal/model/layers.h"

namespace shoal::model {

// Sequences end to end, with no padding.
struct Batch {
  at::Tensor ids;                // [tokens]
  std::vector<int64_t> offsets;  // Each sequence's first token, then the token count.
  std::vector<RandomKey> noise;  // Each sequence's key for dropout; none in evaluation.
  at::Tensor wanted;             // The tokens whose final states are needed.
};

// The mathematics of every family. It holds no values, and knows nothing of ranks.
class Decoder {
 public:
  // The embedding, the last norm and the head. Each block is a unit after it.
  static constexpr size_t kRootUnit = 0;

  // Runs one block, with whatever the caller needs to do around it.
  using BlockRunner =
      std::function<at::Tensor(size_t unit, const ops::Block& block, const at::Tensor& input)>;

  Decoder(const ModelConfig& config, Tuning tuning);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const ParameterTable& parameters() const { return table_; }
  const Head& head() const { return head_; }

  // What the head takes: [wanted tokens, hidden size].
  at::Tensor final_states(const Batch& batch, const BlockRunner& run) const;

 private:
  class Block {
   public:
    Block(ParameterTable& table, const std::string& module, const ModelConfig& config,
          std::optional<int64_t> window);
    at::Tensor operator()(const at::Tensor& input, const Sequences& sequences) const;

   private:
    Norm attention_norm_;
    Projection queries_keys_values_;
    Attention attention_;
    Projection attention_output_;
    Norm mlp_norm_;
    Projection gate_up_;
    Projection down_;
  };

  Rope rope_;
  ParameterTable table_;
  Embedding embedding_;
  Norm final_norm_;
  Head head_;
  std::vector<Block> blocks_;
};

}  // namespace shoal::model
