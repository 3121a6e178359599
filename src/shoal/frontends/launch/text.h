#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/file.h"
#include "shoal/core/strings.h"

// Helpers for parsing the launcher's small files and lists.
namespace shoal::launch {

// Returns the trimmed parts, including empty ones, so there is always at least one.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(trimmed(text.substr(0, end)));
  }
  return parts;
}

// Accepts only digits.
inline std::optional<int> whole_number(std::string_view text) {
  return text.starts_with('-') ? std::nullopt : parse_number<int>(text);
}

struct Line {
  int number;
  std::string text;
};

// Returns the lines that are neither blank nor comments.
inline std::vector<Line> read_lines(const fs::path& file) {
  const std::string text = read_text_file(file);
  std::vector<Line> lines;
  int number = 0;
  for (const std::string_view line : split(text, text.find('\n') == std::string::npos ? '\r' : '\n')) {
    ++number;
    if (!line.empty() && !line.starts_with('#')) lines.push_back({number, std::string(line)});
  }
  return lines;
}

}  // namespace shoal::launch
