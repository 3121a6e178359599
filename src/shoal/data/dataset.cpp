#include "shoal/data/dataset.h"

#include <algorithm>
#include <utility>

#include "shoal/base/random.h"
#include "shoal/base/strings.h"
#include "shoal/data/encoder.h"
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

struct Tally {
  int64_t rows = 0;  // Dropped rows count in nothing but `drops`.
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  int64_t longest_row = 0;
  int64_t truncated_rows = 0;
  int64_t fully_masked_rows = 0;
  std::vector<int64_t> drops;  // For each dropped row, the number of kept rows before it.
  uint32_t formats = 0;
  uint32_t columns = 0;
  RandomKey hash{0};

  void add(const Finding& finding, int64_t seq_len) {
    columns |= finding.columns;
    if (finding.uncut_tokens == 0) {
      drops.push_back(rows);
      return;
    }
    ++rows;
    tokens += std::min(finding.uncut_tokens, seq_len);
    supervised_tokens += finding.supervised_tokens;
    longest_row = std::max(longest_row, finding.uncut_tokens);
    truncated_rows += finding.uncut_tokens > seq_len ? 1 : 0;
    fully_masked_rows += finding.supervised_tokens == 0 ? 1 : 0;
    formats |= finding.format;
    hash = hash.with(finding.hash);
  }
};

struct Row {
  Sample sample;
  Finding finding;  // All but the hash, which only the scan needs.
};

}  // namespace

// A "stored row" is numbered as in the files, where dropped rows count too.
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
    sample.ids.resize(std::min(uncut_tokens, options.seq_len));
    sample.labels.resize(sample.ids.size());
    const Finding finding{.uncut_tokens = uncut_tokens,
                          .supervised_tokens = supervised_tokens(sample),
                          .format = example.format,
                          .columns = example.columns};
    return {std::move(sample), finding};
  }

  Finding inspect(int64_t stored_row) const {
    Row row = read(stored_row);
    row.finding.hash = static_cast<int64_t>(hash_of(row.sample));
    return row.finding;
  }

  int64_t stored_row(int64_t row) const {
    require(row >= 0 && row < tally.rows, "there is no row ", row + 1, "; the data has ", tally.rows);
    return row + (std::ranges::upper_bound(tally.drops, row) - tally.drops.begin());
  }

  DataOptions options;
  RowFormats formats{options.columns};
  RowFiles files{options.files};
  Encoder encoder{options.model_folder, options.chat_template};
  Tally tally;
};

Dataset::Dataset(DataOptions options, const ScanShare& share)
    : state_(std::make_unique<State>(std::move(options))) {
  State& state = *state_;
  Tally& tally = state.tally;
  const int64_t seq_len = state.options.seq_len;
  require(seq_len >= 2, "--seq-len is ", seq_len, ", but it takes 2 tokens to predict one");
  scan_rows(
      state.files.size(), share, [&](int64_t row) { return state.inspect(row); },
      [&](const Finding& finding) { tally.add(finding, seq_len); });

  state.formats.require_all_used(tally.columns);
  require(tally.supervised_tokens > 0, "no token of ", join(state.options.files), " would be trained (",
          summary(), "); ",
          tally.truncated_rows > 0
              ? "raise --seq-len so that the answers fit"
              : "rows need an assistant turn, or a label after the first that is not -100");
}

Dataset::Dataset(Dataset&&) noexcept = default;
Dataset& Dataset::operator=(Dataset&&) noexcept = default;
Dataset::~Dataset() = default;

int64_t Dataset::size() const { return state_->tally.rows; }

int64_t Dataset::longest_row() const { return std::min(state_->tally.longest_row, state_->options.seq_len); }

double Dataset::mean_row() const {
  return static_cast<double>(state_->tally.tokens) / static_cast<double>(size());
}

Sample Dataset::sample(int64_t row) const {
  const int64_t stored_row = state_->stored_row(row);
  try {
    return state_->read(stored_row).sample;
  } catch (const InputError& error) {
    fail("a data file changed after it was checked: ", error.what());
  }
}

std::string Dataset::summary() const {
  const Tally& tally = state_->tally;
  return concat(counted(tally.rows, "row"), tally.rows > 0 ? " of " : "", RowFormats::names(tally.formats),
                ": ", counted(tally.tokens, "token"), ", ", tally.supervised_tokens, " trained; ",
                tally.truncated_rows, " truncated",
                tally.truncated_rows > 0
                    ? concat(" to ", state_->options.seq_len, " tokens (longest ", tally.longest_row, ")")
                    : "",
                ", ", tally.fully_masked_rows, " fully masked, ", tally.drops.size(), " dropped as empty");
}

std::string Dataset::preview(int64_t row, bool colour) const {
  const int64_t stored_row = state_->stored_row(row);
  const auto [sample, finding] = state_->read(stored_row);
  const bool has_tokenizer = fs::exists(state_->options.model_folder / "tokenizer.json");
  return concat(
      state_->files.location(stored_row), ": ", counted(std::ssize(sample.ids), "token"),
      finding.uncut_tokens > std::ssize(sample.ids) ? concat(" (cut from ", finding.uncut_tokens, ")") : "",
      ", ", finding.supervised_tokens, " trained\n",
      mark_trained_tokens(sample, has_tokenizer ? &state_->encoder.tokenizer() : nullptr, colour));
}

uint64_t Dataset::fingerprint() const { return state_->tally.hash.bits(0); }

}  // namespace shoal::data
