#include "shoal/nn/absorbed_weight.h"

#include "support/kernels.h"

namespace shoal::nn {
namespace {

using testing::relative_error;

constexpr int64_t kHeads = 3, kKey = 37, kValue = 70, kLatent = 83, kRows = kHeads * (kKey + kValue);

// A matrix, and two adapters of which only the second changes it.
class Absorbing : public testing::EveryKernel {
 protected:
  void SetUp() override {
    EveryKernel::SetUp();
    matrix = random({kRows, kLatent});
    update = {at::randn({5, kLatent}), at::randn({kRows, 5}), at::randn({kRows}), at::randn({kRows})};
  }

  AbsorbedWeight pack(std::optional<kernels::QuantConfig> codes = {}) const {
    const Packing packing{
        .read_rows = [&](const auto&, layout::Range rows) { return matrix.slice(0, rows.begin, rows.end); },
        .read_update = [&](const auto&, int64_t,
                           AdapterId id) { return id == 1 ? std::optional(update) : std::nullopt; },
        .adapters = 2};
    const layout::TensorSpec spec{"weight", {kRows, kLatent}};
    AbsorbedWeight weight({kKey, kValue});
    weight.pack_base(spec, {dtype(), codes}, packing);
    weight.pack_adapters(spec, packing);
    return weight;
  }

  at::Tensor matrix;
  ops::LoraUpdate update;
};

TEST_P(Absorbing, EachTokenGetsTheProductsOfItsOwnAdapter) {
  const std::vector<AdapterId> ids = {kOwnAdapter, 1, kNoAdapter};
  const std::vector<int64_t> offsets = {0, 1, 3, 4}, wanted = {3};
  const AdapterMap adapters(ids, offsets, wanted);
  const at::Tensor queries = at::randn({4, kHeads, kKey + 6}).narrow(2, 0, kKey);
  const at::Tensor latents = at::randn({4, kHeads, kLatent});

  const at::Tensor base = matrix.to(at::kDouble);
  const at::Tensor adapted =
      (base + update.up.to(at::kDouble).mm(update.down.to(at::kDouble))) * update.gains.unsqueeze(1);
  const at::Tensor by_token = at::stack({base, adapted, adapted, base}).view({4, kHeads, -1, kLatent});
  const at::Tensor keys = (by_token.slice(2, 0, kKey) * queries.unsqueeze(3)).sum(2);
  const at::Tensor values = (by_token.slice(2, kKey) * latents.unsqueeze(2)).sum(3);
  values.slice(0, 1, 3).add_(update.bias.view({kHeads, -1}).slice(1, kKey));

  for (const bool plain : {false, true}) {
    accelerator::force_plain_forms(plain);
    const AbsorbedWeight weight = pack();
    EXPECT_LT(relative_error(weight.absorb_keys(queries, adapters), keys), testing::kFp32Tolerance);
    EXPECT_LT(relative_error(weight.expand_values(latents, adapters), values), testing::kFp32Tolerance);
    // Weights and activations are each rounded to 8 bits.
    const AbsorbedWeight quantized = pack({{Quantization::Int8}});
    EXPECT_LT(relative_error(quantized.absorb_keys(queries, adapters), keys), 0x1p-6);
    EXPECT_LT(relative_error(quantized.expand_values(latents, adapters), values), 0x1p-6);
  }
}

INSTANTIATE_TEST_SUITE_P(, Absorbing, Absorbing::cases(), Absorbing::case_name);

}  // namespace
}  // namespace shoal::nn
