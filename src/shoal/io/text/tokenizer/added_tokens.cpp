#include "shoal/io/text/tokenizer/added_tokens.h"

#include <algorithm>

#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::text {
namespace {

bool touches_word(std::string_view text, Range range) {
  return (range.begin > 0 && is_word_character(character_before(text, range.begin).code_point)) ||
         (range.end < text.size() && is_word_character(character_at(text, range.end).code_point));
}

bool holds_any(Range range, std::span<const size_t> positions) {
  const auto first = std::ranges::lower_bound(positions, range.begin);
  return first != positions.end() && *first < range.end;
}

size_t skip_spaces_backward(std::string_view text, size_t at, size_t limit) {
  while (at > limit && is_space(character_before(text, at).code_point)) {
    at -= character_before(text, at).length;
  }
  return std::max(at, limit);
}

size_t skip_spaces(std::string_view text, size_t at) {
  while (at < text.size() && is_space(character_at(text, at).code_point)) at += character_at(text, at).length;
  return at;
}

}  // namespace

void AddedTokens::add(std::string_view spelling, AddedToken token) {
  if (spelling.empty()) return;
  is_first_byte_[static_cast<unsigned char>(spelling[0])] = true;
  uint32_t node = 0;
  for (const char byte : spelling) {
    const auto [child, is_new] = children_.try_emplace(edge(node, byte), token_of_node_.size());
    if (is_new) token_of_node_.emplace_back();
    node = child->second;
  }
  token_of_node_[node] = token;
}

void AddedTokens::cut_out_of(Pieces& pieces, std::span<const size_t> quoted) const {
  if (children_.empty()) return;
  const AlignedView whole = pieces.text();
  pieces.split([&](std::string_view text, std::vector<Piece>& parts) {
    const size_t begin = text.data() - whole.text.data();
    cut(whole.slice({begin, begin + text.size()}), quoted, parts);
  });
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text, size_t from) const {
  for (size_t begin = from; begin < text.size(); ++begin) {
    if (!is_first_byte_[static_cast<unsigned char>(text[begin])]) continue;
    std::optional<Match> longest;
    uint32_t node = 0;
    for (size_t at = begin; at < text.size(); ++at) {
      const auto child = children_.find(edge(node, text[at]));
      if (child == children_.end()) break;
      node = child->second;
      if (token_of_node_[node].id != kNoToken) longest = {Range(begin, at + 1), token_of_node_[node]};
    }
    if (longest) return longest;
  }
  return std::nullopt;
}

// As in `tokenizers`, the search resumes at the end of a token's own text. So a token made of spaces is found
// even among the spaces that the previous token stripped.
void AddedTokens::cut(AlignedView piece, std::span<const size_t> quoted, std::vector<Piece>& parts) const {
  const std::string_view text = piece.text;
  size_t taken = 0;
  size_t spaces_end = 0;  // Remembered so that a run of spaces is walked once.
  for (auto match = find(text, 0); match; match = find(text, match->range.end)) {
    auto [range, token] = *match;
    if (token.single_word && touches_word(text, range)) continue;
    if (token.is_control && holds_any(piece.origin_of(range), quoted)) continue;
    if (token.lstrip) range.begin = skip_spaces_backward(text, range.begin, taken);
    if (token.rstrip) range.end = spaces_end = skip_spaces(text, std::max<size_t>(range.end, spaces_end));
    if (taken < range.begin) parts.push_back({Range(taken, range.begin)});
    parts.push_back({range, token.id});
    taken = range.end;
  }
  parts.push_back({Range(taken, text.size())});
}

}  // namespace shoal::text
