from shoal.zero import GatheredParameters, Init, ZeroParamStatus, register_external_parameter

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]

# transformers replaces this around every Init, and puts it back. Shoal wraps no constructors.
zero_wrapper_for_fp_tensor_constructor = None
