#include "shoal/io/text/chat/turn_markers.h"

#include <algorithm>

#include "shoal/core/strings.h"
#include "shoal/io/text/jinja/unicode.h"

namespace shoal::text::chat {
namespace {

using jinja::find_text;
using jinja::trim;
using jinja::trim_left;
using jinja::trim_right;

bool is_word_byte(char byte) {
  return (byte & 0x80) != 0 || (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

bool is_tag(std::string_view piece) { return piece.size() > 1 && (piece[0] == '<' || piece[0] == '['); }

std::string_view first_piece(std::string_view text) {
  if (text.starts_with('<') || text.starts_with('[')) {
    const size_t end = text.find_first_of("<>[] \n", 1);
    if (end != std::string::npos && text[end] == (text[0] == '<' ? '>' : ']')) return text.substr(0, end + 1);
  }
  const size_t word_size = std::ranges::find_if_not(text, is_word_byte) - text.begin();
  return text.substr(0, std::max<size_t>(word_size, 1));
}

bool mentions(std::string_view piece, std::initializer_list<std::string_view> words) {
  const std::string lower = to_lower(piece);
  return std::ranges::any_of(words,
                             [&](std::string_view word) { return lower.find(word) != std::string::npos; });
}

bool opens_a_turn(std::string_view text) {
  return mentions(text, {"user", "human", "inst", "start", "begin"});
}

// The length of the generation prompt without a trailing <think> opener, which earlier turns often lack.
size_t role_header_size(std::string_view prompt) {
  std::string_view previous;
  for (size_t at = 0; at < prompt.size(); at += previous.size()) {
    const std::string_view piece = first_piece(prompt.substr(at));
    if (mentions(piece, {"think", "thought"})) {
      return !is_tag(piece) && is_tag(previous) ? at - previous.size() : at;
    }
    previous = piece;
  }
  return prompt.size();
}

}  // namespace

size_t common_prefix(std::string_view a, std::string_view b) {
  if (a.starts_with(b) || b.starts_with(a)) return std::min(a.size(), b.size());
  size_t at = 0;
  while (first_piece(a.substr(at)) == first_piece(b.substr(at))) at += first_piece(a.substr(at)).size();
  return at;
}

std::optional<size_t> skip_header(std::string_view turn, std::string_view before, std::string_view prompt) {
  const std::string_view header = trim(prompt.substr(0, role_header_size(prompt)));
  if (header.empty()) return common_prefix(turn, prompt);
  prompt = trim_left(prompt);
  if (!trim_left(turn).starts_with(header) && trim_right(before).ends_with(header)) {
    const size_t num_before = header.size() + before.size() - trim_right(before).size();
    return common_prefix(turn, prompt.substr(std::min(num_before, prompt.size())));
  }
  const size_t found = find_text(turn, header);
  if (found == std::string::npos) return std::nullopt;
  const size_t end = found + header.size();
  return end + common_prefix(turn.substr(end), prompt.substr(header.size()));
}

std::string_view leading_tag(std::string_view text) {
  const std::string_view piece = first_piece(trim_left(text));
  return is_tag(piece) ? piece : "";
}

bool opens_with_role(std::string_view text) {
  while (!text.empty()) {
    const std::string_view piece = first_piece(text);
    if (mentions(piece, {"assistant"})) return true;
    if (is_word_byte(piece[0])) break;
    text.remove_prefix(piece.size());
  }
  return false;
}

size_t closer_size(std::string_view after_answer, std::string_view eos_token) {
  const size_t eos = eos_token.empty() ? std::string::npos : find_text(after_answer, eos_token);
  if (eos != std::string::npos) return eos + eos_token.size();
  std::string_view rest = trim_left(after_answer);
  if (!is_tag(first_piece(rest))) return opens_a_turn(rest) ? 0 : trim_right(after_answer).size();
  for (size_t size = 0;;) {
    const std::string_view piece = first_piece(rest);
    if (!is_tag(piece) || opens_a_turn(piece)) return size;
    rest.remove_prefix(piece.size());
    size = after_answer.size() - rest.size();
  }
}

}  // namespace shoal::text::chat
