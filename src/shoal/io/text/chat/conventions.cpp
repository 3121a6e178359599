#include "shoal/io/text/chat/conventions.h"

#include <algorithm>
#include <utility>

#include "shoal/core/error.h"

namespace shoal::text::chat {
namespace {

// The samples' words end in "_7" so that a template's own prose does not contain them.
Json sample_call(const char* name, const char* id) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", {{"x", 1}}}}}};
}

// Returns a question and an assistant's message with the given fields.
Conversation sample_with(Json reply) {
  reply["role"] = "assistant";
  return {.messages = Json::array({{{"role", "user"}, {"content", "?"}}, std::move(reply)}),
          .tools = Json::parse(R"([{"type": "function", "function":
              {"name": "offered_7", "description": "?", "parameters": {"type": "object", "properties": {}}}}])"),
          .extras = {{"enable_thinking", true}, {"thinking", true}}};
}

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

class Learner {
 public:
  Learner(std::string_view source, const TrialRenderer& render)
      : source_(source), render_(render), known_{.reply = &find_reply_format(source)} {}

  Conventions run() {
    learn_calls();
    learn_reasoning();
    return known_;
  }

 private:
  // Returns an empty text if the template fails.
  std::string text_of(const Conversation& sample) const {
    try {
      return render_(sample, known_);
    } catch (const InputError&) {
      return "";
    }
  }

  bool prints(const Conversation& sample, std::string_view part) const {
    return has_part(text_of(sample), part);
  }

  // Keeps the setting if it makes the template print a part of the sample that it otherwise does not.
  template <typename Setting>
  void adopt_if_needed(Setting& setting, Setting value, const Conversation& sample, std::string_view part) {
    if (prints(sample, part)) return;
    const Setting before = std::exchange(setting, value);
    if (!prints(sample, part)) setting = before;
  }

  void learn_calls() {
    const Conversation call = sample_with({{"tool_calls", calls_}});
    adopt_if_needed(known_.arguments_are_text, true, call, "called_7");
    adopt_if_needed(known_.calls_are_metadata, true, call, concat(kGlmHeader, "called_7"));
    const std::string text = text_of(call);
    known_.calls = find_tool_call_format(text);
    known_.prints_tools = has_part(text, "offered_7");
    if (known_.calls != nullptr && known_.calls->name == "hermes") {
      adopt_if_needed(known_.calls_are_content, true, call, "called_7");
    }

    Conversation sample = sample_with({{"tool_calls", Json::array({sample_call("called_7", "call_1")})}});
    adopt_if_needed(known_.has_short_ids, true, sample, "called_7");

    sample = call;
    sample.messages.push_back({{"role", "tool"}, {"tool_call_id", "123456789"}, {"content", "returned_7"}});
    adopt_if_needed(known_.needs_result_names, true, sample, "returned_7");

    sample = call;
    sample.tools[0]["function"].erase("description");
    adopt_if_needed(known_.needs_descriptions, true, sample, "offered_7");

    sample = call;
    sample.messages[1]["tool_calls"].push_back(sample_call("second_7", "987654321"));
    known_.has_one_call_per_message = has_part(text, "called_7") && !prints(sample, "second_7");

    if (known_.calls == nullptr || known_.calls->result.begin.empty()) return;
    sample = sample_with({{"content", "answered_7"}});
    sample.messages.push_back(call.messages[1]);
    const std::string in_order = concat("answered_7", known_.calls->block.begin);
    known_.prints_content_last =
        prints(sample, in_order) &&
        !prints(sample_with({{"content", "answered_7"}, {"tool_calls", calls_}}), in_order);
  }

  void learn_reasoning() {
    using enum Conventions::Reasoning;
    const Conversation answer = sample_with({{"reasoning_content", "pondered_7"}, {"content", "answered_7"}});
    Conversation call = sample_with({{"reasoning_content", "pondered_7"}, {"tool_calls", calls_}});
    adopt_if_needed(known_.reasoning, Plan, call, "pondered_7");
    if (!prints(answer, "pondered_7") && !prints(call, "pondered_7")) {
      // A template that knows no parts may print the list as it is, so the marker must be there too.
      const std::string_view marker = known_.reply->reasoning.begin;
      if (!marker.empty()) adopt_if_needed(known_.reasoning, Part, answer, concat(marker, "pondered_7"));
      if (known_.reasoning == Field && has_part(source_, kThinkTags.begin) &&
          !has_part(source_, "reasoning_content")) {
        adopt_if_needed(known_.reasoning, Content, answer, "pondered_7");
      }
    }
    call.messages[1]["content"] = "answered_7";
    if (text_of(call).empty()) adopt_if_needed(known_.has_one_text_beside_calls, true, call, "answered_7");
  }

  std::string_view source_;
  const TrialRenderer& render_;
  Conventions known_;
  const Json calls_ = Json::array({sample_call("called_7", "123456789")});
};

}  // namespace

Conventions learn_conventions(std::string_view source, const TrialRenderer& render) {
  return Learner(source, render).run();
}

bool depends_on_conventions(const Conversation& conversation) {
  const auto depends = [](const Json& message) {
    constexpr const char* kFields[] = {"tool_calls", "tool_call_id", "reasoning_content", "reasoning",
                                       "thinking"};
    return std::ranges::any_of(kFields, [&](const char* name) { return message.contains(name); });
  };
  return !conversation.tools.is_null() ||
         std::any_of(conversation.messages.begin(), conversation.messages.end(), depends);
}

}  // namespace shoal::text::chat
