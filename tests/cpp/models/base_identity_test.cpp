#include "shoal/models/base_identity.h"

#include "shoal/models/metadata.h"
#include "support/scratch.h"

namespace shoal::models {
namespace {

// The digits are from a checkpoint that an earlier build wrote, and that must go on opening.
TEST(BaseIdentity, KeepsTheFingerprintOfAnMoeWhoseLayersAreAllDense) {
  const testing::ScratchFolder folder;
  folder.write("config.json",
               R"({"model_type": "qwen3_moe", "vocab_size": 32, "hidden_size": 16, "intermediate_size": 24,
                   "num_hidden_layers": 2, "num_attention_heads": 4, "num_experts": 3,
                   "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0, 1]})");
  EXPECT_EQ(fingerprint_settings(read_model_config(folder.path())), "6d30875743f0d898");
}

}  // namespace
}  // namespace shoal::models
