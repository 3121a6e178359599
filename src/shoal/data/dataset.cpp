#include "shoal/data/dataset.h"

#include <algorithm>
#include <utility>

#include "shoal/base/random.h"
#include "shoal/base/strings.h"
#include "shoal/data/encoder.h"
#include "shoal/data/eval_split.h"
#include "shoal/data/foreign_files.h"
#include "shoal/data/formats.h"
#include "shoal/data/preview.h"
#include "shoal/data/row_file.h"
#include "shoal/data/scan.h"

namespace shoal::data {
namespace {

std::string counted(int64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

uint64_t hash_of(const Sample& sample) {
  RandomKey hash(sample.ids.size());
  for (size_t at = 0; at < sample.ids.size(); ++at) {
    hash = hash.with(static_cast<uint64_t>(sample.ids[at]) << 32 | static_cast<uint32_t>(sample.labels[at]));
  }
  return hash.bits(0);
}

// The rows of several files, numbered through.
class RowFiles {
 public:
  explicit RowFiles(const std::vector<fs::path>& paths) {
    require(!paths.empty(), "there is no data; name a file with --data");
    for (const fs::path& path : paths) {
      refuse_hub_name(path);
      std::error_code ignored;
      require(!fs::is_fifo(path, ignored), path,
              " is a pipe, but training reads its data many times; save it as a file");
      starts_.push_back(starts_.back() + files_.emplace_back(path).size());
    }
  }

  int64_t size() const { return starts_.back(); }

  // The file that holds `row`, and the row's number in it.
  std::pair<const RowFile&, int64_t> find(int64_t row) const {
    const int64_t file = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
    return {files_[file], row - starts_[file]};
  }

  std::string location(int64_t row) const {
    const auto [file, number] = find(row);
    return file.location(number);
  }

 private:
  std::vector<RowFile> files_;
  std::vector<int64_t> starts_ = {0};
};

struct Row {
  Sample sample;
  Finding finding;  // All but the hash, which only the scan needs.
};

}  // namespace

// The rows for training, or those for evaluation. A "stored row" is numbered as in the files, where the other
// part's rows and dropped ones count too.
struct Dataset::Part {
  // Rows that follow one another in the files too.
  struct Stretch {
    int64_t first_row;
    int64_t skipped;  // The stored rows before it that are not this part's.
  };

  void add(int64_t stored_row, const Finding& finding, int64_t seq_len) {
    if (finding.uncut_tokens == 0) {
      ++dropped_rows;
      return;
    }
    if (stretches.empty() || stretches.back().skipped != stored_row - rows) {
      stretches.push_back({rows, stored_row - rows});
    }
    ++rows;
    tokens += std::min(finding.uncut_tokens, seq_len);
    supervised_tokens += finding.supervised_tokens;
    longest_row = std::max(longest_row, finding.uncut_tokens);
    truncated_rows += finding.uncut_tokens > seq_len ? 1 : 0;
    fully_masked_rows += finding.supervised_tokens == 0 ? 1 : 0;
    if (finding.end_token != kIgnoredLabel) ++rows_by_end_token[static_cast<int32_t>(finding.end_token)];
    text_rows += finding.is_text;
    formats |= finding.format;
    hash = hash.with(finding.hash);
  }

  int64_t stored_row(int64_t row) const {
    require(row >= 0 && row < rows, "there is no row ", row + 1, "; the data has ", rows);
    return row + std::prev(std::ranges::upper_bound(stretches, row, {}, &Stretch::first_row))->skipped;
  }

  std::vector<Stretch> stretches;
  int64_t dropped_rows = 0;  // They count in nothing else.
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  int64_t longest_row = 0;
  int64_t truncated_rows = 0;
  int64_t fully_masked_rows = 0;
  int64_t text_rows = 0;
  std::map<int32_t, int64_t> rows_by_end_token;
  uint32_t formats = 0;
  RandomKey hash{0};
};

struct Dataset::State {
  explicit State(DataOptions given) : options(std::move(given)) {}

  Row read(int64_t stored_row) const {
    const auto [file, number] = files.find(stored_row);
    return file.with_row(number, [this](Json json) { return tokenize(formats.read(std::move(json))); });
  }

  Row tokenize(const Example& example) const {
    Sample sample = encoder.encode(example, options.train_on);
    for (const int32_t id : sample.ids) require_in_vocabulary(id, options.vocabulary_size, "token id");
    for (const int32_t label : sample.labels) {
      if (label != kIgnoredLabel) require_in_vocabulary(label, options.vocabulary_size, "label");
    }
    const int64_t uncut_tokens = std::ssize(sample.ids);
    const bool is_text = !std::holds_alternative<Sample>(example.content);
    const int32_t end_token = end_token_of(sample, is_text);
    sample.ids.resize(std::min(uncut_tokens, options.seq_len));
    sample.labels.resize(sample.ids.size());
    const Finding finding{.uncut_tokens = uncut_tokens,
                          .supervised_tokens = supervised_tokens(sample),
                          .end_token = end_token,
                          .is_text = is_text ? 1 : 0,
                          .format = example.format,
                          .columns = example.columns};
    return {std::move(sample), finding};
  }

  // A chat template may end a turn with another token than the tokenizer's own, and print a newline after it.
  int32_t end_token_of(const Sample& sample, bool is_text) const {
    for (auto label = sample.labels.rbegin(); label != sample.labels.rend(); ++label) {
      if (*label == kIgnoredLabel) continue;
      if (!is_text || encoder.tokenizer().is_special(*label)) return *label;
      if (encoder.tokenizer().bytes_of(*label).find_first_not_of(" \n") != std::string::npos) break;
    }
    return kIgnoredLabel;
  }

  Finding inspect(int64_t stored_row) const {
    Row row = read(stored_row);
    row.finding.hash = static_cast<int64_t>(hash_of(row.sample));
    return row.finding;
  }

  void scan(const ScanShare& share) {
    require(options.seq_len >= 2, "--seq-len is ", options.seq_len, ", but it takes 2 tokens to predict one");
    std::optional<EvalSplit> split;
    if (options.eval_split) split.emplace(files.size(), *options.eval_split);
    uint32_t used_columns = 0;
    scan_rows(
        files.size(), share, [&](int64_t row) { return inspect(row); },
        [&](int64_t row, const Finding& finding) {
          used_columns |= finding.columns;
          (split && split->holds(row) ? held_out : kept).add(row, finding, options.seq_len);
        });
    formats.require_all_used(used_columns);
  }

  DataOptions options;
  RowFormats formats{options.columns};
  RowFiles files{options.files};
  Encoder encoder{options.model_folder, options.chat_template};
  Part kept, held_out;
};

Dataset::Dataset(DataOptions options, const ScanShare& share) {
  const auto state = std::make_shared<State>(std::move(options));
  state->scan(share);
  state_ = state;
  part_ = &state->kept;
  require(part_->supervised_tokens > 0, "no token of ", join(state->options.files), " would be trained (",
          summary(), "); ",
          part_->truncated_rows > 0
              ? "raise --seq-len so that the answers fit"
              : "rows need an assistant turn, or a label after the first that is not -100");
}

Dataset Dataset::held_out() const {
  Dataset rows = *this;
  rows.part_ = &state_->held_out;
  require(rows.part_->supervised_tokens > 0,
          "the rows that --eval-split holds out have no token to evaluate (", rows.summary(), "); raise it");
  return rows;
}

int64_t Dataset::size() const { return part_->rows; }

int64_t Dataset::longest_row() const { return std::min(part_->longest_row, state_->options.seq_len); }

double Dataset::mean_row() const { return static_cast<double>(part_->tokens) / static_cast<double>(size()); }

std::optional<int32_t> Dataset::end_token() const {
  for (const auto& [token, rows] : part_->rows_by_end_token) {
    if (2 * rows > size()) return token;
  }
  return std::nullopt;
}

bool Dataset::is_text() const { return part_->text_rows == size(); }

Sample Dataset::sample(int64_t row) const {
  const int64_t stored_row = part_->stored_row(row);
  try {
    return state_->read(stored_row).sample;
  } catch (const InputError& error) {
    fail("a data file changed after it was checked: ", error.what());
  }
}

std::string Dataset::summary() const {
  const Part& part = *part_;
  return concat(counted(part.rows, "row"), part.rows > 0 ? " of " : "", RowFormats::names(part.formats), ": ",
                counted(part.tokens, "token"), ", ", part.supervised_tokens, " trained; ",
                part.truncated_rows, " truncated",
                part.truncated_rows > 0
                    ? concat(" to ", state_->options.seq_len, " tokens (longest ", part.longest_row, ")")
                    : "",
                ", ", part.fully_masked_rows, " fully masked, ", part.dropped_rows, " dropped as empty");
}

std::string Dataset::preview(int64_t row, bool colour) const {
  const int64_t stored_row = part_->stored_row(row);
  const auto [sample, finding] = state_->read(stored_row);
  const bool has_tokenizer = fs::exists(state_->options.model_folder / "tokenizer.json");
  return concat(
      state_->files.location(stored_row), ": ", counted(std::ssize(sample.ids), "token"),
      finding.uncut_tokens > std::ssize(sample.ids) ? concat(" (cut from ", finding.uncut_tokens, ")") : "",
      ", ", finding.supervised_tokens, " trained\n",
      mark_trained_tokens(sample, has_tokenizer ? &state_->encoder.tokenizer() : nullptr, colour));
}

uint64_t Dataset::fingerprint() const { return part_->hash.bits(0); }

}  // namespace shoal::data
