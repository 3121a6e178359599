// Quantized weights: how near they stay, that every form picks the same codes, and the products in fp64.
#include <ATen/Parallel.h>

#include <array>
#include <limits>

#include "shoal/backend/accelerator/pair_multiplier.h"
#include "shoal/backend/ops/autograd.h"
#include "shoal/backend/ops/packed_experts.h"
#include "support/kernels.h"

namespace shoal::ops {
namespace {

using at::Tensor;
using kernels::QuantConfig;
using testing::relative_error;

using testing::kFp32Tolerance;

class Quantized : public ::testing::TestWithParam<std::tuple<std::string, Quantization, int64_t>> {
 protected:
  void SetUp() override {
    kernels::force_instruction_set(std::get<0>(GetParam()));
    accelerator::force_plain_forms(false);
    at::manual_seed(0);
    at::set_num_threads(1);
  }

  void TearDown() override {
    kernels::force_instruction_set(kernels::instruction_sets().front());
    accelerator::force_plain_forms(false);
    at::set_num_threads(threads_);
  }

  static QuantConfig quant_config() { return {std::get<1>(GetParam()), std::get<2>(GetParam())}; }
  static bool is_int4() { return quant_config().kind == Quantization::Int4; }

  static PackedWeight pack(const Tensor& values) {
    PackedWeight weight(values.size(0), values.size(1), {DType::Fp16, quant_config()});
    weight.set_rows(0, values);
    return weight;
  }

  static Tensor held(const PackedWeight& weight) { return weight.rows(at::arange(weight.outputs())); }

  // Each value's group's largest magnitude.
  static Tensor largest(const Tensor& values) {
    std::vector<Tensor> parts;
    for (const Tensor& group : values.split(quant_config().group, 1)) {
      parts.push_back(group.abs().amax(1, true).expand_as(group));
    }
    return at::cat(parts, 1);
  }

  // The CPU's kernels round the tokens too. For int8, the sums of neighbours must fit as well.
  static Tensor exact_linear(const Tensor& x, const PackedWeight& weight) {
    const Tensor pairs = at::pad(x, {0, x.size(1) % 2}).unflatten(1, {-1, 2}).sum(2).repeat_interleave(2, 1);
    const Tensor top =
        is_int4() ? largest(x) : at::maximum(largest(x), largest(pairs.narrow(1, 0, x.size(1))));
    const Tensor rounded =
        (x * at::full_like(top, 127).div(top.clamp_min(1e-20))).round().to(at::kDouble) * top / 127;
    return at::linear(weight.packed() ? rounded : x.to(at::kDouble), held(weight).to(at::kDouble));
  }

 private:
  int threads_ = at::get_num_threads();
};

// Groups of many sizes, some with an outlier, of one sign, constant or zero.
Tensor awkward_weights(int64_t outputs, int64_t inputs) {
  Tensor values = at::randn({outputs, inputs}) * at::logspace(-9, 6, outputs).unsqueeze(1);
  values.select(1, 5).mul_(30);
  values[1].abs_();
  values[2].uniform_(-1, -0.9);
  values[3].fill_(0.37);
  values[4].zero_();
  return values;
}

TEST_P(Quantized, WeightsStayWithinAStep) {
  const Tensor values = awkward_weights(211, 205);
  const Tensor step = largest(values) * (is_int4() ? 2.0 / 15 : 1.0 / 127);
  EXPECT_TRUE(((held(pack(values)) - values).abs() <= step * (is_int4() ? 1 : 0.51)).all().item<bool>());
}

TEST_P(Quantized, TheFittedLineBeatsSpanningTheRange) {
  if (!is_int4()) return;
  const Tensor values = at::randn({999, quant_config().group});
  const Tensor low = values.amin(1, true), step = (values.amax(1, true) - low) / 15;
  const Tensor spanned = ((values - low) / step).round() * step + low;
  EXPECT_LT(at::mse_loss(held(pack(values)), values).item<double>(),
            0.95 * at::mse_loss(spanned, values).item<double>());
}

TEST_P(Quantized, CodesAreThePlainFormsWhateverTheRangeAndLayout) {
  const Tensor values = awkward_weights(211, 77).to(at::kBFloat16);
  PackedWeight weight(211, 77, {DType::Fp16, quant_config()});
  weight.set_rows(170, values.narrow(0, 170, 41).to(at::kDouble));
  weight.set_rows(70, values.narrow(0, 70, 100).t().contiguous().t());
  weight.set_rows(69, values.narrow(0, 69, 1).to(at::kFloat));
  at::set_num_threads(3);
  weight.set_rows(0, values.narrow(0, 0, 69));
  at::set_num_threads(1);
  const Tensor tuned = held(weight);
  accelerator::force_plain_forms(true);
  EXPECT_TRUE(tuned.equal(held(pack(values))));
}

TEST_P(Quantized, ProductsMatchTheirFormula) {
  for (const auto& shape : {std::array{1, 291, 7}, {1, 7, 176}, {2, 291, 1}, {7, 67, 2301}, {101, 291, 35}}) {
    const Tensor x = at::randn({shape[0], shape[2] + 5}).narrow(1, 3, shape[2]);
    const Tensor values = at::randn({2 * shape[1], shape[2]}), bias = at::randn({2 * shape[1]});
    for (const bool plain : {true, false}) {
      accelerator::force_plain_forms(plain);
      const PackedWeight weight = pack(values / std::sqrt(shape[2]));
      const Tensor expected = exact_linear(x, weight);
      const std::vector<Tensor> halves = expected.chunk(2, 1);
      EXPECT_LT(relative_error(linear(x, weight, bias), expected + bias), kFp32Tolerance);
      EXPECT_LT(relative_error(gated_linear(x, weight, Activation::Silu), at::silu(halves[0]) * halves[1]),
                kFp32Tolerance);
    }
  }
}

TEST_P(Quantized, TheLargestCodesDoNotOverflow) {
  const Tensor signs = at::tensor({1.0F, -1.0F, 0.0F}).unsqueeze(1).expand({3, 64}).contiguous();
  for (const Tensor& x : {signs, signs * (at::arange(64) % 2)}) {
    EXPECT_LT(relative_error(linear(x, pack(signs)), exact_linear(x, pack(signs))), kFp32Tolerance);
  }
}

TEST_P(Quantized, ValuesThatAreNotFiniteReachTheResult) {
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()}) {
    const Tensor x = at::randn({3, 70}), values = at::randn({3, 70});
    x[1][40] = bad;
    values[2][9] = bad;
    const Tensor spoiled = ~x.mm(values.t()).isfinite();
    for (const bool plain : {true, false}) {
      accelerator::force_plain_forms(plain);
      EXPECT_TRUE((~linear(x, pack(values)).isfinite()).equal(spoiled));
    }
  }
}

TEST_P(Quantized, NoBatchOrThreadCountChangesABit) {
  const Tensor x = at::randn({200, 1101});
  const PackedWeight weight = pack(at::randn({90, 1101}));
  const Tensor whole = linear(x, weight);
  for (const int64_t count : {0, 1, 2, 3, 4, 5, 16, 97}) {
    EXPECT_TRUE(linear(x.narrow(0, count, count), weight).equal(whole.narrow(0, count, count))) << count;
  }
  at::set_num_threads(3);
  EXPECT_TRUE(linear(x, weight).equal(whole));
}

// The shapes have several blocks in both dimensions, and ranges that begin and end inside panels and groups.
TEST_P(Quantized, TrainingProductsHaveTheBitsOfTheDenseOnesOrOfGeneration) {
  at::set_num_threads(3);
  for (const auto& [inputs, first, count] :
       {std::array{7, 0, 3}, {817, 64, 833}, {112, 37, 801}, {48, 0, 128}}) {
    const Tensor values = at::randn({first + count + 2, inputs});
    for (const WeightFormat& format : std::vector<WeightFormat>{{DType::Fp32, quant_config()},
                                                                {DType::Bf16, quant_config()},
                                                                is_int4() ? DType::Bf16 : DType::Fp16}) {
      SCOPED_TRACE(concat(inputs, " inputs in ", name_of(format.dtype)));
      PackedWeight weight(values.size(0), inputs, format);
      weight.set_rows(0, values);
      const at::ScalarType type = accelerator::scalar_type(format.dtype);
      // Only products of bf16 pairs round the dequantized weights.
      const bool is_paired = format.dtype == DType::Bf16 && accelerator::multiplies_bf16();
      const Tensor dense = held(weight).narrow(0, first, count).to(is_paired ? type : at::kFloat);
      const Tensor x = at::randn({35, inputs}).to(type).requires_grad_();
      const Tensor gradient = at::randn({35, count}).to(type);
      const Tensor product = differentiable_linear(x, weight, {first, first + count});
      run_backward({product}, {gradient});
      const bool in_int8 =
          format.quant_config && type == at::kBFloat16 && accelerator::pair_multiplier() == nullptr;
      EXPECT_TRUE(
          product.equal(in_int8 ? linear(x.detach().to(at::kFloat), weight).narrow(1, first, count).to(type)
                                : ops::matmul(x, dense.t())));
      EXPECT_TRUE(x.grad().equal(ops::matmul(gradient, dense)));
    }
  }
}

TEST_P(Quantized, PairedWeightsHaveTheBitsOfTrainingInAnyBatch) {
  if (!is_int4()) return;  // Nothing here is quantized, so once is enough.
  at::set_num_threads(3);
  for (const auto& [outputs, inputs] : {std::pair{3, 2}, {70, 33}, {139, 1402}, {64, 2690}}) {
    SCOPED_TRACE(inputs);
    const Tensor values = at::randn({inputs, outputs}).t().to(at::kBFloat16);
    PackedWeight weight(outputs, inputs, {DType::Bf16, std::nullopt, /*rounds=*/true});
    weight.set_rows(0, values.narrow(0, 0, 2));
    weight.set_rows(2, values.narrow(0, 2, outputs - 2).to(at::kFloat).contiguous());
    EXPECT_TRUE(held(weight).equal(values.to(at::kFloat)));

    const Tensor x = at::randn({101, inputs}), whole = linear(x, weight);
    const Tensor rounded = weight.is_paired() ? x.to(at::kBFloat16) : x;
    EXPECT_LT(relative_error(whole, at::linear(rounded.to(at::kDouble), values.to(at::kDouble))),
              kFp32Tolerance);
    EXPECT_EQ(weight.is_paired(), kernels::has_paired_kernels() && inputs % 2 == 0);
    EXPECT_TRUE(whole.equal(ops::matmul(x, values.t(), {.may_round = weight.is_paired()})));
    for (const int64_t count : {1, 2, 3, 16}) {
      EXPECT_TRUE(linear(x.narrow(0, count, count), weight).equal(whole.narrow(0, count, count))) << count;
    }
    const Tensor gradient = at::randn({5, outputs}), back = at::empty({5, inputs});
    weight.multiply_transposed_into(back, gradient, {0, outputs});
    EXPECT_TRUE(back.equal(ops::matmul(gradient, values)));
  }
}

TEST_P(Quantized, ThePlainTrainingProductsSumSeveralBlocks) {
  if (std::get<0>(GetParam()) != kernels::instruction_sets().front()) return;
  accelerator::force_plain_forms(true);
  const PackedWeight weight = pack(at::randn({1100, 1001}));
  const Tensor dense = held(weight).narrow(0, 9, 1090).to(at::kDouble);
  const Tensor x = at::randn({3, 1001}).requires_grad_(), gradient = at::randn({3, 1090});
  const Tensor product = differentiable_linear(x, weight, {9, 1099});
  run_backward({product}, {gradient});
  EXPECT_LT(relative_error(product, at::linear(x.to(at::kDouble), dense)), kFp32Tolerance);
  EXPECT_LT(relative_error(x.grad(), gradient.to(at::kDouble).mm(dense)), kFp32Tolerance);
}

TEST_P(Quantized, ExpertsAreTheirOwnProductsMixed) {
  const Tensor x = at::randn({23, 70});
  const auto [weights, choices] = at::randn({23, 5}).softmax(1).topk(3);
  for (const bool plain : {true, false}) {
    accelerator::force_plain_forms(plain);
    std::vector<PackedWeight> gate_ups, downs;
    Tensor expected = at::zeros({23, 139}, at::kDouble);
    for (int64_t i = 0; i < 5; ++i) {
      gate_ups.push_back(pack(at::randn({2 * 44, 70}) / 8));
      downs.push_back(pack(at::randn({139, 44})));
      expected += (weights * choices.eq(i)).sum(1, true) *
                  exact_linear(gated_linear(x, gate_ups.back(), Activation::Silu), downs.back());
    }
    const PackedExperts experts{gate_ups, downs};
    const Tensor mixed = mix_experts(x, experts, {choices, weights});
    EXPECT_LT(relative_error(mixed, expected), kFp32Tolerance);
    const Routing first{choices.narrow(0, 0, 1), weights.narrow(0, 0, 1)};
    EXPECT_TRUE(plain || mix_experts(x.narrow(0, 0, 1), experts, first).equal(mixed.narrow(0, 0, 1)));
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantized,
                         ::testing::Combine(::testing::ValuesIn(kernels::instruction_sets()),
                                            ::testing::Values(Quantization::Int8, Quantization::Int4),
                                            ::testing::Values(32, 16)),
                         [](const auto& info) {
                           return concat(std::get<0>(info.param), "_", name_of(std::get<1>(info.param)), "_",
                                         std::get<2>(info.param));
                         });

}  // namespace
}  // namespace shoal::ops
