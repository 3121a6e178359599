#include "shoal/io/grammar/chat.h"

#include "shoal/core/strings.h"

namespace shoal::grammar {
namespace {

Format rest_of_reasoning(const text::Markers& markers) {
  const std::string end(markers.end);
  return sequence({any_text({end}), markup(end), whitespace()});
}

}  // namespace

Format reasoning(const text::ChatTemplate& chat_template, const text::ReplyFormat& reply,
                 std::string_view prompt) {
  if (const std::optional<text::Channels>& channels = reply.channels) {
    return repeat(sequence({markup(concat(channels->channel, channels->reasoning, channels->body.begin)),
                            any_text({std::string(channels->body.end)}),
                            markup(concat(channels->body.end, channels->start, "assistant"))}),
                  0);
  }
  const text::Markers& markers = reply.reasoning;
  if (trimmed(prompt).ends_with(markers.begin)) return rest_of_reasoning(markers);
  const bool can_reason = chat_template.source().find(markers.end) != std::string::npos;
  if (!can_reason || trimmed(prompt).ends_with(markers.end)) return sequence({});
  return maybe(sequence({whitespace(), markup(std::string(markers.begin)), rest_of_reasoning(markers)}));
}

Format answer(const text::ReplyFormat& reply, Format content) {
  if (const std::optional<text::Channels>& channels = reply.channels) {
    return sequence({markup(concat(channels->channel, "final", channels->body.begin)), std::move(content)});
  }
  return sequence(
      {markup(std::string(reply.answer.begin)), std::move(content), markup(std::string(reply.answer.end))});
}

Format whole_reply(Format content, const text::ChatTemplate* chat_template, std::string_view prompt) {
  if (chat_template != nullptr) {
    const text::ReplyFormat& reply = text::find_reply_format(chat_template->source());
    return sequence({reasoning(*chat_template, reply, prompt), answer(reply, std::move(content))});
  }
  if (!trimmed(prompt).ends_with(text::kThinkTags.begin)) return content;
  return sequence({rest_of_reasoning(text::kThinkTags), std::move(content)});
}

}  // namespace shoal::grammar
