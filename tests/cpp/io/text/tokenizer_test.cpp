#include "shoal/io/text/tokenizer.h"

#include <future>

#include "shoal/core/json.h"
#include "shoal/io/text/tokenizer_config.h"
#include "support/scratch.h"

// Agreement with the `tokenizers` library is tested in tests/python/io/test_tokenizer.py.
namespace shoal::text {
namespace {

using shoal::testing::is_rejected_with;
using shoal::testing::ScratchFolder;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using Ids = std::vector<int32_t>;

constexpr const char* kSmallFile = R"({
  "added_tokens": [{"id": 8, "content": "</s>", "special": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\S+|\\s*\\n|\\s+(?!\\S)|\\s+"}},
  "decoder": {"type": "Fuse"},
  "model": {"type": "BPE",
            "vocab": {"a": 0, "b": 1, " ": 2, "aa": 3, "  ": 4, "\u00e9": 5, "\u0301": 6, "\u0323": 7},
            "merges": ["a a", [" ", " "]]}})";

std::string repeated(std::string_view part, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += part;
  return text;
}

class TokenizerTest : public ::testing::Test {
 protected:
  // The small file with a JSON merge patch applied.
  Tokenizer load(std::string_view patch = "{}") const {
    Json file = parse_json(kSmallFile, "the small file");
    file.merge_patch(parse_json(patch, "the patch"));
    folder.write("tokenizer.json", file.dump());
    return Tokenizer(folder.path());
  }

  ScratchFolder folder;
};

TEST_F(TokenizerTest, SaysHowToMakeAMissingFile) {
  EXPECT_THAT([&] { return Tokenizer(folder.path()); }, is_rejected_with("save_pretrained"));
}

TEST_F(TokenizerTest, RefusesWhatItLacksOrCannotReadByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": null})", R"(tokenizer.json": "model" is missing)"},
      {R"({"model": {"type": "Unigram"}})", R"(in "model", "Unigram" is not supported)"},
      {R"({"model": {"type": null, "merges": null}})", "only BPE"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"unk_token": "<unk>"}})", R"("<unk>" is not in the vocabulary)"},
      {R"({"model": {"merges": ["a b"]}})", R"(needs "ab")"},
      {R"({"model": {"merges": ["a a a"]}})", "not a pair"},
      {R"({"model": {"vocab": {"c": -1}}})", "invalid id -1"},
      {R"({"model": {"fuse_unk": "sí"}})", R"("fuse_unk" must be of type boolean)"},
      {R"({"added_tokens": [7]})", R"("content" is missing)"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}})",
       R"(in "normalizer", "NFKC")"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", R"(in "pre_tokenizer", "Whitespace")"},
      {R"({"pre_tokenizer": {"pattern": {"Regex": "(a"}}})", R"("(a" is not valid)"},
      {R"({"pre_tokenizer": {"behavior": "Sideways"}})", "Sideways"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": ""}})", "one character"},
      {R"({"post_processor": {"type": "BertProcessing"}})", R"(in "post_processor", "BertProcessing")"},
      {R"({"post_processor": {"type": "TemplateProcessing", "single": []}})", "exactly once"},
      {R"({"decoder": {"type": "CTC"}})", R"(in "decoder", "CTC")"},
  };
  for (const auto& refusal : cases) {
    EXPECT_THAT([&] { load(refusal.first); }, is_rejected_with(refusal.second));
  }
}

TEST_F(TokenizerTest, RefusesInvalidUtf8) {
  const Tokenizer tokenizer = load();
  for (const std::string bad : {"\x80", "\xC0\x80", "\xC3", "\xE0\x9F\xBF", "\xED\xA0\x80",
                                "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80", "\xE2\x82!", "\xFF"})
    EXPECT_THAT([&] { tokenizer.encode("ab" + bad, false); }, is_rejected_with("not valid UTF-8 at byte 2"));
}

TEST_F(TokenizerTest, StopsARunawayPattern) {
  const Tokenizer tokenizer = load(R"({"pre_tokenizer": {"pattern": {"Regex": "(a|aa)+\\1\\d"}}})");
  EXPECT_THAT([&] { tokenizer.encode(repeated("a", 80) + "b1", false); }, is_rejected_with("cannot match"));
}

TEST_F(TokenizerTest, OffsetsCoverComposedCharactersAndSkipDroppedOnes) {
  EXPECT_THAT(load().encode_with_offsets("e\u0301?b</s>", false),
              ElementsAre(FieldsAre(5, 0, 3), FieldsAre(1, 4, 5), FieldsAre(8, 5, 9)));
}

TEST_F(TokenizerTest, DecodesUnknownIdsToNothing) { EXPECT_EQ(load().decode(Ids{-100, 3, 9, 8}), "aa</s>"); }

// A quadratic step would take hours over any of these.
TEST_F(TokenizerTest, EncodesMegabyteRuns) {
  constexpr size_t kHalf = 1 << 19;
  const Tokenizer tokenizer = load();
  EXPECT_EQ(tokenizer.encode(repeated("aa", kHalf), false), Ids(kHalf, 3));
  EXPECT_EQ(tokenizer.encode(repeated("  ", kHalf), false), Ids(kHalf, 4));
  Ids sorted_marks(kHalf / 2, 7);
  sorted_marks.resize(kHalf, 6);
  EXPECT_EQ(tokenizer.encode(repeated("\u0301\u0323", kHalf / 2), false), sorted_marks);
  const Tokenizer stripping = load(R"({"added_tokens": [{"id": 4, "content": "  ", "rstrip": true}]})");
  EXPECT_EQ(stripping.encode(repeated("  ", kHalf), false), Ids(kHalf, 4));
}

TEST_F(TokenizerTest, ThreadsShareOneTokenizer) {
  const Tokenizer tokenizer = load();
  std::vector<std::future<Ids>> results(4);
  const auto encode = [&](size_t length) {
    return tokenizer.encode(repeated(repeated("a", length) + "b  b</s>", 5000), false);
  };
  for (size_t length = 0; length < results.size(); ++length) {
    results[length] = std::async(std::launch::async, encode, length);
  }
  for (size_t length = 0; length < results.size(); ++length) EXPECT_EQ(results[length].get(), encode(length));
}

TEST_F(TokenizerTest, PrefersANamedEndTokenToTheModelsConfig) {
  EXPECT_EQ(load().end_token(), std::nullopt);
  folder.write("config.json", R"({"eos_token_id": null})");
  EXPECT_EQ(load().end_token(), std::nullopt);
  folder.write("config.json", R"({"eos_token_id": 1})");
  EXPECT_EQ(load().end_token(), 1);
  folder.write("config.json", R"({"eos_token_id": [2, 1]})");
  EXPECT_EQ(load().end_token(), 2);
  folder.write("tokenizer_config.json", R"({"eos_token": "</s>"})");
  EXPECT_EQ(load().end_token(), 8);
}

TEST_F(TokenizerTest, RefusesAnEndIdThatItLacksButAddsANamedToken) {
  folder.write("config.json", R"({"eos_token_id": 9})");
  EXPECT_THAT([&] { load(); }, is_rejected_with("eos_token_id 9"));
  folder.write("special_tokens_map.json", R"({"eos_token": "<end>"})");
  EXPECT_EQ(load().end_token(), 9);
}

TEST(SpecialTokens, ReadsEverySpelling) {
  const ScratchFolder folder;
  EXPECT_THAT(read_special_tokens(folder.path()), IsEmpty());
  folder.write("tokenizer_config.json", R"({
    "add_bos_token": true, "bos_token": "<s>", "pad_token": null, "additional_special_tokens": ["<x>"],
    "eos_token": {"__type": "AddedToken", "content": "</s>", "lstrip": false},
    "extra_special_tokens": {"image_token": "<image>"}})");
  folder.write("special_tokens_map.json",
               R"({"unk_token": {"content": "<unk>"}, "extra_special_tokens": ["<y>"]})");
  EXPECT_THAT(read_special_tokens(folder.path()),
              ElementsAre(Pair("bos_token", "<s>"), Pair("eos_token", "</s>"), Pair("image_token", "<image>"),
                          Pair("unk_token", "<unk>")));
  folder.write("special_tokens_map.json", R"({"unk_token": 3})");
  EXPECT_THAT([&] { read_special_tokens(folder.path()); }, is_rejected_with("\"unk_token\" must be"));
}

TEST(SpecialTokens, TheMapOverridesOnlyAnOldConfig) {
  const ScratchFolder folder;
  folder.write("special_tokens_map.json", R"({"eos_token": "map"})");
  folder.write("tokenizer_config.json", R"({"eos_token": "config"})");
  EXPECT_EQ(read_special_tokens(folder.path()).at("eos_token"), "map");
  folder.write("tokenizer_config.json", R"({"eos_token": "config", "added_tokens_decoder": {}})");
  EXPECT_EQ(read_special_tokens(folder.path()).at("eos_token"), "config");
}

}  // namespace
}  // namespace shoal::text
