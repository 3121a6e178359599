#include "shoal/io/text/chat/message_parser.h"

#include <gtest/gtest.h>

#include <random>

#include "shoal/core/error.h"

namespace shoal::text {
namespace {

// A model's formats, each chosen by the markers that its template would print.
struct Formats {
  std::string_view calls = "", reply = "";
  Guarantees guarantees = {};
};

constexpr Formats kNoTools{}, kHermes{"<tool_call>"}, kLlama{R"("called_7", "parameters")"};
constexpr Formats kXml{"<tool_call><function="}, kGlm{"<tool_call><arg_key>"},
    kGlm0414{"<|assistant|>called_7"};
constexpr Formats kGemma{"<|tool_call>", "<|channel>thought"}, kFunctionGemma{"<start_function_call>"};
constexpr Formats kHarmony{"to=functions.<|call|>", "<|channel|>"};
constexpr Formats kDeepSeek{"<｜tool▁calls▁begin｜>function<｜tool▁sep｜>called_7"};
constexpr Formats kDeepSeek31{"<｜tool▁calls▁begin｜>called_7<｜tool▁sep｜>"};
constexpr Formats kMistral{"[TOOL_CALLS][ARGS]", "[THINK]"}, kMistralList{"[TOOL_CALLS]"};
constexpr Formats kOlmo{"<function_calls>called_7("}, kCohere{"<|START_ACTION|>", "<|START_RESPONSE|>"};

MessageParser parser_for(Formats formats, std::string_view prompt) {
  static const Json tools = Json::parse(R"([{"function": {"name": "f", "parameters": {
      "$defs": {"Text": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Loop"}]}},
      "properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "maybe": {"type": ["string", "null"]},
                     "either": {"anyOf": [{"type": "string"}, {"type": "integer"}]}, "choice": {"enum": ["1", "2"]},
                     "named": {"$ref": "#/$defs/Text"}, "loop": {"$ref": "#/$defs/Loop"},
                     "list": {"type": "array"}, "python": {"type": "str, optional"}}}}}])");
  return {prompt, find_reply_format(formats.reply), find_tool_call_format(formats.calls), tools,
          formats.guarantees};
}

// As in "reasoning|content|id name(arguments)...", for the text cut into pieces of at most `longest` bytes.
// A call that is not complete lacks its last bracket.
std::string parse(std::string_view text, Formats formats, std::string_view prompt, Ending ending,
                  size_t longest) {
  MessageParser parser = parser_for(formats, prompt);
  std::mt19937 random(longest);
  std::string reasoning, content, calls;
  for (bool is_last = false; !is_last;) {
    const std::string_view chunk = text.substr(0, random() % (longest + 1));
    text.remove_prefix(chunk.size());
    is_last = text.empty() && random() % 2 == 0;
    const MessageParts parts = parser.push(chunk, is_last ? ending : Ending::NotYet);
    reasoning += parts.reasoning;
    content += parts.content;
    for (const ToolCall& call : parts.calls) {
      calls += concat(call.id, call.id.empty() ? "" : " ", call.name, call.name.empty() ? "" : "(",
                      call.arguments, call.is_complete ? ")" : "");
    }
  }
  return reasoning + "|" + content + "|" + calls;
}

void expect_parts(std::string_view text, Formats formats, std::string_view expected,
                  std::string_view prompt = "assistant\n", Ending ending = Ending::Stop) {
  for (const size_t longest : {1, 2, 3, 5, 8, 13, 1 << 20}) {
    EXPECT_EQ(parse(text, formats, prompt, ending, longest), expected)
        << text << ", in pieces of " << longest;
  }
}

void expect_all_content(const std::string& text, Formats formats, Ending ending = Ending::Stop) {
  expect_parts(text, formats, "|" + text + "|", "", ending);
}

constexpr Formats kAllFormats[] = {kNoTools, kHermes,        kLlama,   kXml,      kGlm,
                                   kGemma,   kFunctionGemma, kHarmony, kDeepSeek, kDeepSeek31,
                                   kMistral, kMistralList,   kOlmo,    kCohere,   kGlm0414};

TEST(MessageParser, LeavesOtherTextAsItIs) {
  for (const Formats form : kAllFormats) {
    for (const char* text :
         {"", " \n", " a < b \n", "<thin", "x <think>y</think>", "a <tool_cal", "<|python"}) {
      expect_all_content(text, form);
    }
  }
  expect_all_content(R"(<tool_call>{"name": "f"}</tool_call>)", kNoTools);
}

TEST(MessageParser, SeparatesReasoning) {
  expect_parts("\n<think>\n a </thin b\n</think>\n\nc </think> ", kNoTools, "a </thin b|c </think> |");
  expect_parts("<think>\n\n</think>\n\nc", kNoTools, "|c|");
  expect_parts("<think>cut short </th", kNoTools, "cut short </th||");
  expect_parts("a\n</think>b", kNoTools, "a|b|", "assistant\n<think>\n");
  expect_parts("<think>\na</think>b", kNoTools, "a|b|", "assistant\n<think>\n");
  expect_parts("a</think>b", kNoTools, "|a</think>b|", "assistant\n<think>\n\n</think>\n\n");
}

TEST(MessageParser, FindsMarkersThatAreHiddenTokens) {
  MessageParser parser = parser_for(kHermes, "");
  std::string reasoning, content, arguments;
  // Every other piece is a special token.
  const std::vector<std::string> pieces = {"<think>",     "a",
                                           "<pad>",       "",
                                           "</think>",    "b",
                                           "<pad>",       "c",
                                           "<tool_call>", R"({"name": "f", "arguments": {"s": ")",
                                           "<pad>",       R"("}})",
                                           "</tool_call>"};
  for (size_t at = 0; at < pieces.size(); ++at) {
    const MessageParts parts =
        parser.push(pieces[at], at + 1 == pieces.size() ? Ending::Stop : Ending::NotYet,
                    std::vector(pieces[at].size(), at % 2 == 0));
    reasoning += parts.reasoning;
    content += parts.content;
    for (const ToolCall& call : parts.calls) arguments += call.arguments;
  }
  EXPECT_EQ(reasoning + "|" + content + "|" + arguments, R"(a|bc|{"s": "<pad>"})");
}

TEST(MessageParser, ReadsQwensCalls) {
  const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": [1]}}\n</tool_call>";
  expect_parts("Sure.\n" + call + "\n" + call + "\n", kHermes, R"(|Sure.|f({"x": [1]})f({"x": [1]}))");
  expect_parts("<think>" + call + "</think>" + call, kHermes, call + R"(||f({"x": [1]}))");
  expect_parts(R"(<tool_call>{"name": "g"})", kHermes, "||g({})");
  expect_parts(R"(<tool_call>{"name": "g", "arguments": {"s": "\"</tool_call>"}}</tool_call> b)", kHermes,
               R"(|b|g({"s": "\"</tool_call>"}))");
  expect_parts(R"(<tool_call>{"arguments": {"n": 1}, "name": "g"}</tool_call>)", kHermes, R"(||g({"n": 1}))");
  expect_parts("<tool_call>{\"name\": \"g\", \"arguments\": {\"s\": \"\n\\d\"}</tool_call>", kHermes,
               R"(||g({"s": "\n\\d"}))");
  for (const char* broken :
       {"", "[1]", R"({"name": 1})", R"({"name": "f", "arguments": 3})", R"({"name": "f)"}) {
    expect_all_content(std::string("a <tool_call>") + broken + "</tool_call> b", kHermes);
  }
}

TEST(MessageParser, ReadsLlamasCalls) {
  const std::string call = R"({"name": "f", "parameters": {"x": ";"}})";
  expect_parts(" " + call + "\n", kLlama, R"(||f({"x": ";"}))");
  expect_parts("<|python_tag|>" + call + "; " + call, kLlama, R"(||f({"x": ";"})f({"x": ";"}))");
  expect_parts("<think>a</think>\n" + call, kLlama, R"(a||f({"x": ";"}))");
  expect_parts(call + "; no", kLlama, R"(|; no|f({"x": ";"}))");
  for (const std::string& text : {"Use " + call, call.substr(0, 28), std::string(R"({"name": "Bo"})")}) {
    expect_all_content(text, kLlama);
  }
}

std::string xml_call(std::string_view key, std::string_view value) {
  return concat("<tool_call>\n<function=f>\n<parameter=", key, ">\n", value,
                "\n</parameter>\n</function>\n</tool_call>");
}

TEST(MessageParser, ReadsQwensXml) {
  expect_parts(
      "a\n</think>\n\nb\n\n" + xml_call("n", "1") + "\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
      kXml, R"(a|b|f({"n":1})g({}))", "<think>\n");
  expect_parts(xml_call("s", "\n  a\n"), kXml, R"(||f({"s":"\n  a\n"}))");
  expect_parts(xml_call("s", "</parameter> \"</tool_call>"), kXml,
               R"(||f({"s":"</parameter> \"</tool_call>"}))");
  expect_parts("<tool_call><function=f><parameter=s>a</parameter><parameter=n>2</parameter></function>", kXml,
               R"(||f({"s":"a","n":2}))");
  expect_parts("<tool_call>?</tool_call>" + xml_call("s", ""), kXml,
               R"(|<tool_call>?</tool_call>|f({"s":""}))");
  expect_parts("<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n", kXml, R"(||f({"s":"a"}))");
}

TEST(MessageParser, KeepsCallsThatAValueQuotes) {
  const auto call_with = [](const std::string& value) { return concat("||f(", Json{{"s", value}}, ")"); };
  const std::string quoted = xml_call("n", "1") + xml_call("n", "2");
  expect_parts(xml_call("s", quoted), kXml, call_with(quoted));
  expect_parts("<tool_call><function=f><parameter=s>" + quoted, kXml,
               R"(||f({"s":"<tool_call>\n<function=f>)", "", Ending::Cut);
  expect_parts(xml_call("s", "Write <parameter=s>."), kXml, call_with("Write <parameter=s>."));

  const auto glm_call = [](const std::string& value) {
    return "<tool_call>f<arg_key>s</arg_key><arg_value>" + value + "</arg_value></tool_call>";
  };
  const std::string two = glm_call("a") + glm_call("b");
  expect_parts(glm_call(two), kGlm, call_with(two));
}

TEST(MessageParser, EndsAValueThatQwenLeavesOpen) {
  expect_parts(xml_call("s", "a\n<parameter=n>\n2"), kXml, R"(||f({"s":"a","n":2}))");
  expect_parts("<tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>" + xml_call("n", "2"),
               kXml, R"(||f({"s":"a"})f({"n":2}))");
  expect_parts("<tool_call>\n<function=f>\n<parameter=s>\na", kXml, R"(||f({"s":"a)");
}

TEST(MessageParser, FindsACallInReasoningThatIsNeverClosed) {
  const std::string call = xml_call("n", "1");
  expect_parts("a\n" + call + call, kXml, R"(a||f({"n":1})f({"n":1}))", "<think>");
  expect_parts("a\n" + call + " b", kXml, "a\n" + call + " b||", "<think>", Ending::Cut);
  expect_parts("a <tool_call> b", kXml, "a <tool_call> b||", "<think>");
  expect_parts("<|channel>thought\na<|tool_call>call:f{}<tool_call|>", kGemma, "a||f({})");
}

// Each would take minutes if the parser went over all the text that it holds at every token.
TEST(MessageParser, KeepsUpWithAModelThatRepeatsItself) {
  const std::array<const char*, 2> cases[] = {{"a", "\n\n\n\n"},
                                              {"<think><tool_call><function=f><parameter=s>", "</tool_call>"},
                                              {"<tool_call><function=f><parameter=s>", "</tool_call>"}};
  for (const auto& [start, token] : cases) {
    MessageParser parser = parser_for(kXml, "");
    std::string repeated, returned;
    const auto push = [&](std::string_view chunk, Ending ending) {
      const MessageParts parts = parser.push(chunk, ending);
      returned += parts.reasoning + parts.content + (parts.calls.empty() ? "" : parts.calls[0].arguments);
    };
    push(start, Ending::NotYet);
    for (int count = 0; count < 50'000; ++count, repeated += token) push(token, Ending::NotYet);
    push("", Ending::Stop);
    EXPECT_TRUE(returned.ends_with(repeated)) << start;
  }
}

TEST(MessageParser, TypesBareValuesByTheSchema) {
  const std::array<const char*, 3> cases[] = {{"s", "75001", R"("75001")"},
                                              {"s", "null", R"("null")"},
                                              {"s", R"("a")", R"("\"a\"")"},
                                              {"s", "[1]", R"("[1]")"},
                                              {"n", "75001", "75001"},
                                              {"n", "many", R"("many")"},
                                              {"n", "100000000000000000001", "100000000000000000001"},
                                              {"maybe", "None", "null"},
                                              {"maybe", "1", R"("1")"},
                                              {"either", "1", "1"},
                                              {"either", "true", R"("true")"},
                                              {"choice", "1", R"("1")"},
                                              {"named", "1", R"("1")"},
                                              {"loop", "1", "1"},
                                              {"python", "1", R"("1")"},
                                              {"list", "['a', {'b': None}]", R"(["a",{"b":null}])"},
                                              {"list", "[a]", R"("[a]")"},
                                              {"list", "['a'] b", R"("['a'] b")"},
                                              {"unknown", "True", "true"},
                                              {"unknown", R"({"a": [1]})", R"({"a":[1]})"}};
  for (const auto& [key, text, json] : cases) {
    expect_parts(xml_call(key, text), kXml, concat("||f({\"", key, "\":", json, "})"));
  }
}

TEST(MessageParser, ReadsGlmsCalls) {
  const std::string pairs =
      "<arg_key>s</arg_key>\n<arg_value> 1\n</arg_value>\n<arg_key>n</arg_key><arg_value>1</arg_value>";
  expect_parts("\n<think>a</think>\nb\n<tool_call>f\n" + pairs + "\n</tool_call><tool_call>g</tool_call>",
               kGlm, R"(a|b|f({"s":" 1\n","n":1})g({}))");
  expect_parts("<tool_call>f" + pairs, kGlm, R"(||f({"s":" 1\n","n":1}))");
  expect_parts("<tool_call>f" + pairs, kGlm, R"(||f({"s":" 1\n","n":)", "", Ending::Cut);
  expect_all_content("<tool_call>f", kGlm, Ending::Cut);
  expect_all_content("<tool_call>not a call</tool_call>", kGlm);
}

TEST(MessageParser, ReadsCallsThatStartWithTheToolsName) {
  expect_parts("f\n{\"n\": 1}<|assistant|>g\n{}", kGlm0414, R"(||f({"n": 1})g({}))");
  expect_parts("\nb<|assistant|>f\n{}", kGlm0414, "|\nb|f({})");
  expect_parts("a</think>\nf\n{}", kGlm0414, "a||f({})", "<think>");
  for (const char* text : {"f", "f is a tool", "f\n{", "g\n{}"}) expect_all_content(text, kGlm0414);
}

TEST(MessageParser, ReadsGemmasCalls) {
  expect_parts("a<|channel>thought\nb<channel|>c", kGemma, "b|ac|");
  expect_parts("<|tool_call>call:f{s:New York,n:1}<tool_call|>", kGemma, R"(||f({"s":"New York","n":1}))");
  expect_parts(R"(<|tool_call>call:f{s:a<|"|>}<tool_call|>)", kGemma, R"(|a<|"|>}<tool_call|>|f({"s":)");
  expect_parts(
      "<|channel>thought\na\n<channel|><|tool_call>call:my:f{a b:[1.5,true,null,{c:-2}],"
      R"(s:<|"|>"}, \n<tool_call|><|"|>}<tool_call|><|tool_call>call:g{}<tool_call|>)",
      kGemma, R"(a||my:f({"a b":[1.5,true,null,{"c":-2}],"s":"\"}, \\n<tool_call|>"})g({}))");
  expect_parts("a<channel|>b", kGemma, "a|b|", "<tool_response|><|channel>thought\n");
  expect_parts("b", kGemma, "|b|", "<|channel>thought\n<channel|>");
  expect_parts("<start_function_call>call:f{s:<escape>1<escape>}<end_function_call>", kFunctionGemma,
               R"(||f({"s":"1"}))");
  expect_parts("<|tool_call>call:f{s:" + std::string(5000, '['), kGemma,
               "|" + std::string(5000 - 127, '[') + R"(|f({"s":)" + std::string(127, '['));
}

TEST(MessageParser, ReadsHarmonysChannels) {
  const std::string analysis = "<|channel|>analysis<|message|>a<|end|><|start|>assistant";
  expect_parts(analysis + "<|channel|>final<|message|>b", kHarmony, "a|b|");
  expect_parts(analysis + analysis + "<|channel|>final <|constrain|>json<|message|>{}", kHarmony, "a\na|{}|");
  for (const char* header :
       {"<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f"}) {
    const std::string call = concat(header, R"(<|message|>{"s": "<|end|>"})");
    expect_parts(call + "<|call|>", kHarmony, R"(||f({"s": "<|end|>"}))");
    expect_parts(concat(analysis, "<|channel|>commentary<|message|>b<|end|><|start|>assistant", call),
                 kHarmony, R"(a|b|f({"s": "<|end|>"}))");
  }
  expect_parts("<|channel|>commentary to=functions.f<|message|>{oops}<|call|>", kHarmony, "|{oops}|");
  expect_parts("<|channel|>commentary to=functions.f<|message|>{}", {.reply = kHarmony.reply}, "|{}|");
  expect_parts("<|channel|>analysis to=python code<|message|>1 + 1", kHarmony, "1 + 1||");
  expect_parts(analysis + "<|channel|>fin", kHarmony, "a||", "", Ending::Cut);
  expect_all_content("<|channel|>final, with no body", kHarmony);
}

TEST(MessageParser, ReadsDeepSeeksCalls) {
  const auto block = [](std::string_view call) {
    const std::string whole = concat("<｜tool▁call▁begin｜>", call, "<｜tool▁call▁end｜>");
    return concat("b<｜tool▁calls▁begin｜>", whole, "\n", whole, "<｜tool▁calls▁end｜>");
  };
  expect_parts(block("function<｜tool▁sep｜>f\n```json\n{\"s\": \"```\"}\n```"), kDeepSeek,
               R"(|b|f({"s": "```"})f({"s": "```"}))");
  expect_parts(block("f<｜tool▁sep｜>{}"), kDeepSeek31, "|b|f({})f({})", "</think>");
  expect_all_content(block("f<｜tool▁sep｜>[]"), kDeepSeek31);
}

TEST(MessageParser, ReadsMistralsCalls) {
  expect_parts(
      R"([THINK]a[/THINK]b[TOOL_CALLS]f[ARGS]{"s":"[TOOL_CALLS]"}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{})",
      kMistral, R"(a|b|f({"s":"[TOOL_CALLS]"})abcdefghi g({}))");
  expect_parts("[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{", kMistral, "|[TOOL_CALLS]g[ARGS]{|f({})", "",
               Ending::Cut);
  expect_parts(R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}, {"name": "g"}])",
               kMistralList, R"(||f({"n": 1})g({}))");
  expect_parts(R"([TOOL_CALLS]f[ARGS]{"n": 1[TOOL_CALLS]g[ARGS]{})", kMistral, R"(||f({"n": 1g({}))");
  expect_all_content(R"([TOOL_CALLS][{"name": "f")", kMistralList);
}

TEST(MessageParser, ReadsOlmosCalls) {
  expect_parts(
      R"x(b<function_calls>a.f(s="\u00e9)", t='it\'s "so"\n', n=[1, True, None], o={"a": {'b': false}}))x"
      "\ng()</function_calls>",
      kOlmo, R"x(|b|a.f({"s":"\u00e9)","t":"it's \"so\"\n","n":[1,true,null],"o":{"a":{"b":false}}})g({}))x");
  expect_all_content("<function_calls>f(1)</function_calls>", kOlmo);
  expect_parts("<function_calls>f(n=name)", kOlmo, R"x(|name)|f({"n":)x");
  expect_parts(R"x(<function_calls>f(s="\ud83d"))x", kOlmo, R"(||f({"s":"\ud83d"})");
}

TEST(MessageParser, ReadsCoheresReplies) {
  expect_parts(R"(<|START_THINKING|>a<|END_THINKING|><|START_ACTION|>[
      {"tool_call_id": "0", "tool_name": "f", "parameters": {"n": 1}}
    ]<|END_ACTION|>)",
               kCohere, R"(a||f({"n": 1}))");
  expect_parts("<|START_RESPONSE|>b<|END_RESPONSE|>", kCohere, "|b|");
  expect_parts("b<|END_RESPONSE|>", {.reply = kCohere.reply}, "|b|", "<|START_RESPONSE|>");
}

TEST(MessageParser, StreamsTextAsSoonAsItIsCertain) {
  for (const Formats formats : kAllFormats) {
    EXPECT_EQ(parser_for(formats, "").push("Hello", Ending::NotYet).content, "Hello");
  }
  EXPECT_EQ(parser_for(kHarmony, "").push("<|channel|>analysis<|message|>Hm <|e", Ending::NotYet).reasoning,
            "Hm");
  EXPECT_EQ(parser_for(kXml, "").push(xml_call("n", "1"), Ending::NotYet).calls.size(), 1);
}

TEST(MessageParser, StreamsArgumentsAsTheyAreWritten) {
  const std::pair<Formats, const char*> cases[] = {
      {kHermes, R"(<tool_call>{"name": "f", "arguments": {"s":"Once upon)"},
      {kLlama, R"({"name": "f", "parameters": {"s":"Once upon)"},
      {kXml, "<tool_call>\n<function=f>\n<parameter=s>\nOnce upon\n</param"},
      {kGlm, "<tool_call>f<arg_key>s</arg_key><arg_value>Once upon"},
      {kGlm0414, "f\n{\"s\":\"Once upon"},
      {kGemma, R"(<|tool_call>call:f{s:<|"|>Once upon<|)"},
      {kHarmony, R"(<|channel|>commentary to=functions.f<|message|>{"s":"Once upon)"},
      {kDeepSeek31, R"(<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"s":"Once upon)"},
      {kMistral, R"([TOOL_CALLS]f[ARGS]{"s":"Once upon\)"},
      {kOlmo, "<function_calls>f(s='Once upon"}};
  for (const auto& [formats, text] : cases) {
    const MessageParts parts = parser_for(formats, "").push(text, Ending::NotYet);
    ASSERT_EQ(parts.calls.size(), 1) << text;
    EXPECT_EQ(parts.calls[0].name + parts.calls[0].arguments, R"(f{"s":"Once upon)");
    expect_parts(text, formats, R"(||f({"s":"Once upon)", "", Ending::Cut);
  }
}

TEST(MessageParser, LeavesAnExactAnswerAsItIs) {
  const auto exact = [](Formats formats, bool has_no_reasoning = false) {
    formats.guarantees = {true, true, has_no_reasoning};
    return formats;
  };
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  expect_parts("<think>a</think>\nb " + call + " ", exact(kHermes), "a|b " + call + " |");
  expect_parts("<think>a</think>\n" + call, exact(kHermes), "a||f({})");
  expect_all_content(" <think>a", exact(kNoTools, true));
  expect_all_content(R"({"name": "Bo", "parameters": {}})", exact(kLlama));
  expect_parts(R"({"name": "f", "parameters": {}})", exact(kLlama), "||f({})");
  expect_all_content("a<|channel>thought", exact(kGemma));
  expect_parts("<|channel|>final<|message|>a<|end|>", exact(kHarmony), "|a<|end|>|");
  expect_parts("<|START_RESPONSE|>a <|END_RESPONSE|><|END_RESPONSE|>", exact(kCohere),
               "|a <|END_RESPONSE|>|");
}

TEST(MessageParser, GivesTheSameMessageHoweverAnyTextIsSplit) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (const Formats formats : kAllFormats) {
    const ReplyFormat& reply = find_reply_format(formats.reply);
    const ToolCallFormat* known = find_tool_call_format(formats.calls);
    const ToolCallFormat calls = known != nullptr ? *known : ToolCallFormat();
    const Channels channels = reply.channels.value_or(Channels());
    std::vector<std::string_view> pieces = {"f",
                                            " ",
                                            "\n",
                                            "\"",
                                            "{}",
                                            "()",
                                            "<",
                                            R"({"name":"f","tool_name":"f","parameters":{}})",
                                            R"({"name":"f","tool_name":"f","parameters":{"s":)",
                                            "f(s=",
                                            "{s:",
                                            calls.block.begin,
                                            calls.separator,
                                            calls.before_arguments,
                                            channels.start,
                                            channels.channel,
                                            channels.reasoning};
    for (const Markers& markers : {reply.reasoning, reply.answer, channels.body, calls.block, calls.list,
                                   calls.call, calls.key, calls.value}) {
      pieces.insert(pieces.end(), {markers.begin, markers.end});
    }
    std::erase(pieces, "");
    for (int trial = 0; trial < 60; ++trial) {
      std::string text = trial % 3 == 0 ? "" : concat(calls.block.begin, calls.list.begin, calls.call.begin);
      if (trial % 3 == 2)
        text += concat("f", calls.before_arguments, calls.key.begin, calls.key.begin.empty() ? "" : "s",
                       calls.key.end, calls.value.begin);
      for (size_t count = random() % 12; count > 0; --count) text += pieces[random() % pieces.size()];
      const Ending ending = trial % 2 == 0 ? Ending::Stop : Ending::Cut;
      expect_parts(text, formats, parse(text, formats, "", ending, 1 << 30), "", ending);
    }
  }
}

}  // namespace
}  // namespace shoal::text
