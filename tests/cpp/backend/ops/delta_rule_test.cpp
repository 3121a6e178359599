// Every form of the gated delta rule and of its convolution, against their definitions in fp64.
#include "shoal/backend/ops/delta_rule.h"

#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/causal_conv.h"
#include "shoal/core/parallel.h"
#include "support/kernels.h"

namespace shoal::ops {
namespace {

using Offsets = std::vector<int64_t>;
using testing::relative_error;

// The inputs are x and the weight.
at::Tensor defined_conv(const Tensors& in, const Offsets& offsets) {
  Tensors results;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    const at::Tensor channels = in[0].slice(0, offsets[i], offsets[i + 1]).t();
    const at::Tensor padded = at::constant_pad_nd(channels, {in[1].size(1) - 1, 0});
    results.push_back(at::silu((padded.unfold(1, in[1].size(1), 1) * in[1].unsqueeze(1)).sum(2)).t());
  }
  return at::cat(results);
}

DeltaRule rule_of(const DeltaHeads& heads, const Tensors& in) {
  return {heads, in[0], in[1], in[2], in[3], in[4]};
}

// The recurrence, one token at a time.
at::Tensor defined_delta_rule(const DeltaRule& rule, const Offsets& offsets) {
  const DeltaHeads& heads = rule.heads;
  const Tensors parts =
      rule.qkv.split_with_sizes({heads.key_width(), heads.key_width(), heads.value_width()}, 1);
  const auto unit_columns = [&](const at::Tensor& all) {
    const at::Tensor x = all.unflatten(1, {-1, heads.key_dim, 1}).repeat_interleave(heads.group(), 1);
    return x / (x.square().sum(2, true) + 1e-6).sqrt();
  };
  const auto scalars = [](const at::Tensor& x) { return x.unsqueeze(2).unsqueeze(3).unbind(); };
  const Tensors queries = (unit_columns(parts[0]) / std::sqrt(heads.key_dim)).unbind();
  const Tensors keys = unit_columns(parts[1]).unbind();
  const Tensors values = parts[2].unflatten(1, {-1, 1, heads.value_dim}).unbind();
  const Tensors decays = scalars((-rule.a_log.exp() * (rule.a + rule.dt_bias).exp().log1p()).exp());
  const Tensors betas = scalars(rule.b.sigmoid());
  Tensors outputs;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    at::Tensor state = at::zeros({heads.value_heads, heads.key_dim, heads.value_dim}, at::kDouble);
    for (int64_t t = offsets[i]; t < offsets[i + 1]; ++t) {
      state = state * decays[t];
      state = state + keys[t] * (betas[t] * (values[t] - (state * keys[t]).sum(1, true)));
      outputs.push_back((state * queries[t]).sum(1).flatten());
    }
  }
  return at::stack(outputs);
}

Tensors in_fp64(Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.to(at::kDouble);
  return tensors;
}

class Recurrence : public testing::EveryKernel {
 protected:
  using Function = std::function<at::Tensor(const Tensors&)>;
  using Step = std::function<at::Tensor(const at::Tensor& tokens, const RecurrentStates&)>;

  // The first head forgets within a token, and the last hardly at all.
  static Tensors delta_inputs(const DeltaHeads& heads, int64_t tokens) {
    return {random({tokens, heads.row_width() + 3}).narrow(1, 0, heads.row_width()),
            random({tokens, heads.value_heads}), random({tokens, heads.value_heads}),
            at::linspace(2.5, -6, heads.value_heads), at::randn({heads.value_heads})};
  }

  // The output, then the inputs' gradients.
  static Tensors differentiate(const Function& function, Tensors inputs) {
    for (at::Tensor& input : inputs) input = input.detach().requires_grad_();
    Tensors results = {function(inputs)};
    at::manual_seed(1);
    run_backward({results[0]}, {random(results[0].sizes()).to(results[0].scalar_type())});
    for (const at::Tensor& input : inputs) results.push_back(input.grad());
    return results;
  }

  static Tensors on_threads(int threads, const std::function<Tensors()>& work) {
    const int before = thread_count();
    set_thread_count(threads);
    Tensors results = work();
    set_thread_count(before);
    return results;
  }

  static void expect_trains_as(const Function& defined, const Function& ours, const Tensors& inputs) {
    const Tensors expected = differentiate(defined, in_fp64(inputs));
    const Tensors tuned = on_threads(1, [&] { return differentiate(ours, inputs); });
    const Tensors threaded = on_threads(3, [&] { return differentiate(ours, inputs); });
    accelerator::force_plain_forms(true);
    const Tensors plain = differentiate(ours, inputs);
    accelerator::force_plain_forms(false);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_LT(relative_error(tuned[i], expected[i]), tolerance()) << "result " << i;
      EXPECT_TRUE(tuned[i].equal(threaded[i])) << "result " << i;
      EXPECT_LT(relative_error(plain[i], expected[i]), tolerance()) << "plain result " << i;
    }
  }

  // Runs the sequences side by side, each in chunks of its own size. The slots start as NaN. A sequence's
  // first two chunks write different slots, as after a shared prefix, and the rest work in place.
  static at::Tensor generate(const Step& step, int64_t state_size, const Offsets& offsets,
                             const Offsets& sizes) {
    const at::Tensor slots = at::full({2 * std::ssize(sizes), state_size + 1}, NAN).narrow(1, 1, state_size);
    Tensors order, outputs;
    for (int32_t round = 0;; ++round) {
      std::vector<layout::PagedChunk> chunks;
      Tensors tokens;
      for (int32_t i = 0; i < std::ssize(sizes); ++i) {
        const int64_t begin = offsets[i] + round * sizes[i], end = std::min(offsets[i + 1], begin + sizes[i]);
        if (begin >= end) continue;
        const auto slot_after = [&](int32_t done) {
          return done == 0 ? layout::kZeroState : 2 * i + std::min(done - 1, 1);
        };
        chunks.push_back(
            {.count = end - begin, .read_state = slot_after(round), .write_state = slot_after(round + 1)});
        tokens.push_back(at::arange(begin, end));
      }
      if (chunks.empty()) return at::cat(outputs).index_select(0, at::cat(order).argsort());
      order.push_back(at::cat(tokens));
      outputs.push_back(step(order.back(), {slots, chunks}));
    }
  }

  static inline const Offsets kGenerated = {0, 9, 10, 160, 230};

  static void expect_generates_as(const at::Tensor& expected, const Step& step, int64_t state_size) {
    const auto run = [&](int threads, const Offsets& sizes) {
      return on_threads(threads, [&] { return Tensors{generate(step, state_size, kGenerated, sizes)}; })[0];
    };
    const at::Tensor whole = run(1, {200, 200, 200, 200});
    EXPECT_LT(relative_error(whole, expected), testing::kFp32Tolerance);
    EXPECT_TRUE(run(3, {1, 1, 67, 2}).equal(whole));
    accelerator::force_plain_forms(true);
    EXPECT_LT(relative_error(run(1, {1, 1, 67, 23}), expected), testing::kFp32Tolerance);
    accelerator::force_plain_forms(false);
  }
};

TEST_P(Recurrence, ConvolutionStartsAfreshInEachSequence) {
  const Offsets offsets = {0, 2, 35, 36, 52};
  for (const int64_t taps : {1, 4, 19}) {
    SCOPED_TRACE(taps);
    expect_trains_as([&](const Tensors& in) { return defined_conv(in, offsets); },
                     [&](const Tensors& in) { return causal_conv(in[0], in[1], offsets); },
                     {random({52, 300}).narrow(1, 0, 293), at::randn({293, taps})});
  }
}

TEST_P(Recurrence, ChunkedDeltaRuleIsTheRecurrence) {
  // The first has states that forward saves, also in two sequences in a row.
  const std::pair<DeltaHeads, Offsets> cases[] = {{{2, 4, 7, 5}, {0, 1, 258, 790}},
                                                  {{3, 3, 37, 70}, {0, 32, 99}}};
  for (const auto& [heads, offsets] : cases) {
    SCOPED_TRACE(heads.key_dim);
    expect_trains_as([&](const Tensors& in) { return defined_delta_rule(rule_of(heads, in), offsets); },
                     [&](const Tensors& in) { return gated_delta_rule(rule_of(heads, in), offsets); },
                     delta_inputs(heads, offsets.back()));
  }
}

TEST_P(Recurrence, AHeadMayForgetEverythingAtSomeTokensAndNothingAtOthers) {
  const DeltaHeads heads{1, 2, 9, 5};
  const Offsets offsets = {0, 90};
  Tensors inputs = delta_inputs(heads, offsets.back());
  inputs[1] = inputs[1] * 16 - 8;  // The log decays reach several thousand.
  inputs[3] = at::tensor({4.5F, 3.0F});
  expect_trains_as([&](const Tensors& in) { return defined_delta_rule(rule_of(heads, in), offsets); },
                   [&](const Tensors& in) { return gated_delta_rule(rule_of(heads, in), offsets); }, inputs);
}

INSTANTIATE_TEST_SUITE_P(All, Recurrence, Recurrence::cases(), Recurrence::case_name);

class RecurrentGeneration : public Recurrence {};

TEST_P(RecurrentGeneration, NoChunkingChangesTheConvolution) {
  for (const int64_t taps : {1, 4, 19}) {
    SCOPED_TRACE(taps);
    const at::Tensor x = random({kGenerated.back(), 293}), weight = random({293, taps});
    const auto step = [&](const at::Tensor& tokens, const RecurrentStates& states) {
      return causal_conv(x.index_select(0, tokens), weight, states);
    };
    expect_generates_as(defined_conv(in_fp64({x, weight}), kGenerated), step, (taps - 1) * 293);
  }
}

TEST_P(RecurrentGeneration, NoChunkingChangesTheDeltaRule) {
  const DeltaHeads heads{2, 4, 21, 67};
  const Tensors inputs = delta_inputs(heads, kGenerated.back());
  const auto step = [&](const at::Tensor& tokens, const RecurrentStates& states) {
    Tensors own = inputs;
    for (int i = 0; i < 3; ++i) own[i] = own[i].index_select(0, tokens);
    return gated_delta_rule(rule_of(heads, own), states);
  };
  expect_generates_as(defined_delta_rule(rule_of(heads, in_fp64(inputs)), kGenerated), step,
                      heads.state_size());
}

INSTANTIATE_TEST_SUITE_P(All, RecurrentGeneration,
                         ::testing::Combine(::testing::ValuesIn(kernels::instruction_sets()),
                                            ::testing::Values(DType::Fp32)),
                         Recurrence::case_name);

}  // namespace
}  // namespace shoal::ops
