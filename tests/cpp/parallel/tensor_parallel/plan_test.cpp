#include "shoal/parallel/tensor_parallel/plan.h"

#include <gmock/gmock.h>

#include "shoal/core/log.h"
#include "shoal/core/random.h"

namespace shoal::tensor_parallel {
namespace {

using config::PartitionType;
using layout::Range;
using layout::Role;
using layout::Share;
using layout::Style;
using layout::TensorSpec;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr int64_t kHidden = 24;
const std::string kAttention = "model.layers.0.self_attn.";
const std::string kMlp = "model.layers.0.mlp.";

// The tensors of a model, and what is asked for it.
struct Sketch {
  std::vector<TensorSpec> tensors;
  PlanOptions request;
  HeadLayout geometry;

  Sketch& add(const std::string& name, std::vector<int64_t> shape, bool transposed = false) {
    const Role role = shape.size() == 1 ? Role::Vector : Role::Matrix;
    tensors.push_back({.name = name, .shape = std::move(shape), .role = role, .transposed = transposed});
    return *this;
  }

  Sketch& add_mlp(const std::string& prefix, int64_t width) {
    return add(prefix + "gate_proj.weight", {width, kHidden})
        .add(prefix + "up_proj.weight", {width, kHidden})
        .add(prefix + "down_proj.weight", {kHidden, width});
  }

  Sketch& rule(const std::string& pattern, PartitionType type, std::vector<std::string> model_types = {}) {
    request.rules.layers.push_back({{pattern}, type, std::move(model_types), "ds.json: layer_specs"});
    request.rules.source = "ds.json";
    return *this;
  }

  Plan plan() const { return {tensors, guess_regions(tensors, geometry), request}; }

  TensorSpec cut(const std::string& name, int rank = 0) const {
    return plan().apply(*std::ranges::find(tensors, name, &TensorSpec::name), rank);
  }

  std::vector<Share> shares(const std::string& name) const { return cut(name).split.shares; }

  std::vector<Style> styles(const std::string& prefix, const std::vector<std::string>& modules) const {
    std::vector<Style> found;
    found.reserve(modules.size());
    for (const std::string& module : modules) found.push_back(cut(prefix + module + ".weight").split.style);
    return found;
  }
  std::vector<Style> attention_styles() const {
    return styles(kAttention, {"q_proj", "k_proj", "v_proj", "o_proj"});
  }
  std::vector<Style> mlp_styles() const { return styles(kMlp, {"gate_proj", "up_proj", "down_proj"}); }

  std::string warnings() const {
    ::testing::internal::CaptureStderr();
    plan();
    return ::testing::internal::GetCapturedStderr();
  }
};

Sketch llama(int ranks, HeadLayout geometry = {14, 2, 2}, int64_t width = 40) {
  const int64_t queries = geometry.num_heads * geometry.head_dim;
  const int64_t keys = geometry.num_kv_heads * geometry.head_dim;
  Sketch sketch{.request = {.ranks = ranks, .model_type = "llama"}, .geometry = geometry};
  sketch.add("model.embed_tokens.weight", {49155, kHidden})
      .add(kAttention + "q_proj.weight", {queries, kHidden})
      .add(kAttention + "k_proj.weight", {keys, kHidden})
      .add(kAttention + "v_proj.weight", {keys, kHidden})
      .add(kAttention + "o_proj.weight", {kHidden, queries})
      .add(kAttention + "q_norm.weight", {geometry.head_dim})
      .add_mlp(kMlp, width);
  return sketch;
}

auto is_rejected_with(const std::string& text) {
  return ::testing::ThrowsMessage<InputError>(HasSubstr(text));
}

std::vector<Share> one_each(std::initializer_list<Range> ranges) {
  std::vector<Share> shares;
  for (const Range& range : ranges) shares.push_back({range});
  return shares;
}

std::vector<int64_t> indices_of(const Share& share) {
  std::vector<int64_t> indices;
  for (const Range& range : share) {
    for (int64_t i = range.begin; i < range.end; ++i) indices.push_back(i);
  }
  return indices;
}

void expect_tiling(const layout::Split& split) {
  int64_t end = 0;
  for (const Share& share : split.shares) {
    ASSERT_EQ(share.size(), 1);
    EXPECT_EQ(share[0].begin, end);
    EXPECT_GT(share[0].size(), 0);
    end = share[0].end;
  }
  EXPECT_EQ(end, split.extent);
}

TEST(Plan, OneRankSplitsNothing) {
  const TensorSpec query = llama(1).cut(kAttention + "q_proj.weight");
  EXPECT_FALSE(query.split.cuts());
  EXPECT_EQ(query.split.style, Style::Whole);
  EXPECT_EQ(Plan().apply(query, 0).shape, query.shape);
}

TEST(Plan, CopiesKeyHeadsWhenThereAreMoreRanks) {
  const Sketch sketch = llama(3);
  EXPECT_EQ(sketch.shares(kAttention + "q_proj.weight"), one_each({{0, 14}, {14, 22}, {22, 28}}));
  EXPECT_EQ(sketch.shares(kAttention + "v_proj.weight"), one_each({{0, 2}, {2, 4}, {2, 4}}));
  const TensorSpec output = sketch.cut(kAttention + "o_proj.weight", 2);
  EXPECT_THAT(output.shape, ElementsAre(kHidden, 6));
  EXPECT_THAT(output.whole_shape(), ElementsAre(kHidden, 28));
  EXPECT_EQ(output.split.own(), (Share{{22, 28}}));
  EXPECT_FALSE(sketch.cut(kAttention + "q_norm.weight").split.cuts());
}

TEST(Plan, FollowsDescribedRegionsWhateverTheirNames) {
  // As in gated attention, the first matrix is twice as wide for each head as the last.
  Sketch sketch;
  sketch.add("mixer.a.weight", {24, kHidden})
      .add("mixer.b.weight", {kHidden, 12})
      .add("mixer.up_proj.weight", {8, kHidden});
  const std::vector<Region> regions = {
      {Region::Axis::Heads,
       {{"mixer.a.weight", LayerKind::Query}, {"mixer.b.weight", LayerKind::Output}},
       {3, 3, 4}}};
  const Plan plan(sketch.tensors, regions, {.ranks = 2});
  EXPECT_EQ(plan.apply(sketch.tensors[0], 0).split.shares, one_each({{0, 16}, {16, 24}}));
  EXPECT_EQ(plan.apply(sketch.tensors[1], 0).split.shares, one_each({{0, 8}, {8, 12}}));
  EXPECT_EQ(plan.apply(sketch.tensors[1], 0).split.style, Style::Row);
  EXPECT_FALSE(plan.apply(sketch.tensors[2], 0).split.cuts());
}

TEST(Plan, SplitsFusedPartsOfDifferentWidths) {
  // Two key heads of 3 rows, each with two value heads of 5. The last two ranks share the second key head.
  Sketch sketch;
  sketch.add("mixer.in.weight", {26, kHidden}).add("mixer.out.weight", {kHidden, 20});
  const auto shares = [&](bool interleaved) {
    const std::vector<HeadRows> parts = {{LayerKind::KeyOrValue, 3}, {LayerKind::Query, 5}};
    const std::vector<Region> regions = {
        {Region::Axis::Heads,
         {{.weight = "mixer.in.weight", .kind = LayerKind::FusedQkv, .fused = parts},
          {"mixer.out.weight", LayerKind::Output}},
         {4, 2, 3, interleaved}}};
    return Plan(sketch.tensors, regions, {.ranks = 3}).apply(sketch.tensors[0], 0).split.shares;
  };
  EXPECT_THAT(shares(false),
              ElementsAre(Share{{0, 3}, {6, 16}}, Share{{3, 6}, {16, 21}}, Share{{3, 6}, {21, 26}}));
  EXPECT_THAT(shares(true), ElementsAre(Share{{0, 13}}, Share{{13, 21}}, Share{{13, 16}, {21, 26}}));
}

TEST(Plan, BiasesAndLoraFactorsFollowTheirLayer) {
  const Plan plan = llama(3).plan();
  const auto expect = [&](const std::string& name, std::vector<int64_t> whole, Style style,
                          const std::vector<int64_t>& shape) {
    const TensorSpec cut = plan.apply({.name = name, .shape = std::move(whole)}, 1);
    EXPECT_EQ(cut.split.style, style) << name;
    EXPECT_EQ(cut.shape, shape) << name;
  };
  expect(kAttention + "q_proj.bias", {28}, Style::Column, {8});
  expect(kAttention + "q_proj.lora_A.weight", {5, kHidden}, Style::Column, {5, kHidden});
  expect(kAttention + "q_proj.lora_B.weight", {28, 5}, Style::Column, {8, 5});
  expect(kAttention + "o_proj.bias", {kHidden}, Style::Row, {kHidden});
  expect(kAttention + "o_proj.lora_A.weight", {5, 28}, Style::Row, {5, 8});
  expect(kAttention + "o_proj.lora_B.weight", {kHidden, 5}, Style::Row, {kHidden, 5});
  expect("lm_head.bias", {49155}, Style::Vocabulary, {16384});
}

TEST(Plan, GivesEveryRankWholeHeadsInEveryLayoutOfTheMatrices) {
  for (int64_t keys = 1; keys <= 5; ++keys) {
    for (int64_t group = 1; group <= 4; ++group) {
      for (int ranks = 2; ranks <= keys * group; ++ranks) {
        SCOPED_TRACE(concat(keys, " key heads x ", group, " on ", ranks));
        const int64_t queries = keys * group;
        Sketch sketch = llama(ranks, {queries, keys, 1});
        expect_tiling(sketch.cut(kAttention + "q_proj.weight").split);
        const std::vector<Share> query_shares = sketch.shares(kAttention + "q_proj.weight");
        const std::vector<Share> key_shares = sketch.shares(kAttention + "k_proj.weight");
        EXPECT_EQ(sketch.shares(kAttention + "o_proj.weight"), query_shares);

        sketch.request.model_type = "unknown";
        sketch.add("h.attn.c_attn.weight", {kHidden, queries + 2 * keys}, true)
            .add("h.attn.c_proj.weight", {queries, kHidden}, true);
        const std::vector<Share> stacked = sketch.shares("h.attn.c_attn.weight");
        sketch.geometry.interleaved_qkv = true;
        const std::vector<Share> interleaved = sketch.shares("h.attn.c_attn.weight");
        for (int rank = 0; rank < ranks; ++rank) {
          const Range query = query_shares[rank][0], key = key_shares[rank][0];
          EXPECT_EQ(key, (Range{query.begin / group, (query.end - 1) / group + 1}));
          EXPECT_TRUE(key.size() == 1 || query.size() == key.size() * group);
          EXPECT_EQ(indices_of(stacked[rank]),
                    indices_of({query,
                                {queries + key.begin, queries + key.end},
                                {queries + keys + key.begin, queries + keys + key.end}}));
          std::vector<int64_t> rows;
          for (int64_t row = key.begin * (group + 2); row < key.end * (group + 2); ++row) {
            const int64_t place = row % (group + 2), head = row / (group + 2) * group + place;
            if (place >= group || (head >= query.begin && head < query.end)) rows.push_back(row);
          }
          EXPECT_EQ(indices_of(interleaved[rank]), rows);
        }
      }
    }
  }
}

TEST(Plan, SplitsWidthsEvenlyAndAligned) {
  for (const int ranks : {2, 3, 7, 8}) {
    for (int64_t width = ranks; width < 1500; width += width < 150 ? 1 : 37) {
      const layout::Split split = llama(ranks, {8, 8, 1}, width).cut(kMlp + "up_proj.weight").split;
      expect_tiling(split);
      for (const Share& share : split.shares) {
        EXPECT_LT(share[0].size(), width / ranks + 17);
        EXPECT_EQ(share[0].begin % (width >= 256 * ranks ? 16 : width >= 8 * ranks ? 8 : 1), 0);
      }
    }
  }
}

TEST(Plan, SplitsExpertsInEveryFormButNotTheirRouters) {
  Sketch sketch = llama(8);
  sketch.add_mlp("a.mlp.experts.11.", 1408)
      .add_mlp("a.mlp.shared_expert.", 5632)
      .add("a.mlp.gate.weight", {60, kHidden})
      .add("a.mlp.shared_expert_gate.weight", {1, kHidden})
      .add("b.block_sparse_moe.experts.0.w1.weight", {64, kHidden})
      .add("b.block_sparse_moe.experts.0.w2.weight", {kHidden, 64})
      .add("b.block_sparse_moe.experts.0.w3.weight", {64, kHidden})
      .add("c.block_sparse_moe.input_linear.weight", {3, 1024, kHidden})
      .add("c.block_sparse_moe.output_linear.weight", {3, kHidden, 512})
      .add("c.block_sparse_moe.router.layer.weight", {3, kHidden})
      .add("d.mlp.experts.gate_up_proj", {3, 128, kHidden})
      .add("d.mlp.experts.down_proj", {3, kHidden, 64})
      .rule(".*o_proj", PartitionType::Row);
  EXPECT_THAT(sketch.cut("a.mlp.experts.11.up_proj.weight", 7).shape, ElementsAre(176, kHidden));
  EXPECT_THAT(sketch.cut("a.mlp.shared_expert.down_proj.weight").shape, ElementsAre(kHidden, 704));
  EXPECT_THAT(sketch.styles("b.block_sparse_moe.experts.0.", {"w1", "w2", "w3"}),
              ElementsAre(Style::Column, Style::Row, Style::Column));
  const TensorSpec stack = sketch.cut("c.block_sparse_moe.input_linear.weight", 1);
  EXPECT_THAT(stack.shape, ElementsAre(3, 128, kHidden));
  EXPECT_EQ(stack.split.own(), (Share{{64, 128}, {576, 640}}));
  EXPECT_THAT(sketch.cut("c.block_sparse_moe.output_linear.weight").shape, ElementsAre(3, kHidden, 64));
  EXPECT_EQ(sketch.cut("d.mlp.experts.gate_up_proj").split.own(), (Share{{0, 8}, {64, 72}}));
  EXPECT_EQ(sketch.cut("d.mlp.experts.down_proj").split.style, Style::Row);
  EXPECT_THAT(
      sketch.styles("", {"a.mlp.gate", "a.mlp.shared_expert_gate", "c.block_sparse_moe.router.layer"}),
      ::testing::Each(Style::Whole));
}

TEST(Plan, CutsTransposedMatricesAlongTheOtherAxis) {
  Sketch sketch{.request = {.ranks = 2, .model_type = "gpt2"}};
  sketch.add("h.0.mlp.c_fc.weight", {kHidden, 96}, true)
      .add("h.0.mlp.c_proj.weight", {96, kHidden}, true)
      .add("h.0.mlp.c_fc.lora_B.weight", {96, 4})
      .add("wpe.weight", {64, kHidden});
  EXPECT_THAT(sketch.cut("h.0.mlp.c_fc.weight").shape, ElementsAre(kHidden, 48));
  EXPECT_THAT(sketch.cut("h.0.mlp.c_proj.weight").shape, ElementsAre(48, kHidden));
  EXPECT_THAT(sketch.cut("h.0.mlp.c_fc.lora_B.weight").shape, ElementsAre(48, 4));
  EXPECT_FALSE(sketch.cut("wpe.weight").split.cuts());
}

TEST(Plan, DoesNotPairLayersThatItDoesNotUnderstand) {
  Sketch sketch = llama(2);
  sketch.add(kAttention + "kv_b_proj.weight", {8, 8});
  EXPECT_THAT(sketch.attention_styles(), ElementsAre(Style::GatheredColumn, Style::GatheredColumn,
                                                     Style::GatheredColumn, Style::SlicingRow));
  EXPECT_FALSE(sketch.cut(kAttention + "kv_b_proj.weight").split.cuts());
}

TEST(Plan, AnyMixOfRulesCanBeComputed) {
  auto random = [key = RandomKey(7), draws = 0]() mutable { return key.bits(draws++); };
  int pairs = 0;
  mute_log(true);
  for (int trial = 0; trial < 300; ++trial) {
    Sketch sketch = llama(2 + trial % 3);
    for (const char* name : {"q", "k", "v", "o", "gate", "up", "down"}) {
      const bool closes = name[0] == 'o' || name[0] == 'd';
      const PartitionType usual = closes ? PartitionType::Row : PartitionType::Column;
      sketch.rule(concat(".*\\.", name, "_proj"),
                  random() % 4 ? usual : static_cast<PartitionType>(random() % 4));
    }
    for (const std::vector<Style>& styles : {sketch.attention_styles(), sketch.mlp_styles()}) {
      const bool paired = styles.back() == Style::Row;
      pairs += paired;
      EXPECT_EQ(std::ranges::count(styles, Style::Row), paired);
      EXPECT_EQ(std::ranges::count(styles, Style::Column), paired ? styles.size() - 1 : 0);
    }
    const Plan plan = sketch.plan();
    for (const TensorSpec& tensor : sketch.tensors) {
      const layout::Split split = plan.apply(tensor, 0).split;
      if (split.cuts() && split.style != Style::Column) expect_tiling(split);
    }
  }
  mute_log(false);
  EXPECT_GT(pairs, 100);
  EXPECT_LT(pairs, 500);
}

TEST(Plan, TakesTheFirstSourceThatThereIs) {
  Sketch sketch = llama(2);
  sketch.request.model_type = "unknown";
  EXPECT_EQ(sketch.plan().source(), "the names of the layers");
  EXPECT_THAT(sketch.mlp_styles(), ElementsAre(Style::Column, Style::Column, Style::Row));
  sketch.request.model_type = "phi";
  EXPECT_EQ(sketch.plan().source(), "transformers' plan for phi");
  EXPECT_THAT(sketch.mlp_styles(), ::testing::Each(Style::Whole));
  sketch.request.config = {{"base_model_tp_plan",
                            {{"layers.*.mlp.up_proj", "colwise_rep"},
                             {"layers.*.mlp.down_proj", "rowwise_split_input"},
                             {"layers.*.self_attn.q_norm", "replicated_with_grad_allreduce"},
                             {"layers.*.mlp.experts", "moe_tp_experts"},
                             {"embed_tokens", "embedding_rowwise"}}}};
  EXPECT_THAT(sketch.mlp_styles(), ElementsAre(Style::Whole, Style::GatheredColumn, Style::SlicingRow));
  EXPECT_THAT(sketch.warnings(), IsEmpty());
  sketch.request.rules.preset = "llama";
  EXPECT_THAT(sketch.mlp_styles(), ElementsAre(Style::Column, Style::Column, Style::Row));
  sketch.rule(".*up_proj", PartitionType::Row, {"llama"})
      .rule(".*\\.mlp\\.[gu]", PartitionType::Skip, {"phi"});
  EXPECT_THAT(sketch.mlp_styles(), ElementsAre(Style::Whole, Style::Whole, Style::SlicingRow));
  EXPECT_EQ(sketch.attention_styles().back(), Style::Row);
}

TEST(Plan, SplitsTheVocabularyUnlessToldNotTo) {
  Sketch sketch = llama(8);
  const auto style = [&](const std::string& module) { return sketch.cut(module + ".weight").split.style; };
  expect_tiling(sketch.cut("model.embed_tokens.weight").split);
  sketch.request.rules.split_embedding = false;
  EXPECT_EQ(style("model.embed_tokens"), Style::Vocabulary) << "a tied head decides";
  sketch.add("lm_head.weight", {49155, kHidden});
  EXPECT_EQ(style("model.embed_tokens"), Style::Whole);
  EXPECT_EQ(style("lm_head"), Style::Vocabulary);
  sketch.rule("lm_head", PartitionType::Skip);
  EXPECT_EQ(style("lm_head"), Style::Whole);
}

TEST(Plan, WarnsAboutRulesThatHaveNoEffect) {
  EXPECT_THAT(llama(2).warnings(), IsEmpty());
  Sketch unanchored = llama(2).rule("q_proj", PartitionType::Column);
  EXPECT_THAT(unanchored.warnings(), HasSubstr("\"q_proj\" (ds.json: layer_specs) matches no layer"));
  unanchored.request.rules.warnings_are_errors = true;
  EXPECT_THAT([&] { unanchored.plan(); }, is_rejected_with("matches no layer"));
  EXPECT_THAT(llama(2).rule(".*norm", PartitionType::Column).warnings(), HasSubstr("stay whole"));
  EXPECT_THAT(llama(2).add_mlp("a.experts.0.", 8).rule(".*experts", PartitionType::Skip).warnings(),
              HasSubstr("always split"));
  EXPECT_THAT(llama(2).rule(".*q_proj", PartitionType::Row).warnings(), HasSubstr("cut by their outputs"));
  Sketch other = llama(2);
  other.request.rules.preset = "bloom";
  EXPECT_THAT(other.warnings(), HasSubstr("the preset \"bloom\" matches no layer"));
}

TEST(Plan, RefusesWhatCannotBeDone) {
  const auto expect = [](const Sketch& sketch, const std::string& text) {
    EXPECT_THAT([&] { sketch.plan(); }, is_rejected_with(text));
  };
  expect(llama(15), "14 attention heads among 15 tensor-parallel ranks; use at most 14");
  expect(llama(4, {4, 4, 2}, 3), "of width 3, among 4");
  expect(llama(2).rule("(", PartitionType::Row), "ds.json: layer_specs: the pattern \"(\" is not valid");
  expect(llama(2).rule(".*", PartitionType::Row, {"phi"}), "no rule for the model type \"llama\"");
  Sketch sketch = llama(2);
  sketch.request.config = {{"base_model_tp_plan", {{"layers.*.norm", "sequence_parallel"}}}};
  expect(sketch, "layers.*.norm the style \"sequence_parallel\"");
  sketch.request.config = {{"base_model_tp_plan", "auto"}};
  expect(sketch, "must map names to styles");
  sketch.rule(".*q_proj", PartitionType::Column).request.rules.strict = true;
  expect(sketch, "matches model.layers.0.self_attn.k_proj.weight, and strict_mode is on");
  sketch.request.rules.preset = "lama";
  expect(sketch, "use one of llama, qwen2");
}

TEST(Plan, DescribesTwentyThousandTensorsInAFewLines) {
  Sketch sketch = llama(3);
  for (int layer = 0; layer < 52; ++layer) {
    for (int expert = 0; expert < 128; ++expert) {
      sketch.add_mlp(concat("model.layers.", layer, ".mlp.experts.", expert, "."), 768);
    }
  }
  sketch.rule(".*\\.[qkv]_proj\\.weight$", PartitionType::Column).rule(".*\\.o_proj", PartitionType::Row);
  const std::string text = sketch.plan().describe();
  EXPECT_EQ(std::ranges::count(text, '\n'), 12);
  EXPECT_THAT(text, ::testing::StartsWith("Tensor parallelism over 3 ranks, from ds.json:"));
  EXPECT_THAT(text, HasSubstr("model.layers.*.mlp.experts.*.down_proj (6656)  row, 768 as 256 + 256 + 256"));
  EXPECT_THAT(text, HasSubstr("column, 4 as 2 + 2 + 2 (key heads are copied)"));
}

}  // namespace
}  // namespace shoal::tensor_parallel
