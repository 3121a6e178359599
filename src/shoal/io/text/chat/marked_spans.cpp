#include "shoal/io/text/chat/marked_spans.h"

#include <algorithm>

#include "shoal/io/text/chat/framing.h"
#include "shoal/io/text/chat/input.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::chat {
namespace {

// What add_generation_prompt adds before the first of the assistant's turns.
std::string generation_prompt(const jinja::Items& messages, const Renderer& render) {
  jinja::Items earlier(messages.begin(), std::ranges::find_if(messages, is_assistant));
  if (earlier.empty()) earlier.emplace_back(jinja::Entries{{"role", "user"}, {"content", "?"}});
  try {
    const std::string prompted = render(earlier, true).text;
    return prompted.substr(shared_start(prompted, render(earlier, false).text));
  } catch (const InputError&) {
    return "";  // A training-only template may require an answer, and then has no generation prompt.
  }
}

}  // namespace

std::vector<jinja::Span> find_marked_spans(const jinja::Items& messages, const jinja::Rendering& rendering,
                                           const Renderer& render) {
  std::vector<jinja::Span> spans = rendering.generations;
  const auto overlap = [](const jinja::Span& a, const jinja::Span& b) { return b.first < a.second; };
  require(!rendering.captured_generation, "it has a generation block inside a macro or a set block");
  require(std::ranges::adjacent_find(spans, overlap) == spans.end(),
          "it has one generation block inside another");
  require(!spans.empty() || std::ranges::none_of(messages, is_assistant),
          "none of its generation blocks ran");

  const std::string prompt = generation_prompt(messages, render);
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
