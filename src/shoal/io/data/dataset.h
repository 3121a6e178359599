#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/file.h"
#include "shoal/io/data/long_rows.h"
#include "shoal/io/data/sample.h"
#include "shoal/io/data/train_on.h"

namespace shoal::data {

struct Tally;

struct DataOptions {
  std::vector<fs::path> files;
  fs::path model_folder;  // Its tokenizer and chat template load only when a row needs them.
  int64_t vocabulary_size = 0;
  int64_t seq_len = 0;
  std::optional<fs::path> chat_template;
  std::map<std::string, std::string> columns;  // From our field to the file's, as in {"text", "body"}.
  TrainOn train_on = TrainOn::Responses;
  std::vector<std::string> ignored_fields;
  std::optional<LongRows> long_rows;  // By default documents are split, and see require_whole_replies.
  bool truncates_token_ids = false;   // The default for rows of ids, if the user has chosen the seq_len.
  std::optional<double> eval_split;   // A number or a share of the rows, which go to Dataset::held_out.
};

// Ranks share the scan: each checks every count-th row, and `sum` adds the findings over the ranks in place.
// It is called once per batch of rows, with the same length on every rank, and must keep all 64 bits.
// Every rank ends with the same data set, or throws the same error.
struct ScanShare {
  int index = 0;
  int count = 1;
  std::function<void(std::span<int64_t>)> sum;
};

// The rows of some data files, in order. The constructor checks every row but keeps only where it lies and a
// hash, and a row is tokenized again whenever it is read. Threads may read at once, and copies are cheap.
class Dataset {
 public:
  explicit Dataset(DataOptions options, const ScanShare& share = {});

  // The rows of the options' eval_split, which this data set lacks.
  Dataset held_out() const;

  int64_t size() const;

  // In tokens, after cutting.
  int64_t longest_row() const;
  double mean_row() const;

  // Rejects the data if truncation takes trained tokens from a row, and no option asks for that.
  void require_whole_replies() const;

  // The message for conversations whose replies have no end token, if there are any.
  std::optional<std::string> never_ending_replies() const;

  // The tokens that the rows of text teach the model to stop with.
  std::vector<int32_t> end_tokens() const;

  // The last trained token of most rows, if those come as ids and agree. It need not be an end token at all.
  std::optional<int32_t> usual_last_id() const;

  // An end token for a message, as in `"<|im_end|>" (2)`.
  std::string describe_token(int32_t id) const;

  // Between 1 and seq_len tokens, of which none may be supervised. If the row has changed since it was
  // checked, an Error names the file.
  Sample sample(int64_t row) const;

  // One line: the formats, the tokens, and the split, truncated, fully masked and dropped rows.
  std::string summary() const;

  // A heading and the row's text with the trained tokens marked, without a final newline.
  std::string preview(int64_t row, bool colour) const;

  // Of the rows' ids and labels, in order, whatever the rank count: tells a resumed run that the data
  // changed.
  uint64_t fingerprint() const;

  // As in "64 rows, 1f3a": the size and fingerprint that the data would have with every long row truncated.
  std::string cropped_identity() const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
  const Tally* part_;  // Within the state.
};

}  // namespace shoal::data
