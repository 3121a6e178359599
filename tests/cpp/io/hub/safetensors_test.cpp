#include "shoal/io/hub/safetensors.h"

#include "shoal/core/random.h"
#include "support/scratch.h"

namespace shoal::hub {
namespace {

using ::testing::ElementsAre;
using testing::is_rejected_with;

std::string file_of(const std::string& header, const std::string& data) {
  std::string length(8, '\0');
  for (size_t i = 0; i < 8; ++i) length[i] = static_cast<char>(header.size() >> (8 * i));
  return length + header + data;
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F16") {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)", offsets,
                "}");
}

std::string read_text(const SafetensorsReader& reader, const std::string& name, int64_t first, size_t bytes) {
  std::string text(bytes, '?');
  reader.read(name, first, std::as_writable_bytes(std::span(text)));
  return text;
}

class Safetensors : public ::testing::Test {
 protected:
  SafetensorsReader open(const std::string& bytes) {
    return SafetensorsReader(folder_.write("w.safetensors", bytes));
  }

  void expect_rejected(const std::string& bytes, const std::string& message) {
    EXPECT_THAT([&] { open(bytes); }, is_rejected_with(message)) << bytes;
    EXPECT_THAT([&] { open(bytes); }, is_rejected_with("w.safetensors"));
  }

 private:
  testing::ScratchFolder folder_;
};

const std::string kValid =
    file_of(concat(R"({"__metadata__":{"format":"pt"},)", entry("a", "[2,2]", "[12,20]"), ",",
                   entry("ids", "[1]", "[4,12]", "I64"), ",", entry("z", "[]", "[0,4]", "F32"), "}"),
            "zzzzIIIIIIIIaabbccdd");

TEST_F(Safetensors, ReadsSlices) {
  const SafetensorsReader reader = open(kValid);
  EXPECT_THAT(reader.tensors(),
              ElementsAre(StoredTensor{"z", {}, DType::Fp32}, StoredTensor::of("ids", {1}, "I64"),
                          StoredTensor{"a", {2, 2}, DType::Fp16}));
  EXPECT_EQ(read_text(reader, "a", 1, 4), "bbcc");
  EXPECT_EQ(read_text(reader, "z", 0, 4), "zzzz");
  EXPECT_EQ(read_text(reader, "a", 4, 0), "");
  EXPECT_EQ(reader.find("b"), nullptr);
}

TEST_F(Safetensors, NeverReadsBeyondATensor) {
  const SafetensorsReader reader = open(kValid);
  EXPECT_THROW(read_text(reader, "z", 0, 8), Error);
  EXPECT_THROW(read_text(reader, "a", -1, 2), Error);
  EXPECT_THROW(read_text(reader, "a", 0, 3), Error);
  EXPECT_THAT([&] { read_text(reader, "b", 0, 2); }, is_rejected_with("no tensor named b"));
}

TEST_F(Safetensors, ReadsAnotherDtypeButNotAsAWeight) {
  const SafetensorsReader reader = open(kValid);
  EXPECT_THAT(reader.names(), ElementsAre("a", "ids", "z"));
  EXPECT_THAT([&] { reader.find("ids"); }, is_rejected_with("ids as I64"));
  EXPECT_EQ(read_text(reader, "ids", 0, 8), "IIIIIIII");
}

TEST_F(Safetensors, NamesEveryTruncation) {
  for (size_t size = 0; size < kValid.size(); ++size) expect_rejected(kValid.substr(0, size), "is truncated");
}

TEST_F(Safetensors, NamesOtherKindsOfFile) {
  expect_rejected("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull");
  expect_rejected("<!doctype html><title>Sign in</title>", "header's length");
  expect_rejected(std::string(64, '\0'), "header's length");
  expect_rejected(std::string(64, '\xff'), "header's length");
  expect_rejected(file_of("{", ""), "not valid JSON");
  expect_rejected(file_of("[]", ""), "not a JSON object");
}

TEST_F(Safetensors, RejectsMalformedEntries) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("a":7)", "a has no dtype"},
      {R"("a":{"dtype":"F16"})", "a has no valid shape"},
      {entry("a", "[-2]", "[0,4]"), "a has no valid shape"},
      {entry("a", "[2.0]", "[0,4]"), "a has no valid shape"},
      {entry("a", "[9223372036854775808]", "[0,4]"), "a has no valid shape"},
      {entry("a", "[2]", "[4,0]"), "a has no valid data_offsets"},
      {entry("a", "[2]", "[0]"), "a has no valid data_offsets"},
      {entry("a", "[2]", "[0,9223372036854775807]"), "is truncated"},
      {entry("a", "[3]", "[0,4]"), "does not fit shape [3]"},
      {entry("a", "[3,6148914691236517206]", "[0,4]"), "does not fit shape"},  // 2 elements, modulo 2^64.
      {entry("a", "[1]", "[2,4]"), "gap before a"},
      {entry("a", "[1]", "[0,2]"), "2 bytes follow"},
      {entry("a", "[2]", "[0,4]") + "," + entry("b", "[1]", "[2,4]"), "b overlaps"},
  };
  for (const auto& [entries, message] : cases) expect_rejected(file_of("{" + entries + "}", "1234"), message);
}

TEST_F(Safetensors, ADamagedByteIsRejectedOrLeavesEveryTensorReadable) {
  const RandomKey key(1);
  int rejected = 0;
  for (uint64_t trial = 0; trial < 300; ++trial) {
    std::string bytes = kValid;
    bytes[key.bits(2 * trial) % bytes.size()] = static_cast<char>(key.bits(2 * trial + 1) % 128);
    try {
      const SafetensorsReader reader = open(bytes);
      for (const StoredTensor& tensor : reader.tensors()) read_text(reader, tensor.name, 0, tensor.bytes());
    } catch (const InputError&) {
      ++rejected;
    }
  }
  EXPECT_GT(rejected, 150);
}

TEST_F(Safetensors, WritesAnAlignedHeaderForDataInTheGivenOrder) {
  const std::vector<StoredTensor> tensors = {
      {"z", {1}, DType::Bf16}, {"none", {0, 3}, DType::Fp16}, {"a", {}, DType::Fp32}};
  const std::string header = safetensors_header(tensors, {});
  EXPECT_EQ(header.size() % 8, 0U);
  const SafetensorsReader reader = open(header + "zzaaaa");
  EXPECT_EQ(reader.tensors(), tensors);
  EXPECT_EQ(read_text(reader, "a", 0, 4), "aaaa");
  EXPECT_THROW(safetensors_header(std::vector{tensors[0], tensors[0]}, {}), Error);
}

}  // namespace
}  // namespace shoal::hub
