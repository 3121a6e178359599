#include <cmath>
#include <future>
#include <iomanip>

#include "shoal/io/grammar/chat.h"
#include "shoal/io/grammar/matcher.h"
#include "support/scratch.h"

// These say which texts a format allows. tests/python/inference/test_structured_output.py checks with
// `jsonschema` that whatever a model writes is valid.
namespace shoal::grammar {
namespace {

using shoal::testing::is_rejected_with;
using shoal::testing::ScratchFolder;
using Texts = std::vector<std::string>;

// Ids below 256 are bytes.
constexpr int32_t kEnd = 256, kThinkEnd = 257, kThink = 258, kPadding = 270, kLogits = 275;

text::Tokenizer make_tokenizer() {
  Json file = parse_json(R"({
    "added_tokens": [{"id": 256, "content": "<|eos|>", "special": true},
                     {"id": 257, "content": "</think>", "special": true},
                     {"id": 258, "content": "<think>", "special": false},
                     {"id": 259, "content": "<|channel|>", "special": true},
                     {"id": 260, "content": "<|message|>", "special": true},
                     {"id": 261, "content": "<|end|>", "special": true},
                     {"id": 262, "content": "<|start|>", "special": true}],
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    "model": {"type": "BPE", "byte_fallback": true, "vocab": {}, "merges": []}})",
                         "the tokenizer");
  for (int byte = 0; byte < 256; ++byte) {
    file["model"]["vocab"]
        [concat("<0x", std::hex, std::uppercase, std::setw(2), std::setfill('0'), byte, ">")] = byte;
  }
  const ScratchFolder folder;
  folder.write("tokenizer.json", file.dump());
  return text::Tokenizer(folder.path());
}

const text::Tokenizer& tokenizer() {
  static const text::Tokenizer made = make_tokenizer();
  return made;
}

GrammarPtr compiled(const Format& format) {
  static const Compiler compiler(tokenizer(), kLogits);
  return compiler.compile(format);
}

Format schema(std::string_view text) { return json_schema(parse_json(text, "the test"), "the schema"); }

bool is_allowed(const Matcher& matcher, int32_t token) {
  return (matcher.allowed()[token / 32] >> token % 32 & 1) != 0;
}

bool feed(Matcher& matcher, std::string_view text) {
  for (const int32_t token : tokenizer().encode(text, /*add_special_tokens=*/false)) {
    if (!is_allowed(matcher, token)) return false;
    matcher.accept(token);
  }
  return true;
}

bool matches(const GrammarPtr& grammar, std::string_view text) {
  Matcher matcher(*grammar, {kEnd});
  return feed(matcher, text) && is_allowed(matcher, kEnd);
}

void expect_texts(const Format& format, const Texts& allowed, const Texts& ruled_out) {
  const GrammarPtr grammar = compiled(format);
  for (const std::string& text : allowed) EXPECT_TRUE(matches(grammar, text)) << text;
  for (const std::string& text : ruled_out) EXPECT_FALSE(matches(grammar, text)) << text;
}

std::string times(std::string_view part, int count) {
  std::string text;
  for (int index = 0; index < count; ++index) text += part;
  return text;
}

TEST(Schema, AllowsExactlyTheNumbersWithinBounds) {
  const std::pair<double, double> bounds[] = {{-12.5, 103.25}, {0, 9}, {0.05, 0.5}, {-110, -9.75}, {10, 10}};
  for (const auto& [low, high] : bounds) {
    const GrammarPtr closed =
        compiled(json_schema({{"type", "number"}, {"minimum", low}, {"maximum", high}}, "a"));
    const GrammarPtr open = compiled(json_schema(
        {{"type", "integer"}, {"exclusiveMinimum", low - 1}, {"exclusiveMaximum", high + 1}}, "b"));
    for (int twentieths = -2300; twentieths <= 2300; twentieths += std::abs(twentieths) < 260 ? 1 : 5) {
      const double value = twentieths / 20.0;
      EXPECT_EQ(matches(closed, concat(value)), value >= low && value <= high) << value << " from " << low;
      if (twentieths % 20 != 0) continue;
      EXPECT_EQ(matches(open, concat(value)), value > low - 1 && value < high + 1)
          << value << " from " << low;
    }
  }
  // The second text is above 1, but no longer once it is a double.
  expect_texts(schema(R"({"type": "number", "exclusiveMinimum": 1})"), {"1.001", "2", "123456.0"},
               {"1", "1.00000000000000001", "1.0", "01.5", "-3"});
  expect_texts(schema(R"({"type": "integer", "maximum": 9007199254740993})"), {"9007199254740993", "-5", "0"},
               {"9007199254740994", "-0", "1.5"});
  expect_texts(schema(R"({"type": "integer", "multipleOf": 7, "minimum": 0})"), {"0", "7", "1001"},
               {"-7", "1000", "07"});
}

TEST(Schema, WritesOnlyWellFormedStrings) {
  expect_texts(schema(R"({"type": "string"})"), {R"("")", R"("é\n\"\u00e9\ud83d\ude00")"},
               {"\"\t\"", R"("\ud83d")", R"("\x")", R"("<|eos|>")", R"("</think>")", R"( "a")"});
  expect_texts(schema(R"({"type": "string", "minLength": 2, "maxLength": 3})"), {R"("é日")", R"("abc")"},
               {R"("é")", R"("abcd")", "\"a\tb\""});
  expect_texts(schema(R"({"type": "string", "minLength": 2})"), {R"("ab")", R"("ab\ncd")"}, {R"("a")"});
  expect_texts(schema(R"({"pattern": "^a\"\\\\.\\d+$"})"), {R"("a\"\\é12")"},
               {R"("a"\é12")", R"("a\"\\"1")"});
  expect_texts(schema(R"({"pattern": "^https://"})"), {R"("https://a b")"}, {R"("xhttps://")"});
  expect_texts(schema(R"({"pattern": "^[a-z]+\\d$", "minLength": 3, "maxLength": 4})"),
               {R"("ab1")", R"("abc1")"}, {R"("a1")", R"("abcd1")"});
  expect_texts(schema(R"({"type": "string", "format": "date"})"), {R"("2024-02-29")", R"("2000-02-29")"},
               {R"("2023-02-29")", R"("1900-02-29")", R"("2023-04-31")"});

  Matcher matcher(*compiled(schema(R"({"type": "string"})")), {kEnd});
  ASSERT_TRUE(feed(matcher, "\""));
  EXPECT_FALSE(is_allowed(matcher, kPadding));
  matcher.accept(0xED);
  EXPECT_TRUE(is_allowed(matcher, 0x9F));
  EXPECT_FALSE(is_allowed(matcher, 0xA0));  // It would begin a surrogate.
  Matcher any(*compiled(regex(".", "the regex")), {kEnd});
  EXPECT_FALSE(is_allowed(any, 0xC0));
  any.accept(0xE0);
  EXPECT_FALSE(is_allowed(any, 0x80));  // These two would begin an overlong form.
}

TEST(Schema, KeepsTheOrderOfPropertiesAndBoundsWhiteSpace) {
  expect_texts(
      schema(R"({"properties": {"a": {}, "b": {"type": "null"}, "c": {}, "d": false}, "required": ["b"]})"),
      {R"({"b":null})", R"({"a": [{"x": 1}], "b": null, "c": ""})", "{\n  \"b\": null\n}"},
      {R"({})", R"({"b":null,"a":1})", R"({"b":null,"d":1})", R"({"b":null,})", R"({"b":  null})",
       "{\n\n\"b\":null}", "{\n" + times(" ", 41) + "\"b\":null}"});
}

TEST(Schema, CountsItemsBeyondWhatXGrammarUnrolls) {
  const auto list = [](int count) { return "[" + times(R"("",)", count - 1) + R"(""])"; };
  expect_texts(schema(R"({"items": {"type": "string"}, "minItems": 131, "maxItems": 140})"),
               {list(131), list(140)}, {list(130), list(141)});
  expect_texts(regex("(a|b+c?){130,132}-", "the regex"), {times("a", 130) + "-", times("bc", 132) + "-"},
               {times("a", 129) + "-", times("a", 133) + "-", times("bc", 133) + "-"});
}

TEST(Schema, AppliesKeywordsBesideReferencesAndChoices) {
  expect_texts(schema(R"({"$defs": {"a b": {"type": "integer", "minimum": 3}}, "$ref": "#/$defs/a%20b",
                          "anyOf": [{"maximum": 4}, {"enum": [1, 9, "x"]}, {"type": "null"}]})"),
               {"3", "4", "9"}, {"1", "5", R"("x")", "null"});
  expect_texts(schema(R"({"allOf": [{"properties": {"a": {}}, "additionalProperties": false},
                                    {"properties": {"b": {}}, "required": ["a"]}]})"),
               {R"({"a":1})"}, {R"({"a":1,"b":1})"});
  const auto tool = std::make_shared<const Json>(parse_json(
      R"({"properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"const": 1}}})", "the tool"));
  expect_texts(json_schema(tool, "the tool", "/properties/a"), {"1"}, {"2", "{}"});
}

TEST(Schema, TakesWhatZodAndPydanticWrite) {
  expect_texts(schema(R"({"anyOf": [{"anyOf": [{"not": {}}, {"type": "boolean"}]}, {"type": "null"}]})"),
               {"true", "null"}, {"1", "{}"});
  expect_texts(schema(R"({"type": "integer", "minimum": 0, "exclusiveMinimum": true,
                          "maximum": 2, "exclusiveMaximum": false})"),
               {"1", "2"}, {"0", "3"});
  expect_texts(schema(R"({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "null"},
                          "required": ["a", "b"], "properties": {"c": {}}})"),
               {R"({"a":null,"b":null})"}, {R"({"c":1,"a":null,"b":null})", R"({"a":null})"});
  expect_texts(schema(R"({"pattern": "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"})"), {R"("-1.50")"},
               {R"("-.")", R"("")"});
  const std::string email =
      R"(^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$)";
  const Texts good = {R"("a.b@mail.x-y.org")", R"("a@b.no")"}, bad = {R"(".a@b.no")", R"("a..b@c.no")"};
  expect_texts(json_schema({{"pattern", email}}, "zod"), good, bad);
  expect_texts(schema(R"({"type": "string", "format": "email", "maxLength": 40})"), good,
               {bad[0], bad[1], '"' + times("a", 36) + R"(@b.no")"});
}

TEST(Schema, RefusesWhatItCannotEnforceByPlace) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"properties": {"a/b": {"not": {"const": 1}}}})",
       R"(the schema: at "#/properties/a~1b/not", this keyword)"},
      {R"({"items": {}, "uniqueItems": true})", "#/uniqueItems"},
      {R"({"if": {}, "then": {}})", "#/if"},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "#/oneOf"},
      {R"({"oneOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]})", "#/oneOf"},
      {R"({"type": "number", "multipleOf": 0.5})", "#/multipleOf"},
      {R"({"type": "integer", "multipleOf": 3, "minimum": 50})", "#/multipleOf"},
      {R"({"pattern": "(?=a)a"})", "lookaround"},
      {R"({"pattern": "a$b"})", "#/pattern"},
      {R"({"pattern": "^(ab)+$", "maxLength": 5})", "maxLength"},
      {R"({"enum": ["a"], "pattern": "b"})", "#/pattern"},
      {R"({"type": "object", "minProperties": 2})", "minProperties"},
      {R"({"required": ["a"], "propertyNames": {"pattern": "b"}})", "#/propertyNames"},
      {R"({"$ref": "other.json"})", "#/$ref"},
      {R"({"$ref": "#/$defs/missing"})", "nothing at"},
      {R"({"$ref": "#"})", "circle"},
      {R"({"type": "text"})", "#/type"},
      {R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})", "no value"},
      {R"({"type": "string", "maxLength": "3"})", "#/maxLength"},
      {R"([])", "must be an object"}};
  for (const auto& [text, message] : cases) {
    const Format format = schema(text);
    EXPECT_THAT([&] { compiled(format); }, is_rejected_with(message)) << text;
  }
}

TEST(Formats, MatchRegularExpressionsChoicesAndGbnf) {
  expect_texts(regex(R"(^(?:[^\W\d]{2}|\x41+\.?)\s\S?|$)", "the regex"), {"a_ é", "AAA.\n", ""},
               {"aé ", "a1 ", "a_ \xC2\xA0"});
  expect_texts(regex("(ab?){2,}", "the regex"), {"aa", "ababa"}, {"ab", "aabb"});
  expect_texts(choices({"yes", "", "\"no\"\n", "<|eos|>"}, "the choice"), {"yes", "", "\"no\"\n"},
               {"ye", "no"});
  expect_texts(sequence({ebnf("root ::= item (\",\" item){0,2} # A [list\nitem ::= [a-z\\]\"]+ | true\n"
                              "true ::= \"1 root\"",
                              "the grammar"),
                         ebnf(R"(root ::= "!")", "another")}),
               {"a]\",1 root!"}, {"a,a,a,a!", "a"});

  const std::pair<const char*, const char*> malformed[] = {
      {"root ::= a", R"(the grammar: EBNF parser error at line 1: Rule "a" is not defined)"},
      {"root ::= [a]{4294967297}", "a count must be below"},
      {"root ::= root", "no text matches"},
      {R"(root ::= Regex("a"))", R"("Regex" is not defined)"},
      {"root[max_tokens=1] ::= [a]", "the grammar: "},
      {R"(root ::= "a" (= "b"))", "the grammar: "}};
  for (const auto& [text, message] : malformed) {
    const Format format = ebnf(text, "the grammar");
    EXPECT_THAT([&] { compiled(format); }, is_rejected_with(message)) << text;
  }
}

TEST(Formats, StartAfterReasoning) {
  const ScratchFolder folder;
  const auto reply_to = [&](std::string_view source, std::string_view prompt) {
    const auto chat_template = text::ChatTemplate::from_file(folder.write("template", source), folder.path());
    return whole_reply(json_object(), &chat_template, prompt);
  };
  expect_texts(reply_to("<think></think>", "assistant:"), {"{}", "<think>Hm, {.</think>\n\n{}"},
               {"Hm.</think>{}", "<think>{}", "<think></think>Hm.</think>{}", "<think><|end|></think>{}"});
  expect_texts(reply_to("<think></think>", "<think>\n"), {"Hm.</think>{}"}, {"{}"});
  expect_texts(reply_to("<think></think>", "<think></think>\n"), {"{}"}, {"<think></think>{}"});
  expect_texts(reply_to("plain", "assistant:"), {"{}"}, {"<think></think>{}"});
  expect_texts(reply_to("<|channel|>", "<|start|>assistant"),
               {"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}"},
               {"{}", "<|channel|>analysis<|message|>{}"});

  // An added token that is not special is ordinary text, and a control token is not.
  Matcher matcher(*compiled(regex(".*", "the regex")), {kEnd});
  EXPECT_TRUE(is_allowed(matcher, kThink));
  EXPECT_FALSE(is_allowed(matcher, kThinkEnd));
}

TEST(Matcher, KnowsWhereTheTextCouldHaveEnded) {
  Matcher matcher(*compiled(regex("a(<think>)?b?<think>x", "the regex")), {kEnd});
  Matcher number(*compiled(schema(R"({"type": "number"})")), {kEnd});
  ASSERT_TRUE(feed(matcher, "a<think>") && feed(number, "1.5"));
  EXPECT_FALSE(matcher.is_complete_before("k>", tokenizer()));
  EXPECT_TRUE(feed(matcher, "x") && matcher.is_complete());
  EXPECT_FALSE(number.is_complete_before("5", tokenizer()));
  EXPECT_TRUE(number.is_complete_before(".5", tokenizer()));
}

TEST(Matcher, GivesUpOnAVeryAmbiguousGrammar) {
  std::string rules = "root ::= [a]";
  for (int index = 0; index < 200; ++index) rules += concat(" | twice", index);
  for (int index = 0; index < 200; ++index) rules += concat("\ntwice", index, " ::= root root");
  Matcher matcher(*compiled(ebnf(rules, "the grammar")), {kEnd});
  ASSERT_TRUE(is_allowed(matcher, 'a'));
  EXPECT_FALSE(feed(matcher, times("a", 10'000)));
  EXPECT_FALSE(matcher.allows_any() || matcher.is_complete());
}

TEST(Matcher, GivesUpBeforeItsStatesFillTheMemory) {
  std::string rules = "root ::= item*\nitem ::= [<>a-k] | [nt]", others;
  for (int index = 0; index < 100; ++index) {
    rules += concat(" | nest", index);
    others += concat("\nnest", index, R"( ::= "(" nest)", index, R"x( ")" | "x")x");
  }
  // Each byte leaves a few hundred states behind, and the token <think> has seven.
  Matcher wide(*compiled(ebnf(rules + others, "the grammar")), {kEnd});
  Matcher narrow(*compiled(json_object()), {kEnd});
  EXPECT_TRUE(feed(wide, times("<think>", 10)));
  EXPECT_TRUE(feed(narrow, R"({"a": [)" + times(R"({"b": 1},)", 100)));
  EXPECT_FALSE(feed(wide, times("<think>", 1500)));
  EXPECT_FALSE(wide.allows_any() || wide.is_complete());
}

TEST(Compiler, SharesNoGrammarBetweenSalts) {
  const Compiler compiler(tokenizer(), kLogits);
  const GrammarPtr first = compiler.compile(literal("a"), {}, "one");
  EXPECT_NE(first, compiler.compile(literal("a"), {}, "another"));
  EXPECT_EQ(first, compiler.compile(literal("a"), {}, "one"));
}

TEST(Compiler, SharesOneGrammarAmongThreads) {
  const auto compile = [] { return compiled(regex("shared+", "the regex")); };
  std::future<GrammarPtr> other = std::async(std::launch::async, compile);
  const GrammarPtr own = compile();
  EXPECT_EQ(own, other.get());
  for (int index = 0; index < 128; ++index) compiled(literal(std::to_string(index)));
  EXPECT_NE(own, compile());
}

TEST(Compiler, RefusesWhatIsTooLargeOrTooComplex) {
  const auto refuses = [](const Format& format, const char* message) {
    EXPECT_THAT([&] { compiled(format); }, is_rejected_with(message));
  };
  refuses(regex(times("a", 300'000), "the regex"), "the regex: it has 293");
  refuses(regex(times("(", 100'000), "the regex"), "nested");
  refuses(ebnf("root ::= " + times("(", 100'000), "the grammar"), "the grammar: ");

  refuses(ebnf("root ::= " + times("[a]?", 20'000), "the grammar"), "the grammar: it is too complex");

  Json chain, choices_to_multiply = Json::array();
  for (int index = 0; index < 1000; ++index) {
    chain["$defs"][std::to_string(index)]["items"]["$ref"] = concat("#/$defs/", (index + 1) % 1000);
    if (index < 40) choices_to_multiply.push_back({{"anyOf", {{{"minimum", index}}, {{"minimum", -index}}}}});
  }
  chain["$ref"] = "#/$defs/0";
  refuses(json_schema(chain, "the chain"), "the chain: it is too complex");
  refuses(json_schema({{"allOf", choices_to_multiply}}, "the product"), "too complex");
  EXPECT_THAT([] { Compiler(std::nullopt, 10).compile(json_object()); },
              is_rejected_with("needs a tokenizer"));
}

TEST(Compiler, CanBeInterrupted) {
  const Compiler compiler(tokenizer(), kLogits);
  const Format format = regex(".{1,30}", "the regex");
  EXPECT_THAT([&] { compiler.compile(format, [] { fail("interrupted"); }); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("interrupted")));
  EXPECT_TRUE(matches(compiler.compile(format), "axbx"));
}

}  // namespace
}  // namespace shoal::grammar
