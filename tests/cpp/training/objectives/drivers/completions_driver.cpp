// Scores completions in each of the ways that objectives::Completions has, and with generation's forward
// pass. Each line of standard input is a case, and gets a line of results; see test_completions.py.
#include <ATen/core/grad_mode.h>

#include <iostream>
#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/cpu/logits.h"
#include "shoal/inference/model_runner.h"
#include "shoal/models/model.h"
#include "shoal/training/objectives/completions.h"

namespace shoal::objectives {
namespace {

using Groups = std::vector<CompletionGroup>;
using Backward = std::function<Completions::Backward(Completions&)>;

std::vector<float> floats(const at::Tensor& values) {
  const at::Tensor on_host = values.cpu().contiguous();
  return {on_host.data_ptr<float>(), on_host.data_ptr<float>() + on_host.numel()};
}

Groups one_for_each_completion(const Groups& groups) {
  Groups single;
  for (const auto& [prompt, completions] : groups) {
    for (const std::vector<int64_t>& completion : completions) single.push_back({prompt, {completion}});
  }
  return single;
}

class Case {
 public:
  explicit Case(const Json& request)
      : format_(format_of(request)),
        model_(model_options(request)),
        settings_{.zero_stage = 0, .dtype = format_.dtype},
        engine_(model_.parameters().units(), settings_, optim::Optimizer(settings_.optimizer),
                parallel::ProcessGroups(settings_, comm::single_rank()), 0),
        policy_{model_.decoder(), engine_, request.value("checkpointing", false)},
        options_{.temperature = request.at("temperature"), .as_sampled = request.value("as_sampled", false)},
        weights_(accelerator::upload(request.at("weights").get<std::vector<float>>())) {
    engine_.model().load(std::bind_front(&models::Model::read, &model_));
    for (const Json& group : request.at("groups")) groups_.push_back({group.at(0), group.at(1)});
  }

  Json results() {
    const Backward afterwards = [&](Completions& batch) {
      batch.log_probs();
      return batch.backward(weights_, 1);
    };
    const Backward in_one_pass = [&](Completions& batch) {
      const auto weigh = [&](size_t completion, std::span<const float> log_probs) {
        return floats(weights_.narrow(0, batch.offsets()[completion], std::ssize(log_probs)));
      };
      return batch.backward(weigh, 1);
    };
    // As in GRPO, the sampler comes first.
    const Json generated = accelerator::device().is_cpu() ? Json(generate()) : Json();
    const ops::NamedTensors shared = differentiate(groups_, afterwards);
    const ops::NamedTensors repeated = differentiate(one_for_each_completion(groups_), in_one_pass);
    Json results = {{"shared", floats(shared.at(""))},
                    {"repeated", floats(repeated.at(""))},
                    {"scored", floats(Completions(policy_, groups_, options_).score())},
                    {"shares", model_.decoder().shares_prefixes(2)}};
    for (const auto& [name, gradient] : repeated) {
      if (name.empty()) continue;
      results["norms"][name] = gradient.norm().item<double>();
      results["differences"][name] = (shared.at(name) - gradient).norm().item<double>();
    }
    if (policy_.has_base())
      results["base"] = floats(Completions(policy_, groups_, {options_.temperature, false}).score());
    if (!generated.is_null()) results["generated"] = generated;
    return results;
  }

 private:
  static nn::PackedFormat format_of(const Json& request) {
    const DType dtype = request.value("bf16", false)   ? DType::Bf16
                        : request.value("fp16", false) ? DType::Fp16
                                                       : DType::Fp32;
    return request.value("int4", false) ? nn::PackedFormat{dtype, Quantization::Int4}
                                        : nn::sampling_format(dtype);
  }

  models::ModelOptions model_options(const Json& request) const {
    models::ModelOptions options{.name = request.at("model"), .trainers = comm::single_rank()};
    if (request.contains("adapter")) options.adapter = request.at("adapter").get<std::string>();
    if (format_.quantization) options.tuning.packed_base = format_;
    return options;
  }

  // The trainable parameters' gradients, and the log-probabilities under the empty name.
  ops::NamedTensors differentiate(const Groups& groups, const Backward& backward) {
    zero::ParamCoordinator& coordinator = engine_.coordinator();
    Completions batch(policy_, groups, options_);
    coordinator.pre_forward(nn::Decoder::kRootUnit);
    coordinator.prepare_gradients(nn::Decoder::kRootUnit);
    batch.forward();
    const Completions::Backward start = backward(batch);
    coordinator.backward(coordinator.post_forward(nn::Decoder::kRootUnit), start.outputs, start.gradients);
    ops::NamedTensors results = {{"", start.log_probs}};
    for (const nn::UnitSpec& unit : model_.parameters().units()) {
      for (ops::Parameter* parameter : unit.parameters) {
        if (!parameter->trainable()) continue;
        results[parameter->spec().name] =
            parameter->gradient_sink().to(at::kCPU, at::kFloat, false, /*copy=*/true);
        parameter->gradient_sink().zero_();
      }
    }
    return results;
  }

  // The log-probabilities as the sampler finds them, from the prompt and then one token at a time.
  std::vector<float> generate() {
    const at::NoGradGuard no_graph;
    model_.pack_trained(format_, [&](size_t unit, const std::function<void()>& work) {
      engine_.coordinator().pre_forward(unit);
      work();
      engine_.coordinator().post_forward(unit);
    });
    constexpr int64_t kBlocks = 32;
    std::vector<int32_t> blocks(kBlocks);
    std::iota(blocks.begin(), blocks.end(), 0);
    inference::ModelRunner runner(model_);
    runner.load({kBlocks, kBlocks, 1});
    std::vector<float> log_probs;
    for (const auto& [prompt, completions] : one_for_each_completion(groups_)) {
      std::vector<int64_t> ids = prompt;
      int64_t cached = 0;
      for (const int64_t token : completions[0]) {
        const int64_t count = std::ssize(ids);
        std::vector<float> logits =
            floats(runner.logits({.ids = ids,
                                  .chunks = {{cached, count, blocks, cached == 0 ? layout::kZeroState : 0}},
                                  .lengths = {cached + count},
                                  .wanted = {count - 1}}));
        const float largest = kernels::largest_of(logits),
                    scaled = (logits[token] - largest) / options_.temperature;
        const double total = kernels::softmax_weights(logits, largest, options_.temperature, logits);
        log_probs.push_back(static_cast<float>(scaled - std::log(total)));
        cached += count;
        ids = {token};
      }
    }
    return log_probs;
  }

  nn::PackedFormat format_;
  models::Model model_;
  config::TrainSettings settings_;
  engine::TrainEngine engine_;
  PolicyModel policy_;
  ScoringOptions options_;
  at::Tensor weights_;
  Groups groups_;
};

}  // namespace
}  // namespace shoal::objectives

int main() try {
  shoal::accelerator::configure_process(1);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << shoal::objectives::Case(shoal::Json::parse(line)).results() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
