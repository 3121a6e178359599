#include "shoal/io/data/formats.h"

#include "support/scratch.h"

namespace shoal::data {
namespace {

using ::testing::ElementsAre;
using testing::is_rejected_with;

Example read(std::string_view row, const std::map<std::string, std::string>& columns = {}) {
  return RowFormats(columns).read(Json::parse(row));
}

TEST(RowFormats, PrefersTheMostSpecificFormatThatIsNotNull) {
  const auto format = [](std::string_view row) { return RowFormats::names(read(row).format); };
  EXPECT_EQ(format(R"({"text": "t", "instruction": "i", "output": "o"})"), "Alpaca");
  EXPECT_EQ(format(R"({"prompt": "p", "completion": "c", "messages": []})"), "messages");
  EXPECT_EQ(format(R"({"text": "t", "prompt": "p", "messages": null})"), "text");
}

TEST(RowFormats, FollowsColumns) {
  const auto text = [](const Example& example) { return std::get<PlainText>(example.content).text; };
  EXPECT_EQ(text(read(R"({"body": "b", "text": "t", "messages": []})", {{"text", "body"}})), "b");
  EXPECT_EQ(text(read(R"({"text": "t", "instruction": "i", "output": "o"})", {{"text", "text"}})), "t");
  EXPECT_EQ(text(read(R"({"prompt": "p", "completion": "c"})",
                      {{"prompt", "completion"}, {"completion", "prompt"}})),
            "cp");
  const Example alpaca = read(R"({"input": "i", "output": "o"})", {{"instruction", "input"}});
  EXPECT_EQ(std::get<Chat>(alpaca.content).conversation().messages[0]["content"], "i");
  EXPECT_THAT([] { read("{}", {{"body", "text"}}); }, is_rejected_with("the name before = must be one of"));
}

TEST(RowFormats, ReadsAConversationThatIsAStringOfJson) {
  const Json row = {{"chat", R"([{"role": "user", "content": "Ahoy", "note": "n"}])"}};
  const Example example = RowFormats({{"messages", "chat"}}, {"note"}).read(row);
  EXPECT_EQ(std::get<Chat>(example.content).conversation().messages.dump(),
            R"([{"role":"user","content":"Ahoy"}])");
  EXPECT_NO_THROW(read(R"({"text": "t", "messages": "[not JSON"})", {{"text", "text"}}));
}

TEST(RowFormats, RemovesPaddingAndAppliesMasks) {
  const auto [ids, labels] = std::get<Sample>(read(R"({"input_ids": [0, 5, 6, 7, 8, 0],
      "attention_mask": [0, 1, 1, 1, 1, 0], "completion_mask": [0, 0, 1, 1, 1, 1],
      "assistant_masks": [1, 1, 1, 0, 1, 1]})")
                                                  .content);
  EXPECT_THAT(ids, ElementsAre(5, 6, 7, 8));
  EXPECT_THAT(labels, ElementsAre(-100, 6, -100, 8));
}

TEST(RowFormats, SaysWhatIsWrongWithARow) {
  for (const auto& each : std::vector<std::pair<std::string, std::string>>{
           {R"({"body": "b", "text": null})", R"(the row has "body", "text" (null), but needs)"},
           {R"({"text": ["a"]})", R"("text" must be a string, not ["a"])"},
           {R"({"prompt": "1+1=", "completion": 2})", R"("completion" must be a string, not 2)"},
           {R"({"input_ids": [1, 2.5]})", "integers, not 2.5"},
           {R"({"input_ids": [4294967297]})", "integers, not 4294967297"},
           {R"({"input_ids": [1, 2], "labels": [2]})", R"("labels" has 1 values but "input_ids" has 2)"},
           {R"({"messages": "hello"})", R"("messages" must be a list)"},
           {R"({"messages": ["hello"]})", R"(message 1 of "messages": expected an object)"},
           {R"({"messages": [{"role": "user"}]})", R"("content" is missing)"},
           {R"({"messages": [{"role": "asistant", "content": ""}]})", R"(the role "asistant" is unknown)"},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "only text"},
           {R"({"messages": [{"from": "function_call", "value": "7"}]})", R"(needs a "name")"},
           {R"({"messages": [], "tools": "[{"})", R"(the string in "tools" is not valid JSON)"},
           {R"({"messages": [], "tools": [1]})", "list of objects"},
           {R"({"instruction": "i", "output": "o", "history": [["a"]]})", "[instruction, reply] pairs"}}) {
    EXPECT_THAT([&] { read(each.first); }, is_rejected_with(each.second));
  }
}

Prompted read_for(ObjectiveKind objective, std::string_view row,
                  const std::map<std::string, std::string>& columns = {}) {
  return std::get<Prompted>(
      RowFormats(columns, {"note"}, objective).read(parse_loose_json(row, "row")).content);
}

TEST(RowFormats, ReadsALabelInAnyCommonSpelling) {
  const auto label = [](const std::string& value) {
    return read_for(ObjectiveKind::Kto, R"({"q": "p", "completion": "c", "ok": )" + value + "}",
                    {{"prompt", "q"}, {"label", "ok"}})
        .desirable;
  };
  for (const char* value : {"true", "1", "1.0", R"("TRUE")", R"(" Yes")", R"("1")", R"("good")"}) {
    EXPECT_EQ(label(value), true) << value;
  }
  for (const char* value : {"false", "0", "0.0", R"("False")", R"("n")", R"("0")", R"("bad")"}) {
    EXPECT_EQ(label(value), false) << value;
  }
  for (const char* value : {"2", "-1", "0.5", R"("maybe")", "[true]"}) {
    EXPECT_THAT([&] { label(value); }, is_rejected_with("must say whether the reply is desirable"));
  }
}

TEST(RowFormats, ReadsAReplyOfOtherJsonAsText) {
  const Prompted pair =
      read_for(ObjectiveKind::Dpo,
               R"({"prompt": "p", "chosen": "[{'from': 'Oslo'}]", "rejected": "[{'role': 'users'}]"})");
  EXPECT_EQ(std::get<PlainText>(pair.sequences[0]).text, "p[{'from': 'Oslo'}]");
}

TEST(RowFormats, KeepsTheFilesOwnFieldsForTheRewards) {
  const Prompted row = read_for(
      ObjectiveKind::Grpo, R"({"q": "p", "note": 1, "context": "c", "n": 123456789012345678901234567890})",
      {{"instruction", "q"}});
  EXPECT_EQ(row.fields, R"({"q":"p","context":"c","n":123456789012345678901234567890})");
  EXPECT_EQ(std::get<Chat>(row.prompt).conversation().messages.dump(), R"([{"role":"user","content":"p"}])");
}

TEST(RowFormats, SaysWhatIsWrongWithARowOfAnotherObjective) {
  using enum ObjectiveKind;
  const std::string ask = R"({"role": "user", "content": "q"})",
                    say = R"({"role": "assistant", "content": "a"})";
  const std::string replies = R"("chosen": "The a", "rejected": "The b")";
  for (const auto& each : std::vector<std::tuple<ObjectiveKind, std::string, std::string>>{
           {Sft, R"("prompt": "p", )" + replies, "--objective dpo"},
           {Sft, R"("prompt": "p", "completion": "c", "label": true)", "--objective kto"},
           {Sft, R"("prompt": "p", "answer": "4")", "--objective grpo"},
           {Dpo, R"("prompt": "p", "completion": "c")", "drop --objective"},
           {Dpo, R"("prompt": "p", "completion": "c", "label": 1)", "is for --objective kto"},
           {Dpo, R"("q": "p", "better": "a", "worse": "b")",
            "--columns prompt=q,chosen=better,rejected=worse"},
           {Dpo, R"("question": "why", )" + replies, "--columns prompt=question"},
           {Dpo, R"("User Name": "u", "Prompt": "why", )" + replies, "--columns prompt=Prompt"},
           {Dpo, R"("user": "why", "chosen": [)" + say + R"(], "rejected": "b")", "--columns prompt=user"},
           {Dpo, concat(R"("prompt": "q", "rejected": "b", "chosen": [)", ask, ",", say, "]"),
            R"("chosen" repeats "prompt", but "rejected" does not)"},
           {Dpo, concat(R"("messages": [)", ask, ",", say, "], ", replies), "so it is not a prompt"},
           {Dpo, concat(R"("messages": [)", ask, ",", say, R"(], "rejected_response": "b")"), "FIELD=NAME"},
           {Dpo, R"("input": {"messages": []}, "better": "a", "worse": "b")", "FIELD=NAME"},
           {Dpo, R"("prompt": "p", "chosen": "a", "rejected": )" + Json("[" + say + "]").dump(),
            R"("rejected" looks like a message)"},
           {Kto, R"("prompt": "p", "label": 1, "completion": "{'from': 'gpt', 'value': 'a'}")",
            R"("completion" looks like a message)"},
           {Grpo, R"("prompt": )" + Json("[" + ask + "]").dump(), R"("prompt" looks like a message)"},
           {Kto, R"("prompt": "p", "completion": null, "label": 1)", "Fill in what is empty"},
           {Kto, R"("prompt": "p", "completion": "c", "label": null)", "label is empty"},
           {Dpo, R"("prompt": null, )" + replies, R"("prompt" is empty or null)"},
           {Dpo, R"("chosen": "a", "rejected": "b")", "do not start with the same one"},
           {Dpo, R"("system": "s", )" + replies, "do not start with the same one"},
           {Dpo, R"("prompt": "p", "rejected": "b")", R"("chosen" is missing)"},
           {Dpo, R"("prompt": "p", "chosen": "a", "rejected": null)", R"("rejected" (null))"},
           {Dpo, R"("prompt": "p", "chosen": "a", "rejected": 3)", R"("rejected" must be a string)"},
           {Dpo, R"("prompt": "p", "chosen": [], "rejected": [])", "no message after the prompt"},
           {Dpo, R"("prompt": [], )" + replies, R"("prompt" has no messages)"},
           {Dpo, R"("prompt": "p", "chosen": [)" + ask + R"(], "rejected": "b")", "not a user's"},
           {Dpo, R"("prompt": "p", "images": ["a.png"], )" + replies, "only text"},
           {Dpo, R"("prompt": "p", "context": "more", )" + replies, "would not see"},
           {Dpo, R"("prompt": "p", "weight": 2, )" + replies, "all rows weigh the same"},
           {Dpo, R"("prompt": "p", "chosen": {"from": "gpt", "value": "a", "weight": 0}, "rejected": "b")",
            "scored as a whole"},
           {Kto, R"("prompt": "p", "completion": "c")", R"(also needs "label")"},
           {Kto, R"("prompt": "p", "completion": "c", "label": 1, "kto_tag": false)", "disagree"},
           {Kto, R"("prompt": "p", "response": "c", "liked": 1)",
            "--columns completion=response,label=liked"},
           {Kto, concat(R"("label": 1, "messages": [)", ask, ",", ask, "]"),
            "end with the assistant's reply"},
           {Grpo, R"("question": "p", "answer": 4)", "--columns instruction=question"},
           {Grpo, concat(R"("messages": [)", ask, ",", say, "]"), "samples its own"},
           {Grpo, R"("prompt": "p", "tests": ["\ud83d"])", "cannot be given to a reward"}}) {
    EXPECT_THAT([&] { read_for(std::get<0>(each), "{" + std::get<1>(each) + "}"); },
                is_rejected_with(std::get<2>(each)))
        << std::get<1>(each);
  }
  EXPECT_THAT([] { read_for(Dpo, "{}", {{"completion", "a"}}); }, is_rejected_with("with --objective dpo"));
}

}  // namespace
}  // namespace shoal::data
