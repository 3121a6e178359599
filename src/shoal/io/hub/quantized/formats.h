#pragma once

#include <set>

#include "shoal/core/json.h"
#include "shoal/io/hub/quantized/matrix.h"

// A format is a function that checks its settings. It returns another, which finds the format's tensors and
// describes each matrix. Modules without such tensors were left unquantized.
namespace shoal::hub {

using NameList = std::vector<std::string>;

// "quantization_config" or an object in it. A null counts as absent.
struct QuantizationConfig {
  Json value(const std::string& key, const Json& fallback = nullptr) const;
  QuantizationConfig within(const std::string& key) const;

  // The value, which must be one of `choices`. An absent one is the first, and text is compared in lower
  // case.
  Json choice(const std::string& key, const std::vector<Json>& choices) const;

  // A group's length, or a block's two. -1 means kWholeAxis.
  int64_t extent(const std::string& key, const Json& fallback = nullptr) const;
  std::array<int64_t, 2> extents(const std::string& key, const Json& fallback = nullptr) const;

  [[noreturn]] void refuse(const std::string& key, std::string_view why) const;

  Json json;
  std::string source;
};

// The stored tensors of a quantized model, and what becomes of them.
class QuantizedFiles {
 public:
  explicit QuantizedFiles(const TensorSources& stored) : stored_(stored) {}

  // The names that have this ending, without it.
  NameList stems(std::string_view ending) const;
  bool has(const std::string& name) const { return stored_.contains(name); }

  // Returns a part of a matrix, which is then no tensor of its own. It must exist and not be empty. Any
  // `dtypes` are those that it may have, and any `axes` is the number that it must have.
  TensorSource take(const std::string& name, const NameList& dtypes = {}, std::optional<size_t> axes = {});
  std::optional<TensorSource> take_if_present(const std::string& name, const NameList& dtypes = {});

  void add(TensorSource matrix);

  // The matrices in a model of that dtype, and the tensors that nothing took.
  TensorSources finish(DType dtype);

 private:
  const TensorSources& stored_;
  std::set<std::string> taken_;
  TensorSources matrices_;
};

using Dequantizer = std::function<void(QuantizedFiles&)>;

Dequantizer read_fp8(const QuantizationConfig& config);
Dequantizer read_mxfp4(const QuantizationConfig& config);
Dequantizer read_compressed_tensors(const QuantizationConfig& config);
Dequantizer read_gptq(const QuantizationConfig& config);
Dequantizer read_awq(const QuantizationConfig& config);
Dequantizer read_bitsandbytes(const QuantizationConfig& config);

}  // namespace shoal::hub
