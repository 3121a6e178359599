#include <algorithm>
#include <array>
#include <string>

#include "shoal/core/encoding.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/row_file.h"

namespace shoal::data {
namespace {

using namespace std::string_view_literals;

// A format that Python's `datasets` package reads, known by its first bytes or else by its extension.
struct Table {
  std::string_view name, magic, extension, reader, arguments;
};

constexpr std::array kTables = {
    Table{"a Parquet file", "PAR1", ".parquet", "from_parquet"},
    Table{"an Arrow file", "\xFF\xFF\xFF\xFF", ".arrow", "from_file"},
    Table{"a CSV file", "", ".csv", "from_csv"},
    Table{"a tab-separated file", "", ".tsv", "from_csv", ", sep='\\t'"},
    Table{"plain text", "", ".txt", "from_text", ", sample_by='paragraph'"},
};

// A compressed file, and the command that prints its contents.
struct Compression {
  std::string_view name, magic, command;
};

constexpr std::array kCompressions = {
    Compression{"compressed with gzip", "\x1F\x8B", "gzip -dc"},
    Compression{"compressed with zstd", "\x28\xB5\x2F\xFD", "zstd -dc"},
    Compression{"compressed with xz", "\xFD\x37\x7A\x58\x5A", "xz -dc"},
    Compression{"compressed with bzip2", "BZh", "bzip2 -dc"},
    Compression{"a ZIP archive", "PK\x03\x04", "unzip -p"},
};

// The suggested shell redirection would empty the input file if both had the same name.
std::string output_name(const fs::path& path) {
  return path.filename() == "data.jsonl" ? "converted.jsonl" : "data.jsonl";
}

std::string conversion(std::string_view loader, const fs::path& path, std::string_view arguments) {
  return concat("with Python's datasets package:\n  python -c \"import datasets; datasets.", loader, "('",
                path.string(), "'", arguments, ").to_json('", output_name(path), "')\"");
}

bool starts_like_json(std::string_view start) {
  // UTF-16 and UTF-32 pad these characters with zero bytes.
  const size_t first = start.find_first_not_of(" \t\r\n\0"sv, encoding_of(start).mark_bytes);
  return first == std::string::npos || start[first] == '{' || start[first] == '[';
}

}  // namespace

void refuse_hub_name(const fs::path& path) {
  std::error_code ignored;
  const std::string extension = to_lower(path.extension().string());
  const bool names_a_file =
      extension.starts_with(".json") || std::ranges::count(kTables, extension, &Table::extension) > 0;
  if (names_a_file || path.is_absolute() || std::ranges::count(path.string(), '/') > 1 ||
      fs::exists(path, ignored) || fs::exists(path.parent_path(), ignored))
    return;
  reject("there is no file ", path, ". If it names a data set on the hub, save it as JSON Lines ",
         conversion("load_dataset", path, ", split='train'"));
}

void refuse_foreign_file(const fs::path& path, std::string_view start) {
  for (const Compression& compression : kCompressions) {
    if (start.starts_with(compression.magic)) {
      reject(path, " is ", compression.name, "; convert it first:\n  ", compression.command, " ", path, " > ",
             output_name(path));
    }
  }
  require(!start.starts_with("version https://git-lfs"), path,
          " is a Git LFS pointer; fetch the data with `git lfs pull`");
  if (starts_like_json(start)) return;
  const std::string extension = to_lower(path.extension().string());
  for (const Table& table : kTables) {
    if (extension == table.extension || (!table.magic.empty() && start.starts_with(table.magic))) {
      reject(path, " is ", table.name, "; convert it to JSON Lines ",
             conversion(concat("Dataset.", table.reader), path, table.arguments));
    }
  }
}

}  // namespace shoal::data
