#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/error.h"

namespace shoal::text {

// Bytes [begin, end) of some text. Pieces keeps one for every byte, hence 32 bits.
struct Range {
  uint32_t begin = 0, end = 0;

  Range() = default;
  Range(size_t first, size_t past_last) : begin(first), end(past_last) {}

  size_t size() const { return end - begin; }
  std::string_view of(std::string_view text) const { return text.substr(begin, size()); }
};

// Text with its alignments, as `tokenizers` calls them: for each byte, the range of the input it came from.
struct AlignedView {
  std::string_view text;
  std::span<const Range> origins;

  AlignedView slice(Range range) const {
    return {range.of(text), origins.subspan(range.begin, range.size())};
  }
  Range origin_of(Range range) const { return {origins[range.begin].begin, origins[range.end - 1].end}; }
};

inline constexpr size_t kMaxGrowth = 64;

// Owns the text and alignments that an AlignedView refers to.
struct AlignedText {
  std::string text;
  std::vector<Range> origins;
  size_t most_bytes = 0;  // A few steps that each multiply the text could otherwise fill any memory.

  AlignedView view() const { return {text, origins}; }

  void require_room(size_t bytes) const {
    require(text.size() + bytes <= most_bytes, "tokenizer.json makes the text more than ", kMaxGrowth,
            " times as long; correct its normalizer and pre_tokenizer");
  }

  void append(AlignedView part) {
    require_room(part.text.size());
    text += part.text;
    origins.insert(origins.end(), part.origins.begin(), part.origins.end());
  }

  void append(std::string_view part, Range origin) {
    require_room(part.size());
    for (const char byte : part) {
      text.push_back(byte);
      origins.push_back(origin);
    }
  }
};

inline constexpr int32_t kNoToken = -1;

// A range of text, and its token id once that is known.
struct Piece {
  Range range;
  int32_t id = kNoToken;
};

// The input, split into pieces by normalization and pre-tokenization, like PreTokenizedString in
// `tokenizers`. Each step splits or rewrites every piece separately, and skips those that have an id. No
// piece is empty.
class Pieces {
 public:
  // Starts as one piece. Invalid UTF-8 is an InputError.
  explicit Pieces(std::string_view input);

  // `cut` appends the parts to keep, with ranges within the text that it is given.
  void split(const std::function<void(std::string_view text, std::vector<Piece>& parts)>& cut);

  // `write` appends what the piece becomes.
  void rewrite(const std::function<void(AlignedView piece, AlignedText& out)>& write);

  // A piece without an id has a range of text(). One with an id has a range of the input.
  std::span<const Piece> all() const { return pieces_; }
  AlignedView text() const { return text_.view(); }

 private:
  AlignedText text_;
  std::vector<Piece> pieces_;
};

}  // namespace shoal::text
