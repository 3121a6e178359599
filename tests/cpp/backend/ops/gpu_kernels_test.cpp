// The GPU kernels against plain formulas in fp64. They run on the host, with lone items and with full
// work-groups; on this rank's accelerator, if it has one; and through SYCL under ./run test-sycl.
#include <gtest/gtest.h>

#include <cstdlib>
#include <limits>

#include "shoal/backend/kernels/cpu/cpu_kernels.h"
#include "shoal/backend/ops/raw.h"
#include "shoal/core/module.h"
#include "support/fiber_launcher.h"
#include "support/host_gpu_kernels.h"
#include "support/kernels.h"

namespace shoal::ops {
namespace {

using at::Tensor;
using kernels::Activation;
using layout::kBlockTokens;
using testing::relative_error;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kNoWindow = std::numeric_limits<int64_t>::max();

struct Target {
  const kernels::GpuKernelSet* kernels;
  at::Device device = at::kCPU;
  void (*wait)() = [] {};  // A copy from a real device waits by itself.
};

Target target_named(const std::string& name) {
  static const kernels::gpu::LaunchedKernels<testing::FiberLauncher> on_fibers(testing::kHostHooks);
  if (name == "host") return {&testing::host_gpu_kernels()};
  if (name == "fibers") return {&on_fibers};
  if (name == "accelerator") return {accelerator::gpu_kernels(), accelerator::device()};
  const Module sycl("sycl_on_cpu");
  return {sycl.find<const kernels::GpuKernelSet*()>("sycl_kernels")(), at::kCPU,
          sycl.find<void()>("wait_for_sycl")};
}

std::vector<std::string> target_names() {
  std::vector<std::string> names = {"host", "fibers"};
  if (accelerator::gpu_kernels() != nullptr) names.emplace_back("accelerator");
  if (std::getenv("SHOAL_TEST_SYCL") != nullptr) names.emplace_back("sycl");
  return names;
}

// Where a tensor lies in a larger one. Multiples of 8 let the kernels use their wide accesses.
struct Margins {
  int64_t before, between_rows;
};

constexpr Margins kAligned = {8, 16};
constexpr Margins kAllMargins[] = {kAligned, {3, 16}, {8, 1}};

// A vector or matrix on a device, among NaNs that no kernel may read or change.
class Guarded {
 public:
  Guarded(const Tensor& values, Margins margins, const Target& target) : target_(target) {
    std::vector<int64_t> strides = {1};
    if (values.dim() == 2) strides = {values.size(1) + margins.between_rows, 1};
    all_ = at::full({margins.before + values.size(0) * strides[0] + 64}, kNan, values.options());
    all_.as_strided(values.sizes(), strides, margins.before).copy_(values);
    all_ = all_.to(target.device);
    view_ = all_.as_strided(values.sizes(), strides, margins.before);
  }

  operator kernels::Array() const { return array_of(view_); }
  operator kernels::Matrix() const { return matrix_of(view_); }
  float* floats() const { return view_.data_ptr<float>(); }

  Tensor read() const {
    target_.wait();
    const Tensor all = all_.cpu().clone();
    const Tensor inside = all.as_strided(view_.sizes(), view_.strides(), view_.storage_offset());
    Tensor values = inside.clone();
    inside.fill_(kNan);
    EXPECT_TRUE(all.isnan().all().item<bool>()) << "a kernel wrote outside " << view_.sizes();
    return values;
  }

 private:
  Target target_;
  Tensor all_, view_;
};

class GpuKernels : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 protected:
  void SetUp() override {
    target = target_named(std::get<0>(GetParam()));
    at::manual_seed(0);
  }

  const kernels::GpuKernelSet& gpu() const { return *target.kernels; }
  static at::ScalarType type() { return accelerator::scalar_type(std::get<1>(GetParam())); }
  static Tensor random(at::IntArrayRef shape) { return at::randn(shape).to(type()); }

  Guarded put(const Tensor& values, Margins margins = kAligned) const { return {values, margins, target}; }
  Guarded room_for(const Tensor& like, Margins margins = kAligned) const {
    return put(at::full_like(like, kNan), margins);
  }

  // Relative to the largest value: one rounding to 16 bits, or what a long fp32 sum gathers.
  static void expect_close(const Guarded& actual, const Tensor& expected) {
    const Tensor values = actual.read();
    const at::ScalarType stored = values.scalar_type();
    EXPECT_LT(relative_error(values, expected),
              stored == at::kFloat ? 5e-6 : (stored == at::kHalf ? 0x1p-11 : 0x1p-8) + 5e-6);
  }

  void check_update(const kernels::Formula& formula, int64_t count, bool in_place) const;
  void check_norm(int64_t rows, int64_t width, at::ScalarType x_type, Margins margins) const;
  double add_squares(const Tensor& values, double start) const;

  Target target;
};

Tensor wide(const Tensor& tensor) { return tensor.to(at::kDouble); }

// The CPU's kernel is the answer here; the optimizers' tests compare that with torch.optim.
void GpuKernels::check_update(const kernels::Formula& formula, int64_t count, bool in_place) const {
  // The gradient, then the weights and two states before, then those after.
  Tensor rows = at::cat({at::randn({2, count}), at::rand({2, count}), at::zeros({3, count})});
  rows.narrow(0, 0, 3).narrow(1, 0, 1).zero_();  // Lion's sign of zero.
  const auto arrays = [&](float* first, int64_t stride, kernels::Array rounded) {
    const auto values = [&](int64_t row) {
      return kernels::UpdateValues{first + row * stride,
                                   {first + (row + 1) * stride, first + (row + 2) * stride}};
    };
    return kernels::UpdateArrays{count, first, values(1), values(in_place ? 1 : 4),
                                 in_place ? rounded : kernels::Array()};
  };
  const Tensor rounded = at::zeros({count}, type());
  const Guarded device_rows = put(rows, {3, 1}), device_rounded = put(rounded, {1, 0});
  gpu().update(formula, 0.37F, arrays(device_rows.floats(), count + 1, device_rounded));
  kernels::CpuKernels().update(formula, 0.37F, arrays(rows.data_ptr<float>(), count, array_of(rounded)));
  const Tensor results = device_rows.read();
  EXPECT_LT(relative_error(results, rows), 5e-7);
  const bool rounds = rounded.any().item<bool>();
  EXPECT_TRUE(device_rounded.read().equal(rounds ? results[1].to(type()) : rounded));
}

TEST_P(GpuKernels, UpdateLikeTheCpu) {
  const kernels::Average fast{0.9F, 0.1F}, slow{0.99F, 0.01F};
  const kernels::Formula formulas[] = {kernels::Adam{fast, slow, 0.1F, 1.7F, 1e-3F, 0.02F, 0.97F},
                                       kernels::Lion{fast, slow, 0.1F, 0.97F},
                                       kernels::Adagrad{0.1F, 1e-3F, 0.02F},
                                       kernels::MomentumSgd{fast, 0.1F, 0.05F, 0.02F},
                                       kernels::Descend{0.1F, 0.97F},
                                       kernels::MuonDirection{fast},
                                       kernels::LambDirection{fast, slow, 1e-3F, 1e-2F, 0.02F}};
  for (const kernels::Formula& formula : formulas) {
    SCOPED_TRACE(concat("formula ", formula.index()));
    check_update(formula, 6151, true);
    check_update(formula, 259, false);
  }
}

TEST_P(GpuKernels, RoundToNearestEvenAndKeepOverflows) {
  const Tensor weights = at::tensor({1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65519.0, 65520.0,
                                     -0x3p-25, 3.4e38, -kInfinity, kNan})
                             .to(at::kFloat);
  const Guarded master = put(weights), gradient = put(at::zeros_like(weights));
  const Guarded rounded = put(at::zeros_like(weights, type()));
  gpu().update(kernels::Descend{0, 1}, 1,
               {weights.numel(), gradient.floats(), {master.floats()}, {master.floats()}, rounded});
  EXPECT_TRUE(wide(rounded.read()).allclose(wide(weights.to(type())), 0, 0, /*equal_nan=*/true));
}

double GpuKernels::add_squares(const Tensor& values, double start) const {
  const Guarded device_values = put(values, {1, 0});
  const Tensor sum = at::full({1}, start, at::kDouble).to(target.device);
  gpu().add_squares(device_values.floats(), values.numel(), sum.data_ptr<double>());
  target.wait();
  return sum.item<double>();
}

TEST_P(GpuKernels, AddSquaresAndNoticeOverflow) {
  for (const int64_t count : {0, 1, 8192, 50021, type() == at::kFloat ? 2200003 : 300}) {
    const Tensor values = at::randn({count});
    const double expected = 2.5 + wide(values).square().sum().item<double>();
    EXPECT_NEAR(add_squares(values, 2.5), expected, 1e-6 * expected) << count;
  }
  for (const double bad : {kNan, -kInfinity}) {
    const Tensor values = at::randn({9001});
    values[9000].fill_(bad);
    EXPECT_FALSE(std::isfinite(add_squares(values, 0)));
  }
}

void GpuKernels::check_norm(int64_t rows, int64_t width, at::ScalarType x_type, Margins margins) const {
  SCOPED_TRACE(concat(rows, " x ", width));
  const float epsilon = 0.25;
  const Tensor x = (at::randn({rows, width}) * (at::rand({rows, 1}) + 0.5)).to(x_type);
  const Tensor weight = random({width}), gradient = at::randn({rows, width}).to(x_type),
               start = at::randn({width});
  const Tensor inverse = (wide(x).square().mean(1, true) + epsilon).rsqrt();
  const Tensor normed = wide(x) * inverse, scaled = wide(gradient) * wide(weight);
  const Tensor expected_gradient = (scaled - normed * (scaled * normed).mean(1, true)) * inverse;

  const Guarded device_x = put(x, margins), device_weight = put(weight), device_gradient = put(gradient);
  const Guarded out = room_for(x), weight_gradient = put(start, {1, 0});
  gpu().rms_norm(device_x, device_weight, epsilon, out);
  expect_close(out, normed * wide(weight));
  for (float* sums : {weight_gradient.floats(), static_cast<float*>(nullptr)}) {
    const Guarded x_gradient = room_for(x);
    gpu().rms_norm_backward(device_x, device_weight, epsilon, device_gradient, x_gradient, sums);
    expect_close(x_gradient, expected_gradient);
  }
  expect_close(weight_gradient, wide(start) + (wide(gradient) * normed).sum(0));
}

TEST_P(GpuKernels, NormalizeRowsForwardAndBackward) {
  for (const Margins margins : kAllMargins) check_norm(19, 264, type(), margins);
  check_norm(1, 1, type(), kAligned);
  check_norm(531, 13, type(), kAligned);  // The weight's gradient takes three levels.
  check_norm(7, 2568, type(), kAligned);
  check_norm(3, 771, at::kFloat, kAligned);
  check_norm(3, 520, at::kFloat, kAligned);
}

TEST_P(GpuKernels, RotateBothWays) {
  const int64_t tokens = 23, heads = 3;
  for (const auto& [head_dim, pairs] : {std::pair{64, 32}, {40, 8}, {24, 6}, {21, 8}, {2, 1}}) {
    for (const Margins margins : kAllMargins) {
      SCOPED_TRACE(concat(pairs, " pairs in ", head_dim));
      const Tensor x = random({tokens, heads * head_dim}), angles = at::randn({tokens, pairs}) * 3;
      const Guarded device_x = put(x), cos = put(angles.cos()), sin = put(angles.sin());
      for (const auto& [interleaved, reverse] :
           {std::pair{false, false}, {false, true}, {true, false}, {true, true}}) {
        const Tensor firsts = at::arange(pairs) * (interleaved ? 2 : 1),
                     seconds = firsts + (interleaved ? 1 : pairs);
        const Tensor c = wide(angles).cos().unsqueeze(1),
                     s = wide(reverse ? -angles : angles).sin().unsqueeze(1);
        const Tensor expected = wide(x).clone().view({tokens, heads, -1});
        const Tensor a = expected.index_select(2, firsts), b = expected.index_select(2, seconds);
        expected.index_copy_(2, firsts, a * c - b * s).index_copy_(2, seconds, b * c + a * s);
        const Guarded out = room_for(x, margins);
        gpu().rotate(device_x, {cos, sin, head_dim, interleaved, reverse}, out);
        expect_close(out, expected.flatten(1));
      }
    }
  }
}

TEST_P(GpuKernels, GateForwardAndBackward) {
  for (const auto& [count, before] : {std::pair{12296, 8}, {1543, 8}, {64, 5}}) {
    const Tensor gate = random({count}) * 3, up = random({count}), gradient = random({count});
    gate[0].fill_(-200);  // Its exponential overflows.
    const Guarded device_gate = put(gate), device_up = put(up, {before, 0}), device_gradient = put(gradient);
    for (const kernels::Glu glu : testing::every_glu()) {
      SCOPED_TRACE(concat(static_cast<int>(glu.activation), " ", glu.limit));
      const Guarded out = room_for(gate), gate_gradient = room_for(gate), up_gradient = room_for(gate);
      gpu().gated_activation(glu, count, device_gate, device_up, out);
      gpu().gated_activation_backward(glu, count, device_gate, device_up, device_gradient, gate_gradient,
                                      up_gradient);
      const Tensor gate_leaf = wide(gate).requires_grad_(), up_leaf = wide(up).requires_grad_();
      const Tensor exact = testing::exact_glu(gate_leaf, up_leaf, glu);
      exact.backward(wide(gradient));
      expect_close(out, exact.detach());
      expect_close(gate_gradient, gate_leaf.grad());
      expect_close(up_gradient, up_leaf.grad());
    }
  }
}

TEST_P(GpuKernels, DoNothingForNoTokens) {
  const Guarded none = put(random({0, 16})), angles = put(at::randn({0, 4})), weight = put(random({16}));
  const Guarded weight_gradient = put(at::ones({16}));
  const kernels::KvLayer cache{{}, 0, 1, 8};
  gpu().update(kernels::Descend{}, 1, {});
  gpu().rms_norm(none, weight, 1, none);
  gpu().rms_norm_backward(none, weight, 1, none, none, weight_gradient.floats());
  gpu().rotate(none, {angles, angles, 8, false, false}, none);
  gpu().gated_activation(Activation::Silu, 0, {}, {}, {});
  gpu().gated_activation_backward(Activation::Silu, 0, {}, {}, {}, {}, {});
  gpu().store_in_cache(none, none, cache, {});
  gpu().attend_cached({.queries = none, .cache = cache, .window = kNoWindow}, none);
  EXPECT_TRUE(weight_gradient.read().equal(at::ones({16})));
  EXPECT_EQ(none.read().numel(), 0);
}

struct AttentionCase {
  int64_t num_kv_heads, queries_per_kv, head_dim;
  std::vector<int> lengths;  // Of the sequences. The last `queries` tokens of each attend.
  int queries = 1;
  int64_t window = kNoWindow;
  bool biased = false;
  float softcap = 0;
  bool has_sinks = false;
  int64_t longest = std::ranges::max(lengths);
};

// Sequences in shuffled blocks of a cache that holds NaNs in every slot that no query may see.
class CachedSequences {
 public:
  CachedSequences(AttentionCase shape, at::ScalarType type, const Target& target)
      : shape_(std::move(shape)), target_(target), type_(type) {
    int64_t blocks = 0;
    for (const int length : shape_.lengths) {
      starts_.push_back(blocks);
      blocks += ceil_div(length, kBlockTokens);
    }
    tables_ = at::randperm(blocks, at::kInt).to(target.device);
    // The second of two layers.
    storage_ = at::full({blocks, 2, shape_.num_kv_heads * 2 * kBlockTokens * shape_.head_dim}, kNan, type)
                   .to(target.device);
    cache_ = {array_of(storage_) + storage_.stride(1), storage_.stride(0), shape_.num_kv_heads,
              shape_.head_dim};
    if (shape_.biased) bias_ = at::randn({heads(), shape_.longest});
    if (shape_.has_sinks) sinks_ = (3 * at::randn({heads()})).to(target.device);
    for (size_t sequence = 0; sequence < starts_.size(); ++sequence) add(sequence);
  }

  Tensor expected() const { return at::cat(expected_); }

  Guarded attend(int64_t first, int64_t count) const {
    const Tensor queries = at::cat(queries_).narrow(0, first, count);
    const Guarded device_queries(queries, {1, 3}, target_);
    const Guarded bias(shape_.biased ? bias_ : at::empty({0, 1}), {1, 3}, target_);
    const Tensor places = at::cat(places_, 1).narrow(1, first, count).contiguous().to(target_.device);
    Guarded out(at::full_like(queries, kNan), {3, 1}, target_);
    target_.kernels->attend_cached({device_queries, cache_, token_places(places), shape_.longest,
                                    shape_.window, kScale, bias, shape_.softcap, floats_or_null(sinks_)},
                                   out);
    target_.wait();
    return out;
  }

 private:
  static constexpr float kScale = 0.21F;

  int64_t heads() const { return shape_.num_kv_heads * shape_.queries_per_kv; }

  kernels::TokenPlaces token_places(const Tensor& places) const {
    return {places[0].data_ptr<int32_t>(), places[1].data_ptr<int32_t>(), tables_.data_ptr<int32_t>()};
  }

  void add(size_t sequence) {
    const int64_t length = shape_.lengths[sequence], count = std::min<int64_t>(shape_.queries, length);
    const int64_t first_seen = std::max<int64_t>(0, length - count + 1 - shape_.window);
    const Tensor positions = at::arange(first_seen, length, at::kInt);
    const Tensor places = at::stack({positions, at::full_like(positions, starts_[sequence])});
    const Tensor keys = at::randn({positions.numel(), shape_.num_kv_heads * shape_.head_dim});
    const Tensor values = at::randn_like(keys), device_places = places.to(target_.device);
    const Guarded device_keys(keys, {1, 3}, target_), device_values(values, {2, 5}, target_);
    target_.kernels->store_in_cache(device_keys, device_values, cache_, token_places(device_places));
    target_.wait();
    queries_.push_back(at::randn({count, heads() * shape_.head_dim}));
    places_.push_back(places.narrow(1, -count, count));
    expected_.push_back(plain_attention(queries_.back(), keys.to(type_), values.to(type_), positions));
  }

  Tensor plain_attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                         const Tensor& positions) const {
    const auto by_head = [&](const Tensor& rows, int64_t copies) {
      return wide(rows).unflatten(1, {-1, shape_.head_dim}).repeat_interleave(copies, 1).transpose(0, 1);
    };
    Tensor scores = by_head(queries, 1).bmm(by_head(keys, shape_.queries_per_kv).mT()) * kScale;
    if (shape_.softcap > 0) scores = (scores / shape_.softcap).tanh() * shape_.softcap;
    if (shape_.biased) scores += bias_.index_select(1, positions).unsqueeze(1);
    const Tensor age =
        (positions.narrow(0, -queries.size(0), queries.size(0)).unsqueeze(1) - positions).to(at::kLong);
    scores.masked_fill_(age.lt(0) | age.ge(shape_.window), -kInfinity);
    Tensor sums = scores.exp().sum(2, true);
    if (shape_.has_sinks) sums += wide(sinks_.cpu()).exp().view({-1, 1, 1});
    return (scores.exp() / sums).bmm(by_head(values, shape_.queries_per_kv)).transpose(0, 1).flatten(1);
  }

  AttentionCase shape_;
  Target target_;
  at::ScalarType type_;
  std::vector<int32_t> starts_;
  Tensor tables_, storage_, bias_, sinks_;
  kernels::KvLayer cache_{};
  std::vector<Tensor> queries_, places_, expected_;
};

TEST_P(GpuKernels, AttendToTheCache) {
  const AttentionCase cases[] = {
      {.num_kv_heads = 2, .queries_per_kv = 3, .head_dim = 64, .lengths = {1, 16, 17, 256, 257, 530}},
      {.num_kv_heads = 1, .queries_per_kv = 1, .head_dim = 256, .lengths = {41, 2}, .queries = 3},
      {.num_kv_heads = 2, .queries_per_kv = 7, .head_dim = 2, .lengths = {300}, .biased = true},
      {.num_kv_heads = 2, .queries_per_kv = 11, .head_dim = 90, .lengths = {77, 258}},
      {.num_kv_heads = 1, .queries_per_kv = 8, .head_dim = 130, .lengths = {35}},
      {.num_kv_heads = 1, .queries_per_kv = 5, .head_dim = 512, .lengths = {19}},
      {.num_kv_heads = 2, .queries_per_kv = 2, .head_dim = 6, .lengths = {3, 260}, .has_sinks = true},
      {.num_kv_heads = 1,
       .queries_per_kv = 4,
       .head_dim = 10,
       .lengths = {9, 514, 800},
       .queries = 3,
       .window = 258,
       .biased = true},
      {.num_kv_heads = 1,
       .queries_per_kv = 2,
       .head_dim = 16,
       .lengths = {258, 40},
       .queries = 3,
       .window = 2},
      {.num_kv_heads = 3, .queries_per_kv = 1, .head_dim = 8, .lengths = {300}, .window = 1},
      {.num_kv_heads = 1,
       .queries_per_kv = 2,
       .head_dim = 256,
       .lengths = {270, 5},
       .queries = 3,
       .window = 37,
       .softcap = 1.7F}};
  for (const AttentionCase& shape : cases) {
    SCOPED_TRACE(concat("head size ", shape.head_dim));
    const CachedSequences sequences(shape, type(), target);
    const Tensor expected = sequences.expected();
    const Guarded all = sequences.attend(0, expected.size(0));
    expect_close(all, expected);
    EXPECT_TRUE(sequences.attend(expected.size(0) - 1, 1).read()[0].equal(all.read()[-1]))
        << "a token's result depends on the others";
  }
}

TEST_P(GpuKernels, AttendInSeveralRoundsWhenScratchMemoryIsShort) {
  if (std::get<0>(GetParam()) == "fibers") GTEST_SKIP() << "too many work-groups";
  const CachedSequences sequences({.num_kv_heads = 1,
                                   .queries_per_kv = 8,
                                   .head_dim = 256,
                                   .lengths = {20, 300},
                                   .queries = 3,
                                   .longest = 1 << 19},
                                  type(), target);
  expect_close(sequences.attend(0, 6), sequences.expected());
}

TEST_P(GpuKernels, RefuseHeadSizesThatAttentionCannotTake) {
  for (const int64_t head_dim : {7, 514}) {
    const CachedSequences sequences(
        {.num_kv_heads = 1, .queries_per_kv = 1, .head_dim = head_dim, .lengths = {1}}, type(), target);
    EXPECT_THROW(sequences.attend(0, 1), std::exception);
  }
}

// Random codes of any value, and the weights that they stand for.
struct RandomCodes {
  RandomCodes(int64_t outputs, int64_t inputs, kernels::QuantConfig quant_config, const Target& target) {
    const int64_t groups = quant_config.groups(inputs);
    const Tensor bytes = at::randint(256, {outputs, groups, quant_config.code_bytes()}, at::kByte);
    const Tensor scales = at::randn({outputs, groups, 1}).to(at::kBFloat16);
    const Tensor zeros = at::randint(256, {outputs, groups, 1}, at::kByte);
    const Tensor codes =
        quant_config.has_zeros()
            ? at::stack({bytes % 16, bytes.floor_divide(16)}, 3).flatten(2) - wide(zeros) / 16
            : wide(bytes.view(at::kChar));
    values = (codes * wide(scales)).flatten(1).narrow(1, 0, inputs);
    held = {bytes.to(target.device), scales.to(target.device), zeros.to(target.device)};
    matrix = {static_cast<const uint32_t*>(held[0].data_ptr()),
              static_cast<const uint16_t*>(held[1].data_ptr()), held[2].data_ptr<uint8_t>(), inputs,
              quant_config};
  }

  Tensor values;
  std::vector<Tensor> held;
  kernels::QuantizedMatrix matrix;
};

TEST_P(GpuKernels, WidenQuantizedWeights) {
  for (const Quantization kind : {Quantization::Int8, Quantization::Int4}) {
    for (const int64_t inputs : {37, 176}) {
      const RandomCodes weights(5, inputs, {kind, inputs == 176 ? 16 : 32}, target);
      const Guarded out = room_for(weights.values.to(type()));
      gpu().dequantize(weights.matrix, out);
      expect_close(out, weights.values);
    }
  }
}

TEST_P(GpuKernels, MultiplyByQuantizedWeightsAndPickedExperts) {
  if (type() != at::kFloat) return;
  const Tensor picks = at::tensor({2, 0, 1, 2}, at::kLong), on_device = picks.to(target.device);
  for (const Quantization kind : {Quantization::Int8, Quantization::Int4}) {
    for (const int64_t inputs : {37, 176, 1096}) {
      const RandomCodes weights(3 * 5, inputs, {kind, inputs == 176 ? 16 : 32}, target);
      const Tensor x = at::randn({2, inputs}), all = wide(x).mm(weights.values.t());
      const Guarded tokens = put(x), dense = room_for(at::empty({2, 15})),
                    picked = room_for(at::empty({4, 5}));
      gpu().multiply_quantized(tokens, weights.matrix, nullptr, dense);
      expect_close(dense, all);
      gpu().multiply_quantized(tokens, weights.matrix, on_device.data_ptr<int64_t>(), picked);
      expect_close(picked, all.view({6, 5}).index_select(0, picks + at::tensor({0, 0, 3, 3})));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuKernels,
                         ::testing::Combine(::testing::ValuesIn(target_names()),
                                            ::testing::Values(DType::Fp32, DType::Bf16, DType::Fp16)),
                         testing::EveryKernel::case_name);

}  // namespace
}  // namespace shoal::ops
