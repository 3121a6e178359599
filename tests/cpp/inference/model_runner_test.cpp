// One model that trains and generates, with packed bases and several adapters.
#include "shoal/inference/model_runner.h"

#include <ATen/core/grad_mode.h>

#include <numeric>

#include "shoal/inference/engine.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/models/model.h"
#include "shoal/training/objectives/policy_model.h"
#include "support/ranks.h"
#include "support/scratch.h"

namespace shoal::inference {
namespace {

using layout::TensorSpec;
using models::Model;
using testing::is_rejected_with;
using NamedTensors = std::map<std::string, at::Tensor>;
using Ranks = std::shared_ptr<comm::Communicator>;

// Between them they have biases, experts, layer norms, transposed matrices, and tied and untied heads.
const std::vector<std::string> kConfigs = {
    R"({"model_type": "qwen2_moe", "vocab_size": 101, "hidden_size": 48, "intermediate_size": 80,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 3,
        "num_experts_per_tok": 2, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 80,
        "max_position_embeddings": 128, "tie_word_embeddings": false})",
    R"({"model_type": "gpt2", "vocab_size": 101, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 128})"};

const nn::Lora kLora{.rank = 3, .alpha = 5};

void write_tensors(const fs::path& folder, const std::string& stem, const NamedTensors& tensors) {
  hub::PlannedFile file{stem + ".safetensors"};
  for (const auto& [name, values] : tensors)
    file.tensors.push_back({name, values.sizes().vec(), DType::Fp32});
  checkpoint::TensorFileWriter writer(folder, file);
  for (const auto& [name, values] : tensors) writer.append(values.flatten(), DType::Fp32);
  writer.finish();
}

void write_adapter(const fs::path& folder, const Model& model, const NamedTensors& tensors) {
  fs::create_directories(folder);
  nn::write_adapter_config(folder, model.adapter_config().value());
  NamedTensors own;
  for (const auto& [name, values] : tensors) {
    if (model.parameters().in_adapter(name)) own[nn::kAdapterPrefix + name] = values;
  }
  write_tensors(folder, nn::kAdapterStem, own);
}

NamedTensors random_tensors(const Model& model) {
  NamedTensors tensors;
  for (const TensorSpec& spec : model.parameters().specs())
    tensors[spec.name] = at::randn(spec.shape) / 8 + (spec.fill == layout::Fill::Ones ? 1 : 0);
  return tensors;
}

// Two sequences, of 19 and 6 tokens. Every token is wanted.
nn::Batch training_batch(int64_t seed) {
  return {.ids = (at::arange(25) * 7 + seed) % 101, .offsets = {0, 19, 25}, .wanted = at::arange(25)};
}

at::Tensor targets_of(const nn::Batch& batch) { return (batch.ids * 3 + 1) % 101; }

// Each token and its log-probability.
using Continuation = std::vector<std::pair<int32_t, float>>;

// Continues one prompt of more than two cache blocks, with each of the adapters in the same batch.
std::vector<Continuation> generate(Engine& engine, const std::vector<nn::AdapterId>& adapters) {
  std::vector<int32_t> prompt(2 * layout::kBlockTokens + 5);
  std::iota(prompt.begin(), prompt.end(), 3);
  std::map<RequestId, size_t> indices;
  for (size_t i = 0; i < adapters.size(); ++i) {
    indices[engine.add({.prompt = prompt,
                        .options = {.do_sample = false, .max_new_tokens = 6, .ignore_eos = true},
                        .adapter = adapters[i]})] = i;
  }
  std::vector<Continuation> replies(adapters.size());
  while (!engine.is_idle()) {
    for (const auto& [request, output, failure] : engine.step()) {
      EXPECT_EQ(failure, std::nullopt);
      replies[indices.at(request)].emplace_back(output.token, output.score.logprob);
    }
  }
  return replies;
}

struct LoadedEngine : Engine {
  // The small budget splits prompts, so that some passes want no logits of some sequences.
  explicit LoadedEngine(ModelRunner& runner)
      : Engine(runner, {{.cache = {40}, .spare = {40}, .sequences = 8, .budget = 50, .prompt_budget = 50}},
               std::nullopt, std::nullopt) {
    load();
  }
};

// What `shoal generate` gives for a folder. Only rank 0 gets it.
Continuation generate_alone(const fs::path& folder, const nn::PackedFormat& format,
                            const Ranks& ranks = comm::single_rank()) {
  ModelRunner runner({.name = folder, .dtype = format.dtype, .quantization = format.quantization}, ranks);
  if (ranks->rank() != 0) {
    runner.run_worker();
    return {};
  }
  LoadedEngine engine(runner);
  return generate(engine, {nn::kOwnAdapter}).front();
}

class OneModel : public ::testing::TestWithParam<std::string> {
 protected:
  OneModel() {
    at::manual_seed(1);
    fs::create_directories(base_);
    scratch_.write("base/config.json", GetParam());
    weights_ = random_tensors(Model({.name = base_}));
    write_tensors(base_, "model", weights_);
  }

  fs::path make_adapter(const std::string& name, const nn::Lora& lora) const {
    const Model model({.name = base_, .tuning = {.lora = lora}, .trainers = comm::single_rank()});
    write_adapter(scratch_.path() / name, model, random_tensors(model));
    return scratch_.path() / name;
  }

  fs::path write_model(const std::string& name, const NamedTensors& tensors) const {
    fs::create_directories(scratch_.path() / name);
    scratch_.write(name + "/config.json", GetParam());
    write_tensors(scratch_.path() / name, "model", tensors);
    return scratch_.path() / name;
  }

  testing::ScratchFolder scratch_;
  fs::path base_ = scratch_.path() / "base";
  NamedTensors weights_;
};

TEST_P(OneModel, AdaptersInOneBatchGiveTheirOwnRepliesAndShareNoCache) {
  const fs::path first = make_adapter("first", kLora);
  const fs::path second =
      make_adapter("second", {.rank = 5, .targets = {weights_.contains(nn::kHeadName) ? "v_proj" : "c_fc"}});
  for (const nn::PackedFormat& format :
       std::vector<nn::PackedFormat>{{DType::Fp32}, {DType::Bf16}, {DType::Bf16, Quantization::Int4}}) {
    SCOPED_TRACE(concat(name_of(format.dtype), format.quantization ? " int4" : ""));
    const Continuation of_first = generate_alone(first, format), of_second = generate_alone(second, format);
    const Continuation of_base = generate_alone(base_, format);
    ASSERT_NE(of_first, of_base);
    ASSERT_NE(of_second, of_base);

    Model model({.name = base_, .adapter = first});
    const nn::AdapterId other = model.add_adapter(second);
    model.pack(format);
    ModelRunner runner(model);
    LoadedEngine engine(runner);
    EXPECT_THAT(generate(engine, {other, nn::kNoAdapter, nn::kOwnAdapter}),
                ::testing::ElementsAre(of_second, of_base, of_first));
    EXPECT_EQ(engine.statistics().shared_tokens, 0);
    EXPECT_THAT(generate(engine, {nn::kOwnAdapter, other, other, nn::kNoAdapter}),
                ::testing::ElementsAre(of_first, of_second, of_second, of_base));
    EXPECT_EQ(engine.statistics().shared_tokens, 4 * 2 * layout::kBlockTokens);
    EXPECT_THAT([&] { generate(engine, {2}); }, is_rejected_with("has no adapter 2"));
  }
}

TEST_P(OneModel, AdaptersReachTheOtherTensorParallelRanks) {
  const fs::path first = make_adapter("first", kLora), second = make_adapter("second", kLora);
  testing::run_ranks(2, [&](const Ranks& ranks) {
    const nn::PackedFormat format{DType::Bf16};
    std::vector<Continuation> expected;
    for (const fs::path& folder : {second, base_, first})
      expected.push_back(generate_alone(folder, format, ranks));
    Model model({.name = base_, .parallelism = {ranks}});
    for (const fs::path& folder : {first, second}) model.add_adapter(folder);
    model.pack(format);
    ModelRunner runner(model);
    if (ranks->rank() != 0) return runner.run_worker();
    LoadedEngine engine(runner);
    EXPECT_EQ(generate(engine, {2, nn::kOwnAdapter, 1}), expected);
  });
}

TEST_P(OneModel, ARunnerRefusesAnAdapterThatItsCacheWouldRound) {
  Model model({.name = base_});
  model.pack({DType::Bf16});
  ModelRunner runner(model);
  LoadedEngine engine(runner);
  const nn::AdapterId late = model.add_adapter(make_adapter("late", kLora));
  model.pack({DType::Bf16});
  EXPECT_THAT([&] { generate(engine, {late}); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("before making its runner")));
}

TEST_P(OneModel, AnAdapterThatChangesSharedWeightsCannotBeMixed) {
  const fs::path with_head = make_adapter("head", {.modules_to_save = {"lm_head"}});
  Model plain({.name = base_});
  EXPECT_THAT([&] { plain.add_adapter(with_head); }, is_rejected_with("which all rows share"));
  const Model adapted({.name = base_, .adapter = with_head});
  EXPECT_THAT([&] { adapted.check_adapter(nn::kNoAdapter); }, is_rejected_with("which all rows share"));
}

// The model's final states and its trainable parameters' gradients, with no engine.
NamedTensors differentiate(const Model& model, const nn::Batch& batch) {
  NamedTensors results;
  for (const nn::UnitSpec& unit : model.parameters().units()) {
    for (ops::Parameter* parameter : unit.parameters) {
      const TensorSpec& spec = parameter->spec();
      parameter->bind(model.read(spec, {0, spec.elements()}).view(spec.shape),
                      spec.trainable ? results[spec.name] = at::zeros(spec.shape) : at::Tensor());
    }
  }
  const nn::Decoder::Forward forward = model.decoder().forward(
      batch, [](size_t /*unit*/, const auto& layer, const auto& input) { return layer.forward(input); });
  ops::run_backward({forward.states}, {model.decoder().loss(forward, targets_of(batch), 1).hidden_gradient});
  results["states"] = forward.states.detach();
  return results;
}

TEST_P(OneModel, GradientsOverAQuantizedBaseAreThoseOverItsDequantizedWeights) {
  const fs::path adapter = make_adapter("adapter", kLora);
  const std::vector<TensorSpec> specs = Model({.name = base_}).parameters().specs();
  for (const Quantization kind : {Quantization::Int8, Quantization::Int4}) {
    const nn::PackedFormat format{DType::Fp32, kind};
    NamedTensors dequantized = weights_;
    for (const TensorSpec& spec : specs) {
      const auto codes = nn::format_for(spec, format).quant_config;
      if (!codes) continue;
      const at::Tensor matrix = spec.transposed ? weights_[spec.name].t() : weights_[spec.name];
      const ops::QuantizedRows rows(matrix.size(0), matrix.size(1), *codes, DType::Fp32);
      rows.assign(matrix);
      const at::Tensor values = rows.rows(at::arange(matrix.size(0)));
      dequantized[spec.name] = spec.transposed ? values.t() : values;
    }
    const fs::path dense = write_model(std::string(name_of(kind)), dequantized);
    const NamedTensors expected =
        differentiate(Model({.name = dense, .adapter = adapter}), training_batch(0));

    const Model packed({.name = base_, .tuning = {.packed_base = format}, .adapter = adapter});
    const NamedTensors actual = differentiate(packed, training_batch(0));
    ASSERT_GT(expected.size(), 16);
    for (const auto& [name, values] : expected)
      EXPECT_LT(((actual.at(name) - values).norm() / values.norm()).item<double>(), 2e-5) << name;
    for (const nn::UnitSpec& unit : packed.parameters().units()) {
      for (const ops::Parameter* parameter : unit.parameters)
        EXPECT_TRUE(parameter->trainable() || parameter->spec().shape.size() == 1) << parameter->spec().name;
    }
  }
}

TEST_P(OneModel, TrainingCanLeaveTheAdapterOutOfSomeSequences) {
  const Model model({.name = base_, .adapter = make_adapter("adapter", kLora)});
  nn::Batch batch = training_batch(0);
  const at::Tensor adapted = differentiate(model, batch).at("states");
  const at::Tensor bare = differentiate(Model({.name = base_}), batch).at("states");
  batch.adapters = {std::vector{nn::kNoAdapter, nn::kOwnAdapter}, batch.offsets, {}};
  const at::Tensor mixed = differentiate(model, batch).at("states");
  EXPECT_FALSE(adapted.allclose(bare, 1e-2, 1e-2));
  EXPECT_TRUE(mixed.allclose(at::cat({bare.slice(0, 0, 19), adapted.slice(0, 19)}), 1e-5, 1e-5));
}

// A model in training on one rank, which is its own objective.
class Trainee : public engine::Objective {
 public:
  Trainee(const models::ModelOptions& options, int stage, const Ranks& world)
      : model(options),
        settings_{.zero_stage = stage, .optimizer = {.lr = 0.01}},
        engine_(model.parameters().units(), settings_, optim::Optimizer(settings_.optimizer),
                parallel::ProcessGroups(settings_, world), 0) {
    engine_.model().load(
        [&](const TensorSpec& spec, layout::Range range) { return model.read(spec, range); });
    engine_.set_schedule({settings_.schedule, settings_.optimizer, 10});
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i, next_row_ += 2)
      engine_.step(*this, std::vector{next_row_, next_row_ + 1});
  }

  void with_unit(size_t unit, const std::function<void()>& work) {
    const at::NoGradGuard no_graph;
    engine_.coordinator().pre_forward(unit);
    work();
    engine_.coordinator().post_forward(unit);
  }

  void pack(const nn::PackedFormat& format) {
    model.pack_trained(format, std::bind_front(&Trainee::with_unit, this));
  }

  NamedTensors weights() {
    NamedTensors copies;
    for (size_t unit = 0; unit < model.parameters().units().size(); ++unit) {
      with_unit(unit, [&] {
        for (const ops::Parameter* parameter : model.parameters().units()[unit].parameters)
          copies[parameter->spec().name] = parameter->value().to(at::kFloat, false, /*copy=*/true);
      });
    }
    return copies;
  }

  // The fp32 masters and Adam's moments of this rank's shards.
  at::Tensor optimizer_state() {
    ops::Tensors parts;
    for (const zero::ParamShard& shard : engine_.model().param_shards()) {
      if (!shard.spec().trainable) continue;
      for (const zero::ModelState field : {zero::kMaster, zero::optimizer_state(0), zero::optimizer_state(1)})
        parts.push_back(shard.read(field, shard.range()));
    }
    return at::cat(parts);
  }

  engine::MicroBatches prepare(std::span<const int64_t> rows, bool /*training*/) override {
    engine::MicroBatches batches;
    for (const auto& share : engine_.split_rows(rows, [](int64_t) { return planner::Work{1, 1}; }))
      batches.push_back(
          std::make_unique<NextToken>(objectives::PolicyModel{model.decoder(), engine_, true}, share[0]));
    return batches;
  }

  Model model;

 private:
  struct NextToken : engine::MicroBatch {
    NextToken(const objectives::PolicyModel& model, int64_t row)
        : policy(model), batch(training_batch(row)) {}

    int64_t tokens() const override { return batch.ids.numel(); }
    int64_t count() const override { return tokens(); }
    void forward() override { output = policy.forward(batch); }
    Loss loss(std::optional<float> scale) override {
      const ops::HeadLoss head = policy.decoder.loss(output, targets_of(batch), scale);
      return {head.sum, {output.states}, {head.hidden_gradient}};
    }

    objectives::PolicyModel policy;
    nn::Batch batch;
    nn::Decoder::Forward output;
  };

  config::TrainSettings settings_;
  engine::TrainEngine engine_;
  int64_t next_row_ = 0;
};

TEST_P(OneModel, TrainsAndGeneratesInTurnWithoutChangingTheRun) {
  const nn::PackedFormat int4{DType::Bf16, Quantization::Int4};
  const std::map<std::string, nn::TuningOptions> tunings = {
      {"full", {}}, {"lora", {.lora = kLora}}, {"qlora", {.lora = kLora, .packed_base = int4}}};
  for (const auto& [kind, tuning] : tunings) {
    for (const int stage : {0, 3}) {
      testing::run_ranks(stage == 0 ? 1 : 2, [&](const Ranks& world) {
        const std::string name = concat(kind, "-stage", stage, "-rank", world->rank());
        SCOPED_TRACE(name);
        const models::ModelOptions options{.name = base_, .tuning = tuning, .trainers = world};
        const nn::PackedFormat format = tuning.packed_base.value_or(nn::PackedFormat{DType::Bf16});
        Trainee uninterrupted(options, stage, world);
        uninterrupted.train(4);

        Trainee trainee(options, stage, world);
        trainee.pack(format);
        ModelRunner runner(trainee.model);
        LoadedEngine engine(runner);
        const Continuation untrained = generate(engine, {nn::kOwnAdapter}).front();
        trainee.train(2);  // The packed copy stays during these steps, and is dropped for the later ones.
        trainee.pack(format);
        const Continuation trained = generate(engine, {nn::kOwnAdapter}).front();
        EXPECT_NE(trained, untrained);
        EXPECT_EQ(engine.statistics().shared_tokens, 0);
        if (tuning.lora) {
          write_adapter(scratch_.path() / name, trainee.model, trainee.weights());
        } else {
          write_model(name, trainee.weights());
        }
        EXPECT_EQ(trained, generate_alone(scratch_.path() / name, format));

        trainee.model.drop_packed();
        EXPECT_THROW(generate(engine, {nn::kOwnAdapter}), Error);
        trainee.train(2);
        EXPECT_TRUE(trainee.optimizer_state().equal(uninterrupted.optimizer_state()));
        const NamedTensors expected = uninterrupted.weights();
        for (const auto& [tensor, values] : trainee.weights())
          EXPECT_TRUE(values.equal(expected.at(tensor))) << tensor;
      });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, OneModel, ::testing::ValuesIn(kConfigs), [](const auto& info) {
  return Json::parse(info.param)["model_type"].template get<std::string>();
});

}  // namespace
}  // namespace shoal::inference
