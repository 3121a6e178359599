from shoal.runtime.dataloader import RepeatingLoader
from shoal.utils.init_on_device import OnDevice
from shoal.utils.logging import log_dist, logger

__all__ = ["OnDevice", "RepeatingLoader", "log_dist", "logger"]
