#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/base/random.h"
#include "shoal/model/model_config.h"
#include "shoal/model/parameter_table.h"
#include "shoal/ops/autograd.h"
#include "shoal/ops/head_loss.h"

// The objects through which the decoder reaches its weights. Fusion, adapters and splits stay behind them.
namespace shoal::model {

// What every layer may need to know of the sequences in a pass.
struct Sequences {
  std::vector<int64_t> offsets;  // Each one's first token, then the token count.
  std::vector<RandomKey> noise;  // Each one's key for dropout; none in evaluation.
  ops::Rotation rotation;
};

// Linear layers that share an input.
class Projection {
 public:
  struct Part {
    std::string module;
    int64_t outputs;
    int64_t heads = 1;
  };

  Projection(ParameterTable& table, const std::vector<Part>& parts, int64_t inputs, bool bias);

  // One [tokens, outputs] tensor for each part.
  ops::Tensors operator()(const at::Tensor& x, const Sequences& sequences) const;

 private:
  struct Weights {
    ops::Parameter* weight;
    ops::Parameter* bias = nullptr;
    ops::Parameter* lora_down = nullptr;
    ops::Parameter* lora_up = nullptr;
  };

  at::Tensor adapter_output(const Weights& part, const at::Tensor& x, const Sequences& sequences) const;

  std::vector<Weights> parts_;
  const std::optional<Lora>& lora_;
};

class Norm {
 public:
  Norm(ParameterTable& table, const std::string& module, int64_t width, float epsilon);
  at::Tensor operator()(const at::Tensor& x) const;

 private:
  ops::Parameter& weight_;
  float epsilon_;
};

// From projected queries, keys and values to the mixed values. Head counts follow from the tensors' widths.
class Attention {
 public:
  Attention(ParameterTable& table, const std::string& module, const ModelConfig& config,
            std::optional<int64_t> window);
  at::Tensor operator()(const ops::Tensors& projected, const Sequences& sequences) const;

 private:
  std::optional<Norm> query_norm_, key_norm_;
  int64_t head_size_;
  std::optional<int64_t> window_;
};

class Embedding {
 public:
  Embedding(ParameterTable& table, const ModelConfig& config);
  at::Tensor operator()(const at::Tensor& ids) const;

 private:
  friend class Head;
  ops::Parameter& table_;
  std::optional<int64_t> padding_id_;
};

class Head {
 public:
  Head(ParameterTable& table, const ModelConfig& config, const Embedding& embedding);

  // See ops::head_loss.
  ops::HeadLoss loss(const at::Tensor& hidden, const at::Tensor& targets,
                     std::optional<float> gradient_scale) const;

 private:
  ops::Parameter& weight_;
};

}  // namespace shoal::model
