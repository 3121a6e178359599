#include "shoal/io/text/tokenizer/pieces.h"

#include <limits>

#include "shoal/core/strings.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::text {
namespace {

void require_short_enough(size_t bytes) {
  if (bytes > std::numeric_limits<int32_t>::max()) {
    reject("cannot tokenize ", format_bytes(bytes), " of text at once; split it into shorter texts");
  }
}

}  // namespace

Pieces::Pieces(std::string_view input) {
  require_short_enough(input.size());
  text_.text = input;
  text_.most_bytes = kMaxGrowth * (input.size() + 64);
  text_.origins.resize(input.size());
  for (size_t at = 0; at < input.size();) {
    const Character next = character_at(input, at);
    if (!next.valid) reject("the text is not valid UTF-8 at byte ", at, "; convert it to UTF-8");
    const Range whole(at, at + next.length);
    for (; at < whole.end; ++at) text_.origins[at] = whole;
  }
  if (!input.empty()) pieces_.push_back({Range(0, input.size())});
}

void Pieces::split(const std::function<void(std::string_view, std::vector<Piece>&)>& cut) {
  std::vector<Piece> result;
  std::vector<Piece> parts;
  for (const Piece& piece : pieces_) {
    if (piece.id != kNoToken) {
      result.push_back(piece);
      continue;
    }
    parts.clear();
    cut(piece.range.of(text_.text), parts);
    for (const Piece& part : parts) {
      const Range range(piece.range.begin + part.range.begin, piece.range.begin + part.range.end);
      if (range.begin >= range.end) continue;
      result.push_back({part.id == kNoToken ? range : text().origin_of(range), part.id});
    }
  }
  pieces_ = std::move(result);
}

void Pieces::rewrite(const std::function<void(AlignedView, AlignedText&)>& write) {
  AlignedText result{.most_bytes = text_.most_bytes};
  result.text.reserve(2 * text_.text.size());
  result.origins.reserve(2 * text_.text.size());
  for (Piece& piece : pieces_) {
    if (piece.id != kNoToken) continue;
    const size_t begin = result.text.size();
    write(text().slice(piece.range), result);
    piece.range = {begin, result.text.size()};
  }
  require_short_enough(result.text.size());
  std::erase_if(pieces_, [](const Piece& piece) { return piece.range.size() == 0; });
  text_ = std::move(result);
}

}  // namespace shoal::text
