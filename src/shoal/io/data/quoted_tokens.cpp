// A template may trim, join or escape its input, so untrusted bytes are traced through it: the conversation
// is rendered again with one bit of each such byte flipped, and the two texts are compared.
#include <optional>

#include "shoal/core/error.h"
#include "shoal/io/data/chat.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::data {
namespace {

using Flip = std::function<std::string(const std::string&)>;

// Flipping a character's last bit keeps its length, and keeps it valid UTF-8.
void flip_openers(std::string& string, size_t begin, size_t end, const text::Tokenizer& tokenizer) {
  for (size_t at = begin; at < end;) {
    const size_t length = text::character_at(string, at).length;
    if (tokenizer.opens_control_token(string[at])) string[at + length - 1] ^= 1;
    at += length;
  }
}

Json with_flipped_strings(const Json& value, const Flip& flip) {
  if (value.is_string()) return flip(value.get_ref<const std::string&>());
  if (!value.is_structured()) return value;
  Json flipped(value.type());
  for (const auto& [key, item] : value.items()) {
    if (value.is_array()) {
      flipped.push_back(with_flipped_strings(item, flip));
    } else {
      flipped[flip(key)] = with_flipped_strings(item, flip);
    }
  }
  return flipped;
}

// Empty if nothing changes.
std::optional<text::Conversation> with_untrusted_text_flipped(text::Conversation conversation,
                                                              const Flip& flip) {
  bool has_changed = false;
  const auto apply = [&](Json& value) {
    value = with_flipped_strings(value, [&](const std::string& string) {
      std::string flipped = flip(string);
      has_changed = has_changed || flipped != string;
      return flipped;
    });
  };
  for (Json& message : conversation.messages) {
    const Json role = message.at("role");
    if (role == "system" || role == "developer" || role == "assistant") continue;
    apply(message);
    message["role"] = role;
  }
  apply(conversation.tools);
  if (conversation.extras.contains("documents")) apply(conversation.extras["documents"]);
  return has_changed ? std::optional(std::move(conversation)) : std::nullopt;
}

// Empty if the texts differ in anything but flipped bits.
std::optional<std::vector<size_t>> flipped_positions(std::string_view text, std::string_view flipped) {
  if (text.size() != flipped.size()) return std::nullopt;
  std::vector<size_t> positions;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == flipped[at]) continue;
    if ((text[at] ^ flipped[at]) != 1) return std::nullopt;
    positions.push_back(at);
  }
  return positions;
}

std::vector<int32_t> control_tokens_in(std::string_view text, const text::Tokenizer& tokenizer) {
  std::vector<int32_t> ids = tokenizer.encode(text, /*add_special_tokens=*/false);
  std::erase_if(ids, [&](int32_t id) { return !tokenizer.is_control(id); });
  return ids;
}

}  // namespace

std::vector<size_t> find_quoted_bytes(const text::Conversation& conversation, const std::string& text,
                                      const std::function<std::string(const text::Conversation&)>& render,
                                      const text::Tokenizer& tokenizer) {
  // Flipping every "<" also catches a token that the template assembles from several messages.
  const Flip every_opener = [&](std::string string) {
    flip_openers(string, 0, string.size(), tokenizer);
    return string;
  };
  // That fails if the template branches on tags in a message, as Qwen3's does. Then only whole tokens flip.
  const Flip whole_tokens = [&](std::string string) {
    for (const auto& token : tokenizer.encode_with_offsets(string, /*add_special_tokens=*/false)) {
      if (tokenizer.is_control(token.id)) flip_openers(string, token.begin, token.end, tokenizer);
    }
    return string;
  };
  std::string flipped_text;
  for (const Flip& flip : {every_opener, whole_tokens}) {
    const std::optional<text::Conversation> flipped = with_untrusted_text_flipped(conversation, flip);
    if (!flipped) return {};
    try {
      flipped_text = render(*flipped);
    } catch (const InputError&) {
      flipped_text.clear();
    }
    if (auto positions = flipped_positions(text, flipped_text)) return std::move(*positions);
  }
  // The template itself searches for the token. That is harmless if it removes or escapes it.
  require(control_tokens_in(text, tokenizer) == control_tokens_in(flipped_text, tokenizer),
          "a user's or a tool's message spells a special token that the chat template acts on, so it cannot "
          "be kept as text; remove it from the message");
  return {};
}

}  // namespace shoal::data
