// CSV and TSV as spreadsheets save them. Arrow's parser splits the records.

#include <algorithm>
#include <set>

#include "shoal/core/strings.h"
#include "shoal/io/data/readers/arrow.h"
#include "shoal/io/data/readers/csv_columns.h"
#include "shoal/io/data/readers/text.h"

namespace shoal::data {
namespace {

using CsvColumns = std::vector<CsvColumn>;

struct CsvRow {
  std::vector<CsvCell> cells;
  int64_t line = 0;
};

bool is_filled(const CsvCell& cell) { return !trimmed(cell.text).empty(); }

// Whether the row is typed as in `a, b, c`.
bool is_spaced(const CsvRow& row) {
  return row.cells.size() > 1 && std::all_of(row.cells.begin() + 1, row.cells.end(), [](const CsvCell& cell) {
           return !cell.is_quoted && cell.text.starts_with(' ');
         });
}

class CsvBatch final : public RowBatch {
 public:
  CsvBatch(fs::path file, std::shared_ptr<const CsvColumns> columns, std::vector<CsvRow> rows, int64_t bytes)
      : RowBatch(std::move(file)), columns_(std::move(columns)), rows_(std::move(rows)), bytes_(bytes) {}

  int64_t size() const override { return std::ssize(rows_); }
  int64_t bytes() const override { return bytes_; }
  RowPosition position(int64_t row) const override { return {.line = rows_[row].line}; }

 private:
  Json parse(int64_t row) const override {
    Json::object_t fields;
    for (size_t index = 0; index < columns_->size(); ++index) {
      const CsvColumn& column = (*columns_)[index];
      if (column.is_read()) fields.emplace_back(column.name(), column.value_of(rows_[row].cells[index].text));
    }
    return fields;
  }

  std::shared_ptr<const CsvColumns> columns_;
  std::vector<CsvRow> rows_;
  int64_t bytes_;
};

// A record near the start of the file, split at one delimiter.
struct HeaderCandidate {
  size_t offset = 0;
  char delimiter = ',';
  int64_t known = 0;  // Its cells that name a known column.
  int64_t filled = 0;
  bool is_first = false;  // Only empty rows are above it.
};

// Whether the quotes of `text` are all where its cells need them. Arrow's parser lets text follow a closing
// quote, so a quote that was left open would silently swallow the rows up to the next one.
bool is_quoted_properly(const CsvRecord& record, std::string_view text) {
  size_t at = 0;
  for (const CsvCell& cell : record.cells) {
    if (cell.is_quoted) {
      ++at;
      for (const char letter : cell.text) {
        if (letter == '"' && !text.substr(std::min(at++, text.size())).starts_with("\"\"")) return false;
        ++at;
      }
      if (at >= text.size() || text[at] != '"') return false;
      ++at;
    } else {
      at += cell.text.size();
    }
    ++at;
  }
  return at == text.size();
}

class CsvSource final : public RowSource {
 public:
  CsvSource(ByteStream bytes, const Arrow& arrow)
      : arrow_(arrow), stream_(with_line_feeds(as_utf8(std::move(bytes)))) {}

  // The header is the record that names the most known columns, which also settles the delimiter. If none
  // names any, it is the first with several cells, so that the error about the rows' fields lists the file's
  // columns.
  HeaderCandidate find_header(const ReadOptions& options) {
    constexpr int kMostRecords = 50;
    std::string delimiters = ",;\t|";
    // Excel reads such a first line as the name of the delimiter.
    if (const std::string first = to_lower(stream_.peek(5)); first.size() == 5 && first.starts_with("sep=")) {
      delimiters = delimiter_ = stream_.peek(5).back();
      next_record();
    }
    const std::string start = std::string(stream_.peek(kBatchBytes)) + '\n';
    HeaderCandidate best;
    for (const char delimiter : delimiters) {
      HeaderCandidate candidate{.delimiter = delimiter, .is_first = true};
      for (int index = 0; index < kMostRecords; ++index) {
        const auto record =
            arrow_.parse_csv_record(std::string_view(start).substr(candidate.offset), delimiter);
        if (!record) break;
        candidate.filled = std::ranges::count_if(record->cells, is_filled);
        candidate.known = std::ranges::count_if(
            record->cells, [&](const CsvCell& cell) { return CsvColumn(cell.text, options).is_known(); });
        if (is_better(candidate, best)) best = candidate;
        // A title may be one known word, but several cells with such a word are the header.
        if (candidate.known > 0 && candidate.filled > 1) break;
        candidate.is_first &= candidate.filled == 0;
        candidate.offset += record->bytes;
      }
    }
    return best;
  }

  void read_header(const HeaderCandidate& header, const ReadOptions& options) {
    require(header.filled > 0 || !trimmed(stream_.peek(kBatchBytes)).empty(), stream_.name(), " has no rows");
    line_ += std::ranges::count(stream_.read(header.offset), '\n');
    if (!header.is_first && header.known > 0) {
      notify(stream_.file(),
             {.text = concat(": the header is on line ", line_, ", and the lines above it are skipped")});
    }
    delimiter_ = header.delimiter;
    header_ = next_record().value_or(CsvRow());
    // A file of one column shows no delimiter, and its writer may have left commas unquoted.
    if (header_.cells.size() == 1) delimiter_ = '\0';
    while (!header_.cells.empty() && !is_filled(header_.cells.back())) header_.cells.pop_back();

    std::set<std::string> names;
    for (const CsvCell& cell : header_.cells) {
      const CsvColumn& column = columns_->emplace_back(cell.text, options);
      if (column.is_read() && !names.insert(column.name()).second) {
        refuse(header_.line, "two columns are named ", excerpt(column.name()), "; rename or remove one");
      }
    }
  }

  std::unique_ptr<RowBatch> next() override {
    std::vector<CsvRow> rows;
    int64_t bytes = 0;
    while (bytes < kBatchBytes) {
      std::optional<CsvRow> row = next_record();
      if (!row) break;
      if (std::ranges::none_of(row->cells, is_filled) || repeats_header(*row)) continue;
      if (is_spaced(header_) && is_spaced(*row)) {
        refuse(row->line,
               "a space follows each delimiter, as in the header, and would become part of the text; ",
               "remove those spaces, or only the header's if the cells' are meant");
      }
      check_width(*row);
      for (const CsvCell& cell : row->cells) bytes += static_cast<int64_t>(sizeof(cell) + cell.text.size());
      rows.push_back(std::move(*row));
    }
    has_rows_ |= !rows.empty();
    require(has_rows_, stream_.name(), " has no rows below its header");
    if (rows.empty()) return nullptr;
    return std::make_unique<CsvBatch>(stream_.file(), columns_, std::move(rows), bytes);
  }

  int64_t bytes_read() const override { return stream_.stored_bytes_read(); }

 private:
  static bool is_better(const HeaderCandidate& candidate, const HeaderCandidate& best) {
    if (candidate.known != best.known) return candidate.known > best.known;
    if (candidate.offset == best.offset) return candidate.filled > best.filled;
    // Without known names, only a title of one cell gives way to a later record.
    if (candidate.known == 0) {
      const auto rank = [](const HeaderCandidate& each) { return std::min<int64_t>(each.filled, 2); };
      if (rank(candidate) != rank(best)) return rank(candidate) > rank(best);
    }
    return candidate.offset < best.offset;
  }

  std::optional<CsvRow> next_record() {
    for (size_t window = 1024;; window = std::min<size_t>(2 * window, kMaxRowBytes)) {
      std::string_view text = stream_.peek(window);
      if (text.empty()) return std::nullopt;
      const bool is_last = text.size() < window;
      std::string ended;
      if (is_last && !text.ends_with('\n')) text = ended = std::string(text) + '\n';

      std::optional<CsvRecord> record = arrow_.parse_csv_record(text, delimiter_);
      if (!record && is_last) refuse_quote("is never closed");
      if (!record && std::cmp_equal(window, kMaxRowBytes)) {
        refuse(line_, "the row is over ", format_bytes(kMaxRowBytes),
               ", or has a quote that is never closed");
      }
      if (!record) continue;
      if (record->cells.empty()) refuse(line_, "the row has more than ", kMaxCsvColumns, " cells");
      text = text.substr(0, record->bytes);
      if (!is_quoted_properly(*record, text)) refuse_quote("is not closed at the end of that cell");
      CsvRow row{.cells = std::move(record->cells), .line = line_};
      line_ += std::ranges::count(text, '\n');
      stream_.read(text.size());
      return row;
    }
  }

  // Joining files with `cat` leaves their headers, and perhaps byte-order marks, between the rows.
  bool repeats_header(const CsvRow& row) const {
    const auto is_same = [](const CsvCell& cell, const CsvCell& heading) {
      constexpr std::string_view kMark = "\xEF\xBB\xBF";
      return std::string_view(cell.text).substr(cell.text.starts_with(kMark) ? kMark.size() : 0) ==
             heading.text;
    };
    const size_t width = header_.cells.size();
    return width > 1 && row.cells.size() >= width &&
           std::ranges::equal(std::span(row.cells).first(width), header_.cells, is_same);
  }

  // A row of another width has most likely lost or gained a cell in its middle, so none is padded or cut.
  void check_width(CsvRow& row) const {
    const size_t width = header_.cells.size();
    while (row.cells.size() > width && !is_filled(row.cells.back())) row.cells.pop_back();
    if (row.cells.size() == width) return;
    if (row.cells.front().text == "```") refuse(row.line, "remove the Markdown fence");
    refuse(row.line, "the row has ", row.cells.size(), row.cells.size() == 1 ? " cell" : " cells",
           ", but the header on line ", header_.line, " has ", width,
           "; put quotes around a cell that holds ", excerpt(std::string(1, delimiter_)),
           " or a line break, and give every row all its cells");
  }

  [[noreturn]] void refuse_quote(std::string_view fault) const {
    refuse(line_, "a quote that opens a cell ", fault,
           R"(; put quotes around the whole cell, and write each quote in it as "")");
  }

  template <typename... Parts>
  [[noreturn]] void refuse(int64_t line, const Parts&... message) const {
    reject(location_of(stream_.file(), {.line = line}), ": ", message...);
  }

  const Arrow& arrow_;
  ByteStream stream_;
  char delimiter_ = ',';
  int64_t line_ = 1;  // Where the next record starts.
  CsvRow header_;
  std::shared_ptr<CsvColumns> columns_ = std::make_shared<CsvColumns>();
  bool has_rows_ = false;
};

}  // namespace

std::unique_ptr<RowSource> read_csv(ByteStream bytes, const ReadOptions& options, bool is_named_so) {
  const Arrow& arrow =
      load_arrow(bytes.name() + (is_named_so ? " is a table" : " is not JSON but may be a table"));
  auto source = std::make_unique<CsvSource>(std::move(bytes), arrow);
  const HeaderCandidate header = source->find_header(options);
  if (!is_named_so && (header.known == 0 || !header.is_first)) return nullptr;
  source->read_header(header, options);
  return source;
}

}  // namespace shoal::data
