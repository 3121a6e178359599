# `accelerate launch` writes the variables for other hosts to this file, which `shoal launch` reads.
import os

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
