#include "shoal/io/config/lenient_json.h"

#include <random>

#include "support/scratch.h"

namespace shoal::config {
namespace {

using testing::is_rejected_with;

Json parse(std::string_view text) { return parse_lenient_json(text, "ds.json"); }

constexpr std::string_view kStrict = R"({"a": [1, -2.5e-3, true, null, {}, []], "b": {"c": "x#y // z"},
  "escapes": "\"\\\/\b\f\n\r\t\u00e9\ud83d\ude00", "": 20000000000000000})";

TEST(LenientJson, AgreesWithAStrictParserOnStrictJson) { EXPECT_EQ(parse(kStrict), Json::parse(kStrict)); }

TEST(LenientJson, ReadsWhatPeopleWrite) {
  const Json expected = Json::parse(R"({"stage": 3, "type": "Adam W", "betas": [0.9, 5e8], "on": true})");
  for (const char* text : {
           R"({"stage": 3, "type": "Adam W", "betas": [0.9, 5e8,], "on": true,})",
           "{stage: 3\ntype: Adam W \nbetas: [.9\n+5E8]\non: true}",
           "#\n{stage: 3// a\n, type: Adam W # b\r/* c */ betas: [0.9 5e8] on: true#d\n} // e",
           "{'stage': 3, 'type': 'Adam W', 'betas': [0.9, 500000000.], 'on': True}",
           "stage: 3\r\ntype: Adam W\r\nbetas:\u00a0[0.9, 5e8]\r\non: true",
       }) {
    EXPECT_EQ(parse(text), expected) << text;
  }
}

TEST(LenientJson, KeepsUnquotedPathsWhole) {
  EXPECT_EQ(parse("{path: s3://logs/run#2, next: None}"),
            Json::parse(R"({"path": "s3://logs/run#2", "next": null})"));
}

TEST(LenientJson, ErrorsGiveTheLineAndColumn) {
  const std::pair<const char*, const char*> cases[] = {
      {" // nothing\n", "line 2, column 1: the file is empty"},
      {"[1]", "line 1, column 1: a config is an object"},
      {"{a: {b: 1,\r\n  b: 2}}", "line 2, column 3: the key \"b\" is given twice"},
      {"{\"\u00e9\": 1, \"b\" 2}", "line 1, column 10: expected a colon after the key \"b\""},
      {"{a: 1,\r b: {c: 2", "line 2, column 5: this { is never closed"},
      {"{a: [1, 2}", "line 1, column 5: this [ is never closed"},
      {"{a: [1, \"b\": 2}", "line 1, column 5: this [ is never closed"},
      {"{a: \"x\n}", "line 1, column 5: this quotation mark is not closed"},
      {"{a: 1} }", "line 1, column 8: text after the end"},
      {"{a: 1 /* }", "line 1, column 7: this comment is never closed"},
      {"{a: , b: 1}", "line 1, column 5: expected a value"},
      {"{a: 1,, b: 1}", "line 1, column 7: expected a key"},
      {"{a: auto \"stage\": 3}", "line 1, column 5: expected a value; put text in quotes"},
      {"zero:\n  stage: 3", "line 2, column 3: expected a value"},
      {"{\u201ca\u201d: 1}", "line 1, column 2: a curly quotation mark"},
      {"```json\n{}\n```", "line 1, column 1: a Markdown fence"},
      {R"({a: "C:\logs"})", "line 1, column 8: unknown escape"},
      {R"({a: "\u12"})", "four hexadecimal digits"},
      {R"({a: "\ud83d"})", "half of a surrogate pair"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT([text = text] { parse(text); }, is_rejected_with(message)) << text;
  }
}

TEST(LenientJson, BoundsNesting) {
  EXPECT_THAT([] { parse("{a:" + std::string(100'000, '[')); }, is_rejected_with("levels deep"));
}

TEST(LenientJson, DamagedTextIsReadOrRejectedByPosition) {
  constexpr std::string_view kLetters = "{}[]:,\"'\\/*#\n u0e-\xff";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  int rejected = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string text(kStrict.substr(0, round % 4 == 0 ? 1 + random() % kStrict.size() : kStrict.size()));
    text[random() % text.size()] = kLetters[random() % kLetters.size()];
    try {
      EXPECT_TRUE(parse(text).is_object()) << text;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), ::testing::StartsWith("ds.json line "));
      ++rejected;
    }
  }
  EXPECT_GT(rejected, 0);
}

}  // namespace
}  // namespace shoal::config
