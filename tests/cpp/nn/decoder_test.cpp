#include "shoal/nn/decoder.h"

#include <ATen/core/grad_mode.h>
#include <gmock/gmock.h>

#include "shoal/nn/attention.h"
#include "shoal/nn/mlp.h"

namespace shoal::nn {
namespace {

constexpr int64_t kHidden = 24, kVocabulary = 31, kTokens = 21;

class RunningMean;

struct RunningMeanSpec {
  using Builds = RunningMean;
  int64_t heads, head_dim;
};

// A mixer that nothing outside this file knows: each token gets the mean of the values up to it. Generation
// computes that as attention with zero queries, so it uses the existing kind of cache.
class RunningMean final : public Module {
 public:
  RunningMean(const Scope& scope, const RunningMeanSpec& spec)
      : spec_(spec),
        layer_(scope.layer),
        in_(scope.table, {{scope.prefix + "mean.in", spec.heads * spec.head_dim}}, {scope.hidden_size}),
        out_(scope.table, {{scope.prefix + "mean.out", scope.hidden_size}}, {spec.heads * spec.head_dim}) {}

  at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const override {
    const at::Tensor values = in_(x, context)[0];
    if (!context.is_generation()) {
      return out_(values.cumsum(0) / at::arange(1, x.size(0) + 1).unsqueeze(1), context)[0];
    }
    const Cache::KvSlot& slot = context.attention_metadata->cache.kv(layer_);
    const ops::PagedAttention paged = context.attention_metadata->paged(layer_, 1);
    return out_(ops::paged_attention(at::zeros_like(values), values, values, slot.pages, paged), context)[0];
  }

  bool describe(Description& description) const override {
    tensor_parallel::Region region{
        tensor_parallel::Region::Axis::Heads, {}, {spec_.heads, spec_.heads, spec_.head_dim}};
    in_.join(region, {tensor_parallel::LayerKind::KeyOrValue});
    out_.join(region, {tensor_parallel::LayerKind::Output});
    description.regions.push_back(region);
    description.cache.kv[layer_] = {out_.inputs().size() / spec_.head_dim, spec_.head_dim};
    return in_.describe(description);
  }

 private:
  RunningMeanSpec spec_;
  int64_t layer_;
  Linear in_, out_;
};

// No two neighbouring layers have the same mixer, head sizes or norms, and one has three sublayers. The last
// two read the keys and values of earlier ones.
ModelConfig mixed_model() {
  const NormSpec norm{.epsilon = 1e-5F};
  const auto rope = std::make_shared<const Rope>(Fields(Json::object(), "the test"), 8, 64, RopeTraits());
  const SublayerSpec narrow{
      .module = AttentionSpec{.num_heads = 4, .num_kv_heads = 2, .head_dim = 8, .scale = 0.3F, .rope = rope},
      .input_norm = norm.named("a")};
  const SublayerSpec wide{
      .module = AttentionSpec{.num_heads = 3, .num_kv_heads = 1, .head_dim = 16, .scale = 0.2F, .window = 5},
      .input_norm = norm.named("a"),
      .output_norm = norm.named("b")};
  const SublayerSpec mean{.module = RunningMeanSpec{3, 8}, .sum_norm = norm.named("a")};
  const SublayerSpec mlp{.module = MlpSpec{.intermediate_size = 40}, .input_norm = norm.named("c")};
  const SublayerSpec parallel_mlp{.module = MlpSpec{.prefix = "side.", .intermediate_size = 18},
                                  .input = SublayerSpec::Input::LayerInput};
  const auto sharing = [](SublayerSpec sublayer, std::optional<int64_t> kv_layer) {
    AttentionSpec& attention = *sublayer.module.get_if<AttentionSpec>();
    attention.shares_kv = !kv_layer;
    attention.kv_layer = kv_layer;
    return sublayer;
  };
  return {.vocabulary_size = kVocabulary,
          .hidden_size = kHidden,
          .embedding_size = kHidden,
          .layers = {{{sharing(narrow, {}), mlp}},
                     {{sharing(wide, {}), mlp}},
                     {{mean}},
                     {{narrow, mlp, parallel_mlp}},
                     {{sharing(wide, 1), mlp}},
                     {{sharing(narrow, 0)}}},
          .final_norm = norm.named("norm"),
          .tied = true};
}

TEST(Decoder, GeneratesFromUnlikeLayersWhatItComputesInTraining) {
  const at::NoGradGuard no_graph;
  const ModelConfig config = mixed_model();
  Decoder decoder(config, {});
  ParameterTable& table = decoder.parameters();
  const Packing packing{
      .format = {DType::Fp32},
      .read_rows =
          [&](const layout::TensorSpec& spec, layout::Range rows) {
            return table.at(spec.name).value().view({-1, spec.shape.back()}).slice(0, rows.begin, rows.end);
          },
      .dtype_of = [](const layout::TensorSpec&) { return DType::Fp32; }};
  at::manual_seed(0);
  for (size_t unit = 0; unit < table.units().size(); ++unit) {
    for (ops::Parameter* parameter : table.units()[unit].parameters) {
      parameter->bind(at::randn(parameter->spec().shape) * 0.3, at::zeros(parameter->spec().shape));
    }
    table.pack_unit(unit, packing);
  }
  const at::Tensor ids = at::randint(kVocabulary, {kTokens}, at::kLong);
  const at::Tensor expected =
      decoder.forward({.ids = ids, .offsets = {0, kTokens}, .wanted = at::arange(kTokens)})
          .states.mm(table.at(config.head_weight()).value().t());

  Cache cache(decoder.describe().cache, DType::Fp32, {.blocks = 3, .sliding_blocks = 3});
  // Each pass has two chunks of the sequence. No token is wanted, then several runs of them, then all.
  const auto run_pass = [&](int64_t begin, int64_t middle, int64_t end, const std::vector<int64_t>& wanted) {
    const std::array chunks = {layout::PagedChunk{begin, middle - begin, {2, 0}},
                               layout::PagedChunk{middle, end - middle, {2, 0}}};
    const std::array lengths = {kTokens, kTokens};
    const AttentionMetadata metadata{cache, chunks, lengths};
    const at::Tensor positions = at::tensor(wanted, at::kLong);
    const at::Tensor logits = decoder.logits({.ids = ids.slice(0, begin, end),
                                              .offsets = {0, middle - begin, end - begin},
                                              .wanted = positions - begin,
                                              .attention_metadata = &metadata});
    ASSERT_EQ(logits.size(0), std::ssize(wanted));
    EXPECT_TRUE(logits.allclose(expected.index_select(0, positions), 0, 1e-4)) << begin;
  };
  run_pass(0, 2, 5, {});
  run_pass(5, 13, 19, {6, 7, 12, 13, 14, 18});
  run_pass(19, 20, kTokens, {19, 20});
}

TEST(Decoder, SplitsAndCachesEachLayerByItsOwnHeads) {
  const ModelConfig config = mixed_model();
  const Decoder unsplit(config, {});
  EXPECT_EQ(unsplit.describe().cache.bytes_per_token(DType::Fp16), 2 * 2 * (2 * 8 + 3 * 8 + 2 * 8));
  EXPECT_EQ(unsplit.describe().cache.sliding_bytes_per_token(DType::Fp16), 2 * 2 * 16);

  const tensor_parallel::Plan plan(unsplit.parameters().specs(), unsplit.describe().regions, {.ranks = 2});
  const Decoder second(config, {}, {.plan = plan, .rank = 1});
  const auto shape = [&](const std::string& name) {
    return second.parameters().find("model.layers." + name + ".weight")->shape;
  };
  EXPECT_THAT(shape("0.self_attn.q_proj"), ::testing::ElementsAre(2 * 8, kHidden));
  EXPECT_THAT(shape("1.self_attn.q_proj"), ::testing::ElementsAre(16, kHidden));
  EXPECT_THAT(shape("2.mean.in"), ::testing::ElementsAre(8, kHidden));
  EXPECT_THAT(shape("2.mean.out"), ::testing::ElementsAre(kHidden, 8));
  EXPECT_EQ(second.describe().cache.bytes_per_token(DType::Fp16), 2 * 2 * (8 + 8 + 8));
}

}  // namespace
}  // namespace shoal::nn
