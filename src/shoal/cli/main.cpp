#include <CLI/CLI.hpp>

#include <iostream>

#include "shoal/base/error.h"

int main(int argc, char** argv) {
  try {
    CLI::App app("Fine-tunes Hugging Face language models over many ranks.", "shoal");
    app.set_version_flag("--version", SHOAL_VERSION);
    CLI11_PARSE(app, argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
