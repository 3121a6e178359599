#include "shoal/io/data/readers/text.h"

#include "shoal/core/encoding.h"
#include "shoal/core/strings.h"

namespace shoal::data {
namespace {

class DocumentBatch final : public RowBatch {
 public:
  DocumentBatch(fs::path file, std::string text) : RowBatch(std::move(file)), text_(std::move(text)) {}

  int64_t size() const override { return 1; }
  int64_t bytes() const override { return std::ssize(text_); }
  RowPosition position(int64_t /*row*/) const override { return {}; }

 private:
  Json parse(int64_t /*row*/) const override { return {{"text", text_}}; }

  std::string text_;
};

class DocumentSource final : public RowSource {
 public:
  explicit DocumentSource(ByteStream bytes) : stream_(with_line_feeds(as_utf8(std::move(bytes)))) {}

  std::unique_ptr<RowBatch> next() override {
    if (std::exchange(has_ended_, true)) return nullptr;
    std::string text;
    for (std::string_view chunk; !(chunk = stream_.read()).empty(); text += chunk) {
      if (std::cmp_greater(text.size() + chunk.size(), kMaxRowBytes)) {
        reject(stream_.name(), " is one document of over ", format_bytes(kMaxRowBytes),
               "; cut it into several files, as `split --line-bytes=10M --additional-suffix=.txt` does");
      }
    }
    if (!trimmed(text).empty()) return std::make_unique<DocumentBatch>(stream_.file(), std::move(text));
    notify(stream_.file(), {.is_warning = true, .text = " is empty, and is left out"});
    return nullptr;
  }

  int64_t bytes_read() const override { return stream_.stored_bytes_read(); }

 private:
  ByteStream stream_;
  bool has_ended_ = false;
};

}  // namespace

ByteStream as_utf8(ByteStream bytes) {
  const TextEncoding encoding = encoding_of(bytes.peek(4));
  bytes.read(encoding.mark_bytes);
  const auto decoder = std::make_shared<TextDecoder>(encoding, bytes.name());
  return ByteStream::converted(std::move(bytes), [decoder](ByteStream& source) {
    const std::string_view chunk = source.read();
    std::string text = decoder->decode(chunk, /*is_last=*/chunk.empty());
    // A last chunk may hold only part of a character, which is an error and not the end.
    return text.empty() ? decoder->decode({}, /*is_last=*/true) : text;
  });
}

ByteStream with_line_feeds(ByteStream text) {
  return ByteStream::converted(std::move(text), [](ByteStream& source) {
    std::string chunk(source.read());
    if (chunk.find('\r') == std::string::npos) return chunk;
    if (chunk.ends_with('\r') && source.peek(1) == "\n") source.read(1);
    size_t size = 0;
    for (size_t at = 0; at < chunk.size(); ++at) {
      if (chunk[at] != '\r') {
        chunk[size++] = chunk[at];
      } else if (chunk[at + 1] != '\n') {
        chunk[size++] = '\n';
      }
    }
    chunk.resize(size);
    return chunk;
  });
}

std::unique_ptr<RowSource> read_document(ByteStream bytes) {
  return std::make_unique<DocumentSource>(std::move(bytes));
}

}  // namespace shoal::data
