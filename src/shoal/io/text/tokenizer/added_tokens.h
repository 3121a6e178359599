#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shoal/io/text/tokenizer/pieces.h"

namespace shoal::text {

struct AddedToken {
  int32_t id = kNoToken;
  bool lstrip = false;       // Takes the white space before it too.
  bool rstrip = false;       // Takes the white space after it too.
  bool single_word = false;  // Does not match next to a word character.
  bool is_control = false;   // Does not match in untrusted text.
};

// Finds added tokens in text before BPE runs. The leftmost match wins, and among those the longest.
class AddedTokens {
 public:
  void add(std::string_view spelling, AddedToken token);

  // Makes each occurrence a piece with its id. `quoted` holds ascending positions in the input.
  void cut_out_of(Pieces& pieces, std::span<const size_t> quoted) const;

 private:
  struct Match {
    Range range;
    AddedToken token;
  };

  std::optional<Match> find(std::string_view text, size_t from) const;
  void cut(AlignedView piece, std::span<const size_t> quoted, std::vector<Piece>& parts) const;

  // A trie over bytes whose root is node 0.
  static uint64_t edge(uint64_t node, char byte) { return node << 8 | static_cast<unsigned char>(byte); }
  std::unordered_map<uint64_t, uint32_t> children_;
  std::vector<AddedToken> token_of_node_{AddedToken{}};
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace shoal::text
