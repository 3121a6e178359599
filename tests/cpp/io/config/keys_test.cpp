#include "shoal/io/config/keys.h"

#include <set>

#include "io/config/resolving.h"

namespace shoal::config {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::is_rejected_with;
using ::testing::Not;

// A config that holds just this key.
std::string config_with(const Key& key, const Json& value) {
  std::string pointer = "/" + key.path();
  std::ranges::replace(pointer, '.', '/');
  Json config;
  config[Json::json_pointer(pointer)] = value;
  return config.dump();
}

TEST(Keys, AreListedOnce) {
  std::set<std::string> paths;
  for (const Key& key : all_keys()) EXPECT_TRUE(paths.insert(key.path()).second) << key.path();
}

TEST(Keys, AreAllInTheManual) {
  const std::string manual = read_file(repository() / "docs/config.md");
  for (const Key& key : all_keys()) {
    const auto names = [&](std::string_view before, std::string_view after) {
      return manual.find(concat(before, key.name, after)) != std::string::npos;
    };
    EXPECT_TRUE(names("`", "`") || names(".", "`") || names("`", ".")) << key.path();
  }
}

TEST(Keys, NoneGoesByInSilence) {
  for (const Key& key : all_keys()) {
    if (key.kind == KeyKind::Section) continue;
    const std::string config = config_with(key, 7);
    std::string said = rejection(config);
    if (key.kind == KeyKind::Unsupported || key.kind == KeyKind::Feature) {
      EXPECT_THAT(said, HasSubstr(key.path() + " = 7 is not supported; "));
    } else if (said == "accepted") {
      const Outcome outcome = resolve(config);
      EXPECT_THAT(outcome.description + outcome.log, HasSubstr(key.path()));
    } else {
      EXPECT_EQ(key.kind, KeyKind::Applied) << said;
    }
  }
}

TEST(Keys, WithNoEffectShareOneNote) {
  const std::string log = resolve(R"({_comment: "hi", zero_optimization: {stage: 3, overlap_comm: true,
      reduce_bucket_size: 11560550.4, offload_optimizer: {device: "None", ratio: 0.5}},
      fp16: {enabled: false, hysteresis: 2}, tensorboard: {job_name: "x"}})",
                                  {.strict = true})
                              .log;
  EXPECT_THAT(log, ::testing::StartsWith("note: "));
  EXPECT_THAT(log, HasSubstr("\n  zero_optimization.{overlap_comm, reduce_bucket_size}: speed and memory"));
  EXPECT_THAT(log, HasSubstr("zero_optimization.offload_optimizer.{device, ratio}: turned off"));
  EXPECT_THAT(log, HasSubstr("\n  fp16.hysteresis: training is not in fp16"));
  EXPECT_THAT(log, HasSubstr("\n  tensorboard.job_name, "));
  EXPECT_THAT(log, HasSubstr("\n  _comment: comments"));
}

TEST(Keys, UnsupportedFeaturesAreRefusedTogether) {
  EXPECT_THAT(rejection(R"({wandb: {enabled: "true"}, sequence_parallel_size: 2, fp8: {enabled: true},
      compression_training: {weight_quantization: {shared_parameters: {enabled: true}}},
      zero_optimization: {zero_quantized_weights: true}})"),
              AllOf(HasSubstr("wandb is not supported; disable it"), HasSubstr("parallel_size = 2 is not"),
                    HasSubstr("fp8 is not"), HasSubstr("compression_training is not"),
                    HasSubstr("zero_optimization.zero_quantized_weights = true is not")));
  EXPECT_THAT(rejection("{optimizer: {type: OneBitAdam}}"), HasSubstr("1-bit optimizers are not supported"));
}

TEST(Keys, UnsupportedFeaturesThatAreOffAreNoError) {
  EXPECT_EQ(rejection(R"({wandb: {project: "p"}, amp: {enabled: false, opt_level: "O2"}, expert_parallel: {},
      comet: null, tensor_parallel: {autotp_size: 1.0}, gradient_allreduce_op: "MEAN",
      zero_optimization: {zenflow: false, zero_quantized_weights: "false", offload_param: null}})",
                      {.strict = true}),
            "accepted");
}

TEST(Keys, UnknownOnesGetTheLikelyFix) {
  const std::pair<const char*, const char*> cases[] = {
      {"{zero_optimisation: {stage: 3}}", "did you mean zero_optimization?"},
      {"{zero_optimization: {Stage: 3}}", "did you mean stage?"},
      {"{stage3_gather_fp16_weights_on_model_save: true}", "it belongs in zero_optimization"},
      {"{ofload_optimizer: {}}", "did you mean offload_optimizer in zero_optimization?"},
      {"{logging: {steps_per_print: 1}}", "steps_per_print belongs at the top level"},
      {"{\"zero_optimization.stage\": 3}", "write nested sections"},
      {"{gradient_checkpointing: true}", "use the flag --activation-checkpointing"},
      {"{xyzzy: 1}", "\"xyzzy\" is ignored"},
  };
  for (const auto& [text, fix] : cases) {
    const Outcome outcome = resolve(text);
    EXPECT_THAT(outcome.log, AllOf(::testing::StartsWith("warning: "), HasSubstr(fix)));
    EXPECT_EQ(outcome.zero_stage, 0);
    EXPECT_THAT(rejection(text, {.strict = true}), AllOf(HasSubstr("--strict-config"), HasSubstr(fix)));
  }
}

TEST(Keys, ThatWouldChangeTheResultAreNeverPassedOver) {
  const std::pair<const char*, const char*> cases[] = {
      {"{gradient_cliping: 0.5}", "\"gradient_cliping\"; did you mean gradient_clipping?"},
      {"{zero_optimization: {gradient_clipping: 2}}", "it belongs at the top level"},
      {"{zero_optimisation: {zenflow: {}}}", "did you mean zero_optimization?"},
      {"{bf61: {enabled: true}}", "\"bf61\""},
      {"{training: {train_batch_size: 8}}", "train_batch_size belongs at the top level"},
      {"{\"optimizer.params.lr\": 3}", "write nested sections"},
      {"{optimizer: {lr: 1}}", "it belongs in optimizer.params"},
      {"{weight_decay: 0.1}", "it belongs in optimizer.params"},
      {"{optimizer: {params: {decouple_lr: true}}}", "\"optimizer.params.decouple_lr\""},
      {"{optimizer: {type: AdamW, params: {momentum: 0.9}}}", "AdamW has no such parameter"},
      {"{optimizer: {type: AdamW, params: {adam_w_mode: false}}}", "use the type Adam"},
      {"{optimizer: {type: Muon, params: {nesterov: false}}}", "always Nesterov's"},
      {"{optimizer: {type: Muon, params: {ns_steps: 3}}}", "ns_steps = 3 is not supported"},
      {"{scheduler: {type: WarmupLR, params: {total_num_steps: 9, cos_min_ratio: 0.1}}}", "cos_min_ratio"},
      {"{scheduler: {type: WarmupDecayLR}, optimizer: {params: {lr: 0.25}}}", "rate of 0.25 with 0.001"},
      {"{fp16: {enabled: true, loss_scaling: 8}}", "\"fp16.loss_scaling\""},
      {"{zero_optimization: {zenflow: {top_ratio: 0.5}}}", "did you mean topk_ratio?"},
      {"{max_grad_norm: 0.3}", "use gradient_clipping"},
      {"{learning_rate: 0.3}", "use optimizer.params.lr"},
  };
  for (const auto& [text, fix] : cases) EXPECT_THAT(rejection(text), HasSubstr(fix)) << text;
}

TEST(Keys, ThatAskForNothingMoreAreNoError) {
  for (const char* text : {"{max_grad_norm: 0.5, gradient_clipping: 0.5, learning_rate: auto}",
                           "{fp16: {enabled: false, loss_scaling: 8}}", "{gradient_cliping: null}",
                           "{optimizer: {type: AdamW, params: {momentum: auto}}}"}) {
    EXPECT_EQ(rejection(text), "accepted") << text;
  }
  EXPECT_NO_THROW(resolve_settings({.config = "a dict", .config_text = "{lr: 3, learning_rate: 3}"}, 1));
}

TEST(Keys, OldSpellingsWork) {
  const Outcome outcome =
      resolve(R"({bfloat16: {enabled: true}, zero_optimization: {stage: 3, cpu_offload: true,
      prefetch_bucket_size: 0, stage3_gather_fp16_weights_on_model_save: true}})");
  EXPECT_EQ(outcome.dtype, DType::Bf16);
  EXPECT_FALSE(outcome.prefetch);
  EXPECT_THAT(outcome.log, Not(HasSubstr("warning")));
  EXPECT_EQ(resolve("{zero_optimization: true}").zero_stage, 1);
  EXPECT_THAT(rejection("{bf16: {enabled: true}, bfloat16: {enabled: false}}"),
              HasSubstr("bf16.enabled and bfloat16.enabled are two spellings"));
}

TEST(Values, AreCoerced) {
  const Outcome outcome = resolve(R"({zero_optimization: {stage: "2"}, gradient_accumulation_steps: 1e1,
      gradient_clipping: "0.5", wall_clock_breakdown: "True", steps_per_print: Infinity, train_batch_size: "AUTO",
      csv_monitor: {enabled: 1, output_path: "logs", job_name: 7}})");
  EXPECT_EQ(outcome.zero_stage, 2);
  EXPECT_EQ(outcome.grad_accum, 10);
  EXPECT_EQ(outcome.max_grad_norm, 0.5);
  EXPECT_TRUE(outcome.wall_clock_breakdown);
  EXPECT_GT(outcome.steps_per_print, 1e18);
  EXPECT_TRUE(outcome.csv_monitor.enabled);
  EXPECT_EQ(outcome.csv_monitor.output_path / outcome.csv_monitor.job_name, "logs/7");
}

TEST(Values, ThatAreWrongAreNamed) {
  const std::pair<const char*, const char*> cases[] = {
      {"{zero_optimization: {stage: 4}}",
       "ds.json: zero_optimization.stage is 4, but must be at least 0 and at most 3"},
      {"{train_batch_size: 1.5}", "train_batch_size is 1.5, but must be a whole number"},
      {"{train_batch_size: BATCH, bf16: {}}", "train_batch_size is \"BATCH\", but must be a whole number"},
      {"{train_batch_size: 1e30}", "train_batch_size is 1e+30, but must be at least 1 and at most"},
      {"{gradient_clipping: true}", "gradient_clipping is true, but must be a number"},
      {"{gradient_clipping: NaN}", "must be a number"},
      {"{bf16: true}", "bf16 is true, but must be a section such as {\"enabled\": ...}"},
      {"{bf16: {enabled: \"é\"}}", "must be true or false"},
      {"{bf16: {enabled: \"\xff\"}}", "line 1: the text is not UTF-8"},
      {"{optimizer: {params: {betas: [0.9]}}}", "must be a list of two numbers"},
      {"{optimizer: {params: {betas: [0.9, 1]}}}", "betas[1] is 1, but must be at least 0 and below 1"},
      {"{optimizer: {type: Loin}}",
       "use one of AdamW, Adam, Lion, Adagrad, SGD, Lamb, Muon (the nearest is Lion)"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(rejection(text), HasSubstr(message));
}

TEST(Files, ThatAreNoConfigAreRejected) {
  EXPECT_THAT([] { resolve_settings({.config = "/no/such.json"}, 1); }, is_rejected_with("/no/such.json"));
  EXPECT_THAT([] { resolve_settings({.config = repository()}, 1); }, is_rejected_with("is a folder"));
  EXPECT_THAT([] { resolve_settings({.config = "{\"bf16\": {}}"}, 1); }, is_rejected_with("must be a file"));
  EXPECT_THAT(rejection(std::string(1 << 20, ' ')), HasSubstr("too much for a DeepSpeed config"));
}

TEST(Files, CanBeGivenAsText) {
  const Resolved resolved =
      resolve_settings({.config = "a dict", .config_text = "{gradient_clipping: 3}"}, 1);
  EXPECT_EQ(resolved.settings.max_grad_norm, 3);
  EXPECT_THAT(resolved.description, HasSubstr("a dict: gradient_clipping"));
}

TEST(Files, InExamplesResolveWithoutARemark) {
  for (const char* name : {"zero3.json", "muon.json"}) {
    EXPECT_EQ(resolve(read_file(repository() / "examples" / name), {}, 2).log, "") << name;
  }
}

}  // namespace
}  // namespace shoal::config
