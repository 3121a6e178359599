from shoal._engine.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
