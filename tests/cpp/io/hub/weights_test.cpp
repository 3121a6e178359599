#include "shoal/io/hub/weights.h"

#include "support/scratch.h"

namespace shoal::hub {
namespace {

using ::testing::ElementsAre;
using testing::is_rejected_with;

StoredTensor vector_of(const std::string& name, int64_t bytes) { return {name, {bytes / 2}, DType::Bf16}; }

class Weights : public ::testing::Test, protected testing::ScratchFolder {
 protected:
  void write_file(const std::string& file, const std::string& tensor) const {
    write(file, safetensors_header(std::vector{vector_of(tensor, 2)}, {}) + "xx");
  }
  void write_index(const std::string& entries) const {
    write(weight_index_name(), "{\"weight_map\":" + entries + "}");
  }
  void expect_rejected(const std::string& message) const {
    EXPECT_THAT([&] { WeightFiles{path()}; }, is_rejected_with(message));
  }
};

TEST_F(Weights, ReadsTheFileOfItsStemBeforeAnyIndex) {
  write_file("model.safetensors", "a");
  write_file("adapter_model.safetensors", "b");
  write_index(R"({"c":"stale.safetensors"})");
  EXPECT_THAT(WeightFiles(path()).names(), ElementsAre("a"));
  const WeightFiles adapter(path(), "adapter_model");
  EXPECT_THAT(adapter.names(), ElementsAre("b"));
  EXPECT_EQ(adapter.find("a"), nullptr);
  EXPECT_THAT([&] { adapter.read("a", 0, {}); }, is_rejected_with("no tensor named a"));
}

TEST_F(Weights, NamesAMissingShardOrTensor) {
  write_file("1.safetensors", "a");
  write_index(R"({"a":"1.safetensors","b":"2.safetensors"})");
  expect_rejected("shard 2.safetensors, which is missing");
  write_file("2.safetensors", "c");
  expect_rejected("puts b in 2.safetensors, which does not hold it");
}

TEST_F(Weights, RejectsMalformedIndexes) {
  for (const char* text : {"[]", "{}", R"({"weight_map":[1]})", R"({"weight_map":{}})"}) {
    write(weight_index_name(), text);
    expect_rejected("needs a \"weight_map\"");
  }
  for (const char* shard :
       {"7", R"("")", R"("../x")", R"("a/../../x")", R"("/x")", R"("a/")", R"("..\u0000x")"}) {
    write_index(concat("{\"a\":", shard, "}"));
    expect_rejected("not the name of a file in its folder");
  }
}

TEST_F(Weights, GivesTheRemedyForOtherFormats) {
  write("config.json", "{}");
  write("training_args.bin", "");
  EXPECT_FALSE(has_weights(path()));
  expect_rejected("name a model that has weights");
  for (const auto& [file, remedy] : {std::pair{"tf_model.h5", "save_pretrained"},
                                     {"pytorch_model-00001-of-00002.bin", "add the index"},
                                     {"q4.gguf", "GGUF"},
                                     {"adapter_model.safetensors", "the model that it adapts"},
                                     {"model-00001-of-00002.safetensors", "add the index"}}) {
    write(file, "");
    EXPECT_TRUE(has_weights(path()));
    expect_rejected(remedy);
    fs::remove(path() / file);
  }
}

TEST(WeightPlan, FillsFilesInOrderAndGivesAnOversizedTensorItsOwn) {
  const std::vector tensors = {vector_of("a", 30), vector_of("b", 4), vector_of("c", 6), vector_of("d", 2)};
  const std::vector<PlannedFile> plan = plan_weight_files(tensors, 10);
  ASSERT_EQ(plan.size(), 3U);
  EXPECT_EQ(plan[1].name, "model-00002-of-00003.safetensors");
  EXPECT_THAT(plan[0].tensors, ElementsAre(tensors[0]));
  EXPECT_THAT(plan[1].tensors, ElementsAre(tensors[1], tensors[2]));
  EXPECT_EQ(plan_weight_files(tensors, 42, "state").at(0).name, "state.safetensors");
}

}  // namespace
}  // namespace shoal::hub
