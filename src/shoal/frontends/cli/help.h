#pragma once

#include <CLI/CLI.hpp>

namespace shoal::cli {

// CLI11's help, without the notes on which flags need or exclude others. An error says so when it matters.
class Help final : public CLI::Formatter {
 public:
  Help() { column_width(32); }

  std::string make_option_opts(const CLI::Option* option) const override {
    if (option->get_type_size() == 0) return "";
    const std::string type = option->get_type_name();
    return " " + type.substr(0, type.find(':'));
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    const std::string& usual = option->get_default_str();
    if (option->get_required()) return option->get_description() + " (required)";
    return option->get_description() + (usual.empty() ? "" : "; by default " + usual);
  }
};

}  // namespace shoal::cli
