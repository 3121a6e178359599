// LoRA's batched update against its formula in fp64, and against the products that training takes.
#include "shoal/backend/ops/packed_lora.h"

#include "shoal/backend/ops/activation.h"
#include "shoal/backend/ops/matmul.h"
#include "support/kernels.h"

namespace shoal::ops {
namespace {

using LoraParts = std::vector<PackedLora::Part>;

class BatchedLora : public testing::EveryKernel {
 protected:
  static constexpr int64_t kInputs = 1301;  // Three blocks of depth.
  static constexpr std::array<int64_t, 3> kWidths = {1031, 5, 70};

  // A rank of 0 leaves that layer alone.
  static LoraParts adapter(std::array<int64_t, 3> ranks, bool gains, bool bias) {
    LoraParts parts;
    for (size_t i = 0; i < ranks.size(); ++i) {
      std::optional<LoraUpdate>& update = parts.emplace_back(kWidths[i], std::nullopt).second;
      if (ranks[i] == 0) continue;
      update = {at::randn({ranks[i], kInputs}) / 32, at::randn({kWidths[i], ranks[i]}),
                gains ? at::randn({kWidths[i]}) : at::Tensor(),
                bias ? at::randn({kWidths[i]}) : at::Tensor()};
    }
    return parts;
  }

  // One layer at a time, in the dtype of `output`.
  static void update_separately(const LoraParts& parts, const at::Tensor& x, const at::Tensor& output) {
    const auto product = [&](const at::Tensor& rows, const at::Tensor& matrix) {
      return output.scalar_type() == at::kFloat ? ops::matmul(rows, matrix.t())
                                                : at::mm(rows.to(at::kDouble), matrix.t().to(at::kDouble));
    };
    const std::vector<at::Tensor> outputs = output.split_with_sizes(kWidths, 1);
    for (size_t i = 0; i < parts.size(); ++i) {
      const std::optional<LoraUpdate>& update = parts[i].second;
      if (!update) continue;
      outputs[i].add_(product(product(x, update->down), update->up));
      if (update->gains.defined()) outputs[i].mul_(update->gains);
      if (update->bias.defined()) outputs[i].add_(update->bias);
    }
  }
};

TEST_P(BatchedLora, EachRowGetsItsOwnAdapterWithTrainingsBits) {
  const std::vector<LoraParts> adapters = {adapter({8, 3, 17}, false, false), adapter({0, 1, 0}, false, true),
                                           adapter({70, 0, 33}, true, false)};
  // One adapter's rows lie apart and fill several strips. Rows 3 and 20 have none.
  const std::vector<std::pair<size_t, layout::Range>> mixed = {
      {0, {0, 1}}, {1, {1, 3}}, {2, {4, 5}}, {0, {5, 18}}, {2, {18, 20}}};
  const at::Tensor x = at::randn({21, kInputs + 3}).narrow(1, 1, kInputs), base = at::randn({21, 1106});
  for (const auto& batch : {mixed, std::vector{mixed[2]}}) {
    const at::Tensor exact = base.to(at::kDouble), trained = base.clone();
    for (const auto& [index, rows] : batch) {
      for (const at::Tensor& output : {exact, trained})
        update_separately(adapters[index], x.slice(0, rows.begin, rows.end),
                          output.slice(0, rows.begin, rows.end));
    }
    for (const bool plain : {true, false}) {
      accelerator::force_plain_forms(plain);
      const std::vector<PackedLora> packed(adapters.begin(), adapters.end());
      std::vector<PackedLora::Run> runs;
      runs.reserve(batch.size());
      for (const auto& [index, rows] : batch) runs.push_back({&packed[index], rows});
      const at::Tensor output = base.clone();
      PackedLora::apply(runs, x, output);
      EXPECT_LT(testing::relative_error(output, exact), testing::kFp32Tolerance);
      EXPECT_TRUE(plain || output.equal(trained));
    }
  }
}

TEST_P(BatchedLora, AShardWithoutInputsAddsOnlyItsBias) {
  const at::Tensor bias = at::randn({9}), output = at::zeros({2, 9});
  const PackedLora lora(LoraParts{{9, LoraUpdate{at::empty({4, 0}), at::randn({9, 4}), {}, bias}}});
  PackedLora::apply(std::vector<PackedLora::Run>{{&lora, {0, 2}}}, at::empty({2, 0}), output);
  EXPECT_TRUE(output.equal(bias.expand({2, 9})));
}

TEST_P(BatchedLora, TheHalvesOfItsOutputAreGatedInPlaceWithTheSameBits) {
  const std::vector<at::Tensor> halves = at::randn({19, 2 * 1031}).chunk(2, 1);
  for (const kernels::Glu glu : testing::every_glu()) {
    EXPECT_TRUE(gated_activation(halves[0], halves[1], glu)
                    .equal(gated_activation(halves[0].contiguous(), halves[1].contiguous(), glu)));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, BatchedLora,
                         ::testing::Combine(::testing::ValuesIn(kernels::instruction_sets()),
                                            ::testing::Values(DType::Fp32)),
                         BatchedLora::case_name);

}  // namespace
}  // namespace shoal::ops
