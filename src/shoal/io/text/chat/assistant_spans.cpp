#include "shoal/io/text/chat/assistant_spans.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "shoal/io/text/chat/input.h"
#include "shoal/io/text/chat/turn_markers.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::chat {
namespace {

using jinja::Entries;
using jinja::find_text;
using jinja::Items;
using jinja::Rendering;
using jinja::Span;
using jinja::trim;
using jinja::trim_right;
using jinja::Value;

// A placeholder for a message's text is its index between two copies of this number, which no template
// prints.
constexpr std::string_view kPlaceholderEdge = "7305861924";

std::string placeholder(size_t index) {
  return std::string(kPlaceholderEdge) + "." + std::to_string(index) + "." + std::string(kPlaceholderEdge);
}

Value with_placeholders(const Value& value, const Value& replacement) {
  if (value.string()) return trim(*value.string()).empty() ? value : replacement;
  if (value.sequence()) {
    Items items = value.sequence()->items;
    for (Value& item : items) item = with_placeholders(item, replacement);
    return items;
  }
  if (!value.mapping()) return value;
  constexpr std::string_view kTextFields[] = {"content",   "text",     "reasoning_content",
                                              "reasoning", "thinking", "tool_plan"};
  Entries entries = value.mapping()->entries;
  for (auto& [key, item] : entries) {
    if (std::ranges::count(kTextFields, key.as_string()) > 0) item = with_placeholders(item, replacement);
  }
  return entries;
}

Value plain_message(const char* role, size_t index) {
  return Entries{{"role", role}, {"content", placeholder(index)}};
}

std::string_view text_in(const Rendering& rendering, Span span) {
  return std::string_view(rendering.text).substr(span.first, span.second - span.first);
}

std::string_view text_after(const Rendering& rendering, Span span) {
  return std::string_view(rendering.text).substr(span.second);
}

bool has_calls(const Value& message) { return field_of(message, "tool_calls").truthy(); }

// The output of each pass of a loop that is inside no other. A pass is recorded after those inside it.
std::vector<Span> outermost_passes(const Rendering& rendering) {
  std::vector<Span> passes;
  for (const auto& [item, span] : rendering.iterations) {
    while (!passes.empty() && passes.back().first >= span.first) passes.pop_back();
    passes.push_back(span);
  }
  return passes;
}

// An assistant message and a part of the output that belongs to it.
struct Turn {
  size_t index;
  Span span;
  Span results;  // Tools' results within the span. Most turns have none, and then it is empty.
};

// The text that the template prints after an answer.
struct Ending {
  std::string closer;                   // Up to and including the end-of-turn token; empty if there is none.
  std::array<std::string, 2> suffixes;  // The text after the closer, in a middle turn and in the last one.
  bool is_next_tag = false;             // There is no closer, and the tag that opens the next turn serves.
};

class SpanFinder {
 public:
  SpanFinder(const Items& messages, const Renderer& render, std::string_view eos_token,
             const Conventions& conventions)
      : messages_(messages),
        render_(render),
        calls_(conventions.calls),
        result_role_(conventions.result_role()),
        ending_(learn_ending(eos_token)) {}

  ChatTemplate::Marked run(Rendering rendering) {
    ChatTemplate::Marked marked;
    std::vector<Turn> turns = generated_parts(messages_, rendering);
    check_with_placeholders();
    if (ending_.is_next_tag && is_assistant(messages_.back()) &&
        trim(text_after(rendering, whole_turns(messages_, rendering).back().span)).empty()) {
      const std::string tag = next_turns_tag();
      rendering.text += tag;
      marked.added_bytes = tag.size();
      if (!tag.empty()) turns.back().span.second = rendering.text.size();
    }
    for (const Turn& turn : turns) {
      marked.assistant_spans.push_back(turn.span);
      if (turn.results != Span()) marked.tool_results.push_back(turn.results);
    }
    marked.text = std::move(rendering.text);
    return marked;
  }

 private:
  // The full text of each assistant message: its role header, answer and ending.
  std::vector<Turn> whole_turns(const Items& messages, const Rendering& rendering) const {
    std::unordered_multimap<const jinja::Mapping*, Span> iterations;
    for (const Rendering::Iteration& iteration : rendering.iterations) {
      if (!trim(text_in(rendering, iteration.span)).empty())
        iterations.emplace(iteration.item, iteration.span);
    }
    std::vector<Turn> turns;
    std::vector<Span> passes;
    for (size_t index = 0; index < messages.size(); ++index) {
      if (!is_assistant(messages[index])) continue;
      const jinja::Mapping* message = messages[index].mapping();
      std::optional<Span> span = iterations.count(message) == 1 ? iterations.find(message)->second
                                                                : by_prefixes(messages, index, rendering);
      if (!span) {
        // Mistral's templates loop over copies of the messages, and move the tools to the last question. They
        // may add or drop a system message, so the passes are counted from the end.
        if (passes.empty()) passes = outermost_passes(rendering);
        require(
            messages.size() - index <= passes.size(), "it does not print messages[", index,
            "] in one pass of a loop over the messages, and later messages change the text of earlier ones");
        span = passes[passes.size() - (messages.size() - index)];
      }
      turns.push_back({index, *span});
    }
    return turns;
  }

  // Compares renderings of ever more messages. For templates that do not print one message per iteration.
  // Returns nothing if later messages change the text of earlier ones.
  std::optional<Span> by_prefixes(const Items& messages, size_t index, const Rendering& rendering) const {
    const auto text_of_first = [&](size_t count) {
      return count == 0 ? "" : render_(Items(messages.begin(), messages.begin() + count), false).text;
    };
    const std::string before = text_of_first(index), through = text_of_first(index + 1);
    if (!rendering.text.starts_with(before) || !rendering.text.starts_with(through)) return std::nullopt;
    require(before.size() < through.size(), "it prints nothing for messages[", index, "]");
    return Span(before.size(), through.size());
  }

  // Renders a short made-up conversation to see how the template ends an answer.
  Ending learn_ending(std::string_view eos_token) const {
    Items sample;
    if (role_of(messages_[0]) == "system") sample.push_back(messages_[0]);
    for (const char* role : {"user", "assistant", "user", "assistant"}) {
      sample.push_back(plain_message(role, sample.size()));
    }
    const Rendering rendering = render_(sample, false);
    const std::vector<Turn> turns = whole_turns(sample, rendering);
    const auto after_answer = [&](const Turn& turn, size_t end) {
      const std::string answer = placeholder(turn.index);
      const size_t at = text_in(rendering, turn.span).rfind(answer);
      require(at != std::string::npos, "it does not print an answer in the answer's own turn");
      return text_in(rendering, {turn.span.first + at + answer.size(), end});
    };
    const std::string_view middle = after_answer(turns[0], turns[0].span.second);
    const std::string_view last = after_answer(turns[1], turns[1].span.second);
    // A template may print the end-of-turn token only at the start of the next turn.
    const std::string_view closing =
        trim(middle).empty() ? after_answer(turns[1], rendering.text.size()) : middle;
    const std::string_view closer = closing.substr(0, closer_size(closing, eos_token));
    const auto suffix = [&](std::string_view tail) {
      const size_t size =
          !closer.empty() && tail.starts_with(closer) ? closer.size() : closer_size(tail, eos_token);
      return std::string(trim_right(tail.substr(size)));
    };
    const bool is_next_tag =
        closer.empty() && trim(middle).empty() && !leading_tag(text_after(rendering, turns[0].span)).empty();
    return {std::string(closer), {suffix(middle), suffix(last)}, is_next_tag};
  }

  // The tag that would follow the last message: that of a tool's result after a call, and else the user's.
  std::string next_turns_tag() const {
    Items longer = messages_;
    longer.push_back(plain_message(has_calls(messages_.back()) ? result_role_ : "user", longer.size()));
    const Rendering rendering = render_(longer, false);
    return std::string(leading_tag(text_after(rendering, whole_turns(longer, rendering).back().span)));
  }

  // The generation prompt for the message whose text is `turn`. It may depend on who spoke last.
  const std::string& prompt_before(size_t index, std::string_view turn) {
    const auto [entry, is_new] = prompts_.try_emplace(index == 0 ? "user" : role_of(messages_[index - 1]));
    if (is_new) {
      const auto begin = messages_.begin();
      entry->second =
          learn_prompt(index == 0 ? Items{plain_message("user", 0)} : Items(begin, begin + index), turn);
    }
    return entry->second;
  }

  std::string learn_prompt(const Items& earlier, std::string_view turn) const {
    const Rendering prompted = render_(earlier, true);
    const std::string& text = prompted.text;
    std::string added = text.substr(common_prefix(text, render_(earlier, false).text));
    if (!added.empty() || prompted.iterations.empty()) return added;
    // Some templates print the prompt after their loop whether or not it is asked for.
    std::string trailer = text.substr(prompted.iterations.back().span.second);
    const bool opens_turn = trim(turn).starts_with(trim(trailer)) && trim(trailer) != trim(ending_.closer);
    return opens_turn ? std::move(trailer) : std::move(added);
  }

  size_t end_of_turn(const Rendering& rendering, Span span, const Value& message) const {
    const std::string_view whole = text_in(rendering, span);
    std::string_view text = trim_right(whole);
    for (const std::string& suffix : ending_.suffixes) {
      if (!suffix.empty() && text.ends_with(suffix)) {
        return span.first + trim_right(text.substr(0, text.size() - suffix.size())).size();
      }
    }
    // The token that ends this turn may be the first that the next one prints.
    const std::string_view following = jinja::trim_left(text_after(rendering, span));
    std::string_view closer = ending_.is_next_tag ? leading_tag(following) : trim(ending_.closer);
    if (calls_ != nullptr && !calls_->stop.empty() && has_calls(message) &&
        following.starts_with(calls_->stop)) {
      closer = calls_->stop;
    }
    if (!closer.empty() && !text.ends_with(closer) && following.starts_with(closer)) {
      return rendering.text.size() - following.size() + closer.size();
    }
    return span.first + text.size();
  }

  // Gemma 4 prints the results of calls within the turn, and then any content. The marker before the first
  // result is the model's, since it stops there.
  void leave_out_results(const Rendering& rendering, Turn& turn) const {
    if (calls_ == nullptr || calls_->result.begin.empty()) return;
    const auto [opener, closer] = calls_->result;
    const std::string_view text = text_in(rendering, turn.span);
    const size_t first = text.find(opener), last = text.rfind(closer);
    if (last == std::string::npos || first > last) return;
    turn.results = {turn.span.first + first + opener.size(), turn.span.first + last + closer.size()};
    const std::string_view rest = trim(text.substr(last + closer.size()));
    if (rest.empty() || rest == trim(ending_.closer))
      turn.span.second = std::exchange(turn.results, {}).first;
  }

  std::vector<Turn> generated_parts(const Items& messages, const Rendering& rendering) {
    std::vector<Turn> turns = whole_turns(messages, rendering);
    size_t previous_end = 0;
    for (Turn& turn : turns) {
      auto& [index, span, results] = turn;
      const std::string_view text = text_in(rendering, span);
      const std::string& prompt = prompt_before(index, text);
      const std::optional<size_t> header = skip_header(text, text_in(rendering, {0, span.first}), prompt);
      require(header.has_value(), "its text for messages[", index, "] lacks the generation prompt");
      span.first += *header;
      span.second = end_of_turn(rendering, span, messages[index]);
      leave_out_results(rendering, turn);
      require(span.first >= previous_end, "it prints messages[", index, "] out of order");
      previous_end = span.second;
    }
    return turns;
  }

  // Repeats the search with placeholders for all texts, to check that each span holds its own message.
  void check_with_placeholders() {
    Items replaced;
    for (const Value& message : messages_) {
      replaced.push_back(with_placeholders(message, placeholder(replaced.size())));
    }
    const Rendering rendering = render_(replaced, false);
    const std::vector<Turn> turns = generated_parts(replaced, rendering);
    for (const auto& [index, span, results] : turns) {
      const std::string_view answer = text_in(rendering, span);
      require(!trim(prompt_before(index, answer)).empty() || !opens_with_role(answer),
              "it has a role header but no generation prompt");
    }
    check_owners(rendering.text, turns);
  }

  void check_owners(const std::string& text, const std::vector<Turn>& turns) const {
    for (size_t at = find_text(text, kPlaceholderEdge); at != std::string::npos;
         at = find_text(text, kPlaceholderEdge, at + 1)) {
      size_t owner = 0;
      std::from_chars(&text[std::min(at + kPlaceholderEdge.size() + 1, text.size())],
                      text.data() + text.size(), owner);
      if (owner >= messages_.size() || !std::string_view(text).substr(at).starts_with(placeholder(owner))) {
        continue;
      }
      const auto turn = std::ranges::upper_bound(turns, at, {}, [](const Turn& t) { return t.span.second; });
      if (turn != turns.end() && turn->span.first <= at &&
          (at < turn->results.first || at >= turn->results.second)) {
        require(turn->index == owner, "it prints messages[", owner, "] inside the turn of messages[",
                turn->index, "]");
      } else {
        require(!is_assistant(messages_[owner]), "it prints messages[", owner, "] outside its own turn");
      }
    }
  }

  const Items& messages_;
  const Renderer& render_;
  const ToolCallFormat* calls_;  // Null if the format is unknown.
  const char* result_role_;
  const Ending ending_;
  std::map<std::string, std::string> prompts_;  // By the role of the message before.
};

// What add_generation_prompt adds before the first assistant turn.
std::string first_generation_prompt(const Items& messages, const Renderer& render) {
  Items earlier(messages.begin(), std::ranges::find_if(messages, is_assistant));
  if (earlier.empty()) earlier.emplace_back(Entries{{"role", "user"}, {"content", "?"}});
  try {
    const std::string prompted = render(earlier, true).text;
    return prompted.substr(common_prefix(prompted, render(earlier, false).text));
  } catch (const InputError&) {
    return "";  // A training-only template may require an answer, and then has no generation prompt.
  }
}

}  // namespace

ChatTemplate::Marked find_assistant_spans(const Items& messages, Rendering rendering, const Renderer& render,
                                          std::string_view eos_token, const Conventions& conventions) {
  if (std::ranges::none_of(messages, is_assistant)) return {.text = std::move(rendering.text)};
  return SpanFinder(messages, render, eos_token, conventions).run(std::move(rendering));
}

std::vector<Span> find_marked_spans(const Items& messages, const Rendering& rendering,
                                    const Renderer& render) {
  std::vector<Span> spans = rendering.generations;
  const auto overlap = [](const Span& a, const Span& b) { return b.first < a.second; };
  require(!rendering.captured_generation, "it has a generation block inside a macro or a set block");
  require(std::ranges::adjacent_find(spans, overlap) == spans.end(),
          "it has one generation block inside another");
  require(!spans.empty() || std::ranges::none_of(messages, is_assistant),
          "none of its generation blocks ran");

  const std::string prompt = first_generation_prompt(messages, render);
  const std::string_view text = rendering.text;
  size_t previous_end = 0;
  for (auto& [begin, end] : spans) {
    // The header may begin before the block, or after white space inside it, but no later.
    const size_t from = std::max(previous_end, begin - std::min(begin, prompt.size()));
    const size_t latest = end - jinja::trim_left(text.substr(begin, end - begin)).size() + prompt.size();
    const std::optional<size_t> header = skip_header(text.substr(from, end - from), "", prompt);
    if (header && from + *header <= latest) begin = std::max(begin, from + *header);
    previous_end = end;
  }
  return spans;
}

}  // namespace shoal::text::chat
