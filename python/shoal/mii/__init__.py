"""DeepSpeed-MII's API on Shoal's engine: `import shoal.mii as mii`."""

from shoal.mii._deployment import DeploymentNotFoundError, MIIClient, client, serve
from shoal.mii._options import UnknownArgument
from shoal.mii._pipeline import MIIPipeline, pipeline
from shoal.mii._response import GenerationFinishReason, Response

__all__ = [
    "DeploymentNotFoundError",
    "GenerationFinishReason",
    "MIIClient",
    "MIIPipeline",
    "Response",
    "UnknownArgument",
    "client",
    "pipeline",
    "serve",
]
