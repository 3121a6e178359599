#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace shoal::inference {

// Predicts that a sequence goes on as it did after an earlier occurrence of its last tokens. Each token costs
// constant time, however long the sequence is. Every call takes the same sequence, which may only grow.
class PromptLookup {
 public:
  static constexpr int64_t kLongestMatch = 32;

  struct Match {
    int64_t next = 0;    // The position of the token that followed the earlier occurrence.
    int64_t length = 0;  // Up to kLongestMatch. At 0 there is no prediction.
  };

  // Of the tokens so far, only the last `most_indexed` are searched. Later ones always are.
  PromptLookup(std::span<const int32_t> tokens, int64_t most_indexed);

  // The number of tokens that it has read, and the match for the end of those.
  int64_t size() const { return size_; }
  const Match& match() const { return match_; }

  // Reads one more token.
  void advance(std::span<const int32_t> tokens);

  // The next `count` tokens, or none if there is no match.
  std::vector<int32_t> predict(std::span<const int32_t> tokens, int64_t count) const;

 private:
  void index(std::span<const int32_t> tokens);
  void improve_match(std::span<const int32_t> tokens);

  // From the hash of an n-gram to the position after its latest occurrence. A collision only loses a match.
  std::unordered_map<uint64_t, int64_t> positions_;
  int64_t size_;
  Match match_;
  int64_t left_at_ = 0;        // Where the sequence last departed from a passage that it was copying.
  int64_t resumes_until_ = 0;  // It is expected back there until it has this size.
};

}  // namespace shoal::inference
