# shellcheck shell=bash disable=SC2154
# Installs the torch that suits this machine. A part of setup.sh.

# Prints cuda, xpu or nothing, by the rules of backend/accelerator/detection.cpp, which is not built yet.
visible_gpu() {
  local asked=${SHOAL_ACCELERATOR:-${DS_ACCELERATOR:-}} node device
  asked=${asked,,}
  if [[ ${asked:-cuda} == cuda && ${CUDA_VISIBLE_DEVICES-0} == [!-]* ]] &&
    { compgen -G '/dev/nvidia[0-9]*' >/dev/null || [[ -e /usr/lib/wsl/lib/libcuda.so.1 ]]; }; then
    echo cuda
    return
  fi
  [[ ${asked:-xpu} == xpu ]] || return 0
  for node in /dev/dri/renderD*; do
    device=/sys/class/drm/${node##*/}/device
    if grep -qsx 0x8086 "$device/vendor" && [[ -n $asked || $(readlink -f "$device") != */0000:00:02.0 ]]; then
      echo xpu
      return
    fi
  done
}

torch_supports() { compgen -G "$root/.venv/lib/python*/site-packages/torch/lib/libtorch_$1.so" >/dev/null; }

# A torch for a GPU also serves the CPU, so once it is there it stays.
install_torch() {
  [[ -z ${SHOAL_PYTHON:-} ]] || return 0
  local gpu marker=$root/.venv/requirements-gpu.txt source=$root/.venv/torch-index index=${SHOAL_TORCH_INDEX:-}
  gpu=$(visible_gpu)
  if [[ -z $gpu$index && ! -f $marker ]]; then
    install_python requirements.txt
    return
  fi
  local known_index
  known_index=$(cat "$source" 2>/dev/null || true)
  if [[ $gpu == xpu && -z $index$known_index ]] && ! torch_supports xpu; then
    say "an Intel GPU is visible, and the usual torch cannot use it. Set SHOAL_TORCH_INDEX to the package index"
    say "that PyTorch's instructions give for XPU, or set SHOAL_ACCELERATOR=cpu"
    exit 2
  fi
  if [[ -n $index && $index != "$known_index" && -x $python ]]; then
    quietly "$python" -m pip uninstall --yes torch # Builds for different devices share a version.
    rm -f "$marker"
  fi
  index=${index:-$known_index}
  install_python requirements-gpu.txt ${index:+--index-url "$index"}
  [[ -z $index ]] || echo "$index" >"$source"
}

# CMake has written the reason.
explain_missing_module() {
  local reason
  reason=$root/build/lib/libshoal_$(visible_gpu).missing
  if [[ -f $reason ]]; then say "a GPU is visible, but $(<"$reason")"; fi
}
