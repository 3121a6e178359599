#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/dtype.h"
#include "shoal/core/file.h"

namespace shoal::hub {

// A tensor's entry in a safetensors header.
struct StoredTensor {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype;

  // If it is set, `dtype` means nothing, and this is safetensors' name for the real one, such as I64 or
  // F8_E4M3. Such a tensor can be copied or dequantized, but is no parameter's value.
  std::string other_dtype;

  // `dtype` is safetensors' name for any dtype.
  static StoredTensor of(std::string name, std::vector<int64_t> shape, std::string_view dtype);
  std::string_view dtype_name() const;

  int64_t element_bytes() const;  // 0 for an unknown dtype.
  int64_t elements() const;
  int64_t bytes() const { return elements() * element_bytes(); }

  // Throws an InputError that names the `file` unless the tensor is in fp32, fp16 or bf16.
  void require_floats(const fs::path& file) const;

  // Throws unless that many bytes from that element on are whole elements of the tensor.
  void check_range(int64_t first_element, size_t bytes) const;

  bool operator==(const StoredTensor&) const = default;
};

// A tensor and the way to its values, whatever the format of its file.
struct TensorSource {
  StoredTensor tensor;
  fs::path file;

  // Fills `into` with consecutive elements of the flattened tensor. The caller keeps within the tensor. Any
  // number of threads may read at once.
  std::function<void(int64_t first_element, std::span<std::byte> into)> read;

  // A quantized tensor is read in fp32, so that it is rounded only once. This is the dtype of its model.
  std::optional<DType> original_dtype;
};

using TensorSources = std::map<std::string, TensorSource>;

}  // namespace shoal::hub
