// The formats that pack integers into transposed int32 matrices: GPTQ and AWQ.
#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/core/strings.h"
#include "shoal/io/hub/quantized/formats.h"

namespace shoal::hub {
namespace {

constexpr int64_t kWordBits = 32;

// Both keep the scales as [groups, outputs], and pack the zero points along the outputs.
struct GroupedParts {
  GroupedParts(QuantizedFiles& files, const std::string& module)
      : codes(files.take(module + ".qweight", {"I32"}, 2)),
        zeros(files.take(module + ".qzeros", {"I32"}, 2)),
        scales(files.take(module + ".scales", {"F16", "BF16", "F32"}, 2)),
        outputs(scales.tensor.shape[1]) {}

  TensorSource codes, zeros, scales;
  int64_t outputs;
};

struct GptqSettings {
  int bits;
  int64_t group;
  bool varies;      // Some modules have other bits or groups, which their tensors' shapes then show.
  bool is_ordered;  // A group's inputs are adjacent.
  bool is_first_version;
  std::optional<int> gptqmodel_release;  // The major version, if that library wrote the files.
};

// "quantizer" is a text such as "gptqmodel:2.2.0", or a list of those.
std::optional<int> find_gptqmodel_release(const QuantizationConfig& config) {
  constexpr std::string_view kName = "gptqmodel:";
  if (!config.value("meta").is_object()) return std::nullopt;
  const QuantizationConfig meta = config.within("meta");
  for (const Json& quantizer : meta.value("quantizer")) {
    const std::string text = quantizer.is_string() ? to_lower(quantizer.get<std::string>()) : "";
    if (!text.starts_with(kName)) continue;
    const auto release = parse_number<int>(text.substr(kName.size(), text.find('.') - kName.size()));
    if (!release) meta.refuse("quantizer", "the zero points cannot be read without GPTQModel's version");
    return release;
  }
  return std::nullopt;
}

// The format's first version stores each zero point less one, and 0 wraps around. GPTQModel subtracts a
// constant from each word instead, so a zero point of 0 borrows from the next one. It did that at 3 bits only
// before release 7, and with constants that miss the lowest bit of most codes.
Grid gptq_zero_points(TensorSource stored, const GptqSettings& settings) {
  const int bits = settings.bits;
  const int64_t codes = int64_t{1} << bits;
  CodeBook values = integer_codes(bits);
  const bool by_words = settings.gptqmodel_release && (bits != 3 || *settings.gptqmodel_release < 7);
  if (settings.is_first_version && !by_words) {
    values = code_book(bits, [&](int64_t code) { return static_cast<float>((code + 1) % codes); });
  } else if (settings.is_first_version) {
    // The words of a row take these in turn.
    std::vector<uint32_t> constants = {static_cast<uint32_t>(UINT32_MAX / (codes - 1))};
    if (bits == 3) constants = {0x24924924, 0x92492492, 0x49249249};
    stored.read = [constants, row = stored.tensor.shape[1], read = stored.read](int64_t first,
                                                                                std::span<std::byte> into) {
      read(first, into);
      for (uint32_t& word :
           std::span(reinterpret_cast<uint32_t*>(into.data()), into.size() / sizeof(uint32_t)))
        word += constants[first++ % row % std::ssize(constants)];
    };
  }
  return {std::move(stored), values, /*transposed=*/true};
}

void add_gptq_matrix(QuantizedFiles& files, const std::string& module, GptqSettings settings) {
  const GroupedParts parts(files, module);
  const std::string index = module + ".g_idx";
  const std::optional<TensorSource> groups =
      settings.is_ordered ? files.take_if_present(index, {"I32"}) : files.take(index, {"I32"});
  if (settings.varies) {
    settings.bits =
        static_cast<int>(std::clamp<int64_t>(parts.zeros.tensor.shape[1] * kWordBits / parts.outputs, 1, 8));
  }
  const int64_t inputs =
      groups ? groups->tensor.elements() : parts.codes.tensor.shape[0] * kWordBits / settings.bits;
  if (settings.varies) settings.group = ceil_div(inputs, parts.scales.tensor.shape[0]);
  const Grid codes{.stored = parts.codes, .values = integer_codes(settings.bits), .packed_down = true};
  files.add(dequantized(module + ".weight", {.shape = {parts.outputs, inputs},
                                             .codes = codes,
                                             .block = {1, settings.group},
                                             .scales = Grid::of_numbers(parts.scales, /*transposed=*/true),
                                             .zeros = gptq_zero_points(parts.zeros, settings),
                                             .block_of_column = groups}));
}

}  // namespace

Dequantizer read_gptq(const QuantizationConfig& config) {
  config.choice("is_marlin_format", {false});
  const char* format_key = config.value("checkpoint_format").is_null() ? "format" : "checkpoint_format";
  const GptqSettings settings{.bits = config.choice("bits", {4, 2, 3, 8}),
                              .group = config.extent("group_size", 128),
                              .varies = !config.value("dynamic").empty(),
                              .is_ordered = config.choice("desc_act", {false, true}) == false,
                              .is_first_version = config.choice(format_key, {"gptq", "gptq_v2"}) == "gptq",
                              .gptqmodel_release = find_gptqmodel_release(config)};
  return [settings](QuantizedFiles& files) {
    for (const std::string& module : files.stems(".qweight")) add_gptq_matrix(files, module, settings);
  };
}

Dequantizer read_awq(const QuantizationConfig& config) {
  config.choice("bits", {4});
  config.choice(config.value("version").is_null() ? "format" : "version", {"gemm"});
  if (config.value("backend") == "llm-awq") config.refuse("backend", "only AutoAWQ's layout can be read");
  return [group = config.extent("group_size", 128)](QuantizedFiles& files) {
    for (const std::string& module : files.stems(".scales")) {
      if (!files.has(module + ".qweight")) {
        reject(files.take(module + ".scales").file, ": AWQ's scaled activation ", module,
               " is not supported; name the original model");
      }
    }
    const auto nibbles = [](const TensorSource& stored) {
      return Grid{.stored = stored,
                  .values = integer_codes(4),
                  .transposed = true,
                  .slots = {0, 4, 1, 5, 2, 6, 3, 7}};
    };
    for (const std::string& module : files.stems(".qweight")) {
      const GroupedParts parts(files, module);
      files.add(
          dequantized(module + ".weight", {.shape = {parts.outputs, parts.codes.tensor.shape[0]},
                                           .codes = nibbles(parts.codes),
                                           .block = {1, group},
                                           .scales = Grid::of_numbers(parts.scales, /*transposed=*/true),
                                           .zeros = nibbles(parts.zeros)}));
    }
  };
}

}  // namespace shoal::hub
