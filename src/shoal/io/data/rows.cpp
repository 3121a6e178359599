#include "shoal/io/data/rows.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include "shoal/core/encoding.h"
#include "shoal/core/strings.h"
#include "shoal/io/data/readers/arrow.h"
#include "shoal/io/data/readers/foreign_files.h"
#include "shoal/io/data/readers/text.h"

namespace shoal::data {
namespace {

using namespace std::string_view_literals;

constexpr size_t kSniffedFileBytes = 512;

// The first bytes decide where they can, since pipes have no name and files are sometimes misnamed.
FileFormat format_of(const fs::path& path, std::string_view start) {
  using enum FileFormat;
  if (start.starts_with("PAR1\x15")) return Parquet;
  if (start.starts_with("ARROW1\0\0"sv)) return ArrowFile;
  if (start.starts_with("\xFF\xFF\xFF\xFF")) return ArrowStream;

  // UTF-16 and UTF-32 pad these characters with zero bytes.
  std::string text(start.substr(encoding_of(start).mark_bytes));
  std::erase_if(text, [](char letter) { return " \t\r\n\0"sv.find(letter) != std::string_view::npos; });
  const FileFormat named = format_by_name(path);
  if (named == Unknown)
    return text.empty() || text.starts_with('{') || text.starts_with('[') ? Json : Unknown;
  // Markdown may start with front matter in JSON, and any text with a link or a template's braces.
  const std::string_view row = std::string_view(text).substr(text.starts_with('[') ? 1 : 0);
  return named != Markdown && (row.starts_with("{\"") || row.starts_with("{}")) ? Json : named;
}

std::optional<Codec> compression_of(std::string_view start) {
  if (start.starts_with("\x1F\x8B")) return Codec::Gzip;
  // The second is the skippable frame with which pzstd starts.
  if (start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18")) return Codec::Zstd;
  return std::nullopt;
}

// Reads the file, or standard input if it is null.
ByteStream bytes_of(const fs::path& path, const std::shared_ptr<File>& file) {
  return {
      path, [path, file] {
        std::string chunk(ByteStream::kChunkBytes, '\0');
        ssize_t count = 0;
        while ((count = ::read(file ? file->descriptor() : STDIN_FILENO, chunk.data(), chunk.size())) < 0) {
          if (errno != EINTR) fail("cannot read ", name_of(path), ": ", errno_text());
        }
        chunk.resize(count);
        return chunk;
      }};
}

// Parquet and Arrow keep their index at the end, so a stream of them goes into a file first. That file has no
// name, and so is gone however the process ends.
std::shared_ptr<File> saved_in_temporary_file(ByteStream& bytes) {
  std::string name = fs::path(environment("TMPDIR").value_or("/tmp")) / "shoal-XXXXXX";
  const Descriptor created(::mkstemp(name.data()));
  if (!created) fail("cannot create ", name, " for a copy of ", bytes.name(), ": ", errno_text());
  File writer(name, File::Mode::Append);
  auto reader = std::make_shared<File>(name, File::Mode::Read);
  fs::remove(name);
  for (std::string_view chunk; !(chunk = bytes.read()).empty();) writer.write(chunk);
  return reader;
}

}  // namespace

std::unique_ptr<RowSource> open_rows(const fs::path& path, const ReadOptions& options) {
  std::shared_ptr<File> file = path == "-" ? nullptr : std::make_shared<File>(path, File::Mode::Read);
  ByteStream bytes = bytes_of(path, file);
  const std::string name = name_of(path);
  const std::optional<Codec> compression = compression_of(bytes.peek(kSniffedFileBytes));
  if (compression) bytes = load_arrow(name + " is compressed").decompress(std::move(bytes), *compression);

  const std::string start(bytes.peek(kSniffedFileBytes));
  require(!compression_of(start), name, " is compressed twice; decompress it once");
  refuse_foreign_format(path, start);
  const auto read_table = [&](TableFormat format) {
    const Arrow& arrow = load_arrow(name + (format == TableFormat::Parquet ? " is Parquet" : " is Arrow"));
    if (compression || !file || !fs::is_regular_file(path)) file = saved_in_temporary_file(bytes);
    return arrow.read_table(path, *file, format, options);
  };
  const FileFormat format = format_of(path, start);
  switch (format) {
    case FileFormat::Json:
      return read_json(std::move(bytes));
    case FileFormat::PlainText:
    case FileFormat::Markdown:
      return read_document(std::move(bytes));
    case FileFormat::Parquet:
      return read_table(TableFormat::Parquet);
    case FileFormat::ArrowFile:
      return read_table(TableFormat::ArrowFile);
    case FileFormat::ArrowStream:
      return read_table(TableFormat::ArrowStream);
    case FileFormat::Csv:
    case FileFormat::Unknown:
      break;
  }
  std::unique_ptr<RowSource> table = read_csv(std::move(bytes), options, format == FileFormat::Csv);
  require(
      table != nullptr, name,
      " is not JSON, Parquet or Arrow, and does not start with a CSV header that has a known column, such as "
      "\"text\", but with ",
      excerpt(start.substr(0, start.find_first_of("\r\n"))),
      ". Map a table's columns with --columns, or put plain text in a file whose name ends in .txt");
  return table;
}

FileFormat format_by_name(const fs::path& path) {
  using enum FileFormat;
  constexpr std::array<std::pair<std::string_view, FileFormat>, 11> kExtensions = {{{".jsonl", Json},
                                                                                    {".json", Json},
                                                                                    {".ndjson", Json},
                                                                                    {".csv", Csv},
                                                                                    {".tsv", Csv},
                                                                                    {".txt", PlainText},
                                                                                    {".md", Markdown},
                                                                                    {".markdown", Markdown},
                                                                                    {".parquet", Parquet},
                                                                                    {".arrow", ArrowStream},
                                                                                    {".feather", ArrowFile}}};
  fs::path name = to_lower(path.filename().string());
  if (name.extension() == ".gz" || name.extension() == ".zst") name = name.stem();
  for (const auto& [extension, format] : kExtensions) {
    if (name.extension() == extension) return format;
  }
  return Unknown;
}

}  // namespace shoal::data
