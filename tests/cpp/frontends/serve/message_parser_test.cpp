#include "shoal/frontends/serve/message_parser.h"

#include <gtest/gtest.h>

#include <random>

namespace shoal::serve {
namespace {

constexpr std::optional<ToolCallFormat> kNoTools;

// As in "reasoning|content|name(arguments)...", for the text cut into pieces of at most `longest` bytes.
std::string parse(std::string_view text, std::optional<ToolCallFormat> form, std::string_view prompt,
                  size_t longest) {
  MessageParser parser(prompt, form);
  std::mt19937 random(longest);
  std::string reasoning, content, calls;
  for (bool is_last = false; !is_last;) {
    const std::string_view chunk = text.substr(0, random() % (longest + 1));
    text.remove_prefix(chunk.size());
    is_last = text.empty() && random() % 2 == 0;
    const MessageParts parts = parser.push(chunk, is_last);
    reasoning += parts.reasoning;
    content += parts.content;
    for (const ToolCall& call : parts.calls) calls += call.name + "(" + call.arguments + ")";
  }
  return reasoning + "|" + content + "|" + calls;
}

void expect_parts(std::string_view text, std::optional<ToolCallFormat> form, std::string_view expected,
                  std::string_view prompt = "assistant\n") {
  for (const size_t longest : {1, 2, 3, 5, 8, 13, 1 << 20}) {
    EXPECT_EQ(parse(text, form, prompt, longest), expected) << text << ", in pieces of " << longest;
  }
}

void expect_all_content(const std::string& text, std::optional<ToolCallFormat> form) {
  expect_parts(text, form, "|" + text + "|");
}

TEST(MessageParser, LeavesOtherTextAsItIs) {
  for (const std::optional<ToolCallFormat> form :
       {kNoTools, {ToolCallFormat::Tagged}, {ToolCallFormat::Bare}}) {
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
  expect_parts("a</think>b", kNoTools, "|a</think>b|", "assistant\n<think>\n\n</think>\n\n");
}

TEST(MessageParser, FindsMarkersThatAreHiddenTokens) {
  MessageParser parser("", ToolCallFormat::Tagged);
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
        parser.push(pieces[at], at + 1 == pieces.size(), std::vector(pieces[at].size(), at % 2 == 0));
    reasoning += parts.reasoning;
    content += parts.content;
    for (const ToolCall& call : parts.calls) arguments += call.arguments;
  }
  EXPECT_EQ(reasoning + "|" + content + "|" + arguments, R"(a|bc|{"s":"<pad>"})");
}

TEST(MessageParser, ReadsQwensCalls) {
  const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": [1]}}\n</tool_call>";
  expect_parts("Sure.\n" + call + "\n" + call + "\n", ToolCallFormat::Tagged,
               R"(|Sure.|f({"x":[1]})f({"x":[1]}))");
  expect_parts("<think>" + call + "</think>" + call, ToolCallFormat::Tagged, call + R"(||f({"x":[1]}))");
  expect_parts(R"(<tool_call>{"name": "g"})", ToolCallFormat::Tagged, "||g({})");
  expect_parts(R"(<tool_call>{"name": "g", "arguments": {"s": "\"</tool_call>"}}</tool_call> b)",
               ToolCallFormat::Tagged, R"(|b|g({"s":"\"</tool_call>"}))");
  for (const char* broken :
       {"", "[1]", R"({"name": 1})", R"({"name": "f", "arguments": 3})", R"({"name": "f)"}) {
    expect_all_content(std::string("a <tool_call>") + broken + "</tool_call> b", ToolCallFormat::Tagged);
  }
}

TEST(MessageParser, ReadsLlamasCalls) {
  const std::string call = R"({"name": "f", "parameters": {"x": ";"}})";
  expect_parts(" " + call + "\n", ToolCallFormat::Bare, R"(||f({"x":";"}))");
  expect_parts("<|python_tag|>" + call + "; " + call, ToolCallFormat::Bare, R"(||f({"x":";"})f({"x":";"}))");
  expect_parts("<think>a</think>\n" + call, ToolCallFormat::Bare, R"(a||f({"x":";"}))");
  for (const std::string& text :
       {"Use " + call, call + "; no", call.substr(0, 30), std::string(R"({"name": "Bo"})")}) {
    expect_all_content(text, ToolCallFormat::Bare);
  }
}

}  // namespace
}  // namespace shoal::serve
